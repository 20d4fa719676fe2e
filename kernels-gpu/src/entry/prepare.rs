//! The first kernel of every update: forms each tensor's coefficients once, so that the threads
//! that update its elements only have to read them.

use super::tuning::PER_TENSOR;
use crate::abi::{Column, Groups, NO_GROUP, PrepareArgs, Ptr, StepCount, TensorStep};
use crate::device::thread;
use crate::rules::norm::NormKind;
use crate::rules::{Group, History, Prepare, Real};

/// Writes each tensor's [`TensorStep`], and advances the counters of those that are updated.
#[cfg_attr(gpu, inline(always))]
pub unsafe fn prepare<Step: Prepare>(args: &PrepareArgs<Step>) {
    let tensor = thread::block_idx_x() * PER_TENSOR.threads + thread::thread_idx_x();
    if tensor >= args.tensors {
        return;
    }
    let controls = &args.controls;
    // SAFETY: the contract. `tensor` is in range, and this thread alone writes its entries.
    unsafe {
        let step = match controls.count {
            StepCount::Host(step) => step,
            StepCount::Device(step) => step.read(0).max(0) as u64,
            StepCount::Counters(counters) => counters.read(tensor).saturating_add(1),
        };
        let (clip, norm_is_finite) = controls.clip.factor();
        let wanted = has_grad(args.grad, controls.votes, tensor) && !controls.skip.is_raised();
        let active = wanted && norm_is_finite && step >= 1;
        let Some(group) = group_of(args, tensor) else { return };

        let mut history = History { step, grad_norm: 0.0, running_norm: 0.0 };
        let norms = &controls.tensor_norms;
        let running = Step::tensor_norm(&group.rule).zip(norms.running);
        if let Some((kind, running)) = running {
            let grad_norms = if kind == NormKind::L2 { norms.l2 } else { norms.max };
            history.grad_norm = grad_norms.read(tensor) * clip;
            history.running_norm = running.read(tensor);
        }
        let rule = Step::prepare(&group, &mut history);
        if let (Some((_, running)), true) = (running, active) {
            running.write(tensor, history.running_norm);
        }
        if let (StepCount::Counters(counters), true) = (controls.count, active) {
            counters.write(tensor, step);
        }

        let inv_scale = controls.inv_scale.get::<Step::Real>();
        let prepared = TensorStep {
            rule,
            unscale: if group.maximize { -inv_scale } else { inv_scale },
            clip: Step::Real::from_f32(clip),
            active,
            overflow: wanted && !(norm_is_finite && history.grad_norm.is_finite()),
        };
        args.steps.write(tensor, prepared);
    }
}

/// Whether `tensor` has a gradient: here, or with several ranks on any of them.
///
/// # Safety
/// `grad` and `votes` are live, and `tensor` is in their range.
#[cfg_attr(gpu, inline(always))]
pub unsafe fn has_grad(grad: Column, votes: Option<Ptr<f32>>, tensor: u32) -> bool {
    // SAFETY: the caller's conditions.
    unsafe { grad.read(tensor).is_present() && votes.is_none_or(|votes| votes.read(tensor) > 0.0) }
}

/// `tensor`'s settings, with the overrides from the device applied, or `None` if another launch
/// updates it.
///
/// # Safety
/// The contract holds for `args`, and `tensor` is in range.
#[cfg_attr(gpu, inline(always))]
unsafe fn group_of<Step: Prepare>(
    args: &PrepareArgs<Step>,
    tensor: u32,
) -> Option<Group<Step::Settings>> {
    // SAFETY: the caller's conditions.
    unsafe {
        let multiplier = args.controls.lr_multiplier.map_or(1.0, |factor| factor.read(0));
        let mut group = match args.groups {
            Groups::One(group) => group,
            Groups::Table { groups, group_of } => match group_of.read(tensor) {
                NO_GROUP => return None,
                row => groups.read(row),
            },
        };
        if let Some(lr) = args.controls.lr {
            group.lr = f64::from(lr.read(0));
        }
        group.lr *= multiplier;
        if let Some(rates) = args.controls.decay_rates {
            group.decay.rate = f64::from(rates.read(tensor));
        }
        Some(group)
    }
}
