//! Arguments of an optimizer update: one kernel prepares each tensor's step, another applies it.

use super::{Chunk, Clip, Column, Flag, Ptr, Scalar};
use crate::rules::{Group, MAX_STATES};

/// Room for one tensor's prepared step. Only the rule's kernels know its type.
#[derive(Clone, Copy, Debug)]
#[repr(C, align(16))]
pub struct StepSlot([u8; 112]);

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
        /// Each tensor's index in `groups`.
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

/// Launched with a thread for each tensor.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
#[allow(missing_docs)]
pub struct PrepareArgs<Settings> {
    pub tensors: u32,
    /// A tensor without a gradient is left out.
    pub grad: Column,
    /// For each tensor, the ranks that had a gradient. One that none had is left out too.
    pub votes: Option<Ptr<f32>>,
    pub groups: Groups<Settings>,
    pub count: StepCount,
    /// Replaces every group's learning rate.
    pub lr: Option<Ptr<f32>>,
    /// One value a tensor, which replaces its group's rate of weight decay.
    pub decay_rates: Option<Ptr<f32>>,
    /// When raised, every tensor is left out.
    pub skip: Flag,
    pub inv_scale: Scalar,
    /// If its norm is not finite, every tensor is left out.
    pub clip: Clip,
    pub tensor_norms: TensorNorms,
    /// Receives one step for each tensor.
    pub steps: Ptr<StepSlot>,
}

/// An update's tensors.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
#[allow(missing_docs)]
pub struct UpdateArgs {
    pub chunks: Ptr<Chunk>,
    /// What the `prepare` kernel of the same rule wrote.
    pub steps: Ptr<StepSlot>,
    pub grad: Column,
    /// The master weights where there are any, or else the parameter.
    pub weight: Column,
    /// Receives the new weights too: the parameter, where it has master weights.
    pub copy: Column,
    /// The rule's state, stored in the type that the rule computes in.
    pub state: [Column; MAX_STATES],
    /// Raised when `prepare` met a norm that was not finite.
    pub overflow: Flag,
}

/// An update of `bf16` parameters whose state is [`Compact`](crate::rules::compact::Compact).
///
/// `copy` is the parameter and `weight` its remainder. `state` has the moments' codes and, if they
/// are 8-bit, in its last column a `bf16` floor for each moment of each block. All but the parameter
/// are aligned to 16 bytes, have room for whole blocks, and have no use for their `Format`.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct CompactArgs {
    /// The tensors.
    pub update: UpdateArgs,
    /// Each tensor's key to its random bits.
    pub keys: Ptr<u32>,
    /// Each tensor's step number.
    pub counters: Ptr<u64>,
}

/// LAMB's two passes, between which the norms are combined.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct LambArgs {
    /// The tensors.
    pub update: UpdateArgs,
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
