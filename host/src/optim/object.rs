//! The optimizer's fields.

use std::fmt;
use std::marker::PhantomData;

use super::control::Control;
use super::format::StateFormat;
use super::graphs::Graphs;
use super::model::Model;
use super::resumption::Resumption;
use crate::distributed::Peers;
use crate::interop::WarnOnce;
use crate::memory::Arena;
use crate::{Error, GroupSettings, Result};

/// An optimizer with everything that mixed-precision training needs. `A` is one
/// [`Algorithm`](crate::Algorithm) for all groups, or [`AnyAlgorithm`](crate::AnyAlgorithm).
///
/// It owns the moments, the `f32` master weights of half-precision parameters, a step count for
/// each parameter and the loss scale. You own the parameters and gradients, and pass them to each
/// [`step`](Self::step). See the [crate's example](crate).
pub struct Optimizer<A: GroupSettings> {
    /// Dropped first. After a panic, that abandons the collectives that freeing would wait for.
    pub(super) peers: Option<Peers>,
    pub(super) model: Model,
    pub(super) control: Control,
    pub(super) graphs: Graphs,
    /// The format of a group that names none.
    pub(super) default_format: StateFormat,
    pub(super) latest: Latest,
    pub(super) resumption: Resumption,
    /// While the parameters hold their moving averages, the values that they had before.
    pub(super) stashed_params: Option<Arena>,
    pub(super) remainders_cleared: WarnOnce,
    pub(super) settings: PhantomData<A>,
}

/// The last call that wrote the state.
#[derive(Clone, Copy, PartialEq)]
pub enum Latest {
    Build,
    Step,
    Load,
    /// A load that failed part way, so the state is a mixture.
    PartialLoad,
}

impl<A: GroupSettings> Optimizer<A> {
    /// Fails unless the state is whole and the parameters hold the weights that it belongs to.
    pub(super) fn require_ready(&self) -> Result<()> {
        self.require_live_weights()?;
        if self.latest == Latest::PartialLoad { Err(Error::PartlyLoaded) } else { Ok(()) }
    }

    /// Fails while the parameters hold their moving averages.
    pub(super) fn require_live_weights(&self) -> Result<()> {
        if self.stashed_params.is_some() { Err(Error::AverageSwappedIn) } else { Ok(()) }
    }
}

impl<A: GroupSettings> fmt::Debug for Optimizer<A> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let registry = &self.model.registry;
        let groups: Vec<_> = registry.groups.iter().map(|g| (&g.name, &g.settings)).collect();
        f.debug_struct("Optimizer")
            .field("params", &registry.params.len())
            .field("groups", &groups)
            .field("max_norm", &self.control.knobs().max_norm)
            .finish_non_exhaustive()
    }
}
