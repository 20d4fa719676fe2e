//! What a load leaves for the next step to do.
//!
//! A program may load its optimizer before its model. So the load itself cannot tell whether the
//! state belongs to the parameters, nor take the values that new master weights and averages start
//! from. The first step or replay after it does both, and is the only one that waits for the device.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use fusedstep_kernels::abi::Progress;
use fusedstep_kernels::rules::state::StateSpec;

use super::control::Control;
use super::copy::copy;
use super::format::Part;
use super::model::Model;
use super::registry::Param;
use super::state::Storage;
use super::weights;
use crate::distributed::Peers;
use crate::graph::BeforeReplay;
use crate::interop::WarnOnce;
use crate::memory::Array;
use crate::{Error, Result, Stream, TensorRef};

/// What is left to do for one parameter.
#[derive(Clone, Copy)]
pub struct Duty {
    pub expected: Expected,
    /// Whether its master weights start from its values.
    pub starts_master: bool,
    /// Whether its moving average does.
    pub starts_average: bool,
}

/// The values that a parameter's loaded state belongs to.
#[derive(Clone, Copy, PartialEq)]
pub enum Expected {
    Anything,
    /// Its master weights, rounded.
    RoundedMaster,
    /// Its state is compact, and the file gave this checksum of the values, or none.
    Checksum(Option<u32>),
}

/// What to do about full master weights that do not belong to their parameter. The run can go on
/// from them, since they are whole. It cannot from compact state, which is therefore always refused.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum OnMismatch {
    Warn,
    Refuse,
}

#[derive(Default)]
pub struct Resumption {
    shared: Arc<Shared>,
    /// Whether the next step may be refused on some ranks only, so that all must compare verdicts.
    /// Only collective calls change this, so it is the same on all ranks.
    ranks_must_agree: bool,
    pub settings_overridden: WarnOnce,
    pub params_unseen: WarnOnce,
}

/// What the optimizer shares with the graphs that hold its step.
#[derive(Default)]
struct Shared {
    pending: Mutex<Option<Pending>>,
    other_weights: WarnOnce,
}

struct Pending {
    duties: Vec<Duty>,
    masters: OnMismatch,
    names: Vec<String>,
    storage: Storage,
    progress: Array<Progress>,
    /// The steps that had been applied when the load ended.
    applied: u64,
}

impl Duty {
    fn reads_param(&self) -> bool {
        let has_check = !matches!(self.expected, Expected::Anything | Expected::Checksum(None));
        has_check || self.starts_master || self.starts_average
    }

    fn refuses_mismatch(&self, masters: OnMismatch) -> bool {
        match self.expected {
            Expected::Anything => false,
            Expected::RoundedMaster => masters == OnMismatch::Refuse,
            Expected::Checksum(checksum) => checksum.is_some(),
        }
    }
}

impl Resumption {
    /// Takes the duties of a load that has just ended, in place of any earlier ones.
    pub fn begin(
        &mut self,
        stream: &Stream,
        (model, control): (&Model, &Control),
        duties: Vec<Duty>,
        masters: OnMismatch,
    ) -> Result<()> {
        self.ranks_must_agree = duties.iter().any(|duty| duty.refuses_mismatch(masters));
        *self.shared.lock() = Some(Pending {
            duties,
            masters,
            names: model.registry.names.clone(),
            storage: model.storage.clone(),
            progress: control.progress.clone(),
            applied: applied_steps(stream, &control.progress)?,
        });
        Ok(())
    }

    /// Takes a `model` that has gained parameters. If a load awaits its first step, they may not
    /// have been restored yet either, so that step starts their copies again too.
    pub fn extend(&mut self, model: &Model) {
        if let Some(pending) = &mut *self.shared.lock() {
            let fresh =
                Duty { expected: Expected::Anything, starts_master: true, starts_average: true };
            pending.duties.resize(model.registry.params.len(), fresh);
            (pending.names, pending.storage) =
                (model.registry.names.clone(), model.storage.clone());
        }
    }

