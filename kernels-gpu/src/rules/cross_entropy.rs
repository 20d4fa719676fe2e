//! Softmax cross-entropy, for one row of `V` logits `x` whose label is `t`.
//!
//! With label smoothing `e`, a z-loss of weight `ζ` (arXiv:2204.02311) and a soft cap `C`
//! (arXiv:2408.00118):
//!
//! ```text
//! zⱼ = C·tanh(xⱼ/C), or xⱼ without a cap
//! wⱼ = exp(zⱼ − max z)      r = Σ wⱼ over j ≠ t      s = r + w_t      L = max z + ln s
//!
//! loss      = (max z − z_t) + ln s + e·(z_t − mean z) + ζ·L²
//! ∂loss/∂zⱼ = wⱼ·(1 + 2ζL)/s − e/V               for j ≠ t
//! ∂loss/∂z_t = (2ζL·w_t − r)/s + e − e/V
//! ∂zⱼ/∂xⱼ   = 1 − (zⱼ/C)², or 1 without a cap
//! ```
//!
//! Keeping `r` apart spares a confident row the cancellation in `w_t/s − 1` and in `ln s`.

use super::Real;
use super::special::{exp, ln, tanh};

/// The loss's options. A smoothing or a z-loss of 0 turns that off.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct LossSettings {
    /// `e`.
    pub smoothing: f32,
    /// `ζ`.
    pub z_loss: f32,
    /// `C`, which only the kernels for a cap read.
    pub cap: f32,
}

/// `z` and `∂z/∂x`, given `C` and `1/C`.
#[inline(always)]
pub fn soft_cap<R: Real>(logit: R, cap: R, inverse_cap: R) -> (R, R) {
    let ratio = tanh(logit * inverse_cap);
    (cap * ratio, (-ratio).mul_add(ratio, R::ONE))
}

/// What a row's loss and gradient need to know about the whole row. A NaN spoils all of them.
#[derive(Clone, Copy, Debug)]
pub struct RowSummary<R> {
    /// `max z`.
    pub largest: R,
    /// `z_t`.
    pub labelled: R,
    /// `r`.
    pub rest: R,
    /// `Σ z`.
    pub total: R,
    /// `V`.
    pub classes: R,
}

/// A row's gradient, times some scale.
#[derive(Clone, Copy, Debug)]
pub struct RowGradient<R> {
    /// What multiplies `wⱼ`.
    factor: R,
    /// What smoothing takes from every class.
    spread: R,
    at_label: R,
}

impl<R: Real> RowSummary<R> {
    /// The row's loss, and its gradient times `scale`.
    #[inline(always)]
    pub fn loss_and_gradient(self, settings: &LossSettings, scale: R) -> (R, RowGradient<R>) {
        let (smoothing, z_loss) = (R::from_f32(settings.smoothing), R::from_f32(settings.z_loss));
        let labelled_weight = exp(self.labelled - self.largest);
        let ln_sum = ln_1p(self.rest + (labelled_weight - R::ONE));
        let mut loss = (self.largest - self.labelled) + ln_sum;
        let (mut spread, mut z_slope) = (R::ZERO, R::ZERO);
        // An option that is off must add nothing, even when a masked class makes its term infinite.
        if smoothing != R::ZERO {
            loss = loss + smoothing * (self.labelled - self.total / self.classes);
            spread = scale * smoothing / self.classes;
        }
        if z_loss != R::ZERO {
            let log_partition = self.largest + ln_sum;
            loss = loss + z_loss * log_partition * log_partition;
            z_slope = (z_loss + z_loss) * log_partition;
        }
        let normalizer = scale / (self.rest + labelled_weight);
        let at_label =
            normalizer * (z_slope * labelled_weight - self.rest) + (scale * smoothing - spread);
        (loss, RowGradient { factor: normalizer * (R::ONE + z_slope), spread, at_label })
    }
}

impl<R: Real> RowGradient<R> {
    /// `∂loss/∂zⱼ`, given `wⱼ`.
    #[inline(always)]
    pub fn of_class(self, weight: R, is_label: bool) -> R {
        if is_label { self.at_label } else { self.factor.mul_add(weight, -self.spread) }
    }
}

/// `ln(1 + x)`, for a finite `x` above −1. A NaN passes through.
#[inline(always)]
pub(super) fn ln_1p<R: Real>(x: R) -> R {
    let sum = R::ONE + x;
    let rounded_away = x - (sum - R::ONE);
    ln(sum) + rounded_away / sum
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_logarithm_is_within_three_ulps() {
        for x in (-60_000..=30_000).map(|step| (f64::from(step) / 1000.0).exp2()) {
            let (wide, narrow) = (ln_1p(x), f64::from(ln_1p(x as f32)));
            assert!((wide / x.ln_1p() - 1.0).abs() <= 3.0 * f64::EPSILON, "at {x}");
            let error = narrow / f64::from(x as f32).ln_1p() - 1.0;
            assert!(error.abs() <= 3.0 * f64::from(f32::EPSILON), "at {x}");
        }
        assert_eq!((ln_1p(0.0_f32), ln_1p(0.0_f64)), (0.0, 0.0));
        assert!(ln_1p(f32::NAN).is_nan() && ln_1p(-f64::NAN).is_nan());
    }
}
