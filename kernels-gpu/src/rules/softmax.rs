//! The softmax of one row, with a scale `k`.
//!
//! ```text
//! forward:   yⱼ = exp(k·xⱼ − max k·x) / Σ exp(k·x − max k·x)
//! backward:  dxⱼ = k·yⱼ·(dyⱼ − Σ dy·y)
//! ```
//!
//! The maximum and the sum are found in one pass, by rescaling the sum whenever the maximum grows
//! (arXiv:1805.02867).

use super::special::{exp, fast_exp};
use super::{Real, Stored};
use crate::abi::Format;

/// `exp(z − largest)`. Where results are rounded to half precision, the hardware's approximation is
/// accurate enough.
#[inline(always)]
pub fn weight<S: Stored>(z: S::Real, largest: S::Real) -> S::Real {
    if S::STORED_AS.is_half() { fast_exp(z - largest) } else { exp(z - largest) }
}

/// The largest of some numbers, and the sum of their [`weight`]s.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub struct OnlineSum<R> {
    pub largest: R,
    pub sum: R,
}

impl<R: Real> OnlineSum<R> {
    /// Of no numbers. Its maximum is finite, or a first number of −∞ would give `exp(−∞ + ∞)`.
    #[inline(always)]
    pub fn empty() -> Self {
        let lowest = if R::FORMAT == Format::F64 { f64::MIN } else { f32::MIN.into() };
        Self { largest: R::from_f64(lowest), sum: R::ZERO }
    }

    /// The sum, were the maximum `largest` instead.
    #[inline(always)]
    pub fn sum_under<S: Stored<Real = R>>(self, largest: R) -> R {
        self.sum * weight::<S>(self.largest, largest)
    }

    /// Takes in all of `z`, but adds only the weights of the elements that `counts`.
    #[inline(always)]
    pub fn absorb<S: Stored<Real = R>, const N: usize>(
        self,
        z: [R; N],
        counts: impl Fn(usize) -> bool,
    ) -> Self {
        let (mut largest, mut added) = (self.largest, R::ZERO);
        for i in 0..N {
            largest = largest.max(z[i]);
        }
        for i in 0..N {
            let weight = weight::<S>(z[i], largest);
            added = if counts(i) { added + weight } else { added };
        }
        Self { largest, sum: self.sum_under::<S>(largest) + added }
    }
}

/// What multiplies each weight, given their `sum`. A row that is wholly masked gives zeros.
#[inline(always)]
pub fn normalizer(sum: f32) -> f32 {
    if sum == 0.0 { 0.0 } else { 1.0 / sum }
}

/// One element of `dx`, given `Σ dy·y`.
#[inline(always)]
pub fn backward(scale: f32, y: f32, dy: f32, projection: f32) -> f32 {
    scale * y * (dy - projection)
}
