//! The cross-entropy's kernels.

use crate::abi::*;
use crate::collective::rows;
use crate::entry::cross_entropy as loss;
use crate::entry::tuning::WIDE_BLOCK;
use crate::kernel::kernels;
use crate::rules::{Bf16, F16};

kernels! {
    /// Each row's loss and gradient, in `f32`.
    cross_entropy_f32 {
        rows(CrossEntropyArgs) = loss::rows::<f32, 4, { WIDE_LOSS_LIMITS.packs }, false>, rows::bounds(WIDE_LOSS_LIMITS, 1);
    }
    /// Each row's loss and gradient, in `f16`.
    cross_entropy_f16 {
        rows(CrossEntropyArgs) = loss::rows::<F16, 8, { LOSS_LIMITS.packs }, false>, rows::bounds(LOSS_LIMITS, 1);
    }
    /// Each row's loss and gradient, in `bf16`.
    cross_entropy_bf16 {
        rows(CrossEntropyArgs) = loss::rows::<Bf16, 8, { LOSS_LIMITS.packs }, false>, rows::bounds(LOSS_LIMITS, 1);
    }
    /// The sum of the rows' losses, in `f32`.
    cross_entropy_total {
        total(TotalLossArgs) = loss::total::<f32>, WIDE_BLOCK;
    }
    /// Both steps in `f64`.
    cross_entropy_f64 {
        rows(CrossEntropyArgs) = loss::rows::<f64, 2, { F64_LOSS_LIMITS.packs }, false>, rows::bounds(F64_LOSS_LIMITS, 1);
        total(TotalLossArgs) = loss::total::<f64>, WIDE_BLOCK;
    }
}
