//! The forward pass.

use super::block::Block;
use super::queries::Queries;
use crate::abi::{AttentionArgs, PortableArgs};
use crate::entry::attention::scores::{Softmaxes, scale_rows};
use crate::entry::attention::terms::store_logs;
use crate::rules::Stored;
use crate::rules::attention::exponent_scale;

pub unsafe fn forward<
    T: Stored,
    const W: usize,
    const M: usize,
    const N: usize,
    const HOLDS: bool,
>(
    PortableArgs { pass: args, order }: &PortableArgs<AttentionArgs>,
) {
    let (block, shape) = (Block::<T, W, M, N, 1>::NEW, &args.shape);
    let (mut y, mut softmaxes) = (block.zeros(), Softmaxes::<M>::EMPTY);

    // SAFETY: the contract. Every branch around a barrier is the same for the whole block, and one
    // around a product for the whole warp. A query's outputs have one block, and its logarithm one lane.
    unsafe {
        let queries = Queries::of_block(&block, args, order);
        queries.valid_in(&args.q).load_into(&block.kept(0), queries.top);
        block.each_step(
            queries.steps(),
            #[cfg_attr(gpu, inline(always))]
            |step, stage| queries.load(step, stage),
            #[cfg_attr(gpu, inline(always))]
            || block.own_rows(0, HOLDS),
            #[cfg_attr(gpu, inline(always))]
            |q, step, stage| {
                if queries.see_any_of(step) {
                    let [k, v] = block.stage(stage);
                    let mut scores = block.dot_products(q, &k);
                    queries.mask(&mut scores, step);
                    let shrinks = softmaxes.absorb(&mut scores, exponent_scale(shape.scale));
                    // Late steps seldom raise a maximum. Without the branch, the kernel also spills.
                    if shrinks.as_flattened().iter().fold(false, |any, &by| any | (by != 1.0)) {
                        scale_rows(&mut y, shrinks);
                    }
                    block.add_weighted(&mut y, &scores, &v);
                }
            },
        );

        // Worked out anew, since the loop has no registers to keep it in.
        let queries = Queries::of_block(&block, args, order);
        // With the approximate reciprocal, ptxas spills on sm_120.
        let [factors, logs] = softmaxes.finish(f32::recip);
        scale_rows(&mut y, factors);
        block.write(y, 0, queries.all_in(&args.y), queries.top);
        store_logs(args, logs, queries.head, queries.warp_top);
    }
}
