//! The gated activation of SwiGLU and GeGLU ([Shazeer](https://arxiv.org/abs/2002.05202)).
//!
//! ```text
//! y = φ(gate)·up       dgate = dy·up·φ′(gate)       dup = dy·φ(gate)
//! ```

use super::Real;
use super::activation::{gelu, gelu_tanh, silu};
use super::special::Precision;

/// The function φ.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u32)]
#[allow(missing_docs)]
pub enum Gate {
    Silu,
    Gelu,
    GeluTanh,
}

impl Gate {
    /// `φ(z)` and `φ′(z)`.
    #[inline(always)]
    fn with_slope<R: Real>(self, z: R, precision: Precision) -> (R, R) {
        match self {
            Self::Silu => silu(z, precision),
            Self::Gelu => gelu(z, precision),
            Self::GeluTanh => gelu_tanh(z, precision),
        }
    }

    /// `[y]`.
    #[inline(always)]
    pub fn forward<R: Real>(self, [gate, up]: [R; 2], precision: Precision) -> [R; 1] {
        [self.with_slope(gate, precision).0 * up]
    }

    /// `[dgate, dup]`.
    #[inline(always)]
    pub fn backward<R: Real>(self, [gate, up, dy]: [R; 3], precision: Precision) -> [R; 2] {
        let (value, slope) = self.with_slope(gate, precision);
        [dy * (up * slope), dy * value]
    }
}
