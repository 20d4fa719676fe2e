//! The second kernel of the backward pass: `dK` and `dV`.
//!
//! Its scores are transposed, with a row for each key, so that `Pᵀ` and `dSᵀ` are left operands where
//! they lie in registers. A query's terms then go with a column.

use super::block;
use super::consumer::{Consumer, finish, finish_after};
use super::job::{Job, Window};
use super::producer::Producer;
use super::step_terms::{StepTerms, with_term};
use super::tiling::{Tiling, WARP_ROWS};
use crate::abi::{AttentionGradArgs, HOPPER_JOB_ROWS, HopperAttentionArgs};
use crate::collective::matrix::accumulator::Accumulator;
use crate::entry::attention::scores::{mask_queries, scale_valid_rows};
use crate::rules::Stored;
use crate::rules::attention::{QueryTerms, exponent_scale};

#[cfg_attr(gpu, inline(always))]
pub unsafe fn key_grad<T: Stored, const W: usize, const N: usize>(
    args: &HopperAttentionArgs<AttentionGradArgs>,
) {
    // SAFETY: the contract. The producer loads the steps that the consumers take.
    unsafe {
        block::run::<T, W, N, _>(
            (args, &args.pass.forward.shape),
            const { Tiling::key_grad(8 * W as u32) },
            |producer, job| load::<T, N>(producer, job, args.pass.forward.shape.group),
            |consumer, job| differentiate(&args.pass, consumer, job),
        );
    }
}

/// A step of a job: a query head of the group, and `8·N` of its queries.
///
/// Steps run from the last queries back. Every job of a head then starts on the same ones, and jobs that
/// run together share them in the L2 cache.
#[derive(Clone, Copy)]
struct Step<const N: usize> {
    job: Job,
    group: u32,
    /// The job's tiles of queries that remain, up to this step's own.
    tiles: [u32; 2],
    member: u32,
}

impl<const N: usize> Step<N> {
    #[cfg_attr(gpu, inline(always))]
    fn first(job: Job, group: u32) -> Self {
        let tiles = job.mask.query_tiles(job.place * HOPPER_JOB_ROWS, 8 * N as u32);
        Self { job, group, tiles: [tiles.start, tiles.end], member: 0 }
    }

    #[cfg_attr(gpu, inline(always))]
    fn exists(self) -> bool {
        self.tiles[1] > self.tiles[0]
    }

    #[cfg_attr(gpu, inline(always))]
    fn next(self) -> Self {
        match self.member + 1 {
            member if member < self.group => Self { member, ..self },
            _ => Self { tiles: [self.tiles[0], self.tiles[1] - 1], member: 0, ..self },
        }
    }

    /// The sequence and the query head.
    #[cfg_attr(gpu, inline(always))]
    fn head(self) -> [u32; 2] {
        [self.job.head[0], self.job.head[1] * self.group + self.member]
    }

    #[cfg_attr(gpu, inline(always))]
    fn window(self) -> Window {
        Window::new(self.tiles[1] - 1, 8 * N as u32, self.job.mask.queries)
    }

    /// # Safety
    /// As for [`StepTerms::load`].
    #[cfg_attr(gpu, inline(always))]
    unsafe fn terms(self, args: &AttentionGradArgs) -> StepTerms<N> {
        // SAFETY: the caller's conditions.
        unsafe { StepTerms::load(args, self.exists().then(|| (self.head(), self.window()))) }
    }
}

/// The producer's part.
///
/// # Safety
/// As for [`Producer`]'s methods.
#[cfg_attr(gpu, inline(always))]
unsafe fn load<T: Stored, const N: usize>(producer: &mut Producer<T>, job: Job, group: u32) {
    let mut step = Step::<N>::first(job, group);
    // SAFETY: the caller's conditions.
    unsafe {
        producer.keep(job.head, job.place * HOPPER_JOB_ROWS);
        while step.exists() {
            producer.walk(0, step.head(), step.window().first);
            producer.walk(1, step.head(), step.window().first);
            step = step.next();
        }
    }
}

/// `V·dYᵀ` runs while the scores become `Pᵀ`, `Pᵀ·dY` while `dSᵀ` is made, and `dSᵀ·Q` while the next
/// step's terms arrive.
///
/// # Safety
/// As for [`Consumer`]'s methods.
#[cfg_attr(gpu, inline(always))]
unsafe fn differentiate<T: Stored, const W: usize, const N: usize>(
    args: &AttentionGradArgs,
    consumer: &mut Consumer<T, W, N>,
    job: Job,
) {
    let (shape, top) = (&args.forward.shape, job.place * HOPPER_JOB_ROWS + consumer.top());
    let (mut dk, mut dv) = (Accumulator::zero([0, 0]), Accumulator::zero([0, 0]));
    // SAFETY: the caller's conditions. Each stage is released once its products have finished, and the
    // warp alone has these keys and its scratch.
    unsafe {
        let mut step = Step::<N>::first(job, shape.group);
        let first_terms = step.terms(args);
        let terms = consumer.scratch();
        first_terms.store(terms);
        consumer.begin();
        while step.exists() {
            let ([q, dy], first) = (consumer.next_step(), step.window().first);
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
            step = step.next();
            let next_terms = step.terms(args);
            finish::<1, W>(&mut dv);
            dy.release();
            finish::<0, W>(&mut dk);
            q.release();
            next_terms.store(terms);
        }
        consumer.end();
        let valid = job.mask.keys.saturating_sub(top);
        scale_valid_rows(&mut dk, shape.scale, valid);
        scale_valid_rows(&mut dv, 1.0, valid);
        let results = [(&mut dk, args.dk.is_present()), (&mut dv, args.dv.is_present())];
        consumer.store(results, job.head, top);
    }
}
