//! LAMB's two passes. The second forms the direction again from the new moments, which costs the
//! same bytes as storing it but needs no scratch and leaves the gradients alone.

use super::norm::write_partials;
use super::tuning::{LAMB_MOMENTS, LambTiling, LinearTiling, UpdateTiling};
use super::update::{Average, Tensor};
use crate::abi::{LambArgs, LambStage2Args, Operand};
use crate::device::thread;
use crate::rules::lamb;
use crate::rules::norm::NormKind::L2;

/// Updates the moments, and sums the squares of the weights and of the direction. With
/// `STORE_DIRECTION`, the `copy` column receives the direction.
#[cfg_attr(gpu, inline(always))]
pub unsafe fn moments<const STORE_DIRECTION: bool>(args: &LambArgs) {
    let block = thread::block_idx_x();
    let (mut weight_squares, mut direction_squares) = (0.0, 0.0);
    // SAFETY: the contract gives this block its span and its two partial results, and every
    // thread reaches the reductions.
    unsafe {
        let span = LambTiling::span(args.update.chunks, block);
        let Tensor { step, grad, weight, copy, state: [m, v, _] } =
            Tensor::read(&args.update, span.tensor);
        let direction = if STORE_DIRECTION { copy } else { Operand::ABSENT };
        if step.active {
            LambTiling::map(
                span,
                [m, v, weight, grad],
                [m, v, direction],
                |[m, v, param, grad]| {
                    let (m, v) = step.rule.adam.moments(param, step.gradient(grad), m, v);
                    let direction = step.rule.adam.direction(param, m, v);
                    weight_squares = L2.absorb(weight_squares, param);
                    direction_squares = L2.absorb(direction_squares, direction);
                    [m, v, direction]
                },
            );
        }
        let weights = (L2, weight_squares, args.weight_squares);
        let directions = (L2, direction_squares, args.direction_squares);
        write_partials([weights, directions], LAMB_MOMENTS.threads, block);
    }
}

/// Moves the weights along the direction, by the trust ratio, and with `AVERAGE` their moving
/// average after them.
#[cfg_attr(gpu, inline(always))]
pub unsafe fn update<const AVERAGE: bool>(args: &LambArgs) {
    // SAFETY: the contract gives this block its span, in columns that cover it.
    unsafe {
        let span = UpdateTiling::span(args.update.chunks, thread::block_idx_x());
        let average = Average::read::<AVERAGE>(&args.update.average, span.tensor);
        let Tensor { step, weight, copy, state: [m, v, _], .. } =
            Tensor::read(&args.update, span.tensor);
        let norms = (args.weight_norms.read(span.tensor), args.direction_norms.read(span.tensor));
        if span.is_empty() || !step.active {
            return;
        }
        let step_size = step.rule.step_size(norms.0, norms.1);
        let (inputs, outputs) = ([m, v, average.values, weight], [average.values, weight, copy]);
        UpdateTiling::map(span, inputs, outputs, |[m, v, mean, param]| {
            let param = param - step_size * step.rule.adam.direction(param, m, v);
            [average.update(mean, param), param, param]
        });
    }
}

/// Moves the weights along a stored direction, by the trust ratio.
#[cfg_attr(gpu, inline(always))]
pub unsafe fn stage2(args: &LambStage2Args) {
    // SAFETY: the contract gives this block its span, in columns that cover it.
    unsafe {
        let span = LinearTiling::span(args.chunks, thread::block_idx_x());
        let (weight, direction) = (args.weight.read(span.tensor), args.direction.read(span.tensor));
        let norms = (args.weight_norms.read(span.tensor), args.direction_norms.read(span.tensor));
        if span.is_empty() || args.skip.is_raised() {
            return;
        }
        let step_size = lamb::step_size(args.lr.get(), args.adapt, norms.0, norms.1);
        LinearTiling::map(span, [weight, direction], [weight], |[param, direction]: [f32; 2]| {
            [param - step_size * direction]
        });
    }
}
