//! The update kernel of every element-wise optimizer.

use super::prepare::TensorStep;
use super::tuning::UpdateTiling;
use crate::abi::{Operand, UpdateArgs};
use crate::device::thread;
use crate::rules::{Element, MAX_STATES, Prepare, Real, Rule};

/// One tensor's step and operands.
pub struct Tensor<Step: Prepare> {
    pub step: TensorStep<Step>,
    pub grad: Operand,
    pub weight: Operand,
    pub copy: Operand,
    pub state: [Operand; MAX_STATES],
}

impl<Step: Prepare> Tensor<Step> {
    /// Reads them, and passes on an overflow that `prepare` met.
    ///
    /// # Safety
    /// The contract holds for `args`, whose steps were prepared as `Step`, and `index` is in range.
    #[inline(always)]
    pub unsafe fn read(args: &UpdateArgs, index: u32) -> Self {
        // SAFETY: the caller's conditions. The flag was read by `prepare`, an earlier launch.
        unsafe {
            let mut state = [Operand::ABSENT; MAX_STATES];
            for i in 0..Step::STATES {
                state[i] = args.state[i].read(index).known_as(Step::Real::FORMAT);
            }
            let tensor = Self {
                step: TensorStep::in_slots(args.steps).read(index),
                grad: args.grad.read(index),
                weight: args.weight.read(index),
                copy: args.copy.read(index),
                state,
            };
            args.overflow.raise_if(tensor.step.overflow);
            tensor
        }
    }
}

/// Unscales, clips, applies the rule and writes the half-precision copy, in one pass.
#[inline(always)]
pub unsafe fn update<Step: Rule>(args: &UpdateArgs) {
    // SAFETY: the contract gives this block its span, in columns that cover it.
    unsafe {
        let span = UpdateTiling::span(args.chunks, thread::block_idx_x());
        let Tensor::<Step> { step, grad, weight, copy, state } = Tensor::read(args, span.tensor);
        if span.is_empty() || !step.active {
            return;
        }
        let [a, b, c] = state;
        UpdateTiling::map(span, [a, b, c, weight, grad], [a, b, c, weight, copy], |values| {
            let [a, b, c, param, grad] = values;
            let new = step.rule.update(Element { param, state: [a, b, c] }, step.gradient(grad));
            let [a, b, c] = new.state;
            [a, b, c, new.param, new.param]
        });
    }
}
