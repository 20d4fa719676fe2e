//! The GEMM on the tensor cores of sm_80 and later. `f32` is taken as TF32.

use super::epilogue::Epilogue;
use crate::abi::{GemmArgs, Layout, NN, NT, TN, VECTOR_BYTES};
use crate::collective::matrix::accumulator::{Accumulator, KBlock};
use crate::collective::matrix::column_sums::ColumnSums;
use crate::collective::matrix::job::Job;
use crate::collective::matrix::pipeline::each_step;
use crate::collective::matrix::row_broadcast::RowBroadcast;
use crate::collective::matrix::tile::{Team, Tile};
use crate::collective::matrix::unaligned::Words;
use crate::device::{Reuse, WARP_SIZE, afresh, copy, thread};
use crate::rules::{Real, Stored};
use crate::shapes::{MMA, MMA_BOUNDS, STEP_BYTES};

const THREADS: u32 = MMA_BOUNDS.threads;
/// The four warps lie two down and two across.
const WARPS: [u32; 2] = [2, 2];
const WARP_SHAPE: [u32; 2] = [MMA.rows / WARPS[0], MMA.columns / WARPS[1]];
/// A warp's fragments, down and across.
const M: usize = WARP_SHAPE[0] as usize / 16;
const N: usize = WARP_SHAPE[1] as usize / 8;
const K_BLOCKS: u32 = STEP_BYTES / (2 * VECTOR_BYTES);
const AHEAD: u32 = MMA.stages - 2;

pub unsafe fn gemm<T: Stored<Real = f32>, L: Layout, E: Epilogue>(args: &GemmArgs<L, E>) {
    let (job, warp) = (job_of_block(args), thread::thread_idx_x() / WARP_SIZE);
    let corner = [warp / WARPS[1] * WARP_SHAPE[0], warp % WARPS[1] * WARP_SHAPE[1]];
    let mut accumulator = Accumulator::<M, N>::zero(corner);
    let mut sums_of_a = ColumnSums::new(MMA.rows / (THREADS / WARP_SIZE));

    // SAFETY: the contract. Every branch is the same for the whole block, and each main loop leaves
    // shared memory free.
    unsafe {
        let row = RowBroadcast::load::<T>(&args.added_row(&job), job.corner[1] + corner[1], N);
        args.output.epilogue.resume(&mut accumulator, job.corner);
        if L::IS_CHOSEN_AT_LAUNCH {
            multiply_part::<T, NT>(args, &mut accumulator);
            multiply_part::<T, NN>(args, &mut accumulator);
            multiply_part::<T, TN>(args, &mut accumulator);
        } else {
            main_loop::<T, L>(args, &job, &mut accumulator, |a| {
                if args.sums_a(&job) {
                    sums_of_a.add_in_loop(a);
                }
            });
        }

        let job = job_of_block(args);
        if args.sums_a(&job) {
            args.store_sums_of_a(&sums_of_a, &job);
        }
        if E::MAY_ADD_ROW {
            row.add_to::<T, M, N>(&mut accumulator);
        }
        if args.partials.is_present() {
            return accumulator.store(&args.partial_c(&job), job.corner);
        }
        if !args.output.epilogue.suspend(&mut accumulator, job.corner) {
            finish::<T, E>(args, &job, &mut accumulator);
        }
    }
}

/// This block's job. It is worked out anew each time, because the main loop has no registers for it.
#[cfg_attr(gpu, inline(always))]
fn job_of_block<E>(args: &GemmArgs<impl Layout, E>) -> Job {
    let mut job = Job::new(&args.schedule, MMA, afresh(thread::block_idx_x()));
    job.unfold(args, MMA);
    job
}

