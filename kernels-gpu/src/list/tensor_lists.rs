//! Norms, scaling and the decisions of a step, over lists of tensors.

use crate::abi::*;
use crate::entry::{self, tuning::*};
use crate::kernel::kernels;

kernels! {
    /// Euclidean norms.
    l2_norm {
        partials(NormArgs) = entry::norm::partials::<false>, NORM;
    }
    /// Euclidean and max norms in one pass.
    both_norms {
        partials(NormArgs) = entry::norm::partials::<true>, NORM;
    }
    /// The second pass of every norm.
    norm {
        combine(CombineArgs) = entry::norm::combine, WIDE_BLOCK;
    }
    /// The decisions of a mixed-precision step.
    control {
        decide(DecideArgs) = entry::control::decide, WIDE_BLOCK;
        update_scaler(Ptr<Scaler>) = entry::control::update_scaler, ONE_WARP;
        update_scale(UpdateScaleArgs) = entry::control::update_scale, ONE_WARP;
    }
    /// What a rank adds to the sums over all ranks.
    ranks {
        contribute(ContributeArgs) = entry::ranks::contribute, LINEAR;
        tally(TallyArgs) = entry::ranks::tally, WIDE_BLOCK;
    }
    /// Scaling, unscaling and clipping.
    scale {
        apply(ScaleArgs) = entry::linear::scale::<f32>, LINEAR;
    }
    /// Scaling of `f64`.
    scale_f64 {
        apply(ScaleArgs) = entry::linear::scale::<f64>, LINEAR;
    }
    /// Scaling that also measures its input.
    scale_and_norm {
        apply(ScaleNormArgs) = entry::linear::scale_and_norm, LINEAR;
    }
    /// Weighted sums.
    axpby {
        apply(AxpbyArgs) = entry::linear::axpby, LINEAR;
    }
    /// Zeroing.
    zero {
        apply(ZeroArgs) = entry::linear::zero::<f32>, LINEAR;
        apply_f64(ZeroArgs) = entry::linear::zero::<f64>, LINEAR;
    }
}
