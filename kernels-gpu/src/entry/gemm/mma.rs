//! The GEMM on the tensor cores of sm_80 and later. `f32` is taken as TF32.

use super::epilogue::Epilogue;
use crate::abi::{GemmArgs, Layout, NN, NT, TN, VECTOR_BYTES};
use crate::collective::matrix::accumulator::Accumulator;
use crate::collective::matrix::column_sums::ColumnSums;
use crate::collective::matrix::job::Job;
use crate::collective::matrix::pipeline::each_step;
use crate::collective::matrix::row_broadcast::RowBroadcast;
use crate::collective::matrix::tile::{Team, Tile};
use crate::device::{WARP_SIZE, afresh, copy, thread};
use crate::rules::{Real, Stored};
use crate::shapes::{MMA, STEP_BYTES, THREADS};

/// The eight warps lie two down and four across.
const WARPS: [u32; 2] = [2, 4];
const WARP_SHAPE: [u32; 2] = [MMA.rows / WARPS[0], MMA.columns / WARPS[1]];
/// A warp's fragments, down and across.
const M: usize = WARP_SHAPE[0] as usize / 16;
const N: usize = WARP_SHAPE[1] as usize / 8;
const K_BLOCKS: u32 = STEP_BYTES / (2 * VECTOR_BYTES);
const AHEAD: u32 = MMA.stages - 2;

pub unsafe fn gemm<T: Stored<Real = f32>, L: Layout, E: Epilogue>(args: &GemmArgs<L, E>) {
    let job = Job::new(&args.schedule, MMA, thread::block_idx_x());
    let warp = thread::thread_idx_x() / WARP_SIZE;
    let corner = [warp / WARPS[1] * WARP_SHAPE[0], warp % WARPS[1] * WARP_SHAPE[1]];
    let mut accumulator = Accumulator::<M, N>::zero(corner);
    let mut sums_of_a = ColumnSums::new(MMA.rows / (THREADS / WARP_SIZE));

    // SAFETY: the contract. Every branch is the same for the whole block, each warp stages its own
    // part of the tile, and a barrier comes before that is read.
    unsafe {
        let row = RowBroadcast::load::<T>(&args.added_row(&job), job.corner[1] + corner[1], N);
        args.output.epilogue.resume(&mut accumulator, job.corner);
        if L::IS_CHOSEN_AT_LAUNCH {
            multiply_part::<T, NT>(args, &mut accumulator);
            multiply_part::<T, NN>(args, &mut accumulator);
            multiply_part::<T, TN>(args, &mut accumulator);
        } else {
            each_step::<T, L, AHEAD>([&args.a, &args.b], MMA, &job, |a, b| {
                for k_block in 0..K_BLOCKS {
                    accumulator.multiply::<T, L>([a, b], k_block);
                }
                if args.sums_a(&job) {
                    sums_of_a.add(a);
                }
            });
        }

        // The main loop that may sum `A` has no registers to keep the job in.
        let job = if L::IS_CHOSEN_AT_LAUNCH {
            unfolded_job(args)
        } else if L::MN_MAJOR[0] {
            Job::new(&args.schedule, MMA, afresh(thread::block_idx_x()))
        } else {
            job
        };
        if args.sums_a(&job) {
            args.store_sums_of_a(&sums_of_a, &job);
        }
        if E::MAY_ADD_ROW {
            row.add_to::<T, M, N>(&mut accumulator);
        }
        if args.partials.is_present() {
            return accumulator.store(&args.partial_c(&job), job.corner);
        }
        if args.output.epilogue.suspend(&mut accumulator, job.corner) {
            return;
        }
        let results = Tile::<T>::new(0, [MMA.rows, MMA.columns]);
        if E::BLENDS {
            blend(&args.output.epilogue, &job, &mut accumulator, &results);
        }
        accumulator.stage(&results);
        thread::sync_threads();
        let team = Team::block(afresh(thread::thread_idx_x()), MMA.rows);
        args.output.finish_rows((&results, team), job.batch_index, job.corner);
    }
}

/// This block's job, for a layout that is chosen at launch. It is worked out anew each time, because
/// the main loops have no registers to keep it in.
#[inline(always)]
fn unfolded_job<E>(args: &GemmArgs<impl Layout, E>) -> Job {
    let mut job = Job::new(&args.schedule, MMA, afresh(thread::block_idx_x()));
    job.unfold(args, MMA);
    job
}

/// Runs the main loop over those of that job's steps in which its operands lie as in `Fixed`.
///
/// # Safety
/// As for [`each_step`].
#[inline(always)]
unsafe fn multiply_part<T: Stored, Fixed: Layout>(
    args: &GemmArgs<impl Layout, impl Epilogue>,
    accumulator: &mut Accumulator<M, N>,
) {
    let job = unfolded_job(args);
    let turn = |which| job.first_mn_major_step(&args.layout, MMA, which).min(job.steps.end);
    let steps = match Fixed::MN_MAJOR {
        [true, _] => turn(0)..job.steps.end,
        [false, true] => turn(1)..turn(0),
        [false, false] => 0..turn(1),
    };
    // SAFETY: the caller's conditions, and the tiles are filled when they are multiplied.
    unsafe {
        each_step::<T, Fixed, AHEAD>([&args.a, &args.b], MMA, &Job { steps, ..job }, |a, b| {
            for k_block in 0..K_BLOCKS {
                accumulator.multiply::<T, Fixed>([a, b], k_block);
            }
        });
    }
}

/// Weights the accumulator, and adds the epilogue's source, which passes through `tile`.
///
/// # Safety
/// The contract. Every thread makes this call, and shared memory is free.
#[inline(always)]
unsafe fn blend<T: Stored<Real = f32>>(
    epilogue: &impl Epilogue,
    job: &Job,
    accumulator: &mut Accumulator<M, N>,
    tile: &Tile<T>,
) {
    // SAFETY: the caller's conditions, and a barrier follows the filling of the tile.
    unsafe {
        let ([of_product, of_source], source) =
            (epilogue.weights(job.batch_index), epilogue.source());
        accumulator.scale(of_product);
        if source.is_present() {
            tile.fill(
                afresh(thread::thread_idx_x()),
                &source.in_batch(job.batch_index),
                job.corner,
            );
            copy::commit();
            copy::wait::<0>();
            thread::sync_threads();
            accumulator.combine_with(tile, |sum, x| Real::mul_add(of_source, x, sum));
        }
    }
}
