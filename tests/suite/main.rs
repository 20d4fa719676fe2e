//! The integration tests, through the public API only.
//!
//! They run on the emulator, or with the `cuda` feature on a GPU. The program needs no files, so it
//! can be copied to another machine. `PROPTEST_CASES` sets the cases of each property, and tests
//! with thousands of launches end in `_long`.

mod accumulator;
mod checkpoint;
mod compact;
mod conformance;
#[cfg(feature = "cuda")]
mod cuda;
mod distributed;
mod files;
mod graph;
mod huge;
mod layers;
mod limits;
mod loss_scaler;
mod memory;
mod mlp;
mod mlp_object;
mod muon;
mod ops;
mod optim;
mod reference;
mod stream;
mod support;
mod weight_norm;
