//! The forward pass.

use super::block;
use super::consumer::{Consumer, finish, finish_after};
use super::job::Job;
use super::queries::Queries;
use super::tiling::Tiling;
use crate::abi::{AttentionArgs, HopperAttentionArgs};
use crate::collective::matrix::accumulator::Accumulator;
use crate::device::math::approximate_reciprocal;
use crate::entry::attention::scores::{Softmaxes, scale_rows};
use crate::entry::attention::terms::store_logs;
use crate::rules::Stored;
use crate::rules::attention::exponent_scale;

#[cfg_attr(gpu, inline(always))]
pub unsafe fn forward<T: Stored, const W: usize, const N: usize>(
    args: &HopperAttentionArgs<AttentionArgs>,
) {
    let shape = &args.pass.shape;
    // SAFETY: the contract. The producer loads the steps that the consumers take.
    unsafe {
        block::run::<T, W, N, _>(
            (args, shape),
            const { Tiling::forward(8 * W as u32) },
            |producer, job| Queries::<N>::new(job, args.order).load(producer),
            |consumer, job| attend(args, consumer, job),
        );
    }
}

/// A step's `P·V` starts together with the next step's `Q·Kᵀ`, and runs during that step's softmax.
///
/// # Safety
/// As for [`Consumer`]'s methods.
#[cfg_attr(gpu, inline(always))]
unsafe fn attend<T: Stored, const W: usize, const N: usize>(
    args: &HopperAttentionArgs<AttentionArgs>,
    consumer: &mut Consumer<T, W, N>,
    job: Job,
) {
    let queries = Queries::<N>::new(job, args.order);
    let (top, scale) = (queries.top + consumer.top(), exponent_scale(args.pass.shape.scale));
    let (mut y, mut softmaxes) = (Accumulator::zero([0, 0]), Softmaxes::<1>::EMPTY);
    // SAFETY: the caller's conditions. Each stage is released once its product has finished, and the
    // warp alone has these queries.
    unsafe {
        consumer.begin();
        if queries.steps != 0 {
            let [k, mut v] = consumer.next_step();
            let mut scores = consumer.start_dot_products(0, k);
            finish::<0, N>(&mut scores);
            k.release();
            queries.mask(&mut scores, top, 0);
            let mut shrinks = softmaxes.absorb(&mut scores, scale);
            let mut weights = consumer.round(&scores);
            v.wait_until_full();
            for step in 1..queries.steps {
                let [k, next_v] = consumer.next_step();
                let mut scores = consumer.start_dot_products(0, k);
                scale_rows(&mut y, shrinks);
                consumer.start_adding(&mut y, &weights, v);
                finish::<1, N>(&mut scores);
                k.release();
                queries.mask(&mut scores, top, step);
                shrinks = softmaxes.absorb(&mut scores, scale);
                finish_after(&mut y, &mut scores, next_v);
                v.release();
                (weights, v) = (consumer.round(&scores), next_v);
            }
            consumer.end();
            scale_rows(&mut y, shrinks);
            consumer.start_adding(&mut y, &weights, v);
            finish::<0, W>(&mut y);
            v.release();
        } else {
            consumer.end();
        }
        let [factors, logs] = softmaxes.finish(approximate_reciprocal);
        scale_rows(&mut y, factors);
        consumer.store([(&mut y, true)], job.head, top);
        store_logs(&args.pass, logs, job.head, top);
    }
}
