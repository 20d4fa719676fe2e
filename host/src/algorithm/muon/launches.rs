//! Muon's scratch, and its launches: for each bucket in turn, the passes that stage the matrices,
//! the iteration, and the pass that steps the weights.

use fusedstep_kernels::abi::{MuonArgs, Placement, Runs, UpdateArgs};
use fusedstep_kernels::kernel::Kernel;
use fusedstep_kernels::list;
use fusedstep_kernels::rules::muon::MuonStep;

use super::buckets::Bucket;
use super::iteration::Iteration;
use super::settings::Muon;
use crate::algorithm::elementwise::Twins;
use crate::algorithm::passes::{Members, Passes};
use crate::memory::Array;
use crate::plan::Launcher;
use crate::{Result, Stream};

const APPLY: Twins<MuonArgs> =
    Twins { plain: &list::muon::apply, averaged: &list::muon_averaged::apply };

pub struct Launches {
    /// Each bucket's iteration, and the runs of each of its batches.
    buckets: Vec<(Iteration, Vec<Runs>)>,
    /// Every matrix, in the order of the buckets and their batches.
    placements: Array<Placement>,
    /// In the same order, each matrix's staging scale, and after all of those its normalising factor.
    scales: Array<f32>,
    /// Every bucket uses it in turn.
    scratch: Array<u8>,
    apply: &'static Kernel<MuonArgs>,
}

impl Launches {
    pub fn new(stream: &Stream, members: &Members<'_, Muon>) -> Result<Self> {
        const WHAT: &str = "Muon's scratch, which `max_scratch_bytes` limits";
        let buckets = Bucket::all(stream.device(), members)?;
        let bytes = buckets.iter().map(Bucket::scratch_bytes).max().unwrap_or(0);
        // Zeroed, because the GEMMs also run on the matrices that a step leaves out.
        let scratch = Array::zeroed(stream, WHAT, bytes as usize)?;
        let placements: Vec<_> = buckets.iter().flat_map(Bucket::placements).collect();
        let buckets: Vec<_> =
            buckets.iter().map(|bucket| bucket.lay_out(scratch.address())).collect();
        buckets.iter().try_for_each(|(iteration, _)| iteration.kernels.load(stream.device()))?;
        let backend = stream.device().backend();
        [&list::muon::guess, &list::muon::momentum, &list::muon::normalise]
            .map(|kernel| &kernel.entry)
            .into_iter()
            .chain([&list::muon::add_to_diagonal.entry])
            .try_for_each(|entry| backend.load(entry))?;
        Ok(Self {
            buckets,
            scales: Array::zeroed(stream, WHAT, 2 * placements.len())?,
            placements: Array::from_slice(stream, WHAT, &placements)?,
            scratch,
            apply: APPLY.load(stream, members)?,
        })
    }
}

impl Passes<MuonStep> for Launches {
    unsafe fn launch(&self, launcher: &Launcher<'_>, update: UpdateArgs<MuonStep>) -> Result<()> {
        let stream = launcher.stream;
        stream.retain(self.scratch.allocation());
        let (placements, guesses) = (self.placements.ptr(stream), self.scales.ptr(stream));
        let factors = guesses.at(self.placements.len());
        let mut done = 0;
        for (iteration, runs) in &self.buckets {
            // Each batch's count and arguments, with this one of its two `X`s.
            let batches = |which: usize| {
                iteration.batches.iter().zip(runs).map(move |(batch, &runs)| {
                    let first = done + batch.first as usize;
                    let args = MuonArgs {
                        update,
                        placements: placements.at(first),
                        runs,
                        x: batch.x[which],
                        // The second `X` is unused until the first segment ends, and has at least
                        // 16 bytes for each span.
                        squares: batch.x[1],
                        guesses: guesses.at(first),
                        factors: factors.at(first),
                        is_unnormalised: iteration.rounds.is_empty(),
                    };
                    (batch.count, args)
                })
            };
            // SAFETY: the caller's conditions. The placements cover each member once, and the
            // bucket was laid out inside the scratch. Each launch reads what earlier ones wrote.
            unsafe {
                for (count, args) in batches(0) {
                    stream.launch(&list::muon::guess, count, args)?;
                    stream.launch(&list::muon::momentum, count * args.runs.spans.value, args)?;
                    stream.launch(
                        &list::muon::normalise,
                        count * MuonArgs::NORMALISING_BLOCKS,
                        args,
                    )?;
                }
                iteration.launch(stream, factors.at(done))?;
                for (count, args) in batches(iteration.result()).rev() {
                    stream.launch(self.apply, count * args.runs.spans.value, args)?;
                }
            }
            done += iteration.count() as usize;
        }
        Ok(())
    }
}
