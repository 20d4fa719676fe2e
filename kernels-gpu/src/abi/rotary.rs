//! Arguments of the rotary embedding.

use core::num::NonZeroU32;

use super::Operand;

/// A launch has [`Bounds::blocks_for`](crate::kernel::Bounds::blocks_for) the `pairs`.
///
/// The kernels that move 16 bytes at a time need every operand to start on 16 bytes, and half a head
/// to be a multiple of that.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct RotaryArgs {
    /// Whole sequences, with fewer than 2³² heads in all.
    pub x: Operand,
    /// Like `x`, and may be `x` itself.
    pub y: Operand,
    /// `positions` × `half_width`, in `f32`.
    pub cos: Operand,
    /// Like `cos`.
    pub sin: Operand,
    /// Half the elements of `x`.
    pub pairs: u64,
    /// The pairs in one head.
    pub half_width: NonZeroU32,
    /// The heads at one position.
    pub heads: NonZeroU32,
    /// The positions in one sequence.
    pub positions: NonZeroU32,
    /// Whether a sequence is head × position × width, and not position × head × width.
    pub heads_first: bool,
    /// Whether pair `i` is elements `2i` and `2i + 1`, and not `i` and `i + half_width`.
    pub interleaved: bool,
    /// Multiplies the sines: 1 going forward, and −1 going backward.
    pub direction: f32,
}