/// Adds the product over the job's steps to the accumulator, and shows each tile of `A` to `visit_a`.
///
/// A multiprocessor has too few of these warps to hide one's waits behind the others. So a warp reads
/// each k-block while it multiplies the one before, even across the barrier between two steps, and
/// starts its copies between its products. The first product is of zeros, and the last follows the loop.
///
/// # Safety
/// The contract. Every thread makes this call, and shared memory is free.
#[cfg_attr(gpu, inline(always))]
unsafe fn main_loop<T: Stored, L: Layout>(
    args: &GemmArgs<impl Layout, impl Epilogue>,
    job: &Job,
    accumulator: &mut Accumulator<M, N>,
    mut visit_a: impl FnMut(&Tile<T>),
) {
    let mut held = KBlock::ZERO;
    // SAFETY: the caller's conditions. A step's first two k-blocks start the copies of `A` and of `B`.
    unsafe {
        each_step::<T, L, AHEAD>([&args.a, &args.b], (MMA, THREADS), job, |tiles, copies| {
            for k_block in 0..K_BLOCKS {
                accumulator.multiply_and_reload::<T, L>(&mut held, tiles, k_block);
                if k_block < 2 {
                    copies.start(k_block as usize);
                }
            }
            visit_a(&tiles[0]);
        });
        accumulator.multiply_last::<T>(&held);
    }
}

/// For a layout that is chosen at launch: runs the main loop over those of the job's steps in which
/// its operands lie as in `Fixed`.
///
/// # Safety
/// As for [`main_loop`].
#[cfg_attr(gpu, inline(always))]
unsafe fn multiply_part<T: Stored, Fixed: Layout>(
    args: &GemmArgs<impl Layout, impl Epilogue>,
    accumulator: &mut Accumulator<M, N>,
) {
    let job = job_of_block(args);
    let turn = |which| job.first_mn_major_step(&args.layout, MMA, which).min(job.steps.end);
    let steps = match Fixed::MN_MAJOR {
        [true, _] => turn(0)..job.steps.end,
        [false, true] => turn(1)..turn(0),
        [false, false] => 0..turn(1),
    };
    if !steps.is_empty() {
        // SAFETY: the caller's conditions.
        unsafe { main_loop::<T, Fixed>(args, &Job { steps, ..job }, accumulator, |_| ()) }
    }
}

/// The epilogue of a GEMM that is not split. In registers, all of the source's loads are in flight at
/// once, and so are all of the stores.
///
/// # Safety
/// As for [`main_loop`].
#[cfg_attr(gpu, inline(always))]
unsafe fn finish<T: Stored<Real = f32>, E: Epilogue>(
    args: &GemmArgs<impl Layout, E>,
    job: &Job,
    accumulator: &mut Accumulator<M, N>,
) {
    let (output, epilogue) = (&args.output, &args.output.epilogue);
    let (results, block) =
        (Tile::<T>::new(0, [MMA.rows, MMA.columns]), (afresh(thread::thread_idx_x()), THREADS));
    let in_registers = epilogue.works_in_registers();
    // SAFETY: the caller's conditions. A barrier follows each filling of the tile, and a lane reads
    // the source only where it then stages its own results.
    unsafe {
        let [of_product, of_source] = epilogue.weights(job.batch_index);
        if E::BLENDS {
            accumulator.scale(of_product);
        }
        let source = epilogue.source().in_batch(job.batch_index);
        if E::MAY_HAVE_SOURCE && in_registers && source.is_present() {
            results.fill_among(block, &source, job.corner, false);
            copy::commit();
            copy::wait::<0>();
            thread::sync_threads();
            accumulator.combine_with(&results, |sum, x| match E::BLENDS {
                true => Real::mul_add(of_source, x, sum),
                false => E::combine::<T>(sum, x),
            });
        }
        epilogue.stage(accumulator, &results, in_registers);
        thread::sync_threads();
        let team = Team::among(block, MMA.rows);
        let c = output.c.in_batch(job.batch_index);
        if !in_registers {
            output.finish_rows((&results, team), job.batch_index, job.corner);
        } else if c.is_aligned() {
            results.drain(team, &c, job.corner, Reuse::Soon);
        } else {
            Words::new(&results, block, &c, job.corner).drain();
        }
    }
}
