//! The first kernel of the backward pass: each query's terms, and `dQ`.

use super::block::Block;
use super::queries::Queries;
use crate::abi::{AttentionGradArgs, PortableArgs};
use crate::device::thread;
use crate::entry::attention::scores::scale_valid_rows;
use crate::entry::attention::terms::make_terms;
use crate::rules::Stored;
use crate::rules::attention::exponent_scale;

pub unsafe fn query_grad<
    T: Stored<Real = f32>,
    const W: usize,
    const M: usize,
    const N: usize,
    const HOLDS: bool,
>(
    PortableArgs { pass: args, order }: &PortableArgs<AttentionGradArgs>,
) {
    let (block, forward) = (Block::<T, W, M, N, 2>::NEW, &args.forward);
    let mut dq = block.zeros();

    // SAFETY: the contract. Every branch around a barrier is the same for the whole block, and every
    // other for the whole warp. A barrier ends the reads of the spare tile.
    unsafe {
        let queries = Queries::of_block(&block, forward, order);
        queries.valid_in(&forward.q).load_into(&block.kept(0), queries.top);
        queries.valid_in(&args.dy).load_into(&block.kept(1), queries.top);
        queries.valid_in(&forward.y).load_into(&block.spare(), queries.top);
        block.each_step(
            if args.dq.is_present() { queries.steps() } else { 0 },
            #[cfg_attr(gpu, inline(always))]
            |step, stage| queries.load(step, stage),
            #[cfg_attr(gpu, inline(always))]
            || {
                let (tiles, tops) =
                    ([block.spare(), block.kept(1)], [block.warp_top(), queries.warp_top]);
                let terms = make_terms::<T, M>(args, tiles, queries.head, tops);
                thread::sync_threads();
                (block.own_rows(0, HOLDS), block.own_rows(1, HOLDS), terms)
            },
            #[cfg_attr(gpu, inline(always))]
            |(q, dy, terms), step, stage| {
                if queries.see_any_of(step) {
                    let [k, v] = block.stage(stage);
                    let mut scores = block.dot_products(q, &k);
                    queries.mask(&mut scores, step);
                    let grads = block.dot_products(dy, &v);
                    for m in 0..M {
                        for n in 0..N {
                            for i in 0..4 {
                                let (terms, score) =
                                    (terms[m][i / 2], &mut scores.fragments[m][n][i]);
                                let p =
                                    terms.probability(*score, exponent_scale(forward.shape.scale));
                                *score = terms.score_grad(p, grads.fragments[m][n][i]);
                            }
                        }
                    }
                    block.add_weighted(&mut dq, &scores, &k);
                }
            },
        );
        scale_valid_rows(
            &mut dq,
            forward.shape.scale,
            queries.mask.queries.saturating_sub(queries.warp_top),
        );
        block.write(dq, 0, queries.all_in(&args.dq), queries.top);
    }
}
