//! The one place where a caller's tensors are checked, before anything is queued.
//!
//! A [`Checker`] tests each tensor's type, contiguity, device, stream and length, makes a graph
//! that is being captured keep the tensor alive, and returns the address for the kernel. Once it
//! has seen every tensor of a call, it tests that no output overlaps anything else.
//! `ops/update_scale.rs` is the shortest example.

// Some of this is for operations that only the `layers` feature has.
#![cfg_attr(not(feature = "layers"), allow(dead_code, unused_imports))]

mod checker;
mod expected;
mod footprint;
mod label;
#[cfg(test)]
mod tests;

pub use checker::Checker;
pub use expected::{Len, Types, each_of, rows, scratch_bytes};
pub use footprint::{Access, Footprint};
pub use label::Label;
