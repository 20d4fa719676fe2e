//! Arguments of layer norm, RMS norm and softmax.
//!
//! Beyond the launch contract: the matrices are dense and in the kernel's format, and a weight or a
//! bias has one element for each column, in that format or `f32`.

use super::{ColumnPartials, Operand, Ptr, RowLimits, Rows};

/// Five packs let 16 threads hold the common width of 576 half-precision elements.
pub const NORM_FORWARD_LIMITS: RowLimits =
    RowLimits { packs: 5, max_threads: 512, block_threads: 128 };

/// For a type with `pack_len` elements in a pack. Shared memory holds two `f32` sums for each element
/// that the block's registers hold, which makes 64 KiB.
pub const fn norm_backward_limits(pack_len: usize) -> RowLimits {
    let threads = 2048 / pack_len as u32;
    RowLimits { packs: 4, max_threads: threads, block_threads: threads }
}

/// For both passes of the softmax.
pub const SOFTMAX_LIMITS: RowLimits = RowLimits { packs: 4, max_threads: 1024, block_threads: 256 };

/// What multiplies a normalized row: `γ = offset + weight`.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Gain {
    /// If absent, it counts as zeros.
    pub weight: Operand,
    /// 1 for Gemma's form and for an absent weight, and otherwise 0.
    pub offset: f32,
}

/// A norm's forward pass, with a team for each row.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
#[allow(missing_docs)]
pub struct NormForwardArgs {
    pub rows: Rows,
    /// Whether every row of every tensor starts on a multiple of 16 bytes.
    pub aligned: bool,
    pub x: Operand,
    /// Added to `x`, by the kernels that take one.
    pub residual: Operand,
    /// Receives that sum.
    pub sum: Operand,
    pub y: Operand,
    pub gain: Gain,
    /// If absent, it counts as zeros.
    pub bias: Operand,
    /// Receives each row's `ρ`, after its `μ` in a layer norm.
    pub statistics: Option<Ptr<f32>>,
    pub epsilon: f32,
}

/// A norm's backward pass. With `partials`, the launch has as many blocks as those say.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
#[allow(missing_docs)]
pub struct NormBackwardArgs {
    pub rows: Rows,
    /// Whether every row of every tensor starts on a multiple of 16 bytes.
    pub aligned: bool,
    /// The geometry's [`blocks`](super::RowGeometry::blocks), which the launch's blocks share out.
    pub row_blocks: u64,
    /// What the forward pass normalized.
    pub x: Operand,
    pub dy: Operand,
    /// Added to `dx`, if present.
    pub dsum: Operand,
    /// Written if present.
    pub dx: Operand,
    pub gain: Gain,
    /// What the forward pass wrote.
    pub statistics: Ptr<f32>,
    /// Receives `dw`, and then `db` if the kernel sums that too.
    pub partials: ColumnPartials,
}

/// Either pass of the softmax, with a team for each row.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
#[allow(missing_docs)]
pub struct SoftmaxArgs {
    pub rows: Rows,
    /// Whether every tensor starts on a multiple of 16 bytes.
    pub aligned: bool,
    /// Going forward `x`, and going backward `y` and `dy`.
    pub inputs: [Operand; 2],
    /// Receives `y` or `dx`.
    pub output: Operand,
    pub scale: f32,
}
