//! Norms, and clipping by them.

use super::Real;

/// Which norm. A partial result is a sum of squares or a largest magnitude, and starts at 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u32)]
pub enum NormKind {
    /// `√Σx²`, summed in `f32` without rescaling.
    L2,
    /// `max|x|`. A NaN wins.
    Max,
}

impl NormKind {
    /// Adds one element to a partial result.
    #[inline(always)]
    pub fn absorb(self, partial: f32, x: f32) -> f32 {
        match self {
            Self::L2 => Real::mul_add(x, x, partial),
            Self::Max => self.merge(partial, x.abs()),
        }
    }

    /// Joins two partial results.
    #[inline(always)]
    pub fn merge(self, a: f32, b: f32) -> f32 {
        match self {
            Self::L2 => a + b,
            // Magnitudes order as their bits do, with NaN above infinity.
            Self::Max => f32::from_bits(a.to_bits().max(b.to_bits())),
        }
    }

    /// The norm, from the last partial result.
    #[inline(always)]
    pub fn finish(self, partial: f32) -> f32 {
        match self {
            Self::L2 => Real::sqrt(partial),
            Self::Max => partial,
        }
    }
}

/// What PyTorch's `clip_grad_norm_` adds to the norm.
pub const CLIP_EPSILON: f32 = 1e-6;

/// `min(max_norm / (norm + ε), 1)`. A NaN norm gives NaN, as in PyTorch, unless the limit is
/// infinite: that never clips.
#[inline(always)]
pub fn clip_factor(norm: f32, max_norm: f32, epsilon: f32) -> f32 {
    let factor = max_norm / (norm + epsilon);
    if factor > 1.0 || max_norm == f32::INFINITY { 1.0 } else { factor }
}
