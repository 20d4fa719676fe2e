//! The compact formats of an optimizer's state.

mod checkpoints;
mod distributed;
mod rounding;
mod run;
mod step;
