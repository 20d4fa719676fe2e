//! What an optimizer's checkpoint holds. `docs/checkpoints.md` defines the format.

use std::collections::{BTreeSet, HashMap};
use std::ops::Range;
use std::path::Path;

use fusedstep_kernels::abi::{Progress, Scaler};
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use super::control::{Knobs, Scaling};
use super::convert::Piece;
use super::format::{AVERAGE, Kept, Part, StateFormat};
use super::object::{Latest, Optimizer};
use super::registry::{Group, in_group};
use super::state::rounding_keys;
use crate::algorithm::{Erased, Facts};
use crate::checkpoint::{self, Contents, Item, Reader, ScalerRecord, Values};
use crate::distributed::Fingerprint;
use crate::{
    CheckpointProblem, Error, GroupSettings, Result, State, Stream, TensorMut, TensorRef, ViewMut,
};

const FORMAT: &str = "fusedstep-optimizer";

#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Record {
    /// The algorithm of all groups, or [`Facts::MIXED`].
    algorithm: String,
    groups: Vec<GroupRecord>,
    max_grad_norm: Option<f64>,
    applied_steps: u64,
    skipped_steps: u64,
    scaler: Option<ScalerRecord>,
    /// The format of groups that name none. Absent for `Full`.
    #[serde(skip_serializing_if = "Option::is_none")]
    state_format: Option<StateFormat>,
    /// Absent if no group's format rounds.
    #[serde(skip_serializing_if = "Option::is_none")]
    rounding_seed: Option<u64>,
    /// Absent for 1.
    #[serde(skip_serializing_if = "Option::is_none")]
    lr_multiplier: Option<f64>,
    /// Absent without a moving average.
    #[serde(skip_serializing_if = "Option::is_none")]
    average_decay: Option<f64>,
    /// Absent for 0.
    #[serde(skip_serializing_if = "Option::is_none")]
    skipped_in_a_row: Option<u32>,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct GroupRecord {
    name: String,
    settings: Box<RawValue>,
    params: BTreeSet<String>,
    /// Absent if it is the record's.
    #[serde(skip_serializing_if = "Option::is_none")]
    algorithm: Option<String>,
    /// Absent if it is the record's.
    #[serde(skip_serializing_if = "Option::is_none")]
    state_format: Option<StateFormat>,
    /// Whether it has states that its settings do not use, as SGD does once its momentum is back
    /// at 0. It then has all that its algorithm can have.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    keeps_unused_state: bool,
}

/// A file that suits the optimizer, and what has been read of it.
struct Checked {
    reader: Reader,
    record: Record,
    /// In the order of the optimizer's groups.
    settings: Vec<Box<dyn Erased>>,
    /// What the file has for each of the optimizer's groups.
    kept: Vec<Kept>,
    knobs: Knobs,
    scaler: Option<Scaler>,
    counts: Vec<u64>,
}

fn key(param: &str, state: &str) -> String {
    format!("state.{param}.{state}")
}

impl<A: GroupSettings> Optimizer<A> {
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
        self.model.plan.in_sequence(stream, "saving", |queue| queue.synchronize())?;
        let ready = self.record(stream, path.as_ref()).and_then(|record| {
            let ready = (record, self.step_counts(stream)?);
            let print = Fingerprint::of("its settings, loss scale or step counts", &ready);
            Ok((ready, vec![print]))
        });
        let (record, counts) = self.agree(stream, "save", ready)?;

