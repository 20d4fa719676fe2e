//! What the two kernels share whose blocks keep a tile of queries.

use core::ops::Range;

use super::block::{Block, Head};
use crate::abi::{AttentionArgs, Heads, TileOrder, TilePlace};
use crate::collective::matrix::accumulator::Accumulator;
use crate::device::{afresh, thread};
use crate::entry::attention::scores::mask_keys;
use crate::rules::Stored;
use crate::rules::attention::Mask;

/// A block's queries, and the keys that they see.
///
/// Its unsafe methods have the conditions of [`Block`]'s.
pub struct Queries<'a, B> {
    args: &'a AttentionArgs,
    /// The sequence and the head.
    pub head: [u32; 2],
    key_head: [u32; 2],
    /// The block's first query.
    pub top: u32,
    /// The warp's first query.
    pub warp_top: u32,
    pub mask: Mask,
    block: &'a B,
}

impl<'a, T: Stored, const W: usize, const M: usize, const N: usize, const KEPT: u32>
    Queries<'a, Block<T, W, M, N, KEPT>>
{
    const ROWS: u32 = Block::<T, W, M, N, KEPT>::ROWS;
    const WARP_ROWS: u32 = Block::<T, W, M, N, KEPT>::WARP_ROWS;
    const STEP: u32 = Block::<T, W, M, N, KEPT>::STEP;

    /// The last tile sees the most keys, and so goes first.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn of_block(
        block: &'a Block<T, W, M, N, KEPT>,
        args: &'a AttentionArgs,
        order: &TileOrder,
    ) -> Self {
        let TilePlace { head, key_head, rank, .. } = order.place(afresh(thread::block_idx_x()));
        let top = (order.tiles - 1 - rank) * Self::ROWS;
        Self {
            args,
            head,
            key_head,
            top,
            warp_top: top + block.warp_top(),
            // SAFETY: the type's conditions.
            mask: unsafe { args.shape.mask(head[0]) },
            block,
        }
    }

    /// The valid queries of this head, in a tensor that has a row for each.
    #[cfg_attr(gpu, inline(always))]
    pub fn valid_in(&self, tensor: &'a Heads) -> Head<'a> {
        Head { tensor, head: self.head, len: self.mask.queries }
    }

    /// Likewise, with the padding.
    #[cfg_attr(gpu, inline(always))]
    pub fn all_in(&self, tensor: &'a Heads) -> Head<'a> {
        Head { tensor, head: self.head, len: self.args.shape.queries }
    }

    #[cfg_attr(gpu, inline(always))]
    pub fn steps(&self) -> u32 {
        self.mask.keys_seen_by_any(self.top..self.top + Self::ROWS).div_ceil(Self::STEP)
    }

    /// Starts loading a step's keys and values.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn load(&self, step: u32, stage: u32) {
        let [keys, values] = self.block.stage(stage);
        let valid_in = |tensor| Head { tensor, head: self.key_head, len: self.mask.keys };
        // SAFETY: the type's conditions.
        unsafe {
            valid_in(&self.args.k).load_into(&keys, step * Self::STEP);
            valid_in(&self.args.v).load_into(&values, step * Self::STEP);
        }
    }

    /// Whether any of the warp's queries sees a key of this step.
    #[cfg_attr(gpu, inline(always))]
    pub fn see_any_of(&self, step: u32) -> bool {
        step * Self::STEP < self.mask.keys_seen_by_any(self.of_warp())
    }

    /// Masks the warp's scores, if this step is at an edge of the mask.
    #[cfg_attr(gpu, inline(always))]
    pub fn mask(&self, scores: &mut Accumulator<M, N>, step: u32) {
        if (step + 1) * Self::STEP > self.mask.keys_seen_by_all(self.of_warp()) {
            mask_keys(scores, self.mask, [self.warp_top, step * Self::STEP]);
        }
    }

    #[cfg_attr(gpu, inline(always))]
    fn of_warp(&self) -> Range<u32> {
        let top = afresh(self.warp_top);
        top..top + Self::WARP_ROWS
    }
}
