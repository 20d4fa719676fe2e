//! SGD with momentum.

use fusedstep_kernels::list;
use fusedstep_kernels::rules::Group;
use fusedstep_kernels::rules::sgd::SgdSettings;
use serde::{Deserialize, Serialize};

use super::pipeline::{CompactKernels, Kernels, Passes};
use super::{Definition, State, WeightDecay};
use crate::Result;
use crate::settings::{self, settings};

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
        /// μ. At 0, the default, there is no [`State::Momentum`].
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

impl Definition for Sgd {
    type Rule = SgdSettings;
    const NAME: &'static str = "SGD";
    const KERNELS: Kernels<SgdSettings> =
        Kernels { prepare: &list::sgd::prepare, passes: Passes::One(&list::sgd::update) };
    const COMPACT_KERNELS: Option<CompactKernels> = Some([
        &list::sgd_remainder::update,
        &list::sgd_bf16_moments::update,
        &list::sgd_eight_bit::update,
    ]);
    const STATES: &'static [State] = &[State::Momentum];

    fn to_group(&self) -> Result<Group<SgdSettings>> {
        let Self { momentum, dampening, nesterov, .. } = *self;
        settings::non_negative("momentum", momentum)?;
        settings::require(
            "dampening",
            dampening,
            (0.0..=1.0).contains(&dampening),
            "a number from 0 to 1",
        )?;
        super::group(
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

    fn used_states(&self) -> &'static [State] {
        if self.momentum == 0.0 { &[] } else { Self::STATES }
    }
}
