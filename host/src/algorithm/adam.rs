//! Adam, AdamW and AMSGrad.

use fusedstep_kernels::list;
use fusedstep_kernels::rules::Group;
use fusedstep_kernels::rules::adam::AdamSettings;
use serde::{Deserialize, Serialize};

use super::pipeline::{CompactKernels, Kernels, Passes};
use super::{Definition, State, WeightDecay};
use crate::Result;
use crate::settings::{self, settings};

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
        /// Whether `v̂` uses the largest `v` so far, kept in [`State::MaxSecondMoment`].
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

impl Definition for Adam {
    type Rule = AdamSettings;
    const NAME: &'static str = "Adam";
    const KERNELS: Kernels<AdamSettings> =
        Kernels { prepare: &list::adam::prepare, passes: Passes::One(&list::adam::update) };
    const F64_KERNELS: Option<Kernels<AdamSettings>> = Some(Kernels {
        prepare: &list::adam_f64::prepare,
        passes: Passes::One(&list::adam_f64::update),
    });
    const COMPACT_KERNELS: Option<CompactKernels> = Some([
        &list::adam_remainder::update,
        &list::adam_bf16_moments::update,
        &list::adam_eight_bit::update,
    ]);
    const STATES: &'static [State] =
        &[State::FirstMoment, State::SecondMoment, State::MaxSecondMoment];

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
        super::group(self.lr, self.weight_decay, self.maximize, rule)
    }

    fn learning_rate(&self) -> f64 {
        self.lr
    }

    fn with_lr(self, lr: f64) -> Self {
        self.lr(lr)
    }

    fn used_states(&self) -> &'static [State] {
        if self.amsgrad { Self::STATES } else { &Self::STATES[..2] }
    }
}
