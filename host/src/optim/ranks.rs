//! An optimizer's part in a [distributed](crate::distributed) run.

use fusedstep_kernels::abi::Ptr;

use super::Optimizer;
use crate::distributed::{Exchange, Fingerprint, Mode, Peers};
use crate::ops::Norm;
use crate::plan::{Launcher, Slot};
use crate::{Algorithm, Buffer, Plan, Result, Stream, TensorRef};

pub struct Ranks {
    /// For the caller's tensors, whole. The optimizer's own plan is for the averaged gradients,
    /// and gives another rank's tensors no elements.
    pub plan: Plan,
    pub exchange: Exchange,
}

impl Ranks {
    pub fn new(
        stream: &Stream,
        (mode, peers): (Mode, &Peers),
        lengths: &[usize],
        names: &[String],
    ) -> Result<Self> {
        let mut plan = Plan::named(stream, "the optimizer", lengths.into(), names.into())?;
        let exchange = Exchange::new(stream, mode, lengths, peers.rank, peers.size)?;
        let mut call = plan.call(stream)?;
        call.each(0..lengths.len(), |call, tensor| {
            call.set(Slot::OUT, exchange.average(tensor));
            Ok(())
        })?;
        Ok(Self { plan, exchange })
    }
}

/// Sums the norm over all ranks, and returns where its square is.
pub type SumNorms<'a> = &'a dyn Fn(&Launcher<'_>) -> Result<Ptr<f32>>;

impl<A: Algorithm> Optimizer<A> {
    /// The one rank that keeps a parameter's state, unless all do.
    pub(super) fn owner(&self, param: usize) -> Option<usize> {
        self.ranks.as_ref().and_then(|ranks| ranks.exchange.shares.owner(param))
    }

    /// The rank that keeps a parameter's state, if this one does not.
    pub(super) fn other_owner(&self, param: usize) -> Option<usize> {
        self.owner(param).filter(|&owner| self.peers.as_ref().is_some_and(|p| p.rank != owner))
    }

    /// All that ranks must share for their steps to match.
    pub(super) fn fingerprints(
        &mut self,
        stream: &Stream,
        mode: Mode,
        params: &[TensorRef<'_>],
    ) -> Result<Vec<Fingerprint>> {
        let mut norms = Buffer::<f32>::zeroed(stream, params.len())?;
        if let Some(Ranks { plan, .. }) = &mut self.ranks {
            Norm::l2().per_tensor(&mut norms).run(stream, plan, params.iter().copied())?;
        }
        let groups: Vec<_> =
            self.groups.iter().map(|group| (&group.name, group.settings)).collect();
        let kinds: Vec<_> =
            self.params.iter().map(|param| (param.group, param.dtype, param.len)).collect();
        let format = (self.storage.format, self.rounding_seed);
        let scaling = (self.scaling, self.scaler.read(stream)?, self.max_norm);
        Ok(vec![
            Fingerprint::of("whether it shards", mode),
            Fingerprint::of("its algorithm, groups or settings", (groups, format)),
            Fingerprint::of("its loss scale or clipping", scaling),
            Fingerprint::of(
                "its parameters' names, order, lengths or types",
                (self.plan.names(), kinds),
            ),
            Fingerprint::of(
                "its parameters' values, which `distributed::copy_from_first` can share",
                norms.to_vec(stream)?,
            ),
        ])
    }

    /// [`Peers::agree`], if there are any.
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
