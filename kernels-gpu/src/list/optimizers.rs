//! The optimizers' kernels.

use crate::abi::*;
use crate::entry::{self, tuning::*};
use crate::kernel::kernels;
use crate::rules::{adagrad::*, adam::*, lamb::*, novograd::*, sgd::*};

kernels! {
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
    /// Adam with a remainder for master weights.
    adam_remainder {
        update(CompactArgs) = entry::compact::remainder::<AdamStep<f32>>, UPDATE;
    }
    /// Adam with a remainder and `bf16` moments.
    adam_bf16_moments {
        update(CompactArgs) = entry::compact::bf16_moments::<AdamStep<f32>>, BF16_MOMENTS;
    }
    /// Adam with 8-bit state.
    adam_eight_bit {
        update(CompactArgs) = entry::compact::eight_bit::<AdamStep<f32>>, EIGHT_BIT;
    }
    /// SGD with momentum.
    sgd {
        prepare(PrepareArgs<SgdSettings>) = entry::prepare::prepare::<SgdStep>, PER_TENSOR;
        update(UpdateArgs) = entry::update::update::<SgdStep>, UPDATE;
    }
    /// SGD with a remainder for master weights.
    sgd_remainder {
        update(CompactArgs) = entry::compact::remainder::<SgdStep>, UPDATE;
    }
    /// SGD with a remainder and `bf16` moments.
    sgd_bf16_moments {
        update(CompactArgs) = entry::compact::bf16_moments::<SgdStep>, BF16_MOMENTS;
    }
    /// SGD with 8-bit state.
    sgd_eight_bit {
        update(CompactArgs) = entry::compact::eight_bit::<SgdStep>, EIGHT_BIT;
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
