//! The GEMM on the tensor cores of sm_80 and later. `f32` is taken as TF32.

use super::epilogue::Epilogue;
use crate::abi::{GemmArgs, Layout, VECTOR_BYTES};
use crate::collective::matrix::accumulator::Accumulator;
use crate::collective::matrix::column_sums::ColumnSums;
use crate::collective::matrix::job::Job;
use crate::collective::matrix::pipeline::each_step;
use crate::collective::matrix::row_broadcast::RowBroadcast;
use crate::collective::matrix::tile::{Team, Tile};
use crate::device::{WARP_SIZE, afresh, thread};
use crate::rules::Stored;
use crate::shapes::{MMA, STEP_BYTES, THREADS};

/// The eight warps lie two down and four across.
const WARPS: [u32; 2] = [2, 4];
const WARP_SHAPE: [u32; 2] = [MMA.rows / WARPS[0], MMA.columns / WARPS[1]];
/// A warp's fragments, down and across.
const M: usize = WARP_SHAPE[0] as usize / 16;
const N: usize = WARP_SHAPE[1] as usize / 8;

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
        each_step::<T, L, { MMA.stages - 2 }>([&args.a, &args.b], MMA, &job, |a, b| {
            for k_block in 0..STEP_BYTES / (2 * VECTOR_BYTES) {
                accumulator.multiply::<T, L>([a, b], k_block);
            }
            if args.sums_a(&job) {
                sums_of_a.add(a);
            }
        });

        // The main loop that may sum `A` has no registers to keep the job in.
        let job = if L::MN_MAJOR[0] {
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
        accumulator.stage(&results);
        thread::sync_threads();
        let team = Team::block(afresh(thread::thread_idx_x()), MMA.rows);
        args.output.finish_rows((&results, team), job.batch_index, job.corner);
    }
}
