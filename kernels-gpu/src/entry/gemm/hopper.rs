//! The GEMM of half types on Hopper: persistent and warp-specialised.
//!
//! A block stays for many jobs. Its last warp is the producer, which has TMA fill a ring of stages
//! and runs ahead into the next job. Each other warp is a consumer with 16 rows of the tile. It
//! multiplies them with its warpgroup, and then stores them without waiting for any other warp.

use core::mem::offset_of;

use super::epilogue::Epilogue;
use crate::abi::{HopperArgs, Layout, NN, NT, TN, TensorMap};
use crate::collective::matrix::accumulator::Accumulator;
use crate::collective::matrix::column_sums::ColumnSums;
use crate::collective::matrix::job::Job;
use crate::collective::matrix::ring::Ring;
use crate::collective::matrix::row_broadcast::RowBroadcast;
use crate::collective::matrix::tile::{Team, Tile, moved, swapped_if};
use crate::device::hopper::{cluster, dependent_launch, is_leader, mbarrier, tma, wgmma};
use crate::device::{PANEL_BYTES, WARP_SIZE, afresh, argument, thread, warp};
use crate::rules::{Real, Stored};
use crate::shapes::{STEP_BYTES, TileShape};

const WARP_ROWS: u32 = TensorMap::RESULT_BOX_ROWS;
/// The columns of a tile's panel, and so of a TMA box. An operand's box has as many rows.
const PANEL: u32 = TensorMap::BOX_COLUMNS;

/// `N` is [`TileShape::fragments_across`].
#[inline(always)]
pub unsafe fn gemm<T: Stored<Real = f32>, L: Layout, E: Epilogue, const N: usize>(
    args: &HopperArgs<L, E>,
    shape: TileShape,
) {
    // SAFETY: the contract, and every lane shuffles. The shuffle tells the compiler that all lanes
    // of a warp take the same branches.
    unsafe {
        let warp = warp::shuffle(thread::thread_idx_x() / WARP_SIZE, 0);
        let ring = Ring::of_gemm(shape);
        ring.init(thread::thread_idx_x());
        if thread::thread_idx_x() == shape.consumer_warps() * WARP_SIZE {
            tma::prefetch_map(argument::address(args, offset_of!(HopperArgs<L, E>, a)));
            tma::prefetch_map(argument::address(args, offset_of!(HopperArgs<L, E>, b)));
        }
        tma::fence();
        if shape.cluster == 1 {
            thread::sync_threads()
        } else {
            cluster::sync()
        }
        if warp == shape.consumer_warps() {
            produce::<T, L, E>(args, shape, ring);
        } else {
            let results = Ring::own_results(shape, warp);
            let mut consumer =
                Consumer::<T, L, E, N> { args, warp, ring, results, source_parity: 0 };
            each_job(args, shape, |job| consumer.run(job, shape));
            tma::wait_for_stores();
        }
        // A block must not exit while the other block may still arrive at its mbarriers.
        if shape.cluster != 1 {
            cluster::sync();
        }
    }
}

/// Calls `work` with each of this block's jobs, once the kernels that it depends on have ended.
#[inline(always)]
fn each_job<L: Layout, E>(args: &HopperArgs<L, E>, shape: TileShape, mut work: impl FnMut(&Job)) {
    let (schedule, mut index) = (&args.gemm.schedule, thread::block_idx_x());
    let mut job = Job::new(schedule, shape, index);
    if !args.is_independent {
        dependent_launch::wait_for_earlier();
    }
    // Only after the wait: an independent GEMM that comes next relies on this one having waited.
    dependent_launch::let_next_start();
    loop {
        if L::IS_CHOSEN_AT_LAUNCH {
            job.unfold(&args.gemm, shape);
        }
        work(&job);
        index += thread::grid_dim_x();
        if index >= schedule.jobs() * shape.cluster {
            // A later kernel waits only for this one, so this one must not end before the last.
            return dependent_launch::wait_for_earlier();
        }
        job = Job::new(schedule, shape, index);
    }
}

