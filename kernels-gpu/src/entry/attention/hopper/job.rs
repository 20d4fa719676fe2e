//! Which jobs a block takes, and where each of their steps starts.

use crate::abi::{AttentionShape, TileOrder, TilePlace};
use crate::device::hopper::dependent_launch;
use crate::device::{thread, warp};
use crate::rules::attention::Mask;

/// One tile of one head.
#[derive(Clone, Copy)]
pub struct Job {
    /// The sequence and the head.
    pub head: [u32; 2],
    /// The sequence and the key head.
    pub key_head: [u32; 2],
    /// The tile's rank in its head, from the costliest under a causal mask: the last tile of queries,
    /// or the first of keys.
    pub place: u32,
    pub mask: Mask,
}

/// Calls `work` with each of this block's jobs, once the kernel before this one has ended.
///
/// The jobs are dealt out to the blocks and back again, like 0 1 2 2 1 0. While their cost falls or
/// rises steadily, each block then gets the same amount of work, with no counter to share. So that the
/// cost never jumps, every other section of the order runs from its cheapest tiles up.
///
/// # Safety
/// The contract, and every lane of the warp makes this call.
#[cfg_attr(gpu, inline(always))]
pub unsafe fn each_job(order: TileOrder, shape: &AttentionShape, mut work: impl FnMut(Job)) {
    let (blocks, mut index) = (thread::grid_dim_x(), thread::block_idx_x());
    let mut stride = 2 * (blocks - index) - 1;
    dependent_launch::wait_for_earlier();
    dependent_launch::let_next_start();
    while index < order.len {
        let TilePlace { head, key_head, rank, later_sections } = order.place(index);
        let place = if later_sections % 2 == 0 { rank } else { order.tiles - 1 - rank };
        // SAFETY: the caller's conditions. The shuffles tell the compiler that all lanes have the same
        // lengths, so that it keeps the steps' addresses in uniform registers, where `wgmma` needs them.
        let mask = unsafe {
            let Mask { queries, keys, .. } = shape.mask(head[0]);
            Mask::new(warp::shuffle(queries, 0), warp::shuffle(keys, 0), shape.causal)
        };
        work(Job { head, key_head, place, mask });
        (index, stride) = (index + stride, 2 * blocks - stride);
    }
}

/// The positions of one step, in a sequence that has some valid ones there.
///
/// TMA would load the padding after those, and even a weight of 0 passes on a NaN. So the last step is
/// moved back until it ends with the valid positions. It then starts with some that it must hide: they
/// belong to the step before, or lie before the sequence, where TMA gives zeros.
#[derive(Clone, Copy)]
pub struct Window {
    /// The first position that is loaded, which may be negative.
    pub first: i32,
    /// How many are to be hidden.
    pub repeated: u32,
}

impl Window {
    /// For step number `index` of `len` positions each, where `valid` positions count.
    #[cfg_attr(gpu, inline(always))]
    pub fn new(index: u32, len: u32, valid: u32) -> Self {
        let repeated = ((index + 1) * len).saturating_sub(valid);
        Self { first: (index * len) as i32 - repeated as i32, repeated }
    }
}
