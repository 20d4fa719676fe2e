//! Softmax cross-entropy, for one row of logits `z` whose label is `y`.
//!
//! ```text
//! eⱼ = exp(zⱼ − max z)       r = Σ eⱼ over j ≠ y       s = r + e_y
//! loss = (max z − z_y) + ln s
//! ∂loss/∂zⱼ = eⱼ/s           ∂loss/∂z_y = −r/s
//! ```
//!
//! Keeping `r` apart spares a confident row the cancellation in `e_y/s − 1` and in `ln s`.

use super::Real;
use super::special::{exp, ln};

/// What a row's loss and gradient need to know of the whole row. A NaN spoils all of them.
#[derive(Clone, Copy, Debug)]
pub struct Row<R> {
    /// `max z`.
    pub largest: R,
    /// `z_y`.
    pub labelled: R,
    /// `r`.
    pub rest: R,
}

/// `eⱼ`.
#[inline(always)]
pub fn weight<R: Real>(logit: R, largest: R) -> R {
    exp(logit - largest)
}

impl<R: Real> Row<R> {
    /// The row's loss.
    #[inline(always)]
    pub fn loss(self) -> R {
        let sum_less_one = self.rest + (weight(self.labelled, self.largest) - R::ONE);
        (self.largest - self.labelled) + ln_1p(sum_less_one)
    }

    /// `scale/s`.
    #[inline(always)]
    pub fn factor(self, scale: R) -> R {
        scale / (self.rest + weight(self.labelled, self.largest))
    }

    /// One element of the gradient, given the [`factor`](Self::factor).
    #[inline(always)]
    pub fn gradient(self, factor: R, logit: R, is_label: bool) -> R {
        factor * if is_label { -self.rest } else { weight(logit, self.largest) }
    }
}

/// `ln(1 + x)`, for a finite `x` above −1. A NaN passes through.
#[inline(always)]
fn ln_1p<R: Real>(x: R) -> R {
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