    /// Does any duties before an eager step. If it fails, they remain and nothing has changed.
    ///
    /// # Safety
    /// The parameters are live at their registered addresses.
    pub unsafe fn before_step(
        &mut self,
        stream: &Stream,
        params: &[Param],
        peers: Option<&Peers>,
    ) -> Result<()> {
        let peers = peers.filter(|_| self.ranks_must_agree);
        // SAFETY: the caller's condition.
        unsafe { self.shared.finish(stream, params, peers) }?;
        self.ranks_must_agree = false;
        Ok(())
    }

    /// Has a [`Graph`](crate::Graph) that `stream` is capturing do the duties of any load, earlier
    /// or later, before it replays.
    ///
    /// # Safety
    /// `stream` has captured a step on these parameters, so they are live whenever it is replayed.
    pub unsafe fn guard_replays(&self, stream: &Stream, params: &[Param]) {
        if stream.retains() {
            let (shared, params) = (self.shared.clone(), params.to_vec());
            // SAFETY: the caller's condition.
            let hook = move |stream: &Stream| unsafe { shared.finish(stream, &params, None) };
            stream.retain(&Arc::new(BeforeReplay(Box::new(hook))));
        }
    }

    /// Ends the duties because the caller has said that `params` are right. A remainder that
    /// belongs to other values is dropped.
    pub fn accept(&self, stream: &Stream, params: &[TensorRef<'_>]) -> Result<()> {
        let mut slot = self.shared.current(stream)?;
        let Some(pending) = &*slot else { return Ok(()) };
        let mismatched = pending.mismatched(stream, params)?;
        if let Some(&first) = mismatched.first() {
            self.shared.other_weights.warn(format_args!(
                "the loaded state was saved with other values of {} parameter(s), such as `{}`, so \
                 their master weights start again from the values now. If you did not mean to change \
                 them, restore the model and then load the optimizer again",
                mismatched.len(),
                pending.names[first],
            ));
        }
        for index in mismatched {
            pending.storage.clear(stream, index, Part::Remainder)?;
        }
        pending.follow(stream, |index| params.get(index).copied())?;
        *slot = None;
        Ok(())
    }

    /// Starts new master weights and averages from the parameters that `param` gives, for a call
    /// that reads them before the first step. That step starts them again.
    pub fn follow<'t>(
        &self,
        stream: &Stream,
        param: impl Fn(usize) -> Option<TensorRef<'t>>,
    ) -> Result<()> {
        self.shared
            .current(stream)?
            .as_ref()
            .map_or(Ok(()), |pending| pending.follow(stream, param))
    }

    /// The file's checksum, if any, for each parameter with compact state that awaits its check.
    pub fn loaded_checksums(&self, stream: &Stream) -> Result<HashMap<usize, Option<u32>>> {
        let pending = self.shared.current(stream)?;
        let duties = pending.iter().flat_map(|pending| pending.duties.iter().enumerate());
        let checksums = duties.filter_map(|(index, duty)| match duty.expected {
            Expected::Checksum(checksum) => Some((index, checksum)),
            _ => None,
        });
        Ok(checksums.collect())
    }

    /// Warns that loaded master weights will replace the values of these parameters, if any.
    pub fn warn_of_overwriting(&self, params: &[&str]) {
        self.shared.warn_of_overwriting(params);
    }
}

