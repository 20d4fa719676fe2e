//! LAMB.

use fusedstep_kernels::abi::{LambArgs, NormJob, PrepareArgs, UpdateArgs};
use fusedstep_kernels::kernel::Kernel;
use fusedstep_kernels::list;
use fusedstep_kernels::rules::Group;
use fusedstep_kernels::rules::lamb::{LambSettings, LambStep};
use fusedstep_kernels::rules::norm::NormKind;
use serde::{Deserialize, Serialize};

use super::adam::Adam;
use super::common::{self, WeightDecay};
use super::definition::{Definition, Facts, Stateless};
use super::elementwise::Twins;
use super::passes::{Members, Passes};
use crate::plan::Launcher;
use crate::settings::settings;
use crate::{Result, Stream};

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

const UPDATE: Twins<LambArgs> =
    Twins { plain: &list::lamb::update, averaged: &list::lamb_averaged::update };

impl Definition for Lamb {
    type Rule = LambStep;
    const FACTS: Facts =
        Facts { default_max_norm: Some(1.0), clip_epsilon: 0.0, ..Facts::new("LAMB") };
    const PREPARE: &'static Kernel<PrepareArgs<Self::Rule>> = &list::lamb::prepare;

    fn passes(stream: &Stream, members: &Members<'_, Self>) -> Result<Box<dyn Passes<Self::Rule>>> {
        stream.device().backend().load(&list::norm::combine.entry)?;
        stream.device().backend().load(&list::lamb::moments.entry)?;
        Ok(Box::new(TwoPasses { update: UPDATE.load(stream, members)? }))
    }

    fn to_group(&self) -> Result<Group<LambSettings>> {
        let adam = Adam::new(self.lr).betas(self.betas).epsilon(self.epsilon);
        let mut adam = adam.bias_correction(self.bias_correction).to_group()?.rule;
        adam.grad_averaging = self.grad_averaging;
        let rule = LambSettings { adam, always_adapt: self.always_adapt };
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
        common::unchanged("`grad_averaging`", self.grad_averaging, new.grad_averaging)
    }
}

impl Stateless for Lamb {
    const PASSES: &'static dyn Passes<Self::Rule> = &TwoPasses { update: UPDATE.plain };
}

/// One pass updates the moments and sums the squares of `p` and `u`. Once those sums have been
/// combined into each tensor's norms, a second pass moves the weights.
struct TwoPasses {
    update: &'static Kernel<LambArgs>,
}

impl Passes<LambStep> for TwoPasses {
    unsafe fn launch(&self, launcher: &Launcher<'_>, update: UpdateArgs<LambStep>) -> Result<()> {
        let args = with_scratch(launcher, update);
        let job = |partials, norms| NormJob {
            kind: NormKind::L2,
            partials,
            total: None,
            per_tensor: Some(norms),
        };
        let weights = job(args.weight_squares, args.weight_norms);
        let directions = job(args.direction_squares, args.direction_norms);
        let per_chunk = list::lamb::moments.entry.bounds.blocks_per_chunk;
        // SAFETY: the caller's conditions, and each launch reads scratch that the one before wrote.
        unsafe {
            launcher.over_chunks(&list::lamb::moments, args)?;
            launcher.combine(weights, Some(directions), per_chunk, update.overflow)?;
            launcher.over_chunks(self.update, args)
        }
    }
}

/// The first pass alone. It leaves the weights as they are, and stores `u` in the `COPY` column.
pub struct StoredDirection;

impl Passes<LambStep> for StoredDirection {
    unsafe fn launch(&self, launcher: &Launcher<'_>, update: UpdateArgs<LambStep>) -> Result<()> {
        // SAFETY: the caller's conditions.
        unsafe { launcher.over_chunks(&list::lamb_stages::first, with_scratch(launcher, update)) }
    }
}

fn with_scratch(launcher: &Launcher<'_>, update: UpdateArgs<LambStep>) -> LambArgs {
    let [weight_squares, direction_squares] = launcher.partials();
    let [weight_norms, direction_norms] = launcher.norms();
    LambArgs { update, weight_squares, direction_squares, weight_norms, direction_norms }
}
