//! The second half of a load, which writes what the first has checked.

use std::ops::Range;

use fusedstep_kernels::abi::Progress;

use super::check::{Checked, Request};
use super::contents::{Stored, key};
use crate::checkpoint::Reader;
use crate::optim::convert::Piece;
use crate::optim::format::Part;
use crate::optim::object::Optimizer;
use crate::optim::resumption::{Duty, Expected};
use crate::optim::state::rounding_keys;
use crate::optim::weights;
use crate::{DType, GroupSettings, Result, Stream, TensorRef, ViewMut};

impl<A: GroupSettings> Optimizer<A> {
    /// Returns what is left to do for each parameter once it has been restored too.
    pub(super) fn restore(
        &mut self,
        stream: &Stream,
        mut file: Checked,
        request: Request<'_>,
    ) -> Result<Vec<Duty>> {
        for (group, chosen) in file.matching.groups.iter().enumerate() {
            self.keep_states(stream, group, chosen.states)?;
        }
        for (index, &saved) in file.matching.saved.iter().enumerate() {
            let ours = self.stored(index);
            if saved.is_none_or(|saved| (saved.kept, saved.is_half) != (ours.kept, ours.is_half)) {
                self.clear_state(stream, index)?;
            }
        }
        let params = request.params.unwrap_or_default();
        for (index, saved) in file.matching.restored() {
            if self.needs_converting(index, saved) {
                self.convert(stream, (&file.reader, saved), index, params[index])?;
            }
        }
        // This copies what was not converted, and finds out if the file changed meanwhile.
        let has_average = file.record.average_decay.is_some();
        let contents = self.contents(&file.matching.saved, has_average, &file.counts);
        file.reader.restore(stream, &contents)?;

        let duties = (0..file.counts.len()).map(|index| self.duty(index, &file)).collect();
        self.restore_settings_and_counts(stream, file)?;
        Ok(duties)
    }

    fn restore_settings_and_counts(&mut self, stream: &Stream, file: Checked) -> Result<()> {
        let Checked { record, notes, matching, shared, counts, .. } = file;
        self.model.options.rounding_seed = shared.rounding_seed;
        let keys = rounding_keys(shared.rounding_seed, &self.model.registry.names);
        self.change(stream, |this| {
            this.control.set_knobs(shared.knobs)?;
            let mut groups = (0..).zip(matching.groups);
            groups.try_for_each(|(group, chosen)| this.stage_settings(group, chosen.settings))
        })?;
        let progress = Progress {
            applied: record.applied_steps,
            skipped: record.skipped_steps,
            skipped_in_a_row: notes.skipped_in_a_row,
            ..Progress::default()
        };
        // SAFETY: the queue is this device's and not capturing, and the values are ordinary memory.
        self.model.plan.in_sequence(stream, "loading", |queue| unsafe {
            self.model.storage.counters.write(queue, 0, &counts)?;
            self.model.storage.keys.write(queue, 0, &keys)?;
            self.control.progress.write(queue, 0, &[progress])
        })?;
        if let Some(scaler) = shared.scaler {
            self.control.scaler.restore(stream, scaler)?;
        }
        self.control.mailbox.reset(&progress, self.control.scaler.status(stream)?.scale);
        self.model.norm_mailbox.iter().for_each(|mailbox| mailbox.reset());
        Ok(())
    }

    /// Zeroes all the state of parameter number `index`, for a file that fills only some of it.
    fn clear_state(&self, stream: &Stream, index: usize) -> Result<()> {
        let (registry, averages) = (&self.model.registry, self.model.options.averages);
        let parts = registry.kept(index).parts(registry.params[index].dtype, averages);
        parts.into_iter().try_for_each(|part| self.model.storage.clear(stream, index, part))
    }

    /// Restores what changes form of one parameter's state, if that is kept on this rank.
    fn convert(
        &self,
        stream: &Stream,
        (reader, saved): (&Reader, Stored),
        index: usize,
        param: TensorRef<'_>,
    ) -> Result<()> {
        let (name, len) = (&self.model.registry.names[index], self.model.plan.lengths()[index]);
        let source = |part: Part, range| reader.bytes(&key(name, part.name()), range);
        let sink = |part, range: Range<usize>, bytes: &[u8]| {
            ViewMut::new(self.part(index, part)?.slice(range)?).copy_from(stream, bytes)
        };
        for elements in Piece::ranges(len) {
            let ours =
                Piece { states: saved.kept.moments(), ..self.piece(index, elements.clone()) };
            let theirs = Piece { format: saved.kept.format, ..ours.clone() };
            if theirs.format != ours.format {
                let moments =
                    (0..ours.states.len()).map(|which| theirs.read_moment(&source, which));
                ours.write_moments(&sink, &moments.collect::<Result<Vec<_>>>()?)?;
            }
            if !saved.is_half {
                continue;
            }
            let halves = weights::upper_halves(stream, param, elements.clone())?;
            let master = theirs.read_master(&source, &halves)?;
            let bytes = match param.dtype() {
                DType::F32 => Some(weights::encode(&master, DType::F32)),
                // An `f16` has room for some of the bits that were in a `bf16`'s remainder.
                dtype => ours
                    .write_master(&sink, &master)?
                    .or_else(|| (dtype == DType::F16).then(|| weights::encode(&master, dtype))),
            };
            if let Some(bytes) = bytes {
                ViewMut::new(weights::bytes(param, elements)?).copy_from(stream, &bytes)?;
            }
        }
        Ok(())
    }

    fn duty(&self, index: usize, file: &Checked) -> Duty {
        let (ours, saved) = (self.stored(index), file.matching.saved[index]);
        let is_compact = ours.kept.format.compact().is_some();
        let has_saved_weights = saved.is_some_and(|saved| saved.is_half);
        let expected = match saved {
            Some(saved) if is_compact && !self.needs_converting(index, saved) => {
                let name = &self.model.registry.names[index];
                Expected::Checksum(file.notes.param_checksums.get(name).copied())
            }
            _ if ours.is_half && !is_compact && has_saved_weights => Expected::RoundedMaster,
            _ => Expected::Anything,
        };
        let has_saved_average = saved.is_some() && file.record.average_decay.is_some();
        Duty {
            expected,
            starts_master: ours.is_half && !is_compact && !has_saved_weights,
            starts_average: self.model.options.averages && !has_saved_average,
        }
    }
}