/// The producer warp. In a cluster both blocks need the same `B`, so each multicasts half of it.
///
/// # Safety
/// The contract, and the conditions of [`Ring`].
#[inline(always)]
unsafe fn produce<T: Stored, L: Layout, E: Epilogue>(
    args: &HopperArgs<L, E>,
    shape: TileShape,
    mut ring: Ring,
) {
    let maps = [offset_of!(HopperArgs<L, E>, a), offset_of!(HopperArgs<L, E>, b)];
    each_job(args, shape, |job| {
        for step in job.steps.clone() {
            let start = ring.operands::<T, L>(shape)[0].start();
            // SAFETY: the caller's conditions. The panels are the stage's, which is empty in every
            // block of the cluster.
            unsafe {
                ring.fill(|full| {
                    for panel in 0..(shape.rows + shape.columns) / PANEL {
                        let which = usize::from(panel >= shape.rows / PANEL);
                        let first = job.corner[which] + panel * PANEL - which as u32 * shape.rows;
                        let mn_major = match L::IS_CHOSEN_AT_LAUNCH {
                            true => {
                                step >= job.first_mn_major_step(&args.gemm.layout, shape, which)
                            }
                            false => L::MN_MAJOR[which],
                        };
                        let [row, column] = swapped_if(mn_major, [first, step * PANEL]);
                        let map = argument::address(args, maps[which]);
                        let (offset, at) =
                            (start + panel * PANEL_BYTES, [job.batch_index, row, column]);
                        if which == 0 || shape.cluster == 1 {
                            tma::load(offset, map, at, full);
                        } else {
                            cluster::multicast(offset, map, at, full, panel % 2);
                        }
                    }
                });
            }
            ring.advance();
        }
    });
}

/// Starts the `wgmma`s of one step, whose operands are at these offsets, as one group.
///
/// # Safety
/// As for [`wgmma::multiply`].
#[inline(always)]
unsafe fn start_step<T: Stored, L: Layout, const N: usize>(
    [a, b]: [u32; 2],
    fragments: &mut [[f32; 4]; N],
) {
    // 16 values of `k` are 16 rows of an MN-major operand, or 32 bytes of a K-major one's rows.
    let strides = L::MN_MAJOR.map(|mn_major| if mn_major { 16 * STEP_BYTES } else { 32 });
    // SAFETY: the caller's conditions.
    unsafe {
        wgmma::fence();
        for k_block in 0..4 {
            let operands = [a + k_block * strides[0], b + k_block * strides[1]];
            wgmma::multiply::<L, N>(T::STORED_AS, operands, fragments);
        }
        wgmma::commit();
    }
}

/// A consumer warp. For every unsafe method: the contract and the conditions of [`Ring`] hold, and
/// the whole warpgroup makes the call.
struct Consumer<'a, T, L, E, const N: usize> {
    args: &'a HopperArgs<L, E>,
    warp: u32,
    ring: Ring,
    /// The warp's own staging tile. Before the results, it holds the epilogue's source.
    results: Tile<T>,
    /// The phase of the mbarrier at which the source arrives.
    source_parity: u32,
}

