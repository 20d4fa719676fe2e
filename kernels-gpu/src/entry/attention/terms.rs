//! The numbers for each query that one kernel leaves for a later one.

use super::scores::{PerRow, QUAD, each_row};
use crate::abi::{AttentionArgs, AttentionGradArgs};
use crate::collective::matrix::tile::Tile;
use crate::collective::matrix::vector::Vector;
use crate::collective::reduce;
use crate::device::warp;
use crate::rules::attention::QueryTerms;
use crate::rules::{Real, Stored};

/// Stores the log-sum-exps of a warp's queries, from `first_query` of a head on, if they are wanted.
///
/// # Safety
/// The contract, and the warp alone has these queries.
#[cfg_attr(gpu, inline(always))]
pub unsafe fn store_logs<const M: usize>(
    args: &AttentionArgs,
    logs: PerRow<f32, M>,
    head: [u32; 2],
    first_query: u32,
) {
    let Some(log_sum_exp) = args.log_sum_exp else { return };
    let of_head = log_sum_exp.at(args.shape.first_row(head, args.shape.queries));
    each_row::<M>(|row, [m, half]| {
        let query = first_query + row;
        if query < args.shape.queries && warp::lane_id().is_multiple_of(QUAD) {
            // SAFETY: the caller's conditions, and one lane of the quad gets here.
            unsafe { of_head.write(query, logs[m][half]) };
        }
    });
}

/// The terms of this lane's queries, which it also stores for the next kernel. The warp's rows start
/// at `top` of the tiles, and at `first_query` of the head.
///
/// # Safety
/// The contract. Every lane makes this call, the tiles are filled, and the warp alone has its queries.
#[cfg_attr(gpu, inline(always))]
pub unsafe fn make_terms<T: Stored<Real = f32>, const M: usize>(
    args: &AttentionGradArgs,
    [y, dy]: [Tile<T>; 2],
    head: [u32; 2],
    [top, first_query]: [u32; 2],
) -> PerRow<QueryTerms, M> {
    let (shape, len) = (&args.forward.shape, Vector::<T>::LEN);
    let stored = args.terms.at(shape.first_row(head, AttentionGradArgs::term_rows(shape.queries)));
    let mut terms = [[QueryTerms::UNSEEING; 2]; M];
    // SAFETY: the caller's conditions.
    let valid_queries = unsafe { shape.mask(head[0]) }.queries;
    // All are read first, so that the projections are made while they arrive.
    let mut logs = [[f32::NEG_INFINITY; 2]; M];
    // SAFETY: the caller's conditions. A logarithm is read only for a valid query.
    each_row::<M>(|row, [m, half]| unsafe {
        let query = first_query + row;
        if let Some(all) = args.forward.log_sum_exp.filter(|_| query < valid_queries) {
            logs[m][half] = all.at(shape.first_row(head, shape.queries)).read(query);
        }
    });
    // SAFETY: the caller's conditions, and the scratch has room for whole tiles.
    each_row::<M>(
        #[cfg_attr(gpu, inline(always))]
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
            terms[m][half] = QueryTerms::new(logs[m][half], projection);
            if warp::lane_id().is_multiple_of(QUAD) {
                stored.write(query, [terms[m][half].offset, terms[m][half].projection]);
            }
        },
    );
    terms
}
