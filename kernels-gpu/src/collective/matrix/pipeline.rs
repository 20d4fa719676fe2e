//! The main loop of the portable products: `cp.async` fills later stages while one is multiplied.

use super::job::Job;
use super::tile::{Tile, swapped_if};
use crate::abi::{Product, ProductArgs, transposed};
use crate::device::{afresh, copy, opaque, thread};
use crate::rules::Stored;
use crate::shapes::Shape;

/// Shows `multiply` the tiles of `A` and `B` for each of the job's steps. `AHEAD` is two less than
/// the stages. When it returns, shared memory is free.
///
/// # Safety
/// Every thread of the block makes this call, under the launch contract.
#[inline(always)]
pub unsafe fn each_step<T: Stored, const PRODUCT: Product, const AHEAD: u32>(
    args: &ProductArgs,
    shape: Shape,
    job: &Job,
    mut multiply: impl FnMut(&Tile<T>, &Tile<T>),
) {
    let [a_transposed, b_transposed] = transposed(PRODUCT);
    let operands = |stage: u32| {
        let a = Tile::<T>::operand(stage * shape.stage_bytes(), shape.rows, a_transposed);
        (Tile::<T>::operand(a.end(), shape.columns, b_transposed), a)
    };
    // A round loads one step into `stage`, and multiplies the oldest, which is in the next.
    let (lead, mut stage) = (AHEAD + 1, 0);
    let mut step = job.steps.start;
    while opaque(step) < job.steps.end + lead {
        copy::wait::<AHEAD>();
        // SAFETY: the caller's conditions. The barrier shows everyone the oldest step, and ends
        // the last round's reads of `stage`.
        unsafe {
            thread::sync_threads();
            if step < job.steps.end {
                let ((b, a), k) = (operands(stage), step * Tile::<T>::STEP);
                a.fill(
                    thread::thread_idx_x(),
                    &args.a,
                    swapped_if(a_transposed, [job.corner[0], k]),
                );
                b.fill(
                    thread::thread_idx_x(),
                    &args.b,
                    swapped_if(b_transposed, [job.corner[1], k]),
                );
            }
        }
        copy::commit();
        stage = if stage == lead { 0 } else { stage + 1 };
        if step >= job.steps.start + lead {
            let (b, a) = operands(afresh(stage));
            multiply(&a, &b);
        }
        step += 1;
    }
    // SAFETY: the caller's condition.
    unsafe { thread::sync_threads() };
}
