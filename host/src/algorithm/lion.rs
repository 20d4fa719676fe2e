//! Lion.

use fusedstep_kernels::abi::PrepareArgs;
use fusedstep_kernels::kernel::Kernel;
use fusedstep_kernels::list;
use fusedstep_kernels::rules::Group;
use fusedstep_kernels::rules::lion::{LionSettings, LionStep};
use serde::{Deserialize, Serialize};

use super::common::{self, WeightDecay};
use super::definition::{Definition, Facts, Stateless};
use super::elementwise::{EveryFormat, FullPass, Twins};
use super::passes::{Members, Passes};
use crate::settings::{self, settings};
use crate::{Result, Stream};

settings! {
    /// Lion ([Chen et al.](https://arxiv.org/abs/2302.06675)). It keeps one moment where Adam keeps
    /// two, and moves every element by the same amount.
    ///
    /// ```text
    /// p ← p − lr·sign(β₁·m + (1 − β₁)·g)        sign(0) = 0
    /// m ← β₂·m + (1 − β₂)·g
    /// ```
    ///
    /// Its steps are larger than AdamW's at the same rate. The paper advises a rate 3 to 10 times
    /// smaller, with decoupled decay that many times larger.
    ///
    /// ```
    /// use fusedstep::{Lion, WeightDecay};
    ///
    /// let settings = Lion::new(1e-4).weight_decay(WeightDecay::Decoupled(0.3));
    /// assert_eq!(settings.betas, (0.9, 0.99));
    /// ```
    #[derive(Serialize, Deserialize)]
    #[serde(deny_unknown_fields)]
    pub struct Lion {
        /// The learning rate.
        lr: f64,
        /// β₁ and β₂, by default 0.9 and 0.99.
        betas: (f64, f64),
        /// The kind and rate of weight decay, by default none. The paper's is `Decoupled`.
        weight_decay: WeightDecay,
        /// Whether to negate the gradient.
        maximize: bool,
    }
}

impl Lion {
    /// The paper's defaults.
    pub fn new(lr: f64) -> Self {
        Self { lr, betas: (0.9, 0.99), weight_decay: WeightDecay::Decoupled(0.0), maximize: false }
    }
}

const KERNELS: EveryFormat<LionStep> = EveryFormat {
    full: Twins { plain: &list::lion::update, averaged: &list::lion_averaged::update },
    remainder: Twins {
        plain: &list::lion_remainder::update,
        averaged: &list::lion_averaged::remainder,
    },
    bf16_moments: Twins {
        plain: &list::lion_bf16_moments::update,
        averaged: &list::lion_averaged::bf16_moments,
    },
    eight_bit: Twins {
        plain: &list::lion_eight_bit::update,
        averaged: &list::lion_averaged::eight_bit,
    },
};

impl Definition for Lion {
    type Rule = LionStep;
    const FACTS: Facts = Facts { has_compact_state: true, ..Facts::new("Lion") };
    const PREPARE: &'static Kernel<PrepareArgs<Self::Rule>> = &list::lion::prepare;

    fn passes(stream: &Stream, members: &Members<'_, Self>) -> Result<Box<dyn Passes<Self::Rule>>> {
        KERNELS.passes(stream, members)
    }

    fn to_group(&self) -> Result<Group<LionSettings>> {
        let (beta1, beta2) = settings::betas(self.betas)?;
        common::group(self.lr, self.weight_decay, self.maximize, LionSettings { beta1, beta2 })
    }

    fn learning_rate(&self) -> f64 {
        self.lr
    }

    fn with_lr(self, lr: f64) -> Self {
        self.lr(lr)
    }
}

impl Stateless for Lion {
    const PASSES: &'static dyn Passes<LionStep> = &FullPass(KERNELS.full.plain);
}
