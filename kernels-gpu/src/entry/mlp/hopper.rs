//! Products of half precision on Hopper.
//!
//! A block stays for many jobs. Its last warp has the copy engine fill a ring of stages, and runs
//! ahead into the next job. Each other warp has 16 rows of the tile: it multiplies them with its
//! warpgroup, and then hands them to the copy engine, without waiting for any other.

use core::mem::offset_of;

use super::epilogue::{bias_of, finish_rows, store_bias_grad, sums_bias_grad};
use crate::abi::{FORWARD, HopperArgs, INPUT_GRAD, Product, TensorMap, transposed};
use crate::collective::matrix::column_sums::ColumnSums;
use crate::collective::matrix::job::Job;
use crate::collective::matrix::ring::Ring;
use crate::collective::matrix::sums::{Bias, Sums};
use crate::collective::matrix::tile::{Team, Tile, moved, swapped_if};
use crate::device::hopper::{bulk, is_leader, overlap, pair, phase, warpgroup};
use crate::device::{PANEL_BYTES, WARP_SIZE, afresh, argument, thread, warp};
use crate::rules::Stored;
use crate::rules::activation::Activation;
use crate::shapes::{STEP_BYTES, Shape};

const WARP_ROWS: u32 = HopperArgs::RESULT_BOX_ROWS;
const PANEL: u32 = TensorMap::BOX_COLUMNS;

/// `N` is [`Shape::eights`].
#[inline(always)]
pub unsafe fn product<T: Stored<Real = f32>, const PRODUCT: Product, const N: usize>(
    args: &HopperArgs,
    shape: Shape,
) {
    // SAFETY: the contract, and every lane shuffles. The shuffle tells the compiler that a warp's
    // lanes all go the same way.
    unsafe {
        let warp = warp::shuffle(thread::thread_idx_x() / WARP_SIZE, 0);
        let ring = Ring::new(shape);
        ring.init(thread::thread_idx_x());
        if thread::thread_idx_x() == shape.rows / WARP_ROWS * WARP_SIZE {
            bulk::prefetch_map(argument::address(args, offset_of!(HopperArgs, a)));
            bulk::prefetch_map(argument::address(args, offset_of!(HopperArgs, b)));
        }
        bulk::publish();
        if shape.cluster == 1 {
            thread::sync_threads()
        } else {
            pair::sync()
        }
        if warp == shape.rows / WARP_ROWS {
            load::<PRODUCT>(args, shape, ring);
        } else {
            let offset = shape.stages * shape.stage_bytes() + warp * WARP_ROWS * shape.columns * 2;
            let results = Tile::new(offset, [WARP_ROWS, shape.columns]);
            let mut this =
                Multiplier::<T, PRODUCT, N> { args, shape, warp, ring, results, saved_parity: 0 };
            each_job(args, shape, |job| this.run(job));
            bulk::wait_for_stores();
        }
        // A block's barriers must outlive its partner's arrivals.
        if shape.cluster != 1 {
            pair::sync();
        }
    }
}

/// Shows `work` this block's jobs, once the kernel's turn has come.
#[inline(always)]
fn each_job(args: &HopperArgs, shape: Shape, mut work: impl FnMut(&Job)) {
    let mut index = thread::block_idx_x();
    let mut job = Job::new(&args.schedule, shape, index);
    if !args.is_independent {
        overlap::wait_for_earlier();
    }
    // Not before the wait, which an independent product counts on.
    overlap::let_next_start();
    loop {
        work(&job);
        index += thread::grid_dim_x();
        if index >= args.schedule.jobs() * shape.cluster {
            // A later kernel that waits for this one counts on the earlier one's end too.
            return overlap::wait_for_earlier();
        }
        job = Job::new(&args.schedule, shape, index);
    }
}

/// # Safety
/// The contract, and the conditions of [`Ring`].
#[inline(always)]
unsafe fn load<const PRODUCT: Product>(args: &HopperArgs, shape: Shape, mut ring: Ring) {
    let maps = [offset_of!(HopperArgs, a), offset_of!(HopperArgs, b)];
    each_job(args, shape, |job| {
        for step in job.steps.clone() {
            // SAFETY: the caller's conditions. The panels are the stage's, which is free in every
            // block of the cluster.
            unsafe {
                ring.fill(|barrier| {
                    for panel in 0..(shape.rows + shape.columns) / PANEL {
                        let which = usize::from(panel >= shape.rows / PANEL);
                        let first = job.corner[which] + panel * PANEL - which as u32 * shape.rows;
                        let corner = swapped_if(transposed(PRODUCT)[which], [first, step * PANEL]);
                        let map = argument::address(args, maps[which]);
                        let offset = ring.offset() + panel * PANEL_BYTES;
                        if which == 0 || shape.cluster == 1 {
                            bulk::load(offset, map, corner, barrier);
                        } else {
                            pair::load(offset, map, corner, barrier, panel % 2);
                        }
                    }
                });
            }
            ring.advance();
        }
    });
}

/// A warp that multiplies. For every unsafe method: the contract and the conditions of [`Ring`]
/// hold, and the whole warpgroup makes the call.
struct Multiplier<'a, T, const PRODUCT: Product, const N: usize> {
    args: &'a HopperArgs,
    shape: Shape,
    warp: u32,
    ring: Ring,
    /// The warp's own. Before the results, it holds the activations that ReLU's derivative needs.
    results: Tile<T>,
    saved_parity: u32,
}

