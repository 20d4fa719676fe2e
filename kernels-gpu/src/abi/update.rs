//! Arguments of an optimizer's update: `prepare` forms each tensor's step, and later kernels apply
//! it. All of them are generic over the rule, so kernels of different rules cannot be paired.

use super::{Chunk, Clip, Column, Flag, Ptr, Scalar};
use crate::rules::lamb::LambStep;
use crate::rules::state::MAX_STATES;
use crate::rules::{Group, Prepare};

/// All that an update needs to know about one tensor.
#[derive(Clone, Copy, Debug)]
#[repr(C, align(16))]
pub struct TensorStep<Step: Prepare> {
    /// The rule's coefficients.
    pub rule: Step,
    /// `1/scale`, negated to maximise. It is not folded into `clip`: the product could underflow.
    pub unscale: Step::Real,
    /// The factor that clips the gradients.
    pub clip: Step::Real,
    /// False if the tensor is left untouched.
    pub active: bool,
    /// Whether a norm was not finite.
    pub overflow: bool,
}

impl<Step: Prepare> TensorStep<Step> {
    /// The gradient that the rule sees.
    #[inline(always)]
    pub fn gradient(&self, stored: Step::Real) -> Step::Real {
        stored * self.unscale * self.clip
    }
}

/// In [`Groups::Table`], the group of a tensor that another launch updates.
pub const NO_GROUP: u32 = u32::MAX;

/// Where each tensor's settings are.
#[derive(Clone, Copy, Debug)]
#[repr(C, u32)]
pub enum Groups<Settings> {
    /// The same for all, fixed at launch.
    One(Group<Settings>),
    /// Read when the kernel runs.
    Table {
        /// Each group's settings.
        groups: Ptr<Group<Settings>>,
        /// Each tensor's index in `groups`, or [`NO_GROUP`].
        group_of: Ptr<u32>,
    },
}

/// Where each tensor's step number is. It counts from 1.
#[derive(Clone, Copy, Debug)]
#[repr(C, u32)]
pub enum StepCount {
    /// The same for all, fixed at launch.
    Host(u64),
    /// The same for all, read when the kernel runs. Below 1, the update is skipped.
    Device(Ptr<i32>),
    /// For each tensor, the updates applied so far. Those that are updated advance.
    Counters(Ptr<u64>),
}

/// Norms for a rule that normalises each tensor's gradient. Each has one value a tensor.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct TensorNorms {
    /// The rule's running norms. Without them the other fields are not read.
    pub running: Option<Ptr<f32>>,
    /// Euclidean norms of the unscaled gradients, read for groups that use them.
    pub l2: Ptr<f32>,
    /// Max norms, likewise.
    pub max: Ptr<f32>,
}

impl TensorNorms {
    /// For a rule that needs none.
    pub fn none() -> Self {
        Self { running: None, l2: Ptr::new(0), max: Ptr::new(0) }
    }
}

/// What steers an update, whatever its rule.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Controls {
    /// For each tensor, how many ranks had a gradient. If none had, the tensor is left out.
    pub votes: Option<Ptr<f32>>,
    /// The step numbers.
    pub count: StepCount,
    /// Replaces every group's learning rate.
    pub lr: Option<Ptr<f32>>,
    /// Multiplies every group's learning rate.
    pub lr_multiplier: Option<Ptr<f64>>,
    /// One value a tensor, which replaces its group's rate of weight decay.
    pub decay_rates: Option<Ptr<f32>>,
    /// Multiplies each gradient.
    pub inv_scale: Scalar,
    /// If its norm is not finite, every tensor is left out.
    pub clip: Clip,
    /// Required by a rule that names a [`Prepare::tensor_norm`].
    pub tensor_norms: TensorNorms,
    /// When raised, every tensor is left out.
    pub skip: Flag,
    /// Raised by the kernels after `prepare` if a norm was not finite.
    pub overflow: Flag,
}

/// Launched with a thread for each tensor.
#[derive(Clone, Copy)]
#[repr(C)]
#[allow(missing_docs)]
pub struct PrepareArgs<Step: Prepare> {
    pub tensors: u32,
    /// A tensor without a gradient is left out.
    pub grad: Column,
    pub groups: Groups<Step::Settings>,
    pub controls: Controls,
    /// Receives one step for each tensor that has a group.
    pub steps: Ptr<TensorStep<Step>>,
}

/// An update's tensors.
#[derive(Clone, Copy)]
#[repr(C)]
#[allow(missing_docs)]
pub struct UpdateArgs<Step: Prepare> {
    pub chunks: Ptr<Chunk>,
    /// What `prepare` wrote.
    pub steps: Ptr<TensorStep<Step>>,
    pub grad: Column,
    /// The master weights where there are any, or else the parameter.
    pub weight: Column,
    /// Receives the new weights too: the parameter, where it has master weights.
    pub copy: Column,
    /// The rule's state, stored in the type that the rule computes in.
    pub state: [Column; MAX_STATES],
    /// Raised when `prepare` met a norm that was not finite.
    pub overflow: Flag,
    /// Read only by the kernels that keep a moving average.
    pub average: AverageArgs,
}

/// The exponential moving average of the weights.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct AverageArgs {
    /// The averages, in `f32`.
    pub values: Column,
    /// 1 minus the decay.
    pub rate: Ptr<f32>,
}

/// An update of `bf16` parameters whose state is [`Compact`](crate::rules::compact::Compact).
///
/// `copy` is the parameter, `weight` its remainder, and `state` has the moments' codes. All but the
/// parameter and its gradient are aligned to 16 bytes and have room for whole blocks, and their
/// `Format` is ignored.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct CompactArgs<Step: Prepare> {
    /// The tensors.
    pub update: UpdateArgs<Step>,
    /// For 8-bit moments, a `bf16` floor for each moment of each block.
    pub floors: Column,
    /// Each tensor's key to its random bits.
    pub keys: Ptr<u32>,
    /// Each tensor's step number.
    pub counters: Ptr<u64>,
}

/// LAMB's two passes, between which the norms are combined.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct LambArgs {
    /// The tensors.
    pub update: UpdateArgs<LambStep>,
    /// The first pass writes a sum of squared weights for each block.
    pub weight_squares: Ptr<f32>,
    /// Likewise for the direction.
    pub direction_squares: Ptr<f32>,
    /// The second pass reads a norm of the weights for each tensor.
    pub weight_norms: Ptr<f32>,
    /// Likewise for the direction.
    pub direction_norms: Ptr<f32>,
}

/// LAMB's last phase, from a stored direction.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
#[allow(missing_docs)]
pub struct LambStage2Args {
    pub chunks: Ptr<Chunk>,
    pub weight: Column,
    pub direction: Column,
    /// One for each tensor.
    pub weight_norms: Ptr<f32>,
    /// One for each tensor.
    pub direction_norms: Ptr<f32>,
    pub lr: Scalar,
    /// When raised, nothing is written.
    pub skip: Flag,
    /// Whether the trust ratio applies.
    pub adapt: bool,
}

/// Brings master weights up to date with parameters that the caller may have changed.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
#[allow(missing_docs)]
pub struct RefreshMastersArgs {
    pub chunks: Ptr<Chunk>,
    pub param: Column,
    /// In `f32`.
    pub master: Column,
}
