//! NovoGrad.

use fusedstep_kernels::abi::{PrepareArgs, UpdateArgs};
use fusedstep_kernels::kernel::Kernel;
use fusedstep_kernels::list;
use fusedstep_kernels::rules::Group;
use fusedstep_kernels::rules::novograd::{NovoGradSettings, NovoGradStep};
use serde::{Deserialize, Serialize};

use super::common::{self, NormType, WeightDecay};
use super::definition::{Definition, Facts, Stateless};
use super::elementwise::{FullPass, Twins};
use super::passes::{Members, Passes};
use crate::settings::{self, settings};
use crate::{Result, Stream};

settings! {
    /// NovoGrad ([Ginsburg et al.](https://arxiv.org/abs/1905.11286)), in Apex's form. Its second
    /// moment is one running norm `n` for each parameter.
    ///
    /// ```text
    /// n ← √(β₂·n² + (1 − β₂)·‖g‖²)       or  β₂·n + (1 − β₂)·max|g|
    /// D = n / √(1 − β₂ᵗ) + ε              m̂ = m / (1 − β₁ᵗ)
    ///
    /// L2 decay:         m ← β₁·m + β₃·(g/D + λ·p)      p ← p − lr·m̂
    /// decoupled decay:  m ← β₁·m + β₃·g                p ← p − lr·(m̂/D + λ·p)
    /// ```
    ///
    /// The paper's is L2 decay with no bias correction or averaging. Two of Apex's surprises are
    /// kept, since changing them would change training runs: `D` has the root for the max norm
    /// too, and `n` is corrected for bias even when it does not start from zero, so that by
    /// default the first `D` is about 31.6·‖g‖.
    #[derive(Serialize, Deserialize)]
    #[serde(deny_unknown_fields)]
    pub struct NovoGrad {
        /// The learning rate.
        lr: f64,
        /// β₁ and β₂, by default 0.9 and 0.999.
        betas: (f64, f64),
        /// ε, by default 10⁻⁸.
        epsilon: f64,
        /// The kind and rate of weight decay, by default `Decoupled(0.0)`. The kind matters even
        /// at a rate of 0.
        weight_decay: WeightDecay,
        /// Whether to divide by `1 − βᵗ`. On by default.
        bias_correction: bool,
        /// Whether β₃ is `1 − β₁`, the default, rather than 1.
        grad_averaging: bool,
        /// The norm that `n` follows, by default L2.
        norm_type: NormType,
        /// Whether an `Optimizer` starts `n` at 0, rather than at the first gradient's norm.
        init_zero: bool,
        /// Whether to negate the gradient.
        maximize: bool,
    }
}

impl NovoGrad {
    /// Apex's defaults.
    pub fn new(lr: f64) -> Self {
        Self {
            lr,
            betas: (0.9, 0.999),
            epsilon: 1e-8,
            weight_decay: WeightDecay::Decoupled(0.0),
            bias_correction: true,
            grad_averaging: true,
            norm_type: NormType::L2,
            init_zero: false,
            maximize: false,
        }
    }
}

const KERNELS: Twins<UpdateArgs<NovoGradStep>> =
    Twins { plain: &list::novograd::update, averaged: &list::novograd_averaged::update };

impl Definition for NovoGrad {
    type Rule = NovoGradStep;
    const FACTS: Facts = Facts::new("NovoGrad");
    const PREPARE: &'static Kernel<PrepareArgs<Self::Rule>> = &list::novograd::prepare;

    fn passes(stream: &Stream, members: &Members<'_, Self>) -> Result<Box<dyn Passes<Self::Rule>>> {
        KERNELS.passes(stream, members)
    }

    fn to_group(&self) -> Result<Group<NovoGradSettings>> {
        let (beta1, beta2) = settings::betas(self.betas)?;
        let rule = NovoGradSettings {
            beta1,
            beta2,
            epsilon: settings::positive("epsilon", self.epsilon)?,
            norm: self.norm_type.kind(),
            bias_correction: self.bias_correction,
            grad_averaging: self.grad_averaging,
            start_from_gradient: !self.init_zero,
        };
        common::group(self.lr, self.weight_decay, self.maximize, rule)
    }

    fn learning_rate(&self) -> f64 {
        self.lr
    }

    fn with_lr(self, lr: f64) -> Self {
        self.lr(lr)
    }

    fn check_change(&self, new: &Self, is_fresh: bool) -> Result<()> {
        if is_fresh {
            return Ok(());
        }
        // Under L2 decay `m` averages `g/D`, and under decoupled decay it averages `g`.
        let kind = |settings: &Self| match settings.weight_decay {
            WeightDecay::L2(_) => "L2",
            WeightDecay::Decoupled(_) => "Decoupled",
        };
        common::unchanged("the kind of `weight_decay`", kind(self), kind(new))?;
        common::unchanged("`norm_type`", self.norm_type, new.norm_type)?;
        common::unchanged("`grad_averaging`", self.grad_averaging, new.grad_averaging)
    }
}

impl Stateless for NovoGrad {
    const PASSES: &'static dyn Passes<Self::Rule> = &FullPass(KERNELS.plain);

    fn keeping_running_norms(self) -> Self {
        self.init_zero(true)
    }
}
