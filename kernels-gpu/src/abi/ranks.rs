//! Arguments of the kernels that prepare what several ranks sum.

use super::{Chunk, Column, Ptr};

/// `out = grad·weight`, which is zeros for an absent gradient.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
#[allow(missing_docs)]
pub struct ContributeArgs {
    pub chunks: Ptr<Chunk>,
    pub grad: Column,
    pub out: Column,
    pub weight: f32,
}

/// What one rank contributes to the decision to clip or skip a step: its squared gradient norm, and
/// which gradients it has. Launched with one block.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
#[allow(missing_docs)]
pub struct TallyArgs {
    /// `count` sums of squares.
    pub squares: Ptr<f32>,
    pub count: u32,
    /// Receives their sum.
    pub total: Ptr<f32>,
    pub tensors: u32,
    pub grad: Column,
    /// Receives 1 for each tensor that has a gradient, and 0 for the others.
    pub votes: Ptr<f32>,
}
