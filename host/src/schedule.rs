//! Learning-rate schedules, as pure functions of the step number.
//!
//! Each returns a multiplier from 0 to 1 for
//! [`set_lr_multiplier`](crate::Optimizer::set_lr_multiplier). `step` is the number of steps taken
//! so far, so a warm-up's first multiplier is 0, as in Hugging Face's `transformers`. After its
//! end, a schedule stays at its last value. Since none has state, resuming needs only the step.
//!
//! ```
//! use fusedstep::schedule;
//!
//! let multiplier = |step| schedule::cosine(step, 100, 1100, 0.1);
//! assert_eq!([0, 50, 100, 1100, 5000].map(multiplier), [0.0, 0.5, 1.0, 0.1, 0.1]);
//! ```

use std::f64::consts::PI;

/// Rises linearly from 0 to 1 over `warmup` steps, and then stays at 1.
pub fn warmup(step: u64, warmup: u64) -> f64 {
    progress(step, 0, warmup)
}

/// After a [`warmup`], falls linearly to `floor` at step `total`.
pub fn linear(step: u64, warmup: u64, total: u64, floor: f64) -> f64 {
    decaying(step, warmup, floor, 1.0 - progress(step, warmup, total))
}

/// After a [`warmup`], falls along half a cosine to `floor` at step `total`
/// ([Loshchilov and Hutter](https://arxiv.org/abs/1608.03983)).
pub fn cosine(step: u64, warmup: u64, total: u64, floor: f64) -> f64 {
    decaying(step, warmup, floor, 0.5 * (1.0 + (PI * progress(step, warmup, total)).cos()))
}

/// After a [`warmup`], stays at 1 until step `decay_start`, and then falls linearly to `floor` at
/// step `total` ([Hu et al.](https://arxiv.org/abs/2404.06395)).
pub fn warmup_stable_decay(
    step: u64,
    warmup: u64,
    decay_start: u64,
    total: u64,
    floor: f64,
) -> f64 {
    decaying(step, warmup, floor, 1.0 - progress(step, decay_start.max(warmup), total))
}

/// How far `step` is from `start` to `end`, from 0 to 1. An empty span is over as it starts.
fn progress(step: u64, start: u64, end: u64) -> f64 {
    if step >= end {
        1.0
    } else {
        step.saturating_sub(start) as f64 / end.saturating_sub(start).max(1) as f64
    }
}

/// The warm-up while it lasts, and then `height` of the way from `floor` up to 1.
fn decaying(step: u64, warmup: u64, floor: f64, height: f64) -> f64 {
    if step < warmup { self::warmup(step, warmup) } else { height + (1.0 - height) * floor }
}
