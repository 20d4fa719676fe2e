//! The copies of the weights that an optimizer keeps: master weights and the moving average.

use super::Real;

/// `a ← a + rate·(w − a)`, where `rate` is 1 minus the average's decay.
///
/// In this form a weight that does not move keeps its exact value. `decay·a + rate·w` would drift,
/// because the two factors do not sum to 1 once they are rounded.
#[inline(always)]
pub fn moving_average<R: Real>(average: R, weight: R, rate: R) -> R {
    // An infinite weight, such as an attention mask, would give ∞ − ∞.
    if average.fits(R::FORMAT) { average + rate * (weight - average) } else { weight }
}

/// The master weight for a parameter that the caller may have changed. `rounded` is `master` in
/// the parameter's type.
///
/// While `master` still rounds to the parameter, it holds the same weight with more bits, and is
/// kept. Either neighbour of a tie counts, because compact formats break ties the other way.
#[inline(always)]
pub fn master_for(param: f32, master: f32, rounded: f32) -> f32 {
    let is_tie = (master - param).abs() == (master - rounded).abs() && rounded.is_finite();
    if master != param && (rounded == param || is_tie) { master } else { param }
}
