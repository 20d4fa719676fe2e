//! Muon: its arithmetic, the ways that parameters hold matrices, and its place in an optimizer.

mod accuracy;
mod faults;
mod layouts;
pub mod reference;
mod refusals;
mod run;
mod together;
