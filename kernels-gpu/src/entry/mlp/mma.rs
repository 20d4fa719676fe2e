//! Products on the tensor cores of sm_80 and later. `f32` is taken as TF32.

use super::epilogue::{bias_of, finish_rows, store_bias_grad, sums_bias_grad};
use crate::abi::{CELL_BYTES, FORWARD, Product, ProductArgs};
use crate::collective::matrix::column_sums::ColumnSums;
use crate::collective::matrix::job::Job;
use crate::collective::matrix::pipeline::each_step;
use crate::collective::matrix::sums::{Bias, Sums};
use crate::collective::matrix::tile::{Team, Tile};
use crate::device::{WARP_SIZE, thread};
use crate::rules::Stored;
use crate::shapes::{MMA, STEP_BYTES, THREADS};

/// The eight warps lie two down and four across.
const WARPS: [u32; 2] = [2, 4];
const WARP_SHAPE: [u32; 2] = [MMA.rows / WARPS[0], MMA.columns / WARPS[1]];
const EIGHTS: usize = WARP_SHAPE[1] as usize / 8;

pub unsafe fn product<T: Stored<Real = f32>, const PRODUCT: Product>(args: &ProductArgs) {
    let ProductArgs { epilogue, partials, schedule, .. } = args;
    let (rank, job) = (thread::thread_idx_x(), Job::new(schedule, MMA, thread::block_idx_x()));
    let warp = rank / WARP_SIZE;
    let corner = [warp / WARPS[1] * WARP_SHAPE[0], warp % WARPS[1] * WARP_SHAPE[1]];
    let mut sums = Sums::<{ WARP_SHAPE[0] as usize / 16 }, EIGHTS>::zero(corner);
    let share = MMA.rows / (THREADS / WARP_SIZE);
    let mut bias_grad = ColumnSums::new(warp * share, share);

    // SAFETY: the contract. Every branch is the same for the whole block, each warp stages its own
    // part of the tile, and a barrier comes before that is read.
    unsafe {
        let bias =
            Bias::load::<T>(&bias_of::<PRODUCT>(epilogue, &job), job.corner[1] + corner[1], EIGHTS);
        each_step::<T, PRODUCT, { MMA.stages - 2 }>(args, MMA, &job, |a, b| {
            for slice in 0..STEP_BYTES / (2 * CELL_BYTES) {
                sums.multiply::<T, PRODUCT>([a, b], slice);
            }
            if sums_bias_grad::<PRODUCT>(epilogue, &job) {
                bias_grad.add(a);
            }
        });

        if sums_bias_grad::<PRODUCT>(epilogue, &job) {
            store_bias_grad(&bias_grad, (epilogue, partials), &job);
        }
        if PRODUCT == FORWARD {
            sums.add_bias::<T>(&bias);
        }
        if partials.is_present() {
            return sums.store(&partials.part(job.part)[0], job.corner);
        }
        let results = Tile::<T>::new(0, [MMA.rows, MMA.columns]);
        sums.stage(&results, false);
        thread::sync_threads();
        finish_rows::<T, PRODUCT>(epilogue, (&results, Team::block(rank, MMA.rows)), job.corner);
    }
}
