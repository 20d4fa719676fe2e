//! The kernels of the layers that work on rows: layer norm, RMS norm, softmax, and the parts of the
//! cross-entropy that only its options need.

use crate::abi::*;
use crate::collective::rows::{self, column_sums};
use crate::entry::tuning::WIDE_BLOCK;
use crate::entry::{cross_entropy as loss, normalization as norm, softmax};
use crate::kernel::{Bounds, kernels};
use crate::rules::{Bf16, F16};

const NORM_FORWARD: Bounds = rows::bounds(NORM_FORWARD_LIMITS, 2);
/// For the forward passes that need more than 64 registers.
const ROOMY_NORM_FORWARD: Bounds = rows::bounds(NORM_FORWARD_LIMITS, 1);
const SOFTMAX: Bounds = rows::bounds(SOFTMAX_LIMITS, 1);
const CAPPED_LOSS: Bounds = rows::bounds(WIDE_LOSS_LIMITS, 1);
const CAPPED_PACKS: usize = WIDE_LOSS_LIMITS.packs;

/// With 128 registers for each thread: two blocks on a multiprocessor, or one of `f32`.
const fn norm_backward(pack_len: usize, sums: usize) -> Bounds {
    column_sums::bounds(norm_backward_limits(pack_len), pack_len as u32 / 4, pack_len, sums)
}

