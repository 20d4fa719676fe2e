//! Arguments of the softmax cross-entropy.
//!
//! Beyond the launch contract: the logits and their gradient are in the kernel's format, and have
//! `pitch` elements for each row.

use super::{Operand, Ptr, RowLimits, Rows, Scalar};
use crate::rules::cross_entropy::LossSettings;

/// A block of 768 threads holds 108 KiB of a row, which is 55,296 half-precision logits. More threads
/// would leave each too few registers.
pub const LOSS_LIMITS: RowLimits = RowLimits { packs: 9, max_threads: 768, block_threads: 256 };

/// For `f32` and for a soft cap, whose polynomials need more of the registers.
pub const WIDE_LOSS_LIMITS: RowLimits = RowLimits { packs: 5, ..LOSS_LIMITS };

/// For `f64`, which needs more again.
pub const F64_LOSS_LIMITS: RowLimits = RowLimits { packs: 4, max_threads: 512, ..LOSS_LIMITS };

/// The labels of a batch.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Labels {
    /// One for each row, of any value.
    pub values: Ptr<i32>,
    /// The label of rows that do not count. A value beyond `i32` matches none.
    pub ignored: i64,
}

/// Each row's loss, and the gradient of their sum over a divisor.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct CrossEntropyArgs {
    /// A row's length is the number of classes, which is at least 1.
    pub rows: Rows,
    /// Whether the logits and the gradient start on multiples of 16 bytes.
    pub aligned: bool,
    /// The logits.
    pub logits: Operand,
    /// Written if present, with zeros between the rows. It may be exactly the logits.
    pub grad: Operand,
    /// Each row's class.
    pub labels: Labels,
    /// Receives a number for each row, in the type that the kernel computes in.
    pub row_losses: Ptr<u8>,
    /// Multiplies the gradient.
    pub loss_scale: Scalar,
    /// Divides the gradient.
    pub divisor: Scalar,
    /// The loss's options.
    pub settings: LossSettings,
}

/// The sum of the rows' losses over a divisor. The launch has one block.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct TotalLossArgs {
    /// `rows` numbers of the kernel's type.
    pub row_losses: Ptr<u8>,
    /// How many rows: at most 2³⁰.
    pub rows: u32,
    /// Divides the sum.
    pub divisor: Scalar,
    /// Receives one number of the kernel's type.
    pub loss: Ptr<u8>,
}

/// Counts the rows that are not ignored. The launch has one block.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct CountLabelsArgs {
    /// `rows` labels.
    pub labels: Labels,
    /// How many rows: at most 2³⁰.
    pub rows: u32,
    /// Receives the count, or 1 if that is 0, so that the mean of no rows is 0.
    pub divisor: Ptr<f32>,
}
