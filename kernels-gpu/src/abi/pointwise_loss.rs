//! The argument of the pointwise losses.

use super::{Operand, Ptr, Scalar};
use crate::rules::pointwise_loss::Criterion;

/// Each block's sum of losses, and the gradient of all their sum over a divisor.
///
/// Every operand that is present has `len` elements. The launch has
/// [`Bounds::blocks_for`](crate::kernel::Bounds::blocks_for) that length.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct PointwiseLossArgs {
    /// The predictions and the targets.
    pub inputs: [Operand; 2],
    /// Written if present.
    pub grad: Operand,
    /// How many elements.
    pub len: u64,
    /// Receives a number for each block, in the type that the kernel computes in.
    pub partials: Ptr<u8>,
    /// Multiplies the gradient.
    pub loss_scale: Scalar,
    /// Divides the gradient.
    pub divisor: f64,
    /// The loss.
    pub criterion: Criterion,
}
