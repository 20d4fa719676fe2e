//! The cross-entropy's kernels.

use crate::abi::*;
use crate::entry::{self, tuning::*};
use crate::kernel::kernels;
use crate::rules::{Bf16, F16};

kernels! {
    /// Softmax cross-entropy.
    cross_entropy {
        rows_f32(CrossEntropyArgs) = entry::cross_entropy::rows::<f32>, LOSS_ROWS;
        rows_f16(CrossEntropyArgs) = entry::cross_entropy::rows::<F16>, LOSS_ROWS;
        rows_bf16(CrossEntropyArgs) = entry::cross_entropy::rows::<Bf16>, LOSS_ROWS;
        mean(MeanLossArgs) = entry::cross_entropy::mean::<f32>, WIDE_BLOCK;
    }
    /// Softmax cross-entropy of `f64`.
    cross_entropy_f64 {
        rows(CrossEntropyArgs) = entry::cross_entropy::rows::<f64>, LOSS_ROWS;
        mean(MeanLossArgs) = entry::cross_entropy::mean::<f64>, WIDE_BLOCK;
    }
}
