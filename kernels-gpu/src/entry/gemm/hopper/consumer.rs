//! The warps that multiply.
//!
//! The tensor cores are idle between one job's last `wgmma` and the next job's first. So whatever
//! does not need the finished sums is done during the main loop, while a step is in flight.

use core::mem::replace;

use super::jobs::{each_job, is_job, wait_for_inputs};
use super::results::{Results, WARP_ROWS};
use super::step::start_step;
use crate::abi::{HopperArgs, Layout, NN, NT, TN};
use crate::collective::matrix::accumulator::Accumulator;
use crate::collective::matrix::column_sums::ColumnSums;
use crate::collective::matrix::job::Job;
use crate::collective::matrix::ring::Ring;
use crate::collective::matrix::row_broadcast::RowBroadcast;
use crate::collective::matrix::tile::{Tile, moved};
use crate::collective::matrix::warp_rows::RoundedRows;
use crate::device::afresh;
use crate::device::hopper::{tma, wgmma};
use crate::entry::gemm::epilogue::Epilogue;
use crate::rules::Stored;
use crate::shapes::TileShape;

/// How many steps before its end a job starts loading its epilogue's source. That is late enough for
/// the last job's results to have left the staging tile, and early enough for the loads to arrive.
const SOURCE_STEPS: u32 = 4;

/// A consumer warp. For every unsafe method: the contract and the conditions of [`Ring`] hold, and
/// the whole warpgroup makes the call.
pub struct Consumer<'a, T, L, E, const N: usize> {
    args: &'a HopperArgs<L, E>,
    shape: TileShape,
    warp: u32,
    ring: Ring,
    results: Results<'a, T, L, E>,
}

impl<'a, T: Stored<Real = f32>, L: Layout, E: Epilogue, const N: usize> Consumer<'a, T, L, E, N> {
    #[cfg_attr(gpu, inline(always))]
    pub fn new(args: &'a HopperArgs<L, E>, shape: TileShape, warp: u32, ring: Ring) -> Self {
        Self { args, shape, warp, ring, results: Results::new(args, shape, warp, ring) }
    }

    /// Runs all of the block's jobs.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn consume(mut self) {
        let Self { args, shape, .. } = self;
        // A small tile waits later, in `run`.
        let wait = || {
            if !shape.is_small() {
                wait_for_inputs(args)
            }
        };
        let mut held = RoundedRows::ZERO;
        // SAFETY: the type's conditions.
        each_job(args, shape, wait, |job, next| unsafe { self.run(job, next, &mut held) });
        tma::wait_for_stores();
    }

    /// Returns job number `next`, if there is one. `held` carries a deep tile's results from one job to the next.
    #[cfg_attr(gpu, inline(always))]
    unsafe fn run(&mut self, job: &Job, next: u32, held: &mut RoundedRows<N>) -> Job {
        let (gemm, shape) = (&self.args.gemm, self.shape);
        let epilogue = &gemm.output.epilogue;
        let corner = moved(job.corner, [self.warp * WARP_ROWS, 0]);
        let source_step = job.steps.start.max(job.steps.end.saturating_sub(SOURCE_STEPS));
        let adds_row = E::MAY_ADD_ROW && epilogue.added_row().is_present();
        let mut accumulator = Accumulator::<1, N>::zero([0, 0]);
        let mut sums_of_a = ColumnSums::<T>::new(WARP_ROWS);
        let (mut row, mut next_job) = (RowBroadcast::ZERO, job.clone());
        // Zeroing `held` shows the compiler that the last job's results are dead after the main loop,
        // so the epilogue can reuse their registers.
        let last_results = replace(held, RoundedRows::ZERO);
        // `afresh` keeps the work of these two where they are called.
        let mut start_loading_row = || {
            if adds_row {
                let (added, left) = (gemm.added_row(job), afresh(corner[1]));
                // SAFETY: the contract.
                row = unsafe { RowBroadcast::load::<T>(&added, left, N) };
            }
        };
        let mut find_next_job = || {
            if is_job(&gemm.schedule, shape, next) {
                next_job = Job::new(&gemm.schedule, shape, afresh(next));
            }
        };
        // A small tile's steps are too short to hide them behind. Its time is mostly latency, so it does
        // all that it can while the kernel before it still runs.
        if shape.is_small() {
            find_next_job();
            wait_for_inputs(self.args);
            start_loading_row();
        }
        // SAFETY: the type's conditions. No other warp has these rows of this job. `A` is summed
        // before its stage is released, and the sums are used only after the wait.
        unsafe {
            epilogue.resume(&mut accumulator, corner);
            let last = self.main_loop(job, &mut accumulator, |results, step, a| {
                if gemm.sums_a(job) {
                    sums_of_a.add(a);
                    tma::fence();
                }
                let steps = job.steps.end - job.steps.start;
                results.send_share(step - job.steps.start, steps, &last_results);
                if !shape.is_small() && step == job.steps.start {
                    start_loading_row();
                    find_next_job();
                }
                if step == source_step {
                    results.start_loading_source(job.batch_index, corner);
                }
            });
            let mut pairs = None;
            if adds_row {
                pairs = Some(row.spread::<T, N>());
                // This returns at once, but keeps ptxas from moving the shuffles below the next wait.
                last.wait_until_full();
            }
            wgmma::wait::<0>(&mut accumulator.fragments[0]);
            last.release();

            if gemm.sums_a(job) {
                gemm.store_sums_of_a(&sums_of_a, job);
            }
            if let Some(pairs) = pairs {
                accumulator.add_row(&pairs);
            }
            if gemm.partials.is_present() {
                accumulator.store(&gemm.partial_c(job), corner);
            } else if !epilogue.suspend(&mut accumulator, corner) {
                let is_last = !is_job(&gemm.schedule, shape, next);
                self.results.stage(accumulator, (job.batch_index, corner), is_last, held);
            }
        }
        next_job
    }

    /// Starts each step, and calls `meanwhile` with its number and its tile of `A`.
    ///
    /// One step is always in flight, so each stage is released one step late. The caller must wait
    /// for the last step, and release the stage that this returns.
    #[cfg_attr(gpu, inline(always))]
    unsafe fn main_loop(
        &mut self,
        job: &Job,
        accumulator: &mut Accumulator<1, N>,
        mut meanwhile: impl FnMut(&mut Results<'a, T, L, E>, u32, &Tile<T>),
    ) -> Ring {
        let (layout, shape, warp) = (&self.args.gemm.layout, self.shape, self.warp);
        let fragments = &mut accumulator.fragments[0];
        let (mut step, mut previous) = (job.steps.start, self.ring);
        loop {
            let [a, b] = &self.ring.operands::<T, L>(shape);
            let is_mn_major = |which| step >= job.first_mn_major_step(layout, shape, which);
            // SAFETY: the type's conditions. A stage is read between its being full and its release.
            unsafe {
                let release = || {
                    if step != job.steps.start {
                        previous.release();
                    }
                };
                self.ring.wait_until_full();
                if !L::IS_CHOSEN_AT_LAUNCH {
                    start_step::<T, L, N>((shape, warp), [a, b], fragments, release);
                } else if is_mn_major(0) {
                    start_step::<T, TN, N>((shape, warp), [a, b], fragments, release);
                } else if is_mn_major(1) {
                    start_step::<T, NN, N>((shape, warp), [a, b], fragments, release);
                } else {
                    start_step::<T, NT, N>((shape, warp), [a, b], fragments, release);
                }
            }
            meanwhile(&mut self.results, step, a);
            previous = self.ring;
            self.ring.advance();
            step += 1;
            if step == job.steps.end {
                return previous;
            }
        }
    }
}
