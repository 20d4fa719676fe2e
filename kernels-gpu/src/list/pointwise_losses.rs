//! The pointwise losses' kernels. The cross-entropy's `total` adds up their blocks' sums.

use crate::abi::*;
use crate::entry::pointwise_loss::partials;
use crate::entry::tuning::{LINEAR, LINEAR_F64};
use crate::kernel::kernels;

kernels! {
    /// The losses of `f32` and of half precision.
    pointwise_loss {
        blocks(PointwiseLossArgs) = partials::<f32>, LINEAR;
    }
    /// The losses of `f64`.
    pointwise_loss_f64 {
        blocks(PointwiseLossArgs) = partials::<f64>, LINEAR_F64;
    }
}
