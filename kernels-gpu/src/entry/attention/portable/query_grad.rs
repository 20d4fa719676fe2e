//! The first kernel of the backward pass: each query's terms, and `dQ`.

use super::block::Block;
use super::queries::Queries;
use crate::abi::{AttentionGradArgs, PortableArgs};
use crate::collective::matrix::tile::Tile;
use crate::collective::matrix::vector::Vector;
use crate::collective::reduce;
use crate::device::{thread, warp};
use crate::entry::attention::scores::{PerRow, QUAD, each_row, scale_rows};
use crate::rules::attention::{QueryTerms, exponent_scale};
use crate::rules::{Real, Stored};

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
            #[inline(always)]
            |step, stage| queries.load(step, stage),
            #[inline(always)]
            || {
                let (tiles, tops) =
                    ([block.spare(), block.kept(1)], [block.warp_top(), queries.warp_top]);
                let terms = make_terms::<T, M>(args, tiles, queries.head, tops);
                thread::sync_threads();
                (block.own_rows(0, HOLDS), block.own_rows(1, HOLDS), terms)
            },
            #[inline(always)]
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
        scale_rows(&mut dq, [[forward.shape.scale; 2]; M]);
        block.write(dq, 0, queries.all_in(&args.dq), queries.top);
    }
}

/// The terms of this lane's queries, which it also stores for the next kernel. The warp's rows start
/// at `top` of the tiles, and at `first_query` of the head.
///
/// # Safety
/// The contract. Every lane makes this call, the tiles are filled, and the warp alone has its queries.
#[inline(always)]
unsafe fn make_terms<T: Stored<Real = f32>, const M: usize>(
    args: &AttentionGradArgs,
    [y, dy]: [Tile<T>; 2],
    head: [u32; 2],
    [top, first_query]: [u32; 2],
) -> PerRow<QueryTerms, M> {
    let (shape, len) = (&args.forward.shape, Vector::<T>::LEN);
    let stored = args.terms.at(shape.first_row(head, AttentionGradArgs::term_rows(shape.queries)));
    let mut terms = [[QueryTerms::UNSEEING; 2]; M];
    // SAFETY: the caller's conditions. A logarithm is read only for a valid query, and the scratch
    // has room for whole tiles.
    each_row::<M>(
        #[inline(always)]
        |row, [m, half]| unsafe {
            let (query, mut projection) = (first_query + row, 0.0);
            for round in 0..y.columns / (QUAD * len) {
                let at = [top + row, (round * QUAD + warp::lane_id() % QUAD) * len];
                let y = Vector::<T>::load_shared(y.at(at)).values();
                let dy = Vector::<T>::load_shared(dy.at(at)).values();
                for i in 0..len as usize {
                    projection = Real::mul_add(y[i], dy[i], projection);
                }
            }
            let projection = reduce::lanes(projection, QUAD, |a, b| a + b);
            if let Some(logs) =
                args.forward.log_sum_exp.filter(|_| query < shape.mask(head[0]).queries)
            {
                let log_sum_exp = logs.at(shape.first_row(head, shape.queries)).read(query);
                terms[m][half] = QueryTerms::new(log_sum_exp, projection);
            }
            if warp::lane_id().is_multiple_of(QUAD) {
                stored.write(query, [terms[m][half].offset, terms[m][half].projection]);
            }
        },
    );
    terms
}
