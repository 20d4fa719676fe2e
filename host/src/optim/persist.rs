//! What an optimizer's checkpoint holds. `docs/checkpoints.md` defines the format.

use std::collections::BTreeSet;
use std::ops::Range;
use std::path::Path;

use fusedstep_kernels::abi::{Progress, Scaler};
use serde::{Deserialize, Serialize};

use super::builder::device_max_norm;
use super::convert::Piece;
use super::format::Part;
use super::state::rounding_keys;
use super::step::check_unmoved;
use super::{Optimizer, Scaling, StateFormat};
use crate::checkpoint::{self, Contents, Item, Reader, ScalerRecord, Values};
use crate::distributed::Fingerprint;
use crate::{Algorithm, CheckpointProblem, Error, Result, Stream, TensorMut, TensorRef, ViewMut};

const FORMAT: &str = "fusedstep-optimizer";

#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Record<A> {
    algorithm: String,
    groups: Vec<GroupRecord<A>>,
    max_grad_norm: Option<f64>,
    applied_steps: u64,
    skipped_steps: u64,
    scaler: Option<ScalerRecord>,
    /// Absent for `Full`.
    #[serde(skip_serializing_if = "Option::is_none")]
    state_format: Option<StateFormat>,
    /// Absent for a format that does not round.
    #[serde(skip_serializing_if = "Option::is_none")]
    rounding_seed: Option<u64>,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct GroupRecord<A> {
    name: String,
    settings: A,
    params: BTreeSet<String>,
}

/// A file that suits the optimizer, and what has been read of it.
struct Checked<A> {
    reader: Reader,
    record: Record<A>,
    format: StateFormat,
    /// In the order of the optimizer's groups.
    settings: Vec<A>,
    max_norm: f32,
    scaler: Option<Scaler>,
    counts: Vec<u64>,
}

fn key(param: &str, state: &str) -> String {
    format!("state.{param}.{state}")
}

impl<A: Algorithm> Optimizer<A> {
    /// Saves the state, step counts, settings and loss scaler as a safetensors file, but not the
    /// parameters. Waits for `stream`.
    ///
    /// The file is replaced atomically: after a crash or a full disk, the old one is whole. The
    /// state passes through a few megabytes of host memory.
    ///
    /// With several ranks, all must call it. Rank 0 writes the file that one optimizer would, and
    /// the others' `path` is not used. Ranks whose settings, loss scales or step counts have drifted
    /// apart get [`Error::RanksDiffer`], and the old file stays.
    pub fn save(&mut self, stream: &Stream, path: impl AsRef<Path>) -> Result<()> {
        self.plan.in_sequence(stream, "saving", |queue| queue.synchronize())?;
        let ready = self.record(stream).and_then(|record| {
            let ready = (record, self.step_counts(stream)?);
            let print = Fingerprint::of("its settings, loss scale or step counts", &ready);
            Ok((ready, vec![print]))
        });
        let (record, counts) = self.agree(stream, "save", ready)?;

        let contents = self.contents(self.storage.format, &counts);
        let mut data = checkpoint::all_pieces(&contents).map(|(item, range)| {
            let mut bytes = item.read(stream, range)?;
            if let (Some(peers), Item::Values(Values { owner: Some(owner @ 1..), .. })) =
                (&self.peers, item)
            {
                peers.copy_from(stream, *owner, &mut bytes)?;
            }
            Ok(bytes)
        });
        let written = match self.peers.as_ref().map_or(0, |peers| peers.rank) {
            0 => checkpoint::save(path.as_ref(), FORMAT, &record, &contents, &mut data),
            _ => Ok(()),
        };
        // Shards are sent to their end even if the disk is full, or their ranks would wait for ever.
        let sharded = (0..self.params.len()).any(|param| self.owner(param).is_some());
        let sent = if sharded { data.try_for_each(|bytes| bytes.map(drop)) } else { Ok(()) };
        self.agree(stream, "save", written.and(sent).map(|()| ((), vec![])))
    }

