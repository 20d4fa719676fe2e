//! The optimizers' kernels.
//!
//! A kernel that keeps a moving average of the weights is in a module of its own, so that the
//! driver compiles it only for an optimizer that has one.

use crate::abi::*;
use crate::entry::compact::{bf16_moments, eight_bit, remainder};
use crate::entry::{self, tuning::*};
use crate::kernel::kernels;
use crate::rules::{adagrad::*, adam::*, lamb::*, lion::*, novograd::*, sgd::*};

kernels! {
    /// Adam, AdamW and AMSGrad.
    adam {
        prepare(PrepareArgs<AdamStep<f32>>) = entry::prepare::prepare, PER_TENSOR;
        update(UpdateArgs<AdamStep<f32>>) = entry::update::update::<_, false>, UPDATE;
    }
    /// Adam in `f64`.
    adam_f64 {
        prepare(PrepareArgs<AdamStep<f64>>) = entry::prepare::prepare, PER_TENSOR;
        update(UpdateArgs<AdamStep<f64>>) = entry::update::update::<_, false>, UPDATE_F64;
    }
    /// Adam with a remainder for master weights.
    adam_remainder {
        update(CompactArgs<AdamStep<f32>>) = remainder::<_, false>, UPDATE;
    }
    /// Adam with a remainder and `bf16` moments.
    adam_bf16_moments {
        update(CompactArgs<AdamStep<f32>>) = bf16_moments::<_, false>, BF16_MOMENTS;
    }
    /// Adam with 8-bit state.
    adam_eight_bit {
        update(CompactArgs<AdamStep<f32>>) = eight_bit::<_, false>, EIGHT_BIT;
    }
    /// Adam with a moving average, in every format.
    adam_averaged {
        update(UpdateArgs<AdamStep<f32>>) = entry::update::update::<_, true>, AVERAGED_UPDATE;
        remainder(CompactArgs<AdamStep<f32>>) = entry::compact::remainder::<_, true>, AVERAGED_UPDATE;
        bf16_moments(CompactArgs<AdamStep<f32>>) = entry::compact::bf16_moments::<_, true>, AVERAGED_BF16_MOMENTS;
        eight_bit(CompactArgs<AdamStep<f32>>) = entry::compact::eight_bit::<_, true>, AVERAGED_EIGHT_BIT;
    }
    /// SGD with momentum.
    sgd {
        prepare(PrepareArgs<SgdStep>) = entry::prepare::prepare, PER_TENSOR;
        update(UpdateArgs<SgdStep>) = entry::update::update::<_, false>, UPDATE;
    }
    /// SGD with a remainder for master weights.
    sgd_remainder {
        update(CompactArgs<SgdStep>) = remainder::<_, false>, SGD_REMAINDER;
    }
    /// SGD with a remainder and `bf16` moments.
    sgd_bf16_moments {
        update(CompactArgs<SgdStep>) = bf16_moments::<_, false>, BF16_MOMENTS;
    }
    /// SGD with 8-bit state.
    sgd_eight_bit {
        update(CompactArgs<SgdStep>) = eight_bit::<_, false>, EIGHT_BIT;
    }
    /// SGD with a moving average, in every format.
    sgd_averaged {
        update(UpdateArgs<SgdStep>) = entry::update::update::<_, true>, AVERAGED_UPDATE;
        remainder(CompactArgs<SgdStep>) = entry::compact::remainder::<_, true>, AVERAGED_UPDATE;
        bf16_moments(CompactArgs<SgdStep>) = entry::compact::bf16_moments::<_, true>, AVERAGED_BF16_MOMENTS;
        eight_bit(CompactArgs<SgdStep>) = entry::compact::eight_bit::<_, true>, AVERAGED_EIGHT_BIT;
    }
    /// Lion.
    lion {
        prepare(PrepareArgs<LionStep>) = entry::prepare::prepare, PER_TENSOR;
        update(UpdateArgs<LionStep>) = entry::update::update::<_, false>, UPDATE;
    }
    /// Lion with a remainder for master weights.
    lion_remainder {
        update(CompactArgs<LionStep>) = remainder::<_, false>, UPDATE;
    }
    /// Lion with a remainder and `bf16` moments.
    lion_bf16_moments {
        update(CompactArgs<LionStep>) = bf16_moments::<_, false>, BF16_MOMENTS;
    }
    /// Lion with 8-bit state.
    lion_eight_bit {
        update(CompactArgs<LionStep>) = eight_bit::<_, false>, EIGHT_BIT;
    }
    /// Lion with a moving average, in every format.
    lion_averaged {
        update(UpdateArgs<LionStep>) = entry::update::update::<_, true>, AVERAGED_UPDATE;
        remainder(CompactArgs<LionStep>) = entry::compact::remainder::<_, true>, AVERAGED_UPDATE;
        bf16_moments(CompactArgs<LionStep>) = entry::compact::bf16_moments::<_, true>, AVERAGED_BF16_MOMENTS;
        eight_bit(CompactArgs<LionStep>) = entry::compact::eight_bit::<_, true>, AVERAGED_EIGHT_BIT;
    }
    /// Adagrad.
    adagrad {
        prepare(PrepareArgs<AdagradStep<f32>>) = entry::prepare::prepare, PER_TENSOR;
        update(UpdateArgs<AdagradStep<f32>>) = entry::update::update::<_, false>, UPDATE;
    }
    /// Adagrad in `f64`.
    adagrad_f64 {
        prepare(PrepareArgs<AdagradStep<f64>>) = entry::prepare::prepare, PER_TENSOR;
        update(UpdateArgs<AdagradStep<f64>>) = entry::update::update::<_, false>, UPDATE_F64;
    }
    /// Adagrad with a moving average.
    adagrad_averaged {
        update(UpdateArgs<AdagradStep<f32>>) = entry::update::update::<_, true>, AVERAGED_UPDATE;
    }
    /// NovoGrad.
    novograd {
        prepare(PrepareArgs<NovoGradStep>) = entry::prepare::prepare, PER_TENSOR;
        update(UpdateArgs<NovoGradStep>) = entry::update::update::<_, false>, UPDATE;
    }
    /// NovoGrad with a moving average.
    novograd_averaged {
        update(UpdateArgs<NovoGradStep>) = entry::update::update::<_, true>, AVERAGED_UPDATE;
    }
    /// LAMB.
    lamb {
        prepare(PrepareArgs<LambStep>) = entry::prepare::prepare, PER_TENSOR;
        moments(LambArgs) = entry::lamb::moments::<false>, LAMB_MOMENTS;
        update(LambArgs) = entry::lamb::update::<false>, UPDATE;
    }
    /// LAMB with a moving average.
    lamb_averaged {
        update(LambArgs) = entry::lamb::update::<true>, AVERAGED_UPDATE;
    }
    /// LAMB in two calls, with a stored direction.
    lamb_stages {
        first(LambArgs) = entry::lamb::moments::<true>, LAMB_STAGE1;
        second(LambStage2Args) = entry::lamb::stage2, LINEAR;
    }
    /// Master weights, after the parameters have changed.
    masters {
        refresh(RefreshMastersArgs) = entry::update::refresh_masters, LINEAR;
    }
    /// Each gradient's norm, for the host.
    watch {
        post(WatchArgs) = entry::control::watch, PER_TENSOR;
    }
}
