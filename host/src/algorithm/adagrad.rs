//! Adagrad.

use fusedstep_kernels::abi::{PrepareArgs, UpdateArgs};
use fusedstep_kernels::kernel::Kernel;
use fusedstep_kernels::list;
use fusedstep_kernels::rules::Group;
use fusedstep_kernels::rules::adagrad::{AdagradSettings, AdagradStep};
use serde::{Deserialize, Serialize};

use super::common::{self, WeightDecay};
use super::definition::{Definition, Facts, Stateless};
use super::elementwise::{FullPass, Twins};
use super::passes::{Launch, Members, Passes, Pipeline};
use crate::settings::{self, settings};
use crate::{Result, Stream};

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

const KERNELS: Twins<UpdateArgs<AdagradStep<f32>>> =
    Twins { plain: &list::adagrad::update, averaged: &list::adagrad_averaged::update };

impl Definition for Adagrad {
    type Rule = AdagradStep<f32>;
    const FACTS: Facts = Facts::new("Adagrad");
    const PREPARE: &'static Kernel<PrepareArgs<Self::Rule>> = &list::adagrad::prepare;

    fn passes(stream: &Stream, members: &Members<'_, Self>) -> Result<Box<dyn Passes<Self::Rule>>> {
        KERNELS.passes(stream, members)
    }

    fn to_group(&self) -> Result<Group<AdagradSettings>> {
        let rule = AdagradSettings { epsilon: settings::positive("epsilon", self.epsilon)? };
        common::group(self.lr, self.weight_decay, self.maximize, rule)
    }

    fn learning_rate(&self) -> f64 {
        self.lr
    }

    fn with_lr(self, lr: f64) -> Self {
        self.lr(lr)
    }
}

impl Stateless for Adagrad {
    const PASSES: &'static dyn Passes<Self::Rule> = &FullPass(KERNELS.plain);
    const F64: Option<&'static dyn Launch<AdagradSettings>> = Some(&Pipeline {
        prepare: &list::adagrad_f64::prepare,
        passes: &FullPass(&list::adagrad_f64::update),
    });
}
