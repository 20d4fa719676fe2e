//! The main loop of the portable GEMMs: `cp.async` fills later stages while one is multiplied.

use super::job::Job;
use super::tile::{Tile, swapped_if};
use crate::abi::{Layout, Matrix};
use crate::device::{afresh, copy, opaque, thread};
use crate::rules::Stored;
use crate::shapes::TileShape;

/// Calls `multiply` with the tiles of `A` and `B` for each of the job's steps. `AHEAD` is two less
/// than the number of stages. When it returns, shared memory is free.
///
/// # Safety
/// Every thread of the block makes this call, under the launch contract.
#[inline(always)]
pub unsafe fn each_step<T: Stored, L: Layout, const AHEAD: u32>(
    [a, b]: [&Matrix; 2],
    shape: TileShape,
    job: &Job,
    mut multiply: impl FnMut(&Tile<T>, &Tile<T>),
) {
    // With an MN-major `A`, which it may also sum, the kernel for half types has no registers to
    // spare. It computes most of its addresses again at each step.
    let is_tight = L::MN_MAJOR[0] && T::STORED_AS.is_half();
    // Each round loads a step into `stage`, and multiplies the oldest step, in the stage after it.
    let (lead, mut stage) = (AHEAD + 1, 0);
    let mut step = job.steps.start;
    while opaque(step) < job.steps.end + lead {
        copy::wait::<AHEAD>();
        // SAFETY: the caller's conditions. The barrier makes the oldest step visible to every
        // thread, and ends the last round's reads of `stage`.
        unsafe {
            thread::sync_threads();
            if step < job.steps.end {
                let (tiles, k) = (Tile::<T>::stage::<L>(shape, stage), step * Tile::<T>::STEP);
                let fill = |which: usize, operand: &Matrix| {
                    let corner = swapped_if(L::MN_MAJOR[which], [job.corner[which], k]);
                    let rank = thread::thread_idx_x();
                    let rank = if is_tight && which == 0 { afresh(rank) } else { rank };
                    tiles[which].fill_with(
                        rank,
                        &operand.in_batch(job.batch_index),
                        corner,
                        is_tight,
                    );
                };
                fill(0, a);
                fill(1, b);
            }
        }
        copy::commit();
        stage = if stage == lead { 0 } else { stage + 1 };
        if step >= job.steps.start + lead {
            let [a, b] = Tile::stage::<L>(shape, afresh(stage));
            multiply(&a, &b);
        }
        step += 1;
    }
    // SAFETY: the caller's condition.
    unsafe { thread::sync_threads() };
}
