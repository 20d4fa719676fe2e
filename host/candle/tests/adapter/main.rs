//! The adapter through its public API: on the CPU, and with the `cuda` feature on GPU 0 too.

mod checkpoints;
mod compact;
#[cfg(feature = "cuda")]
mod cuda;
mod cut_off;
mod gradients;
mod layers;
mod muon;
mod refusals;
mod scaling;
mod steering;
mod support;
mod threads;
mod updates;