kernels! {
    /// Layer norm of whole rows of `f32`.
    layer_norm_f32 {
        forward(NormForwardArgs) = norm::forward::<f32, 4, true, 1, true>, NORM_FORWARD;
        add_forward(NormForwardArgs) = norm::forward::<f32, 4, true, 2, true>, ROOMY_NORM_FORWARD;
        backward(NormBackwardArgs) = norm::backward::<f32, 4, true, 2, true>, norm_backward(4, 2);
    }
    /// Layer norm of any rows of `f32`.
    layer_norm_any_f32 {
        forward(NormForwardArgs) = norm::forward::<f32, 4, true, 1, false>, ROOMY_NORM_FORWARD;
        add_forward(NormForwardArgs) = norm::forward::<f32, 4, true, 2, false>, ROOMY_NORM_FORWARD;
        backward(NormBackwardArgs) = norm::backward::<f32, 4, true, 2, false>, norm_backward(4, 2);
    }
    /// Layer norm of whole rows of `f16`.
    layer_norm_f16 {
        forward(NormForwardArgs) = norm::forward::<F16, 8, true, 1, true>, NORM_FORWARD;
        add_forward(NormForwardArgs) = norm::forward::<F16, 8, true, 2, true>, ROOMY_NORM_FORWARD;
        backward(NormBackwardArgs) = norm::backward::<F16, 8, true, 2, true>, norm_backward(8, 2);
    }
    /// Layer norm of any rows of `f16`.
    layer_norm_any_f16 {
        forward(NormForwardArgs) = norm::forward::<F16, 8, true, 1, false>, ROOMY_NORM_FORWARD;
        add_forward(NormForwardArgs) = norm::forward::<F16, 8, true, 2, false>, ROOMY_NORM_FORWARD;
        backward(NormBackwardArgs) = norm::backward::<F16, 8, true, 2, false>, norm_backward(8, 2);
    }
    /// Layer norm of whole rows of `bf16`.
    layer_norm_bf16 {
        forward(NormForwardArgs) = norm::forward::<Bf16, 8, true, 1, true>, NORM_FORWARD;
        add_forward(NormForwardArgs) = norm::forward::<Bf16, 8, true, 2, true>, ROOMY_NORM_FORWARD;
        backward(NormBackwardArgs) = norm::backward::<Bf16, 8, true, 2, true>, norm_backward(8, 2);
    }
    /// Layer norm of any rows of `bf16`.
    layer_norm_any_bf16 {
        forward(NormForwardArgs) = norm::forward::<Bf16, 8, true, 1, false>, ROOMY_NORM_FORWARD;
        add_forward(NormForwardArgs) = norm::forward::<Bf16, 8, true, 2, false>, ROOMY_NORM_FORWARD;
        backward(NormBackwardArgs) = norm::backward::<Bf16, 8, true, 2, false>, norm_backward(8, 2);
    }
    /// RMS norm of whole rows of `f32`.
    rms_norm_f32 {
        forward(NormForwardArgs) = norm::forward::<f32, 4, false, 1, true>, NORM_FORWARD;
        add_forward(NormForwardArgs) = norm::forward::<f32, 4, false, 2, true>, ROOMY_NORM_FORWARD;
        backward(NormBackwardArgs) = norm::backward::<f32, 4, false, 1, true>, norm_backward(4, 1);
    }
    /// RMS norm of any rows of `f32`.
    rms_norm_any_f32 {
        forward(NormForwardArgs) = norm::forward::<f32, 4, false, 1, false>, ROOMY_NORM_FORWARD;
        add_forward(NormForwardArgs) = norm::forward::<f32, 4, false, 2, false>, ROOMY_NORM_FORWARD;
        backward(NormBackwardArgs) = norm::backward::<f32, 4, false, 2, false>, norm_backward(4, 2);
    }
    /// RMS norm of whole rows of `f16`.
    rms_norm_f16 {
        forward(NormForwardArgs) = norm::forward::<F16, 8, false, 1, true>, NORM_FORWARD;
        add_forward(NormForwardArgs) = norm::forward::<F16, 8, false, 2, true>, ROOMY_NORM_FORWARD;
        backward(NormBackwardArgs) = norm::backward::<F16, 8, false, 1, true>, norm_backward(8, 1);
    }
    /// RMS norm of any rows of `f16`.
    rms_norm_any_f16 {
        forward(NormForwardArgs) = norm::forward::<F16, 8, false, 1, false>, ROOMY_NORM_FORWARD;
        add_forward(NormForwardArgs) = norm::forward::<F16, 8, false, 2, false>, ROOMY_NORM_FORWARD;
        backward(NormBackwardArgs) = norm::backward::<F16, 8, false, 2, false>, norm_backward(8, 2);
    }
    /// RMS norm of whole rows of `bf16`.
    rms_norm_bf16 {
        forward(NormForwardArgs) = norm::forward::<Bf16, 8, false, 1, true>, NORM_FORWARD;
        add_forward(NormForwardArgs) = norm::forward::<Bf16, 8, false, 2, true>, ROOMY_NORM_FORWARD;
        backward(NormBackwardArgs) = norm::backward::<Bf16, 8, false, 1, true>, norm_backward(8, 1);
    }
    /// RMS norm of any rows of `bf16`.
    rms_norm_any_bf16 {
        forward(NormForwardArgs) = norm::forward::<Bf16, 8, false, 1, false>, ROOMY_NORM_FORWARD;
        add_forward(NormForwardArgs) = norm::forward::<Bf16, 8, false, 2, false>, ROOMY_NORM_FORWARD;
        backward(NormBackwardArgs) = norm::backward::<Bf16, 8, false, 2, false>, norm_backward(8, 2);
    }
    /// The last step of a norm's `dw` and `db`.
    column_totals {
        add(ColumnTotalsArgs) = column_sums::totals, column_sums::TOTALS;
    }
    /// Softmax of `f32`.
    softmax_f32 {
        forward(SoftmaxArgs) = softmax::forward::<f32, 4>, SOFTMAX;
        backward(SoftmaxArgs) = softmax::backward::<f32, 4>, SOFTMAX;
    }
    /// Softmax of `f16`.
    softmax_f16 {
        forward(SoftmaxArgs) = softmax::forward::<F16, 8>, SOFTMAX;
        backward(SoftmaxArgs) = softmax::backward::<F16, 8>, SOFTMAX;
    }
    /// Softmax of `bf16`.
    softmax_bf16 {
        forward(SoftmaxArgs) = softmax::forward::<Bf16, 8>, SOFTMAX;
        backward(SoftmaxArgs) = softmax::backward::<Bf16, 8>, SOFTMAX;
    }
    /// Each row's cross-entropy under a soft cap, in `f32`.
    cross_entropy_capped_f32 {
        rows(CrossEntropyArgs) = loss::rows::<f32, 4, CAPPED_PACKS, true>, CAPPED_LOSS;
    }
    /// Each row's cross-entropy under a soft cap, in `f16`.
    cross_entropy_capped_f16 {
        rows(CrossEntropyArgs) = loss::rows::<F16, 8, CAPPED_PACKS, true>, CAPPED_LOSS;
    }
    /// Each row's cross-entropy under a soft cap, in `bf16`.
    cross_entropy_capped_bf16 {
        rows(CrossEntropyArgs) = loss::rows::<Bf16, 8, CAPPED_PACKS, true>, CAPPED_LOSS;
    }
    /// The divisor of a mean that ignores some rows.
    cross_entropy_count {
        labels(CountLabelsArgs) = loss::count_labels, WIDE_BLOCK;
    }
}