impl Shared {
    fn lock(&self) -> MutexGuard<'_, Option<Pending>> {
        self.pending.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The duties, unless steps have been taken unseen, as another library's graph takes them.
    fn current(&self, stream: &Stream) -> Result<MutexGuard<'_, Option<Pending>>> {
        let mut slot = self.lock();
        if let Some(pending) = &*slot
            && applied_steps(stream, &pending.progress)? != pending.applied
        {
            *slot = None;
        }
        Ok(slot)
    }

    /// Checks the parameters, has any `peers` agree, and starts the new master weights and averages.
    ///
    /// # Safety
    /// The parameters are live at these addresses.
    unsafe fn finish(
        &self,
        stream: &Stream,
        params: &[Param],
        peers: Option<&Peers>,
    ) -> Result<()> {
        let has_work = {
            let mut slot = self.lock();
            slot.take_if(|pending| !pending.duties.iter().any(Duty::reads_param));
            slot.is_some()
        };
        if !has_work && peers.is_none() {
            return Ok(());
        }
        // SAFETY: the caller's condition.
        let params: Vec<_> = params.iter().map(|param| unsafe { param.tensor(stream) }).collect();
        let checked = self.current(stream).and_then(|slot| {
            slot.as_ref().map_or(Ok(()), |pending| self.check(stream, pending, &params))?;
            Ok(slot)
        });
        let mut slot = match peers {
            Some(peers) => peers.agree(stream, "step", checked.map(|slot| (slot, vec![])))?,
            None => checked?,
        };
        if let Some(pending) = &*slot {
            pending.follow(stream, |index| params.get(index).copied())?;
        }
        *slot = None;
        Ok(())
    }

    fn check(&self, stream: &Stream, pending: &Pending, params: &[TensorRef<'_>]) -> Result<()> {
        let mismatched = pending.mismatched(stream, params)?;
        let is_refused = |&&index: &&usize| pending.duties[index].refuses_mismatch(pending.masters);
        if let Some(&index) = mismatched.iter().find(is_refused) {
            let (param, count) = (pending.names[index].clone(), mismatched.len());
            return Err(Error::StateForOtherWeights { param, count });
        }
        let names: Vec<_> = mismatched.iter().map(|&index| pending.names[index].as_str()).collect();
        self.warn_of_overwriting(&names);
        Ok(())
    }

    fn warn_of_overwriting(&self, params: &[&str]) {
        if let Some(first) = params.first() {
            self.other_weights.warn(format_args!(
                "the loaded master weights were saved with other values of {} parameter(s), such as \
                 `{first}`, and replace them. Restore the model from the same step as the optimizer; \
                 `load_with` makes this an error",
                params.len(),
            ));
        }
    }
}

impl Pending {
    /// The positions of the parameters whose values are not those expected. Master weights that
    /// are on another rank are left to that rank.
    fn mismatched(&self, stream: &Stream, params: &[TensorRef<'_>]) -> Result<Vec<usize>> {
        let mut mismatched = Vec::new();
        for (index, (duty, &param)) in self.duties.iter().zip(params).enumerate() {
            let master = self.storage.floats(index, StateSpec::MASTER_WEIGHTS);
            let fits = match (duty.expected, master.filter(|master| !master.is_empty())) {
                (Expected::Checksum(Some(saved)), _) => weights::checksum(stream, param)? == saved,
                (Expected::RoundedMaster, Some(master)) => {
                    let read = |elements| master.slice(elements)?.to_vec(stream);
                    weights::are_rounded_from(stream, param, read)?
                }
                _ => true,
            };
            mismatched.extend((!fits).then_some(index));
        }
        Ok(mismatched)
    }

    fn follow<'t>(
        &self,
        stream: &Stream,
        param: impl Fn(usize) -> Option<TensorRef<'t>>,
    ) -> Result<()> {
        let mut pairs = Vec::new();
        for (index, duty) in self.duties.iter().enumerate() {
            let master = duty.starts_master.then_some(StateSpec::MASTER_WEIGHTS);
            let average = duty.starts_average.then_some(StateSpec::MOVING_AVERAGE);
            for state in master.into_iter().chain(average) {
                let copy = self.storage.floats(index, state).filter(|copy| !copy.is_empty());
                pairs.extend(param(index).zip(copy.map(TensorRef::from)));
            }
        }
        if pairs.is_empty() { Ok(()) } else { copy(stream, pairs.into_iter()) }
    }
}

/// Waits for `stream`, and returns the number of steps that have been applied.
fn applied_steps(stream: &Stream, progress: &Array<Progress>) -> Result<u64> {
    // SAFETY: a `Progress` is all numbers, so any bits are valid.
    Ok(unsafe { progress.read(stream) }?[0].applied)
}
