//! Weight norm in plain `f64`, as its paper writes it (arXiv:1602.07868).

use std::iter::zip;

use fusedstep_tests::Number;

use super::shapes::Shape;
use crate::reference::{axpby, scaled};
use crate::support::{assert_close_at, state_type};

/// What both passes read. Only the largest tests need a narrower `T`.
pub struct Inputs<T = f64> {
    pub v: Vec<T>,
    pub g: Vec<T>,
    pub dw: Vec<T>,
}

/// What they write.
pub struct Outputs<T = f64> {
    pub w: Vec<T>,
    pub norms: Vec<f64>,
    pub dv: Vec<T>,
    pub dg: Vec<T>,
}

/// Summed in pairs, since a running sum would err by more than the `f64` kernels may.
pub fn dot(a: &[f64], b: &[f64]) -> f64 {
    if a.len() <= 8 {
        return zip(a, b).map(|(a, b)| a * b).sum();
    }
    let half = a.len() / 2;
    dot(&a[..half], &b[..half]) + dot(&a[half..], &b[half..])
}

/// Checks the results of one slice, whose elements are at the indices `members`.
///
/// ```text
/// n = √(Σ v² + ε)      w = g·v/n      dg = Σ dw·v / n      dv = (g/n)·dw − (g·dg/n²)·v
/// ```
#[track_caller]
pub fn assert_slice<T: Number>(
    shape: &Shape,
    epsilon: f64,
    (slice, members): (usize, &[usize]),
    inputs: &Inputs<T>,
    found: &Outputs<T>,
) {
    let gather = |all: &[T]| members.iter().map(|&index| all[index].widen()).collect::<Vec<_>>();
    let (v, dw, g) = (gather(&inputs.v), gather(&inputs.dw), inputs.g[slice].widen());
    let n = (dot(&v, &v) + epsilon).sqrt();
    let dg = dot(&dw, &v) / n;
    let dv = axpby(g / n, &dw, -g * dg / (n * n), &v);

    // Only the gradients cancel. Rounding errors in a sum grow as the root of its terms' squares.
    let terms: Vec<_> = zip(&dw, &v).map(|(dw, v)| dw * v).collect();
    let dg_magnitude = dot(&terms, &terms).sqrt() / n;
    let check = |name, dtype, magnitude, found: &[f64], exact: &[f64]| {
        let what = format_args!("{name} of slice {slice} of {shape:?}");
        assert_close_at(magnitude, what, dtype, found, exact);
    };
    check("the norm", state_type(shape.dtype), 0.0, &[found.norms[slice]], &[n]);
    check("w", shape.dtype, 0.0, &gather(&found.w), &scaled(&v, g / n));
    check("dg", shape.dtype, dg_magnitude, &[found.dg[slice].widen()], &[dg]);
    check("dv", shape.dtype, (g / n * dg_magnitude).abs(), &gather(&found.dv), &dv);
}
