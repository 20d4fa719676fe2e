//! Comparisons that say where they failed.

use std::fmt::{Debug, Display};

use approx::abs_diff_eq;
use fusedstep::DType;

/// Checks a result that was stored as `dtype`, and whose inputs were about 1 in size.
#[track_caller]
pub fn assert_close(what: impl Display, dtype: DType, found: &[f64], exact: &[f64]) {
    assert_close_at(1.0, what, dtype, found, exact);
}

/// Checks a result that was stored as `dtype`. Errors in terms of size `magnitude` may be left after
/// they cancel; 0 asks for a purely relative error.
///
/// It allows about 16 ulps of the arithmetic, and then one rounding to nearest. So a half-precision
/// result that was rounded twice, or truncated, fails.
#[track_caller]
pub fn assert_close_at(
    magnitude: f64,
    what: impl Display,
    dtype: DType,
    found: &[f64],
    exact: &[f64],
) {
    let (arithmetic, rounding, least_normal) = match dtype {
        DType::F64 => (4e-15, 0.0, 0.0),
        DType::F16 => (2e-6, 2_f64.powi(-11), 2_f64.powi(-14)),
        DType::Bf16 => (2e-6, 2_f64.powi(-8), 0.0),
        _ => (2e-6, 0.0, 0.0),
    };
    assert_each(what, found, exact, |found, exact| {
        if !exact.is_finite() {
            return found == exact || (found.is_nan() && exact.is_nan());
        }
        let size = exact.abs();
        let allowed = arithmetic * (size + magnitude) + rounding * size.max(least_normal);
        abs_diff_eq!(found, exact, epsilon = allowed)
    });
}

/// Checks for equality, in which −0 is not 0 and NaN is NaN.
#[track_caller]
pub fn assert_same_bits(what: impl Display, found: &[f64], expected: &[f64]) {
    assert_each(what, found, expected, same_bits);
}

pub fn same_bits(a: f64, b: f64) -> bool {
    a.to_bits() == b.to_bits() || (a.is_nan() && b.is_nan())
}

#[track_caller]
fn assert_each(
    what: impl Display,
    found: &[f64],
    expected: &[f64],
    agree: impl Fn(f64, f64) -> bool,
) {
    let len = expected.len();
    assert_eq!(found.len(), len, "the length of {what}");
    if let Some(index) = (0..len).find(|&index| !agree(found[index], expected[index])) {
        panic!("{what}: element {index} of {len} is {:?}, not {:?}", found[index], expected[index]);
    }
}

/// The error of a call that must fail with a message that has all these `words`.
#[track_caller]
pub fn refusal<T: Debug>(result: fusedstep::Result<T>, words: &[&str]) -> fusedstep::Error {
    let error = result.expect_err("the call should have been refused");
    let message = error.to_string();
    for word in words {
        assert!(message.contains(word), "{message:?} should say {word:?}");
    }
    error
}

/// Checks that a call fails with this variant of `Error`, and a message that has all these words.
macro_rules! assert_refused {
    ($result:expr, $variant:ident $(, $word:expr)+ $(,)?) => {{
        let error = $crate::support::refusal($result, &[$($word),+]);
        assert!(matches!(error, fusedstep::Error::$variant { .. }), "{error:?}");
    }};
}
pub(crate) use assert_refused;

#[test]
fn comparisons_can_fail() {
    let fails = |dtype, found: f64, exact: f64| {
        std::panic::catch_unwind(|| assert_close("x", dtype, &[found], &[exact])).is_err()
    };
    assert!(!fails(DType::F32, 1.000_001, 1.0) && fails(DType::F32, 1.000_01, 1.0));
    assert!(fails(DType::F64, 1.000_000_001, 1.0));
    assert!(fails(DType::F16, 1.001, 1.0) && fails(DType::Bf16, 1.008, 1.0));
    assert!(fails(DType::F32, f64::NAN, 1.0) && fails(DType::F32, 1.0, f64::INFINITY));
    assert!(std::panic::catch_unwind(|| assert_same_bits("x", &[0.0], &[-0.0])).is_err());
}
