//! The first kernel of every update: decides each tensor's step, once rather than in every thread.

use super::tuning::PER_TENSOR;
use crate::abi::{Groups, PrepareArgs, Ptr, StepCount, StepSlot};
use crate::device::thread;
use crate::rules::norm::NormKind;
use crate::rules::{Group, History, Prepare, Real};

/// All that an update needs to know about one tensor.
#[derive(Clone, Copy)]
#[repr(C, align(16))]
pub struct TensorStep<Step: Prepare> {
    pub rule: Step,
    /// `1/scale`, negated to maximise. Apart from `clip`, since their product could underflow.
    unscale: Step::Real,
    clip: Step::Real,
    /// False if the tensor is left untouched.
    pub active: bool,
    /// Whether a norm was not finite.
    pub overflow: bool,
}

impl<Step: Prepare> TensorStep<Step> {
    /// The gradient that the rule sees.
    #[inline(always)]
    pub fn gradient(&self, stored: Step::Real) -> Step::Real {
        stored * self.unscale * self.clip
    }

    /// The host's slots, as this type.
    #[inline(always)]
    pub fn in_slots(steps: Ptr<StepSlot>) -> Ptr<Self> {
        const { assert!(size_of::<Self>() <= size_of::<StepSlot>()) };
        steps.cast()
    }
}

/// Writes each tensor's [`TensorStep`], and advances the counters of those that are updated.
#[inline(always)]
pub unsafe fn prepare<Step: Prepare>(args: &PrepareArgs<Step::Settings>) {
    let tensor = thread::block_idx_x() * PER_TENSOR.threads + thread::thread_idx_x();
    if tensor >= args.tensors {
        return;
    }
    // SAFETY: the contract. `tensor` is in range, and this thread alone writes its entries.
    unsafe {
        let group = group_of(args, tensor);
        let step = match args.count {
            StepCount::Host(step) => step,
            StepCount::Device(step) => step.read(0).max(0) as u64,
            StepCount::Counters(counters) => counters.read(tensor).saturating_add(1),
        };
        let (clip, norm_is_finite) = args.clip.factor();
        let has_grad = args.grad.read(tensor).is_present()
            && args.votes.is_none_or(|votes| votes.read(tensor) > 0.0);
        let wanted = has_grad && !args.skip.is_raised();
        let active = wanted && norm_is_finite && step >= 1;

        let mut history = History { step, grad_norm: 0.0, running_norm: 0.0 };
        let running = Step::tensor_norm(&group.rule).zip(args.tensor_norms.running);
        if let Some((kind, running)) = running {
            let norms =
                if kind == NormKind::L2 { args.tensor_norms.l2 } else { args.tensor_norms.max };
            history.grad_norm = norms.read(tensor) * clip;
            history.running_norm = running.read(tensor);
        }
        let rule = Step::prepare(&group, &mut history);
        if let (Some((_, running)), true) = (running, active) {
            running.write(tensor, history.running_norm);
        }
        if let (StepCount::Counters(counters), true) = (args.count, active) {
            counters.write(tensor, step);
        }

        let inv_scale = args.inv_scale.get::<Step::Real>();
        let prepared = TensorStep {
            rule,
            unscale: if group.maximize { -inv_scale } else { inv_scale },
            clip: Step::Real::from_f32(clip),
            active,
            overflow: wanted && !(norm_is_finite && history.grad_norm.is_finite()),
        };
        TensorStep::in_slots(args.steps).write(tensor, prepared);
    }
}

/// `tensor`'s settings, with those on the device put in.
///
/// # Safety
/// The contract holds for `args`, and `tensor` is in range.
#[inline(always)]
unsafe fn group_of<Settings: Copy>(args: &PrepareArgs<Settings>, tensor: u32) -> Group<Settings> {
    // SAFETY: the caller's conditions.
    unsafe {
        let mut group = match args.groups {
            Groups::One(group) => group,
            Groups::Table { groups, group_of } => groups.read(group_of.read(tensor)),
        };
        if let Some(lr) = args.lr {
            group.lr = f64::from(lr.read(0));
        }
        if let Some(rates) = args.decay_rates {
            group.decay.rate = f64::from(rates.read(tensor));
        }
        group
    }
}
