//! What an algorithm must say about itself.

use std::fmt::Debug;

use fusedstep_kernels::abi::PrepareArgs;
use fusedstep_kernels::kernel::Kernel;
use fusedstep_kernels::rules::norm::CLIP_EPSILON;
use fusedstep_kernels::rules::state::StateSpec;
use fusedstep_kernels::rules::{Group, Prepare};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::passes::{Launch, Members, Passes};
use crate::memory::Shape;
use crate::{Result, Stream};

/// An algorithm's own settings, as its kernels read them.
pub(crate) type KernelSettings<A> = <<A as Definition>::Rule as Prepare>::Settings;

/// What is true of an algorithm whatever its settings are.
#[derive(Clone, Copy)]
pub(crate) struct Facts {
    /// What checkpoints and errors call it.
    pub name: &'static str,
    /// Whether it has kernels for the compact state formats.
    pub has_compact_state: bool,
    /// Whether a state that its settings did not need at first can start from zeros in mid-run.
    pub state_may_start_late: bool,
    /// The clipping limit of an `Optimizer` that is given none.
    pub default_max_norm: Option<f64>,
    /// What clipping adds to the norm.
    pub clip_epsilon: f32,
}

impl Facts {
    /// The name that stands for the algorithm when groups have different ones.
    pub const MIXED: &str = "mixed";

    /// What most algorithms have.
    pub const fn new(name: &'static str) -> Self {
        Self {
            name,
            has_compact_state: false,
            state_may_start_late: false,
            default_max_norm: None,
            clip_epsilon: CLIP_EPSILON,
        }
    }
}

/// All that an `Optimizer` needs to know about an algorithm. `Self` is its public settings.
pub(crate) trait Definition:
    Clone + Debug + PartialEq + Serialize + DeserializeOwned + Send + Sync + 'static
{
    /// The coefficients of one step. This type declares the states, and ties the kernels together.
    type Rule: Prepare;

    const FACTS: Facts;

    /// The first kernel of an update. It counts the step, applies any skip and clipping, and forms
    /// each tensor's [`Self::Rule`].
    const PREPARE: &'static Kernel<PrepareArgs<Self::Rule>>;

    /// The launches that follow [`Self::PREPARE`], for these parameters. This is where an algorithm
    /// refuses a parameter whose shape it cannot take, allocates scratch and loads its kernels.
    fn passes(stream: &Stream, members: &Members<'_, Self>) -> Result<Box<dyn Passes<Self::Rule>>>;

    /// Checks the settings, and converts them for the kernel.
    fn to_group(&self) -> Result<Group<KernelSettings<Self>>>;

    fn learning_rate(&self) -> f64;

    fn with_lr(self, lr: f64) -> Self;

    /// Settings that own memory override this, so that a schedule does not allocate.
    fn set_lr(&mut self, lr: f64) {
        *self = self.clone().with_lr(lr);
    }

    /// The states that these settings need: the first few that the rule declares.
    fn used_states(&self) -> &'static [StateSpec] {
        Self::Rule::STATES
    }

    /// Refuses settings for which one update is defined, but a whole run is not.
    fn check_for_optimizer(&self) -> Result<()> {
        Ok(())
    }

    /// Refuses a change to `new` settings that would misread the state that these have built up.
    /// If `is_fresh`, no step has been taken, and the state is still zeros.
    fn check_change(&self, _new: &Self, _is_fresh: bool) -> Result<()> {
        Ok(())
    }

    /// The name of a setting that [`Self::passes`] builds in, and that `new` has another value of.
    fn fixed_difference(&self, _new: &Self) -> Option<&'static str> {
        None
    }

    /// What a checkpoint's `saved` settings mean for a group that has these. The parameters that are
    /// not in both, by `is_shared`, keep what these say about them.
    fn resuming(&self, saved: Self, _is_shared: &dyn Fn(&str) -> bool) -> Self {
        saved
    }

    /// The time that a parameter of `len` elements takes, in elements of an element-wise rule.
    /// Sharding shares this out evenly. It may depend only on settings that are fixed.
    fn work(&self, _name: &str, _shape: Shape, len: usize) -> usize {
        len
    }
}

/// An algorithm that can also run as an `ops::Step`, since it needs no shapes or scratch of its own.
pub(crate) trait Stateless: Definition + Copy {
    /// The launches that follow [`Definition::PREPARE`].
    const PASSES: &'static dyn Passes<Self::Rule>;

    /// The whole update for `f64` tensors, if it has one.
    const F64: Option<&'static dyn Launch<KernelSettings<Self>>> = None;

    /// The settings under which the caller's running norms count, even on step 1.
    fn keeping_running_norms(self) -> Self {
        self
    }
}
