//! The second kernel of the backward pass: `dK` and `dV`.
//!
//! Its scores are transposed, with a row for each key, so that `Pᵀ` and `dSᵀ` are left operands where
//! they lie in registers. A query's terms then go with a column.

use super::block;
use super::consumer::{Consumer, finish, finish_after};
use super::job::{Job, Window};
use super::producer::Producer;
use super::tiling::{Tiling, WARP_ROWS};
use crate::abi::{AttentionGradArgs, HOPPER_JOB_ROWS, HopperAttentionArgs};
use crate::collective::matrix::accumulator::Accumulator;
use crate::device::{WARP_SIZE, shared, warp};
use crate::entry::attention::scores::{QUAD, mask_queries, scale_valid_rows};
use crate::rules::Stored;
use crate::rules::attention::{QueryTerms, exponent_scale};

#[inline(always)]
pub unsafe fn key_grad<T: Stored, const W: usize, const N: usize>(
    args: &HopperAttentionArgs<AttentionGradArgs>,
) {
    // SAFETY: the contract. The producer loads the steps that the consumers take.
    unsafe {
        block::run::<T, W, N, _>(
            (args, &args.pass.forward.shape),
            const { Tiling::key_grad(8 * W as u32) },
            |producer, job| load::<T, N>(&args.pass, producer, job),
            |consumer, job| differentiate(&args.pass, consumer, job),
        );
    }
}

/// Calls `visit` with each step of a job: a query head of the group, and `8·N` of its queries.
///
/// Steps run from the last queries back. Every job of a head then starts on the same ones, and jobs that
/// run together share them in the L2 cache.
#[inline(always)]
fn each_step<const N: usize>(job: Job, group: u32, mut visit: impl FnMut(u32, Window)) {
    let tiles = job.mask.query_tiles(job.place * HOPPER_JOB_ROWS, 8 * N as u32);
    let (mut end, mut member) = (tiles.end, 0);
    while end > tiles.start {
        visit(job.head[1] * group + member, Window::new(end - 1, 8 * N as u32, job.mask.queries));
        (end, member) = if member + 1 < group { (end, member + 1) } else { (end - 1, 0) };
    }
}

/// Where one term of a step's `query` lies among the step's terms. All offsets come before all
/// projections, and those of a lane's four columns in each 16 are neighbours. Both are subtracted, so
/// they are stored negated, which saves the consumers an instruction for each.
#[inline(always)]
fn term_offset<const N: usize>(term: usize, query: u32) -> u32 {
    let word = query / 16 * 16 + query % 8 / 2 * 4 + query % 16 / 8 * 2 + query % 2;
    4 * ((8 * N * term) as u32 + word)
}

/// The producer's part. It copies the terms itself, since TMA could not start at just any query.
///
/// # Safety
/// As for [`Producer`]'s methods.
#[inline(always)]
unsafe fn load<T: Stored, const N: usize>(
    args: &AttentionGradArgs,
    producer: &mut Producer<T>,
    job: Job,
) {
    let shape = &args.forward.shape;
    // SAFETY: the caller's conditions. A query that is not hidden is valid, so the first kernel left its
    // terms. They are stored while their stage is empty, before the arrival that fills it.
    unsafe {
        producer.keep(job.head, job.place * HOPPER_JOB_ROWS);
        each_step::<N>(job, shape.group, |head, Window { first, repeated }| {
            let head = [job.head[0], head];
            let of_head =
                args.terms.at(shape.first_row(head, AttentionGradArgs::term_rows(shape.queries)));
            let own = |round: usize| round as u32 * WARP_SIZE + warp::lane_id();
            let mut terms = [[QueryTerms::UNSEEING.offset, QueryTerms::UNSEEING.projection]; N];
            for round in 0..N / 4 {
                if own(round) >= repeated {
                    terms[round] = of_head.read((first + own(round) as i32) as u32);
                }
            }
            producer.walk(0, head, first);
            producer.walked.wait_until_empty();
            for round in 0..N / 4 {
                for term in 0..2 {
                    let offset = producer.tiling.terms(producer.walked.stage)
                        + term_offset::<N>(term, own(round));
                    shared::store(offset, (-terms[round][term]).to_bits());
                }
            }
            warp::sync_warp();
            producer.walk(1, head, first);
        });
    }
}

/// Calls `visit` with the index of each of this lane's scores, and with one term of its query.
///
/// # Safety
/// Shared memory has a step's terms from `offset` on.
#[inline(always)]
unsafe fn with_term<const N: usize>(
    offset: u32,
    term: usize,
    mut visit: impl FnMut([usize; 2], f32),
) {
    let own = offset + term_offset::<N>(term, warp::lane_id() % QUAD * 2);
    for pair in 0..N / 2 {
        // SAFETY: the caller's condition.
        let words = unsafe { shared::load_wide(own + term_offset::<N>(0, 16 * pair as u32)) };
        for score in 0..8 {
            let (next, i) = (score / 4, score % 4);
            visit([2 * pair + next, i], -f32::from_bits(words[2 * next + i % 2]));
        }
    }
}

/// `V·dYᵀ` runs while the scores become `Pᵀ`, and `Pᵀ·dY` while `dSᵀ` is made.
///
/// # Safety
/// As for [`Consumer`]'s methods.
#[inline(always)]
unsafe fn differentiate<T: Stored, const W: usize, const N: usize>(
    args: &AttentionGradArgs,
    consumer: &mut Consumer<T, W, N>,
    job: Job,
) {
    let (shape, top) = (&args.forward.shape, job.place * HOPPER_JOB_ROWS + consumer.top());
    let (mut dk, mut dv) = (Accumulator::zero([0, 0]), Accumulator::zero([0, 0]));
    // SAFETY: the caller's conditions. Each stage is released once its products have finished, the
    // terms arrive with `dy`, and the warp alone has these keys.
    unsafe {
        consumer.begin();
        each_step::<N>(job, shape.group, |_, Window { first, .. }| {
            let [q, dy] = consumer.next_step();
            let terms = consumer.tiling.terms(dy.stage);
            let mut scores = consumer.start_dot_products(0, q);
            let mut grads = consumer.start_dot_products(1, dy);
            finish::<1, N>(&mut scores);
            if first < job.mask.first_query(top + WARP_ROWS - 1) as i32 {
                mask_queries(&mut scores, job.mask, [first as u32, top]);
            }
            with_term::<N>(terms, 0, |[n, i], offset| {
                let (terms, score) =
                    (QueryTerms { offset, projection: 0.0 }, &mut scores.fragments[0][n][i]);
                *score = terms.probability(*score, exponent_scale(shape.scale));
            });
            finish_after(&mut grads, &mut scores, dy);
            consumer.start_adding(&mut dv, &consumer.round(&scores), dy);
            with_term::<N>(terms, 1, |[n, i], projection| {
                let (terms, grad) =
                    (QueryTerms { offset: 0.0, projection }, &mut grads.fragments[0][n][i]);
                *grad = terms.score_grad(scores.fragments[0][n][i], *grad);
            });
            consumer.start_adding(&mut dk, &consumer.round(&grads), q);
            finish::<1, W>(&mut dv);
            dy.release();
            finish::<0, W>(&mut dk);
            q.release();
        });
        consumer.end();
        let valid = job.mask.keys.saturating_sub(top);
        scale_valid_rows(&mut dk, shape.scale, valid);
        scale_valid_rows(&mut dv, 1.0, valid);
        let results = [(&mut dk, args.dk.is_present()), (&mut dv, args.dv.is_present())];
        consumer.store(results, job.head, top);
    }
}
