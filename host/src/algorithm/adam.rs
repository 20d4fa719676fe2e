//! Adam, AdamW and AMSGrad.

use fusedstep_kernels::abi::PrepareArgs;
use fusedstep_kernels::kernel::Kernel;
use fusedstep_kernels::list;
use fusedstep_kernels::rules::adam::{AdamSettings, AdamStep};
use fusedstep_kernels::rules::state::StateSpec;
use fusedstep_kernels::rules::{Group, Prepare};
use serde::{Deserialize, Serialize};

use super::common::{self, WeightDecay};
use super::definition::{Definition, Facts, Stateless};
use super::elementwise::{EveryFormat, FullPass, Twins};
use super::passes::{Launch, Members, Passes, Pipeline};
use crate::settings::{self, settings};
use crate::{Result, Stream};

settings! {
    /// Adam ([Kingma and Ba](https://arxiv.org/abs/1412.6980)), with AdamW's decoupled decay
    /// ([Loshchilov and Hutter](https://arxiv.org/abs/1711.05101)) and AMSGrad
    /// ([Reddi, Kale and Kumar](https://arxiv.org/abs/1904.09237)) as options.
    ///
    /// ```text
    /// m ← β₁·m + (1 − β₁)·g        m̂ = m / (1 − β₁ᵗ)
    /// v ← β₂·v + (1 − β₂)·g²       v̂ = v / (1 − β₂ᵗ)
    /// p ← p − lr·m̂ / (√v̂ + ε)
    /// ```
    ///
    /// ```
    /// use fusedstep::{Adam, WeightDecay};
    ///
    /// let settings = Adam::adamw(3e-4).betas((0.9, 0.95)).weight_decay(WeightDecay::Decoupled(0.1));
    /// assert_eq!(settings.epsilon, 1e-8);
    /// ```
    #[derive(Serialize, Deserialize)]
    #[serde(deny_unknown_fields)]
    pub struct Adam {
        /// The learning rate.
        lr: f64,
        /// β₁ and β₂, by default 0.9 and 0.999.
        betas: (f64, f64),
        /// ε, by default 10⁻⁸.
        epsilon: f64,
        /// The kind and rate of weight decay.
        weight_decay: WeightDecay,
        /// Whether to divide by `1 − βᵗ`. On by default.
        bias_correction: bool,
        /// Whether `v̂` uses the largest `v` so far, kept in
        /// [`State::MaxSecondMoment`](crate::State::MaxSecondMoment).
        amsgrad: bool,
        /// Whether to negate the gradient.
        maximize: bool,
    }
}

impl Adam {
    /// `torch.optim.Adam`'s defaults: no weight decay.
    pub fn new(lr: f64) -> Self {
        Self {
            lr,
            betas: (0.9, 0.999),
            epsilon: 1e-8,
            weight_decay: WeightDecay::L2(0.0),
            bias_correction: true,
            amsgrad: false,
            maximize: false,
        }
    }

    /// `torch.optim.AdamW`'s defaults: decoupled decay of 0.01.
    pub fn adamw(lr: f64) -> Self {
        Self::new(lr).weight_decay(WeightDecay::Decoupled(0.01))
    }
}

const KERNELS: EveryFormat<AdamStep<f32>> = EveryFormat {
    full: Twins { plain: &list::adam::update, averaged: &list::adam_averaged::update },
    remainder: Twins {
        plain: &list::adam_remainder::update,
        averaged: &list::adam_averaged::remainder,
    },
    bf16_moments: Twins {
        plain: &list::adam_bf16_moments::update,
        averaged: &list::adam_averaged::bf16_moments,
    },
    eight_bit: Twins {
        plain: &list::adam_eight_bit::update,
        averaged: &list::adam_averaged::eight_bit,
    },
};

impl Definition for Adam {
    type Rule = AdamStep<f32>;
    const FACTS: Facts = Facts { has_compact_state: true, ..Facts::new("Adam") };
    const PREPARE: &'static Kernel<PrepareArgs<Self::Rule>> = &list::adam::prepare;

    fn passes(stream: &Stream, members: &Members<'_, Self>) -> Result<Box<dyn Passes<Self::Rule>>> {
        KERNELS.passes(stream, members)
    }

    fn to_group(&self) -> Result<Group<AdamSettings>> {
        let (beta1, beta2) = settings::betas(self.betas)?;
        let rule = AdamSettings {
            beta1,
            beta2,
            epsilon: settings::positive("epsilon", self.epsilon)?,
            bias_correction: self.bias_correction,
            grad_averaging: true,
            amsgrad: self.amsgrad,
        };
        common::group(self.lr, self.weight_decay, self.maximize, rule)
    }

    fn learning_rate(&self) -> f64 {
        self.lr
    }

    fn with_lr(self, lr: f64) -> Self {
        self.lr(lr)
    }

    fn used_states(&self) -> &'static [StateSpec] {
        if self.amsgrad { Self::Rule::STATES } else { &Self::Rule::STATES[..2] }
    }

    fn check_change(&self, new: &Self, _is_fresh: bool) -> Result<()> {
        common::unchanged("`amsgrad`", self.amsgrad, new.amsgrad)
    }
}

impl Stateless for Adam {
    const PASSES: &'static dyn Passes<Self::Rule> = &FullPass(KERNELS.full.plain);
    const F64: Option<&'static dyn Launch<AdamSettings>> = Some(&Pipeline {
        prepare: &list::adam_f64::prepare,
        passes: &FullPass(&list::adam_f64::update),
    });
}