        let kept: Vec<_> = self.model.registry.groups.iter().map(|group| group.kept).collect();
        let contents = self.contents(&kept, &counts);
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
        let sharded = (0..counts.len()).any(|param| self.owner(param).is_some());
        let sent = if sharded { data.try_for_each(|bytes| bytes.map(drop)) } else { Ok(()) };
        self.agree(stream, "save", written.and(sent).map(|()| ((), vec![])))
    }

    fn record(&self, stream: &Stream, path: &Path) -> Result<Record> {
        self.require_ready()?;
        // SAFETY: a `Progress` is all numbers, so any bits are valid.
        let progress = unsafe { self.control.progress.read(stream) }?[0];
        let (scaler, knobs) = (self.control.scaler.read(stream)?, self.control.knobs());
        let (groups, algorithm) = (&self.model.registry.groups, self.algorithm_name());
        let format = groups.first().map_or(self.default_format, |group| group.kept.format);
        let group_record = |group: &Group| {
            let name = group.settings.facts().name;
            Ok(GroupRecord {
                name: group.name.clone(),
                settings: group.settings.to_json()?,
                params: self.members(group),
                algorithm: (name != algorithm).then(|| name.into()),
                state_format: Some(group.kept.format).filter(|&own| own != format),
                keeps_unused_state: group.kept.states != group.settings.used_states(),
            })
        };
        let failed =
            |error: std::io::Error| Error::Checkpoint { path: path.into(), problem: error.into() };
        let rounds = format.is_lossy() || groups.iter().any(|group| group.kept.format.is_lossy());
        Ok(Record {
            algorithm: algorithm.into(),
            groups: groups.iter().map(group_record).collect::<Result<_, _>>().map_err(failed)?,
            max_grad_norm: knobs.max_norm,
            applied_steps: progress.applied,
            skipped_steps: progress.skipped,
            scaler: (self.control.scaling != Scaling::None).then(|| ScalerRecord::of(&scaler)),
            state_format: format.compact().map(|_| format),
            rounding_seed: rounds.then_some(self.model.options.rounding_seed),
            lr_multiplier: Some(knobs.lr_multiplier).filter(|&multiplier| multiplier != 1.0),
            average_decay: knobs.average_decay,
            skipped_in_a_row: Some(progress.skipped_in_a_row).filter(|&skips| skips != 0),
        })
    }

    /// The algorithm of all groups, or [`Facts::MIXED`].
    fn algorithm_name(&self) -> &'static str {
        let names = self.model.registry.groups.iter().map(|group| group.settings.facts().name);
        names.reduce(|a, b| if a == b { a } else { Facts::MIXED }).unwrap_or(A::WITHOUT_GROUPS.name)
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
        let params = self.model.gather(params, |param| param.into().0);
        self.load_from(stream, path.as_ref(), Some(&params))
    }

    /// `params` are borrowed for writing.
    fn load_from(
        &mut self,
        stream: &Stream,
        path: &Path,
        params: Option<&[TensorRef<'_>]>,
    ) -> Result<()> {
        self.model.plan.in_sequence(stream, "loading", |queue| queue.synchronize())?;
        let checked = self.require_live_weights();
        let checked = checked
            .and_then(|()| params.map_or(Ok(()), |params| self.model.check_params(stream, params)));
        let checked = checked.and_then(|()| self.check_file(path, params.is_some())).map(|file| {
            let checksum = Fingerprint::of("the checkpoint that it loads", file.reader.checksum());
            (file, vec![checksum])
        });
        let file = self.agree(stream, "load", checked)?;
        let mut formats = self.model.registry.groups.iter().zip(&file.kept);
        let params =
            params.filter(|_| formats.any(|(ours, saved)| ours.kept.format != saved.format));
        self.latest = Latest::PartialLoad;
        let restored = self.restore(stream, file, params);
        self.agree(stream, "load", restored.map(|()| ((), vec![])))?;
        params.map_or(Ok(()), |params| self.share_params(stream, params))?;
        self.latest = Latest::Load;
        Ok(())
    }

    fn check_file(&self, path: &Path, may_convert: bool) -> Result<Checked> {
        let reader = Reader::open(path, FORMAT)?;
        let record: Record = reader.record()?;
        self.check_options(&reader, &record)?;
        let (settings, kept): (Vec<_>, Vec<_>) =
            self.matching_groups(&reader, &record)?.into_iter().unzip();
        let knobs = Knobs {
            max_norm: record.max_grad_norm,
            lr_multiplier: record.lr_multiplier.unwrap_or(1.0),
            average_decay: record.average_decay,
        };
        knobs.to_steering().map_err(|error| reader.damaged(error))?;
        let scaler = record
            .scaler
            .map(|scaler| scaler.to_scaler())
            .transpose()
            .map_err(|error| reader.damaged(error))?;
        let registry = &self.model.registry;
        for (group, saved) in registry.groups.iter().zip(&kept) {
            let (format, ours) = (saved.format, group.kept.format);
            if format != ours && !may_convert {
                let what =
                    format!("only `load_converting` turns its {format:?} state into {ours:?}");
                return Err(mismatch(&reader, what));
            }
            for index in group.params.clone() {
                let (name, dtype) = (&registry.names[index], registry.params[index].dtype);
                if saved.check(name, dtype, group.settings.facts()).is_err() {
                    return Err(mismatch(
                        &reader,
                        format!("its {format:?} state does not suit `{name}`"),
                    ));
                }
            }
        }
        reader.check(&self.contents(&kept, &vec![0; registry.params.len()]))?;
        let counts = registry.names.iter().map(|name| reader.count(&key(name, "step")));
        let counts = counts.collect::<Result<Vec<_>>>()?;
        Ok(Checked { reader, record, settings, kept, knobs, scaler, counts })
    }

    /// `params` are given if the file needs converting.
    fn restore(
        &mut self,
        stream: &Stream,
        file: Checked,
        params: Option<&[TensorRef<'_>]>,
    ) -> Result<()> {
        let Checked { mut reader, record, settings, kept, knobs, scaler, counts } = file;
        for (group, saved) in kept.iter().enumerate() {
            self.match_states(stream, group, *saved)?;
        }
        for (index, &param) in params.unwrap_or_default().iter().enumerate() {
            let saved = kept[self.model.registry.params[index].group];
            if saved.format != self.model.registry.kept(index).format {
                self.convert(stream, (&reader, saved), index, param)?;
            }
        }
        // This copies what was not converted, and finds out if the file changed meanwhile.
        reader.restore(stream, &self.contents(&kept, &counts))?;
        let seed = &mut self.model.options.rounding_seed;
        *seed = record.rounding_seed.unwrap_or(*seed);
        let keys = rounding_keys(*seed, &self.model.registry.names);
        self.change(stream, |this| {
            this.control.set_knobs(knobs)?;
            (0..).zip(settings).try_for_each(|(group, saved)| this.stage_settings(group, saved))
        })?;
        let progress = Progress {
            applied: record.applied_steps,
            skipped: record.skipped_steps,
            skipped_in_a_row: record.skipped_in_a_row.unwrap_or(0),
            ..Progress::default()
        };
        // SAFETY: the queue is this device's and not capturing, and the values are ordinary memory.
        self.model.plan.in_sequence(stream, "loading", |queue| unsafe {
            self.model.storage.counters.write(queue, 0, &counts)?;
            self.model.storage.keys.write(queue, 0, &keys)?;
            self.control.progress.write(queue, 0, &[progress])
        })?;
        if let Some(scaler) = scaler {
            self.control.scaler.restore(stream, scaler)?;
        }
        self.control.mailbox.reset(&progress, self.control.scaler.status(stream)?.scale);
        self.model.norm_mailbox.iter().for_each(|mailbox| mailbox.reset());
        Ok(())
    }

    /// Gives a group the states that the file has for it, and zeroes any that the file lacks.
    fn match_states(&mut self, stream: &Stream, group: usize, saved: Kept) -> Result<()> {
        self.keep_states(stream, group, saved.states)?;
        let Group { kept, params, .. } = &self.model.registry.groups[group];
        if *kept.states == *saved.states {
            return Ok(());
        }
        let states = kept.states.iter().map(|&state| Part::State(state));
        let mut parts = states.chain([Part::Floors(kept.moments().len())]);
        parts.try_for_each(|part| {
            params.clone().try_for_each(|param| self.model.storage.clear(stream, param, part))
        })
    }

    /// Restores one parameter's state, if it is kept here, from a file in another format.
    fn convert(
        &self,
        stream: &Stream,
        (reader, saved): (&Reader, Kept),
        index: usize,
        param: TensorRef<'_>,
    ) -> Result<()> {
        let (name, len) = (&self.model.registry.names[index], self.model.plan.lengths()[index]);
        let source = |part: Part, range| reader.bytes(&key(name, part.name()), range);
        let sink = |part, range: Range<usize>, bytes: &[u8]| {
            ViewMut::new(self.part(index, part)?.slice(range)?).copy_from(stream, bytes)
        };
        for start in (0..len).step_by(Piece::LEN) {
            let end = len.min(start + Piece::LEN);
            let ours = Piece { states: saved.moments(), ..self.piece(index, start..end) };
            let saved = Piece { format: saved.format, ..ours.clone() };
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

    fn members(&self, group: &Group) -> BTreeSet<String> {
        self.model.registry.names[group.params.clone()].iter().cloned().collect()
    }

    /// The tensors of a file whose groups keep `kept`, with their memory if ours has their format.
    fn contents(&self, kept: &[Kept], counts: &[u64]) -> Contents<'_> {
        let (registry, mut contents) = (&self.model.registry, Contents::new());
        for (index, (name, &count)) in registry.names.iter().zip(counts).enumerate() {
            contents.insert(key(name, "step"), Item::Count(count));
            let param = registry.params[index];
            let kept = kept[param.group];
            for part in kept.parts(param.dtype, self.model.options.averages) {
                let same_format = kept.format == registry.kept(index).format || part == AVERAGE;
                let here = same_format && self.other_owner(index).is_none();
                let values = Values {
                    dtype: kept.format.dtype(part),
                    len: part.len(param.len),
                    bytes: self.model.storage.bytes(index, part).filter(|_| here),
                    owner: self.owner(index),
                };
                contents.insert(key(name, part.name()), Item::Values(values));
            }
        }
        contents
    }

    /// Fails unless the file and the optimizer have the same algorithm, and both or neither have a
    /// loss scale and a moving average.
    fn check_options(&self, reader: &Reader, record: &Record) -> Result<()> {
        let (saved, ours) = (&record.algorithm, self.algorithm_name());
        if saved != ours {
            return Err(mismatch(reader, format!("it is for {saved}, not {ours}")));
        }
        let options = [
            ("loss scale", record.scaler.is_some(), self.control.scaling != Scaling::None),
            ("moving average", record.average_decay.is_some(), self.model.options.averages),
        ];
        let what = match options.into_iter().find(|(_, saved, ours)| saved != ours) {
            Some((option, true, _)) => format!("it has a {option}, and the optimizer has none"),
            Some((option, false, _)) => format!("it has no {option}, and the optimizer has one"),
            None => return Ok(()),
        };
        Err(mismatch(reader, what))
    }

    /// The saved settings and states of each of our groups, if the record describes this optimizer.
    fn matching_groups(
        &self,
        reader: &Reader,
        record: &Record,
    ) -> Result<Vec<(Box<dyn Erased>, Kept)>> {
        let registry = &self.model.registry;
        let names = record.groups.iter().map(|saved| &saved.name);
        crate::settings::unique("group", names.clone()).map_err(|error| reader.damaged(error))?;
        if let Some(extra) = names.clone().find(|name| registry.group_index(name).is_err()) {
            return Err(mismatch(
                reader,
                format!("it has a group `{extra}` that the optimizer lacks"),
            ));
        }
        let saved: HashMap<_, _> = names.zip(&record.groups).collect();
        let matching = |group: &Group| match saved.get(&group.name) {
            Some(saved) => self.matching_group(reader, record, group, saved),
            None => Err(mismatch(reader, format!("it lacks the group `{}`", group.name))),
        };
        registry.groups.iter().map(matching).collect()
    }

    fn matching_group(
        &self,
        reader: &Reader,
        record: &Record,
        group: &Group,
        saved: &GroupRecord,
    ) -> Result<(Box<dyn Erased>, Kept)> {
        let refuse = |what: String| Err(mismatch(reader, what));
        let (name, facts) = (&group.name, group.settings.facts());
        if let Some(param) = saved.params.symmetric_difference(&self.members(group)).next() {
            return refuse(format!(
                "only one of it and the optimizer has `{param}` in group `{name}`"
            ));
        }
        let algorithm = saved.algorithm.as_ref().unwrap_or(&record.algorithm);
        if algorithm != facts.name {
            return refuse(format!("its group `{name}` is for {algorithm}, not {}", facts.name));
        }
        let settings = group.settings.parse(&saved.settings);
        let settings = settings.map_err(|error| reader.damaged(format!("its record: {error}")))?;
        settings.check().map_err(|error| reader.damaged(in_group(name)(error)))?;
        let states =
            if saved.keeps_unused_state { settings.all_states() } else { settings.used_states() };
        if states != group.kept.states && !facts.state_may_start_late {
            let states: Vec<_> = states.iter().map(|&state| State::of(state)).collect();
            return refuse(format!("its group `{name}` keeps {states:?}"));
        }
        if states.len() > group.kept.states.len() {
            self.graphs.require_none_foreign("starting a momentum buffer")?;
        }
        let format = saved.state_format.or(record.state_format).unwrap_or_default();
        Ok((settings, Kept { format, states }))
    }
}

fn mismatch(reader: &Reader, what: String) -> Error {
    reader.error(CheckpointProblem::Mismatch(what))
}
