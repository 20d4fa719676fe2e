//! SGD with momentum.

use fusedstep_kernels::abi::PrepareArgs;
use fusedstep_kernels::kernel::Kernel;
use fusedstep_kernels::list;
use fusedstep_kernels::rules::sgd::{SgdSettings, SgdStep};
use fusedstep_kernels::rules::state::StateSpec;
use fusedstep_kernels::rules::{Group, Prepare};
use serde::{Deserialize, Serialize};

use super::common::{self, WeightDecay};
use super::definition::{Definition, Facts, Stateless};
use super::elementwise::{EveryFormat, FullPass, Twins};
use super::passes::{Members, Passes};
use crate::settings::{self, settings};
use crate::{Result, Stream};

settings! {
    /// Stochastic gradient descent with momentum
    /// ([Sutskever et al.](https://proceedings.mlr.press/v28/sutskever13.html)), in PyTorch's form.
    ///
    /// ```text
    /// b ← g on a parameter's first step, then μ·b + (1 − τ)·g
    /// p ← p − lr·d        d = b;  with Nesterov momentum, g + μ·b;  if μ = 0, g
    /// ```
    #[derive(Serialize, Deserialize)]
    #[serde(deny_unknown_fields)]
    pub struct Sgd {
        /// The learning rate.
        lr: f64,
        /// μ, by default 0. There is no [`State::Momentum`](crate::State::Momentum) until it is
        /// first above 0.
        momentum: f64,
        /// τ, from 0, the default, to 1.
        dampening: f64,
        /// Whether to use Nesterov momentum, for which an `Optimizer` needs μ > 0 and τ = 0.
        nesterov: bool,
        /// The kind and rate of weight decay, by default none. `Decoupled` is Apex's
        /// `wd_after_momentum`.
        weight_decay: WeightDecay,
        /// Whether to negate the gradient.
        maximize: bool,
    }
}

impl Sgd {
    /// Plain gradient descent.
    pub fn new(lr: f64) -> Self {
        let weight_decay = WeightDecay::L2(0.0);
        Self { lr, momentum: 0.0, dampening: 0.0, nesterov: false, weight_decay, maximize: false }
    }
}

const KERNELS: EveryFormat<SgdStep> = EveryFormat {
    full: Twins { plain: &list::sgd::update, averaged: &list::sgd_averaged::update },
    remainder: Twins {
        plain: &list::sgd_remainder::update,
        averaged: &list::sgd_averaged::remainder,
    },
    bf16_moments: Twins {
        plain: &list::sgd_bf16_moments::update,
        averaged: &list::sgd_averaged::bf16_moments,
    },
    eight_bit: Twins {
        plain: &list::sgd_eight_bit::update,
        averaged: &list::sgd_averaged::eight_bit,
    },
};

impl Definition for Sgd {
    type Rule = SgdStep;
    const FACTS: Facts =
        Facts { has_compact_state: true, state_may_start_late: true, ..Facts::new("SGD") };
    const PREPARE: &'static Kernel<PrepareArgs<Self::Rule>> = &list::sgd::prepare;

    fn passes(stream: &Stream, members: &Members<'_, Self>) -> Result<Box<dyn Passes<Self::Rule>>> {
        KERNELS.passes(stream, members)
    }

    fn to_group(&self) -> Result<Group<SgdSettings>> {
        let Self { momentum, dampening, nesterov, .. } = *self;
        settings::non_negative("momentum", momentum)?;
        settings::require(
            "dampening",
            dampening,
            (0.0..=1.0).contains(&dampening),
            "a number from 0 to 1",
        )?;
        common::group(
            self.lr,
            self.weight_decay,
            self.maximize,
            SgdSettings { momentum, dampening, nesterov },
        )
    }

    fn check_for_optimizer(&self) -> Result<()> {
        let consistent = !self.nesterov || (self.momentum > 0.0 && self.dampening == 0.0);
        let expected = "false, or use momentum without dampening";
        settings::require("nesterov", self.nesterov, consistent, expected).map(drop)
    }

    fn learning_rate(&self) -> f64 {
        self.lr
    }

    fn with_lr(self, lr: f64) -> Self {
        self.lr(lr)
    }

    fn used_states(&self) -> &'static [StateSpec] {
        if self.momentum == 0.0 { &[] } else { SgdStep::STATES }
    }

    /// A buffer's first value must be `g`. One that starts from zeros in mid-run gets `(1 − τ)·g`,
    /// which is the same only without dampening.
    fn check_change(&self, new: &Self, _is_fresh: bool) -> Result<()> {
        let starts = self.momentum == 0.0 && new.momentum != 0.0;
        let expected = "0 for the first step with momentum, and raise it after that step";
        settings::require("dampening", new.dampening, !starts || new.dampening == 0.0, expected)?;
        Ok(())
    }
}

impl Stateless for Sgd {
    const PASSES: &'static dyn Passes<Self::Rule> = &FullPass(KERNELS.full.plain);
}
