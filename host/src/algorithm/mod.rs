//! The optimizers' settings. Each serves both an `Optimizer` and the stateless `ops::Step`.

mod adagrad;
mod adam;
mod lamb;
mod novograd;
pub(crate) mod pipeline;
mod sgd;

use std::fmt::Debug;

use fusedstep_kernels::rules::norm::NormKind;
use fusedstep_kernels::rules::{Decay, Group};
use serde::{Deserialize, Serialize};

pub use self::adagrad::Adagrad;
pub use self::adam::Adam;
pub use self::lamb::Lamb;
pub use self::novograd::NovoGrad;
use self::pipeline::{CompactKernels, Kernels};
pub use self::sgd::Sgd;
use crate::{Result, settings};

/// An update rule with its settings: [`Adam`], [`Sgd`], [`Adagrad`], [`NovoGrad`] or [`Lamb`].
///
/// The trait is sealed, and what lies behind it is private:
///
/// ```compile_fail,E0624
/// fn slowed<A: fusedstep::Algorithm>(settings: A) -> A {
///     settings.with_lr(0.0)
/// }
/// ```
#[allow(private_bounds)]
pub trait Algorithm: Definition + Copy + Debug + PartialEq + Send + Sync + 'static {}

impl<A: Definition + Copy + Debug + PartialEq + Send + Sync + 'static> Algorithm for A {}

/// All that the shared machinery needs to know about an algorithm.
pub(crate) trait Definition: Serialize + for<'de> Deserialize<'de> {
    /// The kernel's form of the settings.
    type Rule: Copy + Send + Sync + 'static;

    /// What checkpoints and errors call it.
    const NAME: &'static str;
    const KERNELS: Kernels<Self::Rule>;
    const F64_KERNELS: Option<Kernels<Self::Rule>> = None;
    /// They follow the `prepare` of `KERNELS`.
    const COMPACT_KERNELS: Option<CompactKernels> = None;
    /// Every state tensor that it can have, in the rule's order.
    const STATES: &'static [State];
    /// The clipping limit of an `Optimizer` that is given none.
    const DEFAULT_MAX_NORM: Option<f64> = None;
    /// What clipping adds to the norm. This is `clip_grad_norm_`'s.
    const CLIP_EPSILON: f32 = crate::ops::CLIP_EPSILON;

    /// Checks the settings, and converts them for the kernel.
    fn to_group(&self) -> Result<Group<Self::Rule>>;

    /// Refuses what an `Optimizer` does not take, though a single update is defined for it.
    fn check_for_optimizer(&self) -> Result<()> {
        Ok(())
    }

    fn learning_rate(&self) -> f64;

    fn with_lr(self, lr: f64) -> Self;

    /// The start of `STATES` that these settings use.
    fn used_states(&self) -> &'static [State] {
        Self::STATES
    }

    /// The norm of each gradient that the rule keeps a running average of.
    fn tensor_norm(&self) -> Option<NormType> {
        None
    }

    /// For a call whose running norms are the caller's, even on step 1.
    fn keeping_running_norms(self) -> Self {
        self
    }
}

/// Weight decay, with its rate λ.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum WeightDecay {
    /// Adds `λ·p` to the gradient, so the optimizer's state sees it.
    L2(f64),
    /// Subtracts `lr·λ·p` from the parameter and leaves the state alone, as AdamW does.
    Decoupled(f64),
}

/// Which norm.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum NormType {
    /// `√Σx²`, summed in `f32`: it overflows at about 1.8·10¹⁹.
    L2,
    /// `max|x|`, or NaN if any element is.
    Max,
}

impl NormType {
    pub(crate) fn kind(self) -> NormKind {
        match self {
            Self::L2 => NormKind::L2,
            Self::Max => NormKind::Max,
        }
    }
}

/// Something that an optimizer keeps for each parameter.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum State {
    /// `m` of Adam, LAMB and NovoGrad.
    FirstMoment,
    /// `v` of Adam and LAMB.
    SecondMoment,
    /// The largest `v` so far, for AMSGrad.
    MaxSecondMoment,
    /// SGD's momentum buffer.
    Momentum,
    /// Adagrad's sum of squared gradients.
    SumOfSquares,
    /// NovoGrad's running norm: one number for the whole parameter.
    RunningNorm,
    /// The full-precision copy of a half-precision parameter.
    MasterWeights,
}

/// An array of these states, which compiles only if they are all that there are.
macro_rules! every_state {
    ($($state:ident),+) => {
        match State::FirstMoment {
            $(State::$state)|+ => [$(State::$state),+],
        }
    };
}

impl State {
    pub(crate) const ALL: [Self; 7] = every_state![
        FirstMoment,
        SecondMoment,
        MaxSecondMoment,
        Momentum,
        SumOfSquares,
        RunningNorm,
        MasterWeights
    ];

    /// Its name in checkpoints and errors, which is PyTorch's or Apex's where they have one.
    pub fn name(self) -> &'static str {
        match self {
            Self::FirstMoment => "exp_avg",
            Self::SecondMoment | Self::RunningNorm => "exp_avg_sq",
            Self::MaxSecondMoment => "max_exp_avg_sq",
            Self::Momentum => "momentum_buffer",
            Self::SumOfSquares => "sum",
            Self::MasterWeights => "master",
        }
    }
}

/// Checks the settings that every algorithm has, and joins them to its own.
fn group<Rule>(
    lr: f64,
    weight_decay: WeightDecay,
    maximize: bool,
    rule: Rule,
) -> Result<Group<Rule>> {
    let (WeightDecay::L2(rate) | WeightDecay::Decoupled(rate)) = weight_decay;
    let decay = Decay {
        rate: settings::non_negative("weight_decay", rate)?,
        decoupled: matches!(weight_decay, WeightDecay::Decoupled(_)),
    };
    Ok(Group { lr: settings::non_negative("lr", lr)?, decay, maximize, rule })
}
