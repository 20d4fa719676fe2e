//! The first kernel of the backward pass: each query's terms, and `dQ`.

use super::block;
use super::consumer::{Consumer, finish, finish_after};
use super::job::Job;
use super::queries::Queries;
use super::tiling::Tiling;
use crate::abi::{AttentionGradArgs, HopperAttentionArgs};
use crate::collective::matrix::accumulator::Accumulator;
use crate::entry::attention::scores::{each_row, scale_valid_rows};
use crate::entry::attention::terms::make_terms;
use crate::rules::Stored;
use crate::rules::attention::exponent_scale;

#[cfg_attr(gpu, inline(always))]
pub unsafe fn query_grad<T: Stored<Real = f32>, const W: usize, const N: usize>(
    args: &HopperAttentionArgs<AttentionGradArgs>,
) {
    let shape = &args.pass.forward.shape;
    // Without `dQ`, a job only makes the terms.
    let queries = |job| {
        let mut queries = Queries::<N>::new(job, args.order);
        queries.steps = if args.pass.dq.is_present() { queries.steps } else { 0 };
        queries
    };
    // SAFETY: the contract. The producer loads the steps that the consumers take.
    unsafe {
        block::run::<T, W, N, _>(
            (args, shape),
            const { Tiling::query_grad(8 * W as u32) },
            |producer, job| queries(job).load(producer),
            |consumer, job| differentiate(&args.pass, consumer, job, queries(job)),
        );
    }
}

/// `dY·Vᵀ` runs while the scores become `P`.
///
/// # Safety
/// As for [`Consumer`]'s methods.
#[cfg_attr(gpu, inline(always))]
unsafe fn differentiate<T: Stored<Real = f32>, const W: usize, const N: usize>(
    args: &AttentionGradArgs,
    consumer: &mut Consumer<T, W, N>,
    job: Job,
    queries: Queries<N>,
) {
    let (top, scale) = (queries.top + consumer.top(), args.forward.shape.scale);
    let mut dq = Accumulator::zero([0, 0]);
    // SAFETY: the caller's conditions. Each stage is released once its products have finished, and the
    // warp alone has these queries.
    unsafe {
        consumer.begin();
        let tiles = [consumer.kept_tile(2), consumer.kept_tile(1)];
        let [terms] = make_terms::<T, 1>(args, tiles, job.head, [consumer.top(), top]);
        for step in 0..queries.steps {
            let [k, v] = consumer.next_step();
            let mut scores = consumer.start_dot_products(0, k);
            let mut grads = consumer.start_dot_products(1, v);
            finish::<1, N>(&mut scores);
            queries.mask(&mut scores, top, step);
            each_row::<1>(|_, at @ [_, half]| {
                scores
                    .map_row(at, |_, score| terms[half].probability(score, exponent_scale(scale)));
            });
            finish_after(&mut grads, &mut scores, v);
            v.release();
            for n in 0..N {
                for i in 0..4 {
                    let grad = &mut grads.fragments[0][n][i];
                    *grad = terms[i / 2].score_grad(scores.fragments[0][n][i], *grad);
                }
            }
            consumer.start_adding(&mut dq, &consumer.round(&grads), k);
            finish::<0, W>(&mut dq);
            k.release();
        }
        consumer.end();
        scale_valid_rows(&mut dq, scale, job.mask.queries.saturating_sub(top));
        consumer.store([(&mut dq, args.dq.is_present())], job.head, top);
    }
}
