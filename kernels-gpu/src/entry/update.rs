//! The update kernel of every element-wise optimizer.

use super::tuning::{LinearTiling, UpdateTiling};
use crate::abi::{AverageArgs, Format, Operand, RefreshMastersArgs, TensorStep, UpdateArgs};
use crate::collective::pack::Pack;
use crate::device::thread;
use crate::rules::state::MAX_STATES;
use crate::rules::{Element, Prepare, Real, Rule, weights};

/// One tensor's step and operands.
pub struct Tensor<Step: Prepare> {
    pub step: TensorStep<Step>,
    pub grad: Operand,
    pub weight: Operand,
    pub copy: Operand,
    pub state: [Operand; MAX_STATES],
}

impl<Step: Prepare> Tensor<Step> {
    /// Reads them, and raises the overflow flag if `prepare` met a norm that was not finite.
    ///
    /// # Safety
    /// The contract holds for `args`, and `prepare` wrote the step of tensor `index`.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn read(args: &UpdateArgs<Step>, index: u32) -> Self {
        // SAFETY: the caller's conditions. Only `prepare`, an earlier launch, reads the flag.
        unsafe {
            let mut state = [Operand::ABSENT; MAX_STATES];
            for i in 0..Step::LAYOUT.per_element {
                state[i] = args.state[i].read(index).known_as(Step::Real::FORMAT);
            }
            let tensor = Self {
                step: args.steps.read(index),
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

/// One tensor's moving average. In a kernel that keeps none, it is absent at compile time, so its
/// loads, arithmetic and stores all disappear.
#[derive(Clone, Copy)]
pub struct Average {
    pub values: Operand,
    rate: f32,
}

impl Average {
    /// # Safety
    /// With `AVERAGE`, the contract holds for `args` and `index` is in range.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn read<const AVERAGE: bool>(args: &AverageArgs, index: u32) -> Self {
        if !AVERAGE {
            return Self { values: Operand::ABSENT, rate: 0.0 };
        }
        // SAFETY: the caller's conditions.
        let (values, rate) = unsafe { (args.values.read(index), args.rate.read(0)) };
        Self { values: values.known_as(Format::F32), rate }
    }

    /// One element's average, moved towards its new `weight`.
    #[cfg_attr(gpu, inline(always))]
    pub fn update<R: Real>(self, old: R, weight: R) -> R {
        weights::moving_average(old, weight, R::from_f32(self.rate))
    }
}

/// Unscales, clips, applies the rule and writes the half-precision copy, in one pass. With
/// `AVERAGE`, the same pass updates the moving average.
#[cfg_attr(gpu, inline(always))]
pub unsafe fn update<Step: Rule, const AVERAGE: bool>(args: &UpdateArgs<Step>) {
    // SAFETY: the contract gives this block its span, in columns that cover it.
    unsafe {
        let span = UpdateTiling::span(args.chunks, thread::block_idx_x());
        let average = Average::read::<AVERAGE>(&args.average, span.tensor);
        let Tensor { step, grad, weight, copy, state: [a, b, c] } = Tensor::read(args, span.tensor);
        if span.is_empty() || !step.active {
            return;
        }
        let inputs = [a, b, c, average.values, weight, grad];
        let outputs = [a, b, c, average.values, weight, copy];
        UpdateTiling::map(span, inputs, outputs, |[a, b, c, mean, param, grad]| {
            let new = step.rule.update(Element { param, state: [a, b, c] }, step.gradient(grad));
            let [a, b, c] = new.state;
            [a, b, c, average.update(mean, new.param), new.param, new.param]
        });
    }
}

/// Replaces each master weight that no longer rounds to its parameter by the parameter.
#[cfg_attr(gpu, inline(always))]
pub unsafe fn refresh_masters(args: &RefreshMastersArgs) {
    // SAFETY: the contract gives this block its span, in columns that cover it.
    unsafe {
        let span = LinearTiling::span(args.chunks, thread::block_idx_x());
        let param = args.param.read(span.tensor);
        let master = args.master.read(span.tensor).known_as(Format::F32);
        let format = param.format();
        LinearTiling::map(span, [param, master], [master], |[param, master]: [f32; 2]| {
            let [rounded] = Pack::encode(format, [master]).decode(format);
            [weights::master_for(param, master, rounded)]
        });
    }
}
