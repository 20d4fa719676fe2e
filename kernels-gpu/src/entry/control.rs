//! The decisions of a mixed-precision step, taken on the device so that the host never waits.

use super::norm::finish_in_block;
use super::tuning::PER_TENSOR;
use crate::abi::{
    DecideArgs, NO_GRADIENT, Outcome, Progress, Ptr, Scaler, UpdateScaleArgs, WatchArgs, tagged,
};
use crate::device::{global, thread};
use crate::rules::loss_scale::{self, ScaleState};
use crate::rules::norm::NormKind::L2;

/// The scaler after an update, with its overflow cleared.
#[cfg_attr(gpu, inline(always))]
fn advanced(old: Scaler) -> Scaler {
    let overflow = old.overflow != 0;
    let state = old.policy.advance(old.state, overflow);
    Scaler {
        policy: old.policy,
        state,
        inv_scale: loss_scale::inverse(state.scale),
        overflow: 0,
        stuck_at_floor: i32::from(overflow && old.policy.is_at_floor(old.state)),
    }
}

/// Finds the gradient norm, skips the step unless it is finite, and reports to the host.
#[cfg_attr(gpu, inline(always))]
pub unsafe fn decide(args: &DecideArgs) {
    // SAFETY: the contract, and every thread makes the call.
    let grad_norm = unsafe { finish_in_block(L2, args.squares, 0..args.count) };
    if thread::thread_idx_x() != 0 {
        return;
    }
    // SAFETY: the contract, and only this thread is left.
    let (old, mut scaler) = unsafe { (args.progress.read(0), args.scaler.read(0)) };
    let skip = !grad_norm.is_finite();
    let progress = Progress {
        applied: old.applied.saturating_add(u64::from(!skip)),
        skipped: old.skipped.saturating_add(u64::from(skip)),
        skipped_in_a_row: if skip { old.skipped_in_a_row.saturating_add(1) } else { 0 },
        inv_scale: scaler.inv_scale,
        grad_norm,
    };
    let stuck_at_floor = skip && scaler.policy.is_at_floor(scaler.state);
    scaler.overflow |= i32::from(skip);
    if args.update_scaler {
        scaler = advanced(scaler);
    }
    let outcome = Outcome {
        applied: progress.applied,
        skipped: progress.skipped,
        skipped_in_a_row: progress.skipped_in_a_row,
        grad_norm,
        scale: scaler.state.scale,
        was_skipped: skip,
        stuck_at_floor,
    };
    // SAFETY: as above, and the host reads the mailbox atomically.
    unsafe {
        args.progress.write(0, progress);
        // Optimizers that share a scaler may run at once, so they only ever raise its flag.
        if args.update_scaler {
            args.scaler.write(0, scaler);
        } else {
            Scaler::overflow_flag(args.scaler).raise_if(skip);
        }
        for (index, word) in outcome.to_message().into_iter().enumerate() {
            global::store_for_host(args.mailbox.at(index).address(), word);
        }
    }
}

/// Posts each tensor's gradient norm to the host, and keeps a copy if the step is skipped.
#[cfg_attr(gpu, inline(always))]
pub unsafe fn watch(args: &WatchArgs) {
    let tensor = thread::block_idx_x() * PER_TENSOR.threads + thread::thread_idx_x();
    if tensor >= args.tensors {
        return;
    }
    // SAFETY: the contract. `tensor` is in range, and the host reads each word atomically.
    unsafe {
        let progress = args.progress.read(0);
        let has_grad = super::prepare::has_grad(args.grad, args.votes, tensor);
        let norm = if has_grad { args.norms.read(tensor) } else { NO_GRADIENT };
        let word = tagged(progress.applied.wrapping_add(progress.skipped), norm.to_bits());
        global::store_for_host(args.latest.at(tensor as usize).address(), word);
        if !progress.grad_norm.is_finite() {
            global::store_for_host(args.last_skipped.at(tensor as usize).address(), word);
        }
    }
}

/// Updates a scaler from the overflows that it has collected.
#[cfg_attr(gpu, inline(always))]
pub unsafe fn update_scaler(scaler: &Ptr<Scaler>) {
    if thread::thread_idx_x() == 0 {
        // SAFETY: the contract, and one thread runs.
        unsafe { scaler.write(0, advanced(scaler.read(0))) };
    }
}

/// Updates a loss scale whose state is the caller's.
#[cfg_attr(gpu, inline(always))]
pub unsafe fn update_scale(args: &UpdateScaleArgs) {
    if thread::thread_idx_x() != 0 {
        return;
    }
    // SAFETY: the contract, and one thread runs.
    unsafe {
        let old = ScaleState {
            scale: args.scale.read(0),
            growth_tracker: args.growth_tracker.read(0),
            hysteresis_tracker: args.hysteresis_tracker.map_or(1, |tracker| tracker.read(0)),
        };
        let new = args.policy.advance(old, args.overflow.is_raised());
        args.scale.write(0, new.scale);
        args.growth_tracker.write(0, new.growth_tracker);
        if let Some(tracker) = args.hysteresis_tracker {
            tracker.write(0, new.hysteresis_tracker);
        }
    }
}
