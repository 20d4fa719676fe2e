//! What the forward pass and the queries' gradient share: a job that keeps queries.

use super::job::{Job, Window};
use super::producer::Producer;
use super::tiling::WARP_ROWS;
use crate::abi::{HOPPER_JOB_ROWS, TileOrder};
use crate::collective::matrix::accumulator::Accumulator;
use crate::device::warp;
use crate::entry::attention::scores::{QUAD, each_row, mask_keys};
use crate::rules::Stored;

/// A job's queries, and the steps of `8·N` keys that they see.
#[derive(Clone, Copy)]
pub struct Queries<const N: usize> {
    job: Job,
    /// The first query.
    pub top: u32,
    pub steps: u32,
}

impl<const N: usize> Queries<N> {
    const STEP: u32 = 8 * N as u32;

    /// The last tile sees the most keys.
    #[cfg_attr(gpu, inline(always))]
    pub fn new(job: Job, order: TileOrder) -> Self {
        let top = (order.tiles - 1 - job.place) * HOPPER_JOB_ROWS;
        let steps = job.mask.keys_seen_by_any(top..top + HOPPER_JOB_ROWS).div_ceil(Self::STEP);
        Self { job, top, steps }
    }

    /// Loads the kept tiles, and each step's keys and values.
    ///
    /// # Safety
    /// As for [`Producer`]'s methods.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn load<T: Stored>(self, producer: &mut Producer<T>) {
        let Job { head, key_head, mask, .. } = self.job;
        // SAFETY: the caller's conditions.
        unsafe {
            producer.keep(head, self.top);
            for step in 0..self.steps {
                let first = Window::new(step, Self::STEP, mask.keys).first;
                producer.walk(0, key_head, first);
                producer.walk(1, key_head, first);
            }
        }
    }

    /// Masks the scores of a warp whose first query is `top`, if this step is at an edge of the mask.
    #[cfg_attr(gpu, inline(always))]
    pub fn mask(self, scores: &mut Accumulator<1, N>, top: u32, step: u32) {
        let mask = self.job.mask;
        if (step + 1) * Self::STEP <= mask.keys_seen_by_all(top..top + WARP_ROWS) {
            return;
        }
        let Window { first, repeated } = Window::new(step, Self::STEP, mask.keys);
        mask_keys(scores, mask, [top, first as u32]);
        if repeated != 0 {
            let hidden = repeated as i32 - (warp::lane_id() % QUAD * 2) as i32;
            let hide =
                |by: u32, score| if (by as i32) < hidden { f32::NEG_INFINITY } else { score };
            each_row::<1>(|_, at| scores.map_row(at, hide));
        }
    }
}
