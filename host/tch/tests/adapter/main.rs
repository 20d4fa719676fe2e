//! The tch adapter against a real libtorch. Each test runs on the CPU, through the emulator, and
//! with the `cuda` feature on GPU 0 as well.

#[macro_use]
mod support;

mod checkpoints;
#[cfg(feature = "cuda")]
mod cuda;
mod gradients;
mod refusals;
mod storage;
mod updates;
