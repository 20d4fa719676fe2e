//! Adagrad.

use fusedstep_kernels::list;
use fusedstep_kernels::rules::Group;
use fusedstep_kernels::rules::adagrad::AdagradSettings;
use serde::{Deserialize, Serialize};

use super::pipeline::{Kernels, Passes};
use super::{Definition, State, WeightDecay};
use crate::Result;
use crate::settings::{self, settings};

settings! {
    /// Adagrad ([Duchi, Hazan and Singer](https://jmlr.org/papers/v12/duchi11a.html)).
    ///
    /// ```text
    /// h ← h + g²
    /// p ← p − lr·g / (√h + ε)
    /// ```
    #[derive(Serialize, Deserialize)]
    #[serde(deny_unknown_fields)]
    pub struct Adagrad {
        /// The learning rate.
        lr: f64,
        /// ε, by default 10⁻¹⁰.
        epsilon: f64,
        /// The kind and rate of weight decay, by default none.
        weight_decay: WeightDecay,
        /// Whether to negate the gradient.
        maximize: bool,
    }
}

impl Adagrad {
    /// Apex's and PyTorch's defaults.
    pub fn new(lr: f64) -> Self {
        Self { lr, epsilon: 1e-10, weight_decay: WeightDecay::L2(0.0), maximize: false }
    }
}

impl Definition for Adagrad {
    type Rule = AdagradSettings;
    const NAME: &'static str = "Adagrad";
    const KERNELS: Kernels<AdagradSettings> =
        Kernels { prepare: &list::adagrad::prepare, passes: Passes::One(&list::adagrad::update) };
    const F64_KERNELS: Option<Kernels<AdagradSettings>> = Some(Kernels {
        prepare: &list::adagrad_f64::prepare,
        passes: Passes::One(&list::adagrad_f64::update),
    });
    const STATES: &'static [State] = &[State::SumOfSquares];

    fn to_group(&self) -> Result<Group<AdagradSettings>> {
        let rule = AdagradSettings { epsilon: settings::positive("epsilon", self.epsilon)? };
        super::group(self.lr, self.weight_decay, self.maximize, rule)
    }

    fn learning_rate(&self) -> f64 {
        self.lr
    }

    fn with_lr(self, lr: f64) -> Self {
        self.lr(lr)
    }
}
