//! Arguments for the output layer that is fused with its loss.

use super::{EpilogueArgs, Matrix, Operand, Scalar};

/// An epilogue that adds up the results of several GEMMs in `f32`, so that `C` is rounded once, by
/// the last of them. Each is a single matrix, and none is split.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Accumulate {
    /// The running sums. If `C` is `f32` they are `C` itself, which is then the first of these.
    ///
    /// For a half type, each of these two holds half of them, in a private order. Each is aligned
    /// and shaped like `C`, rounded up to whole [`Self::PATCH`]es. A patch's sums stay in that
    /// patch's own bytes, so one of the two may be `C` itself.
    pub sums: [Matrix; 2],
    /// Whether there are no running sums yet.
    pub is_first: bool,
    /// Whether `C` receives the total.
    pub is_last: bool,
}

impl Accumulate {
    /// The rows and columns of four accumulator fragments side by side.
    pub const PATCH: [u32; 2] = [16, 32];
}

impl EpilogueArgs for Accumulate {}

/// Multiplies a tensor in place, unless the factor is exactly 1. The launch has
/// [`Bounds::blocks_for`](crate::kernel::Bounds::blocks_for) its length.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
#[allow(missing_docs)]
pub struct RescaleArgs {
    pub tensor: Operand,
    pub len: u64,
    pub factor: Scalar,
}