impl<T: Stored<Real = f32>, L: Layout, E: Epilogue, const N: usize> Consumer<'_, T, L, E, N> {
    #[inline(always)]
    unsafe fn run(&mut self, job: &Job, shape: TileShape) {
        let gemm = &self.args.gemm;
        let corner = moved(job.corner, [self.warp * WARP_ROWS, 0]);
        // SAFETY: the type's conditions. No other warp has these rows of this job.
        unsafe {
            let row = RowBroadcast::load::<T>(&gemm.added_row(job), corner[1], N);
            let mut accumulator = self.main_loop(job, shape, corner);
            if E::MAY_ADD_ROW && gemm.output.epilogue.added_row().is_present() {
                row.add_to::<T, 1, N>(&mut accumulator);
            }
            if gemm.partials.is_present() {
                return accumulator.store(&gemm.partial_c(job), corner);
            }
            if !gemm.output.epilogue.suspend(&mut accumulator, corner) {
                self.finish(accumulator, job, corner);
            }
        }
    }

    /// One step's `wgmma`s are always in flight, so each stage is released one step late.
    #[inline(always)]
    unsafe fn main_loop(
        &mut self,
        job: &Job,
        shape: TileShape,
        corner: [u32; 2],
    ) -> Accumulator<1, N> {
        let gemm = &self.args.gemm;
        let mut accumulator = Accumulator::<1, N>::zero([0, 0]);
        // SAFETY: the type's conditions. No other warp has these rows of this job.
        unsafe { gemm.output.epilogue.resume(&mut accumulator, corner) };
        let fragments = &mut accumulator.fragments[0];
        let mut sums_of_a = ColumnSums::<T>::new(WARP_ROWS);
        // Late enough for the last job's results to have left the staging tile, and early enough
        // for the source to arrive in time.
        let source_step = job.steps.start.max(job.steps.end.saturating_sub(4));
        let (mut step, mut previous) = (job.steps.start, self.ring);
        // SAFETY: the type's conditions. A stage is read between its being full and its release.
        unsafe {
            loop {
                let [tile_a, tile_b] = self.ring.operands::<T, L>(shape);
                let (a, b) = (tile_a.start() + self.warp / 4 * PANEL_BYTES, tile_b.start());
                self.ring.wait_until_full();
                let is_mn_major =
                    |which| step >= job.first_mn_major_step(&gemm.layout, shape, which);
                if !L::IS_CHOSEN_AT_LAUNCH {
                    start_step::<T, L, N>([a, b], fragments);
                } else if is_mn_major(0) {
                    start_step::<T, TN, N>([a, b], fragments);
                } else if is_mn_major(1) {
                    start_step::<T, NN, N>([a, b], fragments);
                } else {
                    start_step::<T, NT, N>([a, b], fragments);
                }
                wgmma::wait::<1>(fragments);
                if step != job.steps.start {
                    previous.release();
                }
                if gemm.sums_a(job) {
                    sums_of_a.add(&tile_a);
                    tma::fence();
                }
                if self.loads_source() && step == source_step {
                    self.start_loading_source(job, corner);
                }
                previous = self.ring;
                self.ring.advance();
                step += 1;
                if step == job.steps.end {
                    break;
                }
            }
            wgmma::wait::<0>(fragments);
            previous.release();
            if gemm.sums_a(job) {
                gemm.store_sums_of_a(&sums_of_a, job);
            }
        }
        accumulator
    }

    #[inline(always)]
    fn loads_source(&self) -> bool {
        let source = self.args.gemm.output.epilogue.source();
        E::MAY_HAVE_SOURCE && self.args.tma_epilogue && source.is_present()
    }

    /// Calls `copy` with the offset of each panel of the staging tile, and its place in `C`.
    #[inline(always)]
    fn each_panel(&self, job: &Job, corner: [u32; 2], copy: impl Fn(u32, [u32; 3])) {
        for panel in 0..self.results.columns / PANEL {
            let at = [0, panel * PANEL];
            let [row, column] = moved(corner, at);
            copy(self.results.at(at), [job.batch_index, row, column]);
        }
    }

    #[inline(always)]
    unsafe fn start_loading_source(&self, job: &Job, corner: [u32; 2]) {
        let arrival = self.ring.own_mbarrier(self.warp);
        // SAFETY: the type's conditions. The leader made the last stores from these panels.
        unsafe {
            let map = argument::address(self.args, offset_of!(HopperArgs<L, E>, source));
            if is_leader() {
                tma::wait_for_stores();
                mbarrier::arrive_expecting(arrival, WARP_ROWS * self.results.columns * 2);
                self.each_panel(job, corner, |offset, at| tma::load(offset, map, at, arrival));
            }
            warp::sync_warp();
        }
    }

    /// The epilogue of a GEMM that is not split.
    #[inline(always)]
    unsafe fn finish(&mut self, mut accumulator: Accumulator<1, N>, job: &Job, corner: [u32; 2]) {
        let (args, output, results) = (self.args, &self.args.gemm.output, &self.results);
        // SAFETY: the type's conditions. Each lane reads the source only where it then stages its
        // own results, and warp barriers lie on both sides of the staging.
        unsafe {
            let [of_product, of_source] = output.epilogue.weights(job.batch_index);
            if E::BLENDS {
                accumulator.scale(of_product);
            }
            if self.loads_source() {
                mbarrier::wait(self.ring.own_mbarrier(self.warp), self.source_parity);
                self.source_parity ^= 1;
                match E::BLENDS {
                    true => {
                        accumulator.combine_with(results, |sum, x| Real::mul_add(of_source, x, sum))
                    }
                    false => accumulator.combine_with(results, E::combine::<T>),
                }
            }
            tma::wait_for_stores();
            warp::sync_warp();
            output.epilogue.stage(&mut accumulator, results, args.tma_epilogue);
            tma::fence();
            warp::sync_warp();
            if args.tma_epilogue {
                let map = argument::address(args, offset_of!(HopperArgs<L, E>, c));
                if is_leader() {
                    self.each_panel(job, corner, |offset, at| tma::store(offset, map, at));
                }
            } else {
                let team = Team::warp(afresh(warp::lane_id()), 0, WARP_ROWS);
                output.finish_rows((results, team), job.batch_index, corner);
            }
            warp::sync_warp();
        }
    }
}