    fn record(&self, stream: &Stream) -> Result<Record<A>> {
        if self.partly_loaded {
            return Err(Error::PartlyLoaded);
        }
        // SAFETY: a `Progress` is all numbers, so any bits are valid.
        let progress = unsafe { self.progress.read(stream) }?[0];
        let scaler = self.scaler.read(stream)?;
        let groups = self.groups.iter().enumerate().map(|(index, group)| GroupRecord {
            name: group.name.clone(),
            settings: group.settings,
            params: self.members(index),
        });
        let format = self.storage.format;
        Ok(Record {
            algorithm: A::NAME.into(),
            groups: groups.collect(),
            max_grad_norm: self.max_norm,
            applied_steps: progress.applied,
            skipped_steps: progress.skipped,
            scaler: (self.scaling != Scaling::None).then(|| ScalerRecord::of(&scaler)),
            state_format: format.compact().map(|_| format),
            rounding_seed: format.is_lossy().then_some(self.rounding_seed),
        })
    }

    /// Restores all that [`save`](Self::save) wrote, settings included. With the parameters
    /// restored too, the run continues bit for bit. Waits for `stream`.
    ///
    /// The optimizer must have the same groups of the same parameters, in any order. Graphs that
    /// were captured before stay valid. With several ranks, all must call it with the same file,
    /// whatever number of ranks saved that. For a file in another [`StateFormat`], use
    /// [`load_converting`](Self::load_converting).
    ///
    /// # Errors
    /// [`Error::Checkpoint`] for a damaged, foreign, newer or mismatched file. All of it is
    /// checked first, so the optimizer is then unchanged. Should the file fail only on the second
    /// reading, `step` and `save` return [`Error::PartlyLoaded`] until a load succeeds.
    pub fn load(&mut self, stream: &Stream, path: impl AsRef<Path>) -> Result<()> {
        self.load_from(stream, path.as_ref(), None)
    }

