//! The pointwise losses: each block writes its elements' gradients, and the sum of their losses.

use super::tuning::{LINEAR, LinearTiling};
use crate::abi::PointwiseLossArgs;
use crate::collective::reduce;
use crate::device::thread;
use crate::rules::Real;
use crate::rules::pointwise_loss::{Criterion, binary_cross_entropy, huber, squared_error};

/// There is a copy of the loop for each loss, so that the choice is not made for every element.
#[cfg_attr(gpu, inline(always))]
pub unsafe fn partials<R: Real>(args: &PointwiseLossArgs) {
    // SAFETY: the contract. Every thread reaches the reduction, and one writes the block's sum.
    unsafe {
        let own = match args.criterion {
            Criterion::SquaredError => map(args, squared_error::<R>),
            Criterion::Huber { delta } => map(args, |z, t| huber(z, t, R::from_f64(delta))),
            Criterion::BinaryCrossEntropy => map(args, binary_cross_entropy::<R>),
        };
        let [sum] = reduce::block([own], LINEAR.threads, |_, a, b| a + b);
        if thread::thread_idx_x() == 0 {
            args.partials.cast().write(thread::block_idx_x(), sum);
        }
    }
}

/// Writes the gradients of this thread's elements, and returns the sum of their losses.
///
/// # Safety
/// The contract holds for `args`.
#[cfg_attr(gpu, inline(always))]
unsafe fn map<R: Real>(args: &PointwiseLossArgs, rule: impl Fn(R, R) -> (R, R)) -> R {
    let (span, mut sum) = (LinearTiling::span_of_single(args.len), R::ZERO);
    // SAFETY: the span is this block's alone, and the contract makes every operand cover it.
    unsafe {
        let scale = args.loss_scale.get::<R>() / R::from_f64(args.divisor);
        LinearTiling::map(span, args.inputs, [args.grad], |[prediction, target]| {
            let (loss, slope) = rule(prediction, target);
            sum = sum + loss;
            [slope * scale]
        });
    }
    sum
}
