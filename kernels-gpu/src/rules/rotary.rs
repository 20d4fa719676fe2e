//! The rotary position embedding ([Su and others](https://arxiv.org/abs/2104.09864)).
//!
//! ```text
//! (u, v) → (u·cos θ − v·sin θ, u·sin θ + v·cos θ)
//! ```
//!
//! A rotation's transpose is its inverse, so the backward pass is the same with `sin θ` negated.

use super::Real;

/// One pair, turned by the angle whose cosine and sine these are.
#[inline(always)]
pub fn rotate<R: Real>([u, v]: [R; 2], cos: R, sin: R) -> [R; 2] {
    [u.mul_add(cos, -(v * sin)), u.mul_add(sin, v * cos)]
}
