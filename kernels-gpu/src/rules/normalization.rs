//! Layer norm (arXiv:1607.06450) and RMS norm (arXiv:1910.07467), for one row. RMS norm has `μ = 0`,
//! and leaves `mean(q)` out of `dx`.
//!
//! ```text
//! forward:   μ = mean(x)     ρ = 1/√(mean((x − μ)²) + ε)     x̂ = (x − μ)·ρ     y = x̂·γ + b
//! backward:  q = dy·γ        dx = ρ·(q − mean(q) − x̂·mean(q·x̂))
//!            dw = Σ dy·x̂ and db = Σ dy, over the rows
//! ```

use super::Real;
use super::special::fast_reciprocal;

/// The sums of some numbers' deviations from a centre, and of their squares.
///
/// `mean(x²) − μ²` cancels when the mean is large beside the spread. Deviations from a centre near
/// the mean do not, so a layer norm keeps moving its centre there.
#[derive(Clone, Copy, Debug, Default)]
#[allow(missing_docs)]
pub struct Moments {
    pub count: f32,
    pub centre: f32,
    pub sum: f32,
    pub squares: f32,
}

impl Moments {
    /// Takes in the first `count` of `x`, about the present centre.
    #[inline(always)]
    pub fn absorb<const N: usize>(self, x: [f32; N], count: u32) -> Self {
        let (mut sum, mut squares) = (0.0, 0.0);
        for i in 0..N {
            let deviation = if (i as u32) < count { x[i] - self.centre } else { 0.0 };
            sum += deviation;
            squares = Real::mul_add(deviation, deviation, squares);
        }
        let (count, sum, squares) =
            (self.count + count as f32, self.sum + sum, self.squares + squares);
        Self { count, centre: self.centre, sum, squares }
    }

    /// Like [`Self::absorb`], and keeps the centre near the mean. `count` is at least 1.
    #[inline(always)]
    pub fn absorb_centred<const N: usize>(self, x: [f32; N], count: u32) -> Self {
        let centre = if self.count == 0.0 { x[0] } else { self.centre };
        Self { centre, ..self }.absorb(x, count).about_mean()
    }

    /// The same numbers, about another centre.
    #[inline(always)]
    pub fn about(self, centre: f32) -> Self {
        let shift = centre - self.centre;
        let sum = Real::mul_add(-shift, self.count, self.sum);
        Self { centre, sum, squares: Real::mul_add(-shift, self.sum + sum, self.squares), ..self }
    }

    /// The same numbers, of which there is at least one, about their mean.
    #[inline(always)]
    pub fn about_mean(self) -> Self {
        self.about(Real::mul_add(self.sum, fast_reciprocal(self.count), self.centre))
    }

    /// `μ` and `ρ`, taking the centre for the mean.
    #[inline(always)]
    pub fn statistics(self, epsilon: f32) -> Statistics {
        // Moving the centre can round the squares of a constant row to just below 0.
        let variance = if self.squares < 0.0 { 0.0 } else { self.squares / self.count };
        // Squares that overflowed would give ρ = 0, and so hide the overflow behind a row of zeros.
        let rstd =
            if variance.is_finite() { 1.0 / Real::sqrt(variance + epsilon) } else { f32::NAN };
        Statistics { mean: self.centre, rstd }
    }
}

/// What the forward pass saves of a row.
#[derive(Clone, Copy, Debug)]
pub struct Statistics {
    /// `μ`.
    pub mean: f32,
    /// `ρ`, the reciprocal of the standard deviation.
    pub rstd: f32,
}

impl Statistics {
    /// `x̂`.
    #[inline(always)]
    pub fn normalize(self, x: f32) -> f32 {
        (x - self.mean) * self.rstd
    }

    /// `y`.
    #[inline(always)]
    pub fn output(self, x: f32, gain: f32, bias: f32) -> f32 {
        Real::mul_add(self.normalize(x), gain, bias)
    }

    /// `dx`, given `x̂`, `q` and the row's `mean(q)` and `mean(q·x̂)`.
    #[inline(always)]
    pub fn input_grad(self, normalized: f32, q: f32, [mean_q, projection]: [f32; 2]) -> f32 {
        self.rstd * Real::mul_add(-normalized, projection, q - mean_q)
    }
}
