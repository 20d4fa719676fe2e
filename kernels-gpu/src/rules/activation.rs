//! An MLP's activations, and their derivatives. A NaN passes through every one.
//!
//! ```text
//! ReLU      y = max(z, 0)        dz = 0 where y ≤ 0, and dy elsewhere
//! sigmoid   y = 1 / (1 + e⁻ᶻ)    dz = dy·y·(1 − y)
//! GELU      y = z·Φ(z)           dz = dy·(Φ(z) + z·Φ′(z))
//! ```

use super::Real;
use super::special::{Normal, exp, normal};

/// Which one a layer has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u32)]
#[allow(missing_docs)]
pub enum Activation {
    None,
    Relu,
    Sigmoid,
    Gelu,
}

impl Activation {
    /// Whether the forward pass must save `dy/dz`, because it does not follow from `y`.
    #[inline(always)]
    pub fn saves_slope(self) -> bool {
        self == Self::Gelu
    }

    /// Whether it is cheap enough to repeat for every register of a tile.
    #[inline(always)]
    pub fn is_piecewise_linear(self) -> bool {
        matches!(self, Self::None | Self::Relu)
    }
}

/// `y`.
#[inline(always)]
pub fn relu<R: Real>(z: R) -> R {
    if z <= R::ZERO { R::ZERO } else { z }
}

/// `dz`.
#[inline(always)]
pub fn relu_backward<R: Real>(dy: R, y: R) -> R {
    if y <= R::ZERO { R::ZERO } else { dy }
}

/// `y`.
#[inline(always)]
pub fn sigmoid<R: Real>(z: R) -> R {
    R::ONE / (R::ONE + exp(-z))
}

/// `dz`.
#[inline(always)]
pub fn sigmoid_backward<R: Real>(dy: R, y: R) -> R {
    dy * (y * (R::ONE - y))
}

/// `y` and the slope `dy/dz` ([Hendrycks and Gimpel](https://arxiv.org/abs/1606.08415)).
#[inline(always)]
pub fn gelu<R: Real>(z: R) -> (R, R) {
    let Normal { cumulative, density } = normal(z);
    (z * cumulative, z.mul_add(density, cumulative))
}
