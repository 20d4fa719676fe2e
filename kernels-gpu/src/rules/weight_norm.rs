//! Weight normalisation (arXiv:1602.07868), for one slice with gain `g`.
//!
//! ```text
//! forward:   n = √(Σ v² + ε)      w = v·g/n
//! backward:  s = Σ dw·v           dg = s/n       dv = (g/n)·(dw − v·s/n²)
//! ```
//!
//! `s/n²` is formed as `(s/n)/n`: `n²` and the usual `n³` leave the range of `f32` much sooner.

use super::Real;

/// What multiplies a slice's elements.
#[derive(Clone, Copy, Debug)]
pub struct Factors<R> {
    /// `g/n`.
    pub scale: R,
    /// `s/n²`, in the backward pass.
    pub projection: R,
}

/// The forward pass, or the backward one. Forward, `dw` and the saved norm are ignored.
pub struct Pass<const BACKWARD: bool>;

impl<const BACKWARD: bool> Pass<BACKWARD> {
    /// Adds one element to the slice's sum.
    #[inline(always)]
    pub fn absorb<R: Real>(sum: R, v: R, dw: R) -> R {
        v.mul_add(if BACKWARD { dw } else { v }, sum)
    }

    /// Turns a slice's finished sum into its factors and its one scalar output, `n` or `dg`.
    #[inline(always)]
    pub fn settle<R: Real>(sum: R, gain: R, saved_norm: R, epsilon: R) -> (Factors<R>, R) {
        if BACKWARD {
            let inverse = R::ONE / saved_norm;
            let gain_grad = sum * inverse;
            (Factors { scale: gain * inverse, projection: gain_grad * inverse }, gain_grad)
        } else {
            let norm = (sum + epsilon).sqrt();
            (Factors { scale: gain / norm, projection: R::ZERO }, norm)
        }
    }

    /// One element of `w` or `dv`.
    #[inline(always)]
    pub fn apply<R: Real>(factors: Factors<R>, v: R, dw: R) -> R {
        factors.scale * if BACKWARD { (-v).mul_add(factors.projection, dw) } else { v }
    }
}