    /// Like [`load`](Self::load), but converts a file that has another [`StateFormat`], rounding
    /// to nearest. It takes every parameter, in order, **already restored** to its saved values.
    ///
    /// In a compact format a parameter is half of its master weight. So converting from one reads
    /// the parameters, and converting to one writes them.
    pub fn load_converting<'t>(
        &mut self,
        stream: &Stream,
        path: impl AsRef<Path>,
        params: impl IntoIterator<Item = impl Into<TensorMut<'t>>>,
    ) -> Result<()> {
        let params = params.into_iter().take(self.params.len() + 1);
        let params: Vec<_> = params.map(|param| param.into().0).collect();
        self.load_from(stream, path.as_ref(), Some(&params))
    }

    /// `params` are borrowed for writing.
    fn load_from(
        &mut self,
        stream: &Stream,
        path: &Path,
        params: Option<&[TensorRef<'_>]>,
    ) -> Result<()> {
        self.plan.in_sequence(stream, "loading", |queue| queue.synchronize())?;
        let checked = params.map_or(Ok(()), |params| self.check_params(stream, params));
        let checked = checked.and_then(|()| self.check_file(path, params.is_some())).map(|file| {
            let checksum = Fingerprint::of("the checkpoint that it loads", file.reader.checksum());
            (file, vec![checksum])
        });
        let file = self.agree(stream, "load", checked)?;
        let params = params.filter(|_| file.format != self.storage.format);
        self.partly_loaded = true;
        let restored = self.restore(stream, file, params);
        self.agree(stream, "load", restored.map(|()| ((), vec![])))?;
        if let (Some(params), Some(ranks), Some(peers)) = (params, &self.ranks, &self.peers) {
            let bytes = |index: usize| params[index].region.as_bytes();
            ranks.exchange.gather_params(&*peers.communicator, stream, bytes)?;
            stream.synchronize()?;
        }
        self.partly_loaded = false;
        Ok(())
    }

    fn check_params(&mut self, stream: &Stream, params: &[TensorRef<'_>]) -> Result<()> {
        let whole = self.ranks.as_mut().map_or(&mut self.plan, |ranks| &mut ranks.plan);
        let mut call = whole.call(stream)?;
        call.each(params, |call, &param| check_unmoved(call, &self.params, param))?;
        call.check_overlap()
    }

    fn check_file(&self, path: &Path, may_convert: bool) -> Result<Checked<A>> {
        let reader = Reader::open(path, FORMAT)?;
        let record = self.read_record(&reader)?;
        let settings = self.matching_settings(&reader, &record)?;
        let max_norm =
            device_max_norm(record.max_grad_norm).map_err(|error| reader.damaged(error))?;
        let scaler = record
            .scaler
            .map(|scaler| scaler.to_scaler())
            .transpose()
            .map_err(|error| reader.damaged(error))?;
        let (format, ours) = (record.state_format.unwrap_or_default(), self.storage.format);
        if format != ours && !may_convert {
            let what = format!("only `load_converting` turns its {format:?} state into {ours:?}");
            return Err(mismatch(&reader, what));
        }
        for (name, param) in self.plan.names().iter().zip(&self.params) {
            if format.check(name, param.dtype, &settings[param.group]).is_err() {
                return Err(mismatch(
                    &reader,
                    format!("its {format:?} state does not suit `{name}`"),
                ));
            }
        }
        reader.check(&self.contents(format, &vec![0; self.params.len()]))?;
        let counts = self.plan.names().iter().map(|name| reader.count(&key(name, "step")));
        let counts = counts.collect::<Result<Vec<_>>>()?;
        Ok(Checked { reader, record, format, settings, max_norm, scaler, counts })
    }

    /// `params` are given if the file needs converting.
    fn restore(
        &mut self,
        stream: &Stream,
        file: Checked<A>,
        params: Option<&[TensorRef<'_>]>,
    ) -> Result<()> {
        let Checked { mut reader, record, format, settings, max_norm, scaler, counts } = file;
        for (index, &param) in params.unwrap_or_default().iter().enumerate() {
            self.convert(stream, (&reader, format), index, param)?;
        }
        // After a conversion this copies nothing, but finds out if the file changed meanwhile.
        reader.restore(stream, &self.contents(format, &counts))?;
        self.rounding_seed = record.rounding_seed.unwrap_or(self.rounding_seed);
        let keys = rounding_keys(self.rounding_seed, self.plan.names());
        self.change_groups(stream, |index, _| settings[index])?;
        let (applied, skipped) = (record.applied_steps, record.skipped_steps);
        let progress = Progress { applied, skipped, max_norm, ..Progress::default() };
        // SAFETY: the queue is this device's and not capturing, and the values are ordinary memory.
        self.plan.in_sequence(stream, "loading", |queue| unsafe {
            self.storage.counters.write(queue, 0, &counts)?;
            self.storage.keys.write(queue, 0, &keys)?;
            self.progress.write(queue, 0, &[progress])
        })?;
        if let Some(scaler) = scaler {
            self.scaler.restore(stream, scaler)?;
        }
        self.mailbox.reset(applied, skipped, self.scaler.status(stream)?.scale);
        self.max_norm = record.max_grad_norm;
        Ok(())
    }

    /// Restores one parameter's state, if it is kept here, from a file in another format.
    fn convert(
        &self,
        stream: &Stream,
        (reader, format): (&Reader, StateFormat),
        index: usize,
        param: TensorRef<'_>,
    ) -> Result<()> {
        let (name, len) = (&self.plan.names()[index], self.plan.lengths()[index]);
        let source = |part: Part, range| reader.bytes(&key(name, part.name()), range);
        let sink = |part, range: Range<usize>, bytes: &[u8]| {
            ViewMut::new(self.part(index, part)?.slice(range)?).copy_from(stream, bytes)
        };
        for start in (0..len).step_by(Piece::LEN) {
            let end = len.min(start + Piece::LEN);
            let ours = self.piece(index, start..end);
            let saved = Piece { format, ..ours.clone() };
            let moments = (0..saved.states.len()).map(|which| saved.read_moment(&source, which));
            ours.write_moments(&sink, &moments.collect::<Result<Vec<_>>>()?)?;

            // One of the two formats is compact, so the parameter is `bf16`.
            let param = param.region.as_bytes().slice(2 * start..2 * end)?;
            let master = saved.read_master(&source, &param.to_vec(stream)?)?;
            if let Some(bytes) = ours.write_master(&sink, &master)? {
                ViewMut::new(param).copy_from(stream, &bytes)?;
            }
        }
        Ok(())
    }

    fn members(&self, group: usize) -> BTreeSet<String> {
        let params = self.params.iter().zip(self.plan.names());
        params.filter(|(param, _)| param.group == group).map(|(_, name)| name.clone()).collect()
    }

    /// The tensors of a file in `format`, with their memory if that is ours.
    fn contents(&self, format: StateFormat, counts: &[u64]) -> Contents<'_> {
        let mut contents = Contents::new();
        for (index, (name, &count)) in self.plan.names().iter().zip(counts).enumerate() {
            contents.insert(key(name, "step"), Item::Count(count));
            let param = self.params[index];
            let here = format == self.storage.format && self.other_owner(index).is_none();
            for part in format.parts(param.dtype, &self.groups[param.group].settings) {
                let values = Values {
                    dtype: format.dtype(part),
                    len: part.len(param.len),
                    bytes: self.storage.bytes(index, part).filter(|_| here),
                    owner: self.owner(index),
                };
                contents.insert(key(name, part.name()), Item::Values(values));
            }
        }
        contents
    }

    fn read_record(&self, reader: &Reader) -> Result<Record<A>> {
        // Another algorithm's settings would not parse, so look at its name first.
        let Record::<serde::de::IgnoredAny> { algorithm, .. } = reader.record()?;
        if algorithm != A::NAME {
            return Err(mismatch(reader, format!("it is for {algorithm}, not {}", A::NAME)));
        }
        reader.record()
    }

    /// The saved settings of each of our groups, if the record describes this optimizer.
    fn matching_settings(&self, reader: &Reader, record: &Record<A>) -> Result<Vec<A>> {
        let refuse = |what: String| Err(mismatch(reader, what));
        match (&record.scaler, self.scaling) {
            (Some(_), Scaling::None) => {
                return refuse("it has a loss scale, and the optimizer has none".into());
            }
            (None, Scaling::Own | Scaling::Shared) => {
                return refuse("it has no loss scale, and the optimizer has one".into());
            }
            _ => {}
        }
        let names = record.groups.iter().map(|saved| &saved.name);
        crate::settings::unique("group", names).map_err(|error| reader.damaged(error))?;
        if let Some(extra) =
            record.groups.iter().find(|saved| self.group_index(&saved.name).is_err())
        {
            return refuse(format!("it has a group `{}` that the optimizer lacks", extra.name));
        }
        let mut settings = Vec::new();
        for (index, group) in self.groups.iter().enumerate() {
            let Some(saved) = record.groups.iter().find(|saved| saved.name == group.name) else {
                return refuse(format!("it lacks the group `{}`", group.name));
            };
            if let Some(param) = saved.params.symmetric_difference(&self.members(index)).next() {
                return refuse(format!(
                    "only one of it and the optimizer has `{param}` in group `{}`",
                    group.name
                ));
            }
            super::to_row(&group.name, &saved.settings).map_err(|error| reader.damaged(error))?;
            // The settings are valid in themselves, so only the state that they need can be wrong.
            if self.check_change(index, &saved.settings).is_err() {
                let states = saved.settings.used_states();
                return refuse(format!("its group `{}` keeps {states:?}", group.name));
            }
            settings.push(saved.settings);
        }
        Ok(settings)
    }
}

fn mismatch(reader: &Reader, what: String) -> Error {
    reader.error(CheckpointProblem::Mismatch(what))
}
