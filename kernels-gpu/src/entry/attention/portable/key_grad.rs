//! The second kernel of the backward pass: `dK` and `dV`.
//!
//! Its scores are transposed, with a row for each key, so that `Pᵀ` and `dSᵀ` are left operands where
//! they lie in registers.

use super::block::{Block, Head, TERM_BYTES};
use crate::abi::{AttentionGradArgs, PortableArgs, TilePlace, VECTOR_BYTES};
use crate::collective::matrix::accumulator::Accumulator;
use crate::device::{afresh, copy, shared, thread, warp};
use crate::entry::attention::scores::{QUAD, mask_queries, scale_valid_rows};
use crate::rules::Stored;
use crate::rules::attention::{QueryTerms, exponent_scale};

/// A step: a tile of queries in one head of the group.
///
/// Steps run from the last tile back. Every block of a head then starts on the same queries, and they
/// keep close enough to share them in the L2 cache.
#[derive(Clone, Copy)]
struct Step {
    tile: u32,
    member: u32,
}

impl Step {
    /// Returns this step, and moves on to the next.
    #[cfg_attr(gpu, inline(always))]
    fn take(&mut self, group: u32) -> Self {
        let next = match self.member + 1 {
            member if member < group => Self { member, ..*self },
            _ => Self { tile: self.tile.wrapping_sub(1), member: 0 },
        };
        core::mem::replace(self, next)
    }
}

pub unsafe fn key_grad<
    T: Stored,
    const W: usize,
    const M: usize,
    const N: usize,
    const HOLDS: bool,
>(
    PortableArgs { pass: args, order }: &PortableArgs<AttentionGradArgs>,
) {
    let (block, forward, shape) = (Block::<T, W, M, N, 2>::NEW, &args.forward, &args.forward.shape);
    let [rows, warp_rows, step_len] = block.extents();
    // The first tile is seen by the most queries, and so goes first.
    let TilePlace { head: head @ [sequence, key_head], rank: tile, .. } =
        order.place(thread::block_idx_x());
    let (top, first_key) = (tile * rows, tile * rows + block.warp_top());
    let (mut dk, mut dv) = (block.zeros(), block.zeros());

    // SAFETY: the contract. Every branch around a barrier is the same for the whole block, and every
    // other for the whole warp. The first kernel left terms for whole tiles of queries.
    unsafe {
        let mask = shape.mask(sequence);
        let tiles = mask.query_tiles(top, step_len);
        let [mut loaded, mut computed] = [Step { tile: tiles.end.wrapping_sub(1), member: 0 }; 2];
        Head { tensor: &forward.k, head, len: mask.keys }.load_into(&block.kept(0), top);
        Head { tensor: &forward.v, head, len: mask.keys }.load_into(&block.kept(1), top);
        block.each_step(
            (tiles.end - tiles.start) * shape.group,
            #[cfg_attr(gpu, inline(always))]
            |_, stage| {
                let (Step { tile, member }, [q, dy]) =
                    (loaded.take(shape.group), block.stage(stage));
                let (head, top) = ([sequence, key_head * shape.group + member], tile * step_len);
                Head { tensor: &forward.q, head, len: mask.queries }.load_into(&q, top);
                Head { tensor: &args.dy, head, len: mask.queries }.load_into(&dy, top);
                let byte = afresh(thread::thread_idx_x()) * VECTOR_BYTES;
                if byte < step_len * TERM_BYTES {
                    let first = shape.first_row(head, AttentionGradArgs::term_rows(shape.queries));
                    let address = args.terms.at(first + top as usize).address() + u64::from(byte);
                    copy::start(block.terms(stage) + byte, address, VECTOR_BYTES);
                }
            },
            #[cfg_attr(gpu, inline(always))]
            || (block.own_rows(0, HOLDS), block.own_rows(1, HOLDS)),
            #[cfg_attr(gpu, inline(always))]
            |(k, v), _, stage| {
                let first_query = computed.take(shape.group).tile * step_len;
                if mask.first_query(first_key) < mask.queries.min(first_query + step_len) {
                    let [q, dy] = block.stage(stage);
                    let mut scores = block.dot_products(k, &q);
                    if first_query < mask.first_query(first_key + warp_rows - 1) {
                        mask_queries(&mut scores, mask, [first_query, first_key]);
                    }
                    let mut grads = block.dot_products(v, &dy);
                    differentiate([&mut scores, &mut grads], block.terms(stage), shape.scale);
                    block.add_weighted(&mut dv, &scores, &dy);
                    block.add_weighted(&mut dk, &grads, &q);
                }
            },
        );
        // Worked out anew, since the loop has no registers to keep it in.
        let TilePlace { head, rank: tile, .. } = order.place(afresh(thread::block_idx_x()));
        let top = tile * rows;
        let valid = shape.mask(head[0]).keys.saturating_sub(top + block.warp_top());
        scale_valid_rows(&mut dk, shape.scale, valid);
        scale_valid_rows(&mut dv, 1.0, valid);
        block.write(dk, 0, Head { tensor: &args.dk, head, len: shape.keys }, top);
        block.write(dv, 1, Head { tensor: &args.dv, head, len: shape.keys }, top);
    }
}

/// Turns `Sᵀ` into `Pᵀ`, and `dPᵀ` into `dSᵀ`.
///
/// # Safety
/// Shared memory has the terms of their queries from `offset` on.
#[cfg_attr(gpu, inline(always))]
unsafe fn differentiate<const M: usize, const N: usize>(
    [scores, grads]: [&mut Accumulator<M, N>; 2],
    offset: u32,
    scale: f32,
) {
    let own = offset + warp::lane_id() % QUAD * 2 * TERM_BYTES;
    for n in 0..N {
        // SAFETY: the caller's condition.
        let words = unsafe { shared::load_wide(own + 8 * n as u32 * TERM_BYTES) };
        for m in 0..M {
            for i in 0..4 {
                let term = |which: usize| f32::from_bits(words[i % 2 * 2 + which]);
                let terms = QueryTerms { offset: term(0), projection: term(1) };
                let (score, grad) = (&mut scores.fragments[m][n][i], &mut grads.fragments[m][n][i]);
                *score = terms.probability(*score, exponent_scale(scale));
                *grad = terms.score_grad(*score, *grad);
            }
        }
    }
}
