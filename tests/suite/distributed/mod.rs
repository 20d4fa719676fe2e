//! Several ranks, as threads that share the device under test.

mod checkpoints;
mod refusals;
pub mod run;
pub mod step;
