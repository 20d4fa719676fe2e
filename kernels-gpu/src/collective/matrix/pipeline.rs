//! The main loop of the portable GEMMs: `cp.async` fills later stages while one is multiplied.

use super::feed::Feed;
use super::job::Job;
use super::tile::Tile;
use crate::abi::{Layout, Matrix};
use crate::device::{afresh, copy, opaque, thread};
use crate::rules::Stored;
use crate::shapes::TileShape;

/// The copies that fill a later step's tiles. A kernel chooses where among its products they start.
pub struct Copies<'a, T> {
    feeds: &'a [Feed<'a>; 2],
    tiles: [Tile<T>; 2],
    step: u32,
}

impl<T: Stored> Copies<'_, T> {
    /// Starts those of operand `which`.
    ///
    /// # Safety
    /// Every thread of the block makes this call, once for each operand.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn start(&self, which: usize) {
        // SAFETY: the caller's conditions and those of `each_step`, which has freed the tiles.
        unsafe { self.feeds[which].start_if_whole(&self.tiles[which], self.step) }
    }

    /// # Safety
    /// Every thread of the block makes this call, instead of those to [`Self::start`].
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn start_both(&self) {
        // SAFETY: the caller's conditions.
        unsafe {
            self.start(0);
            self.start(1);
        }
    }
}

/// Calls `multiply` with the tiles of `A` and `B` for each of the job's steps, and with the copies that
/// it must start. `AHEAD` is two less than the number of stages. When it returns, shared memory is free.
///
/// # Safety
/// All of the block's `threads` make this call, under the launch contract.
#[cfg_attr(gpu, inline(always))]
pub unsafe fn each_step<T: Stored, L: Layout, const AHEAD: u32>(
    [a, b]: [&Matrix; 2],
    (shape, threads): (TileShape, u32),
    job: &Job,
    mut multiply: impl FnMut(&[Tile<T>; 2], &Copies<'_, T>),
) {
    let tiles_in = |stage| Tile::<T>::stage::<L>(shape, stage);
    let feed = |operand, which: usize| {
        Feed::new((operand, L::MN_MAJOR[which]), (job, which), (&tiles_in(0)[which], threads))
    };
    let feeds = [feed(a, 0), feed(b, 1)];
    let first_ragged_step = feeds[0].first_ragged_step.min(feeds[1].first_ragged_step);

    // Each round copies a step into `stage`, and multiplies the oldest step, in the stage after it.
    let (lead, mut stage) = (AHEAD + 1, 0);
    let mut step = job.steps.start;
    // SAFETY: the caller's conditions. A round's barrier makes the oldest step visible to every
    // thread, and ends the last round's reads of `stage`.
    unsafe {
        while opaque(step) < job.steps.end + lead {
            copy::wait::<AHEAD>();
            thread::sync_threads();
            let copies = Copies { feeds: &feeds, tiles: tiles_in(stage), step };
            stage = if stage == lead { 0 } else { stage + 1 };
            if step >= job.steps.start + lead {
                multiply(&tiles_in(afresh(stage)), &copies);
            } else {
                copies.start_both();
            }
            if (first_ragged_step..job.steps.end).contains(&step) {
                feeds[0].start_if_ragged(&copies.tiles[0], step);
                feeds[1].start_if_ragged(&copies.tiles[1], step);
            }
            copy::commit();
            step += 1;
        }
        thread::sync_threads();
    }
}
