//! LAMB.

use fusedstep_kernels::list;
use fusedstep_kernels::rules::Group;
use fusedstep_kernels::rules::lamb::LambSettings;
use serde::{Deserialize, Serialize};

use super::pipeline::{Kernels, Passes};
use super::{Definition, State, WeightDecay};
use crate::Result;
use crate::settings::settings;

settings! {
    /// LAMB ([You et al.](https://arxiv.org/abs/1904.00962)): Adam's direction, rescaled for each
    /// parameter by a trust ratio that is not clamped.
    ///
    /// ```text
    /// m ← β₁·m + β₃·g              m̂ = m / (1 − β₁ᵗ)
    /// v ← β₂·v + (1 − β₂)·g²       v̂ = v / (1 − β₂ᵗ)
    /// u = m̂ / (√v̂ + ε) + λ·p       r = ‖p‖ / ‖u‖, or 1 if either is 0
    /// p ← p − lr·r·u
    /// ```
    ///
    /// As in Apex, an `Optimizer` clips LAMB's gradients to a global norm of 1 unless
    /// [told otherwise](crate::OptimizerBuilder::clip_global_norm), and adds no 10⁻⁶ to the norm.
    #[derive(Serialize, Deserialize)]
    #[serde(deny_unknown_fields)]
    pub struct Lamb {
        /// The learning rate.
        lr: f64,
        /// β₁ and β₂, by default 0.9 and 0.999.
        betas: (f64, f64),
        /// ε, by default 10⁻⁶.
        epsilon: f64,
        /// The kind and rate of weight decay, by default `Decoupled(0.01)`.
        weight_decay: WeightDecay,
        /// Whether to divide by `1 − βᵗ`. On by default.
        bias_correction: bool,
        /// Whether β₃ is `1 − β₁`, the default, rather than 1.
        grad_averaging: bool,
        /// Whether `r` applies even when λ is 0. This is Apex's `use_nvlamb`.
        always_adapt: bool,
        /// Whether to negate the gradient.
        maximize: bool,
    }
}

impl Lamb {
    /// Apex's defaults.
    pub fn new(lr: f64) -> Self {
        Self {
            lr,
            betas: (0.9, 0.999),
            epsilon: 1e-6,
            weight_decay: WeightDecay::Decoupled(0.01),
            bias_correction: true,
            grad_averaging: true,
            always_adapt: false,
            maximize: false,
        }
    }
}

impl Definition for Lamb {
    type Rule = LambSettings;
    const NAME: &'static str = "LAMB";
    const KERNELS: Kernels<LambSettings> =
        Kernels { prepare: &list::lamb::prepare, passes: Passes::Lamb };
    const STATES: &'static [State] = &[State::FirstMoment, State::SecondMoment];
    const DEFAULT_MAX_NORM: Option<f64> = Some(1.0);
    const CLIP_EPSILON: f32 = 0.0;

    fn to_group(&self) -> Result<Group<LambSettings>> {
        let adam = super::Adam::new(self.lr).betas(self.betas).epsilon(self.epsilon);
        let mut adam = adam.bias_correction(self.bias_correction).to_group()?.rule;
        adam.grad_averaging = self.grad_averaging;
        let rule = LambSettings { adam, always_adapt: self.always_adapt };
        super::group(self.lr, self.weight_decay, self.maximize, rule)
    }

    fn learning_rate(&self) -> f64 {
        self.lr
    }

    fn with_lr(self, lr: f64) -> Self {
        self.lr(lr)
    }
}
