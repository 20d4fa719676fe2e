//! Losses that compare each prediction `z` with its own target `t`. A NaN passes through every one.
//!
//! ```text
//! squared error          loss = d², with d = z − t                  slope = 2·d
//! Huber                  loss = c·(d − c/2), c = clamp(d, −δ, δ)    slope = c
//! binary cross-entropy   loss = ln(1 + eᶻ) − t·z                    slope = σ(z) − t
//! ```

use super::Real;
use super::cross_entropy::ln_1p;
use super::special::exp;

/// Which one a launch computes.
#[derive(Clone, Copy, Debug, PartialEq)]
#[repr(C, u32)]
#[allow(missing_docs)]
pub enum Criterion {
    SquaredError,
    Huber { delta: f64 },
    BinaryCrossEntropy,
}

/// The loss and its slope.
#[inline(always)]
pub fn squared_error<R: Real>(prediction: R, target: R) -> (R, R) {
    let error = prediction - target;
    (error * error, error + error)
}

/// The loss and its slope.
#[inline(always)]
pub fn huber<R: Real>(prediction: R, target: R, delta: R) -> (R, R) {
    let error = prediction - target;
    let clamped = if error > delta { delta } else { error };
    let clamped = if clamped < -delta { -delta } else { clamped };
    (clamped * clamped.mul_add(R::from_f64(-0.5), error), clamped)
}

/// The loss and its slope. Both are formed from `e^−|z|`, which cannot overflow, and which keeps
/// its relative accuracy when a confident prediction is right.
#[inline(always)]
pub fn binary_cross_entropy<R: Real>(logit: R, target: R) -> (R, R) {
    let odds_against = exp(-logit.abs());
    let doubt = odds_against / (R::ONE + odds_against);
    let (miss, slope) = match logit < R::ZERO {
        true => (target, doubt - target),
        false => (R::ONE - target, (R::ONE - target) - doubt),
    };
    (logit.abs().mul_add(miss, ln_1p(odds_against)), slope)
}
