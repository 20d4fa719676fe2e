//! The one list of kernels: GPU entry points, emulator dispatch and typed launches come from it.

use crate::abi::*;
use crate::entry::{self, tuning::*};
use crate::kernel::kernels;
use crate::rules::{adagrad::*, adam::*, lamb::*, novograd::*, sgd::*};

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
    /// Adam, AdamW and AMSGrad.
    adam {
        prepare(PrepareArgs<AdamSettings>) = entry::prepare::prepare::<AdamStep<f32>>, PER_TENSOR;
        update(UpdateArgs) = entry::update::update::<AdamStep<f32>>, UPDATE;
    }
    /// Adam in `f64`.
    adam_f64 {
        prepare(PrepareArgs<AdamSettings>) = entry::prepare::prepare::<AdamStep<f64>>, PER_TENSOR;
        update(UpdateArgs) = entry::update::update::<AdamStep<f64>>, UPDATE_F64;
    }
    /// SGD with momentum.
    sgd {
        prepare(PrepareArgs<SgdSettings>) = entry::prepare::prepare::<SgdStep>, PER_TENSOR;
        update(UpdateArgs) = entry::update::update::<SgdStep>, UPDATE;
    }
    /// Adagrad.
    adagrad {
        prepare(PrepareArgs<AdagradSettings>) = entry::prepare::prepare::<AdagradStep<f32>>, PER_TENSOR;
        update(UpdateArgs) = entry::update::update::<AdagradStep<f32>>, UPDATE;
    }
    /// Adagrad in `f64`.
    adagrad_f64 {
        prepare(PrepareArgs<AdagradSettings>) = entry::prepare::prepare::<AdagradStep<f64>>, PER_TENSOR;
        update(UpdateArgs) = entry::update::update::<AdagradStep<f64>>, UPDATE_F64;
    }
    /// NovoGrad.
    novograd {
        prepare(PrepareArgs<NovoGradSettings>) = entry::prepare::prepare::<NovoGradStep>, PER_TENSOR;
        update(UpdateArgs) = entry::update::update::<NovoGradStep>, UPDATE;
    }
    /// LAMB.
    lamb {
        prepare(PrepareArgs<LambSettings>) = entry::prepare::prepare::<LambStep>, PER_TENSOR;
        moments(LambArgs) = entry::lamb::moments::<false>, LAMB_MOMENTS;
        update(LambArgs) = entry::lamb::update, UPDATE;
    }
    /// LAMB in two calls, with a stored direction.
    lamb_stages {
        first(LambArgs) = entry::lamb::moments::<true>, LAMB_STAGE1;
        second(LambStage2Args) = entry::lamb::stage2, LINEAR;
    }
}
