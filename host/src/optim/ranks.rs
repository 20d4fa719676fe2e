//! An optimizer's part in a [distributed](crate::distributed) run.

use super::control::Control;
use super::model::{Model, Options};
use super::object::Optimizer;
use crate::distributed::Fingerprint;
use crate::{GroupSettings, Result, Stream, TensorRef};

impl<A: GroupSettings> Optimizer<A> {
    /// The one rank that keeps a parameter's state, unless all do.
    pub(super) fn owner(&self, param: usize) -> Option<usize> {
        self.model.ranks.as_ref().and_then(|ranks| ranks.exchange.shares.owner(param))
    }

    /// The rank that keeps a parameter's state, if this one does not.
    pub(super) fn other_owner(&self, param: usize) -> Option<usize> {
        self.owner(param).filter(|&owner| self.peers.as_ref().is_some_and(|p| p.rank != owner))
    }

    /// Copies each sharded parameter from its owner to the other ranks, and waits for that.
    /// `params` have been checked, and are borrowed for writing.
    pub(super) fn share_params(&self, stream: &Stream, params: &[TensorRef<'_>]) -> Result<()> {
        if let (Some(ranks), Some(peers)) = (&self.model.ranks, &self.peers) {
            let bytes = |index: usize| params[index].region.as_bytes();
            ranks.exchange.gather_params(&*peers.communicator, stream, bytes)?;
        }
        stream.synchronize()
    }

    /// [`Peers::agree`](crate::distributed::Peers::agree), if there are other ranks.
    pub(super) fn agree<T>(
        &self,
        stream: &Stream,
        call: &'static str,
        outcome: Result<(T, Vec<Fingerprint>)>,
    ) -> Result<T> {
        match &self.peers {
            Some(peers) => peers.agree(stream, call, outcome),
            None => outcome.map(|(value, _)| value),
        }
    }
}

/// All that ranks must share for their steps to match. `new_params` are those being added.
pub fn fingerprints(
    stream: &Stream,
    model: &Model,
    control: &Control,
    new_params: &[TensorRef<'_>],
) -> Result<Vec<Fingerprint>> {
    let Model { registry, options, .. } = model;
    let groups: Vec<_> =
        registry.groups.iter().map(|group| (&group.name, &group.settings, group.kept)).collect();
    let kinds: Vec<_> =
        registry.params.iter().map(|p| (p.group, p.dtype, p.len, p.shape)).collect();
    let knobs = control.knobs();
    // The size of the scratch changes no result, and may suit each rank's memory.
    let options = Options { max_scratch_bytes: None, ..*options };
    let settings = (groups, options, knobs.lr_multiplier, knobs.average_decay);
    let scaling = (control.scaling, control.scaler.read(stream)?, knobs.max_norm);
    Ok(vec![
        Fingerprint::of("whether it shards", options.mode),
        Fingerprint::of("its algorithm, groups or settings", settings),
        Fingerprint::of("its loss scale or clipping", scaling),
        Fingerprint::of(
            "its parameters' names, order, lengths, shapes or types",
            (&registry.names, kinds),
        ),
        Fingerprint::of_bits(
            "its parameters' values, which `distributed::copy_from_first` can share",
            stream,
            new_params,
        )?,
    ])
}
