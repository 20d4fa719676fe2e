//! The compact formats of an optimizer's state.

mod checkpoints;
mod rounding;
mod run;
mod step;