impl<T: Stored<Real = f32>, const PRODUCT: Product, const N: usize> Multiplier<'_, T, PRODUCT, N> {
    #[inline(always)]
    unsafe fn run(&mut self, job: &Job) {
        let HopperArgs { epilogue, partials, .. } = self.args;
        let corner = moved(job.corner, [self.warp * WARP_ROWS, 0]);
        // SAFETY: the type's conditions. No other warp has these rows of this job.
        unsafe {
            let bias = Bias::load::<T>(&bias_of::<PRODUCT>(epilogue, job), corner[1], N);
            let mut sums = self.multiply(job, corner);
            if PRODUCT == FORWARD {
                sums.add_bias::<T>(&bias);
            }
            if partials.is_present() {
                return sums.store(&partials.part(job.part)[0], corner);
            }
            self.finish(sums, corner);
        }
    }

    /// The main loop. One step's products are always under way, so a stage is released a step late.
    #[inline(always)]
    unsafe fn multiply(&mut self, job: &Job, corner: [u32; 2]) -> Sums<1, N> {
        let HopperArgs { epilogue, partials, .. } = self.args;
        let mut sums = Sums::<1, N>::zero([0, 0]);
        let mut bias_grad = ColumnSums::<T>::new(self.warp * WARP_ROWS, WARP_ROWS);
        // 16 values of `k` are 16 rows of a transposed operand, and 32 bytes of another's rows.
        let strides =
            transposed(PRODUCT).map(|transposed| if transposed { 16 * STEP_BYTES } else { 32 });
        // Late enough for the last job's results to have left, and early enough to arrive in time.
        let saved_step = job.steps.start.max(job.steps.end.saturating_sub(4));
        let (mut step, mut previous) = (job.steps.start, self.ring);
        // SAFETY: the type's conditions. A stage is read between its being full and its release.
        unsafe {
            loop {
                let a = self.ring.offset() + self.warp / 4 * PANEL_BYTES;
                let b = self.ring.offset() + self.shape.rows * STEP_BYTES;
                self.ring.wait_until_full();
                warpgroup::begin();
                for slice in 0..4 {
                    let operands = [a + slice * strides[0], b + slice * strides[1]];
                    warpgroup::multiply::<PRODUCT, N>(T::STORED_AS, operands, &mut sums.values[0]);
                }
                warpgroup::commit();
                warpgroup::wait::<1>(&mut sums.values[0]);
                if step != job.steps.start {
                    previous.release();
                }
                if sums_bias_grad::<PRODUCT>(epilogue, job) {
                    bias_grad.add(&Tile::operand(self.ring.offset(), self.shape.rows, true));
                    bulk::publish();
                }
                if PRODUCT == INPUT_GRAD && self.fuses_relu() && step == saved_step {
                    self.start_loading_saved(corner);
                }
                previous = self.ring;
                self.ring.advance();
                step += 1;
                if step == job.steps.end {
                    break;
                }
            }
            warpgroup::wait::<0>(&mut sums.values[0]);
            previous.release();
            if sums_bias_grad::<PRODUCT>(epilogue, job) {
                store_bias_grad(&bias_grad, (epilogue, partials), job);
            }
        }
        sums
    }

    #[inline(always)]
    fn fuses_relu(&self) -> bool {
        self.args.bulk_epilogue && self.args.epilogue.activation == Activation::Relu
    }

    /// Calls `copy` with each panel of the results, and its corner in the matrix.
    #[inline(always)]
    fn each_panel(&self, corner: [u32; 2], copy: impl Fn(u32, [u32; 2])) {
        for panel in 0..self.shape.columns / PANEL {
            let at = [0, panel * PANEL];
            copy(self.results.at(at), moved(corner, at));
        }
    }

    #[inline(always)]
    unsafe fn start_loading_saved(&self, corner: [u32; 2]) {
        let barrier = self.ring.own_barrier(self.warp);
        // SAFETY: the type's conditions. The leader made the last stores from these panels.
        unsafe {
            let map = argument::address(self.args, offset_of!(HopperArgs, saved));
            if is_leader() {
                bulk::wait_for_stores();
                phase::arrive_expecting(barrier, WARP_ROWS * self.shape.columns * 2);
                self.each_panel(corner, |offset, at| bulk::load(offset, map, at, barrier));
            }
            warp::sync_warp();
        }
    }

    #[inline(always)]
    unsafe fn finish(&mut self, mut sums: Sums<1, N>, corner: [u32; 2]) {
        let (args, results) = (self.args, &self.results);
        // SAFETY: the type's conditions. Each lane reads saved values only where it then stages,
        // and warp barriers lie on both sides of the staging.
        unsafe {
            if PRODUCT == INPUT_GRAD && self.fuses_relu() {
                phase::wait(self.ring.own_barrier(self.warp), self.saved_parity);
                self.saved_parity ^= 1;
                sums.relu_backward(results);
            }
            bulk::wait_for_stores();
            warp::sync_warp();
            sums.stage(results, PRODUCT == FORWARD && self.fuses_relu());
            bulk::publish();
            warp::sync_warp();
            if args.bulk_epilogue {
                let map = argument::address(args, offset_of!(HopperArgs, out));
                if is_leader() {
                    self.each_panel(corner, |offset, at| bulk::store(offset, map, at));
                }
            } else {
                finish_rows::<T, PRODUCT>(
                    &args.epilogue,
                    (results, Team::warp(afresh(warp::lane_id()), 0, WARP_ROWS)),
                    corner,
                );
            }
            warp::sync_warp();
        }
    }
}
