//! The weights, which every row reads again. They stay in the L1 cache.

use crate::abi::Gain;
use crate::collective::held::Place;
use crate::collective::rows::Row;
use crate::rules::Stored;

/// `γ` for the columns of a pack of `row`.
///
/// # Safety
/// The contract holds for `gain`, and the row's packs start at multiples of `N` columns.
#[inline(always)]
pub unsafe fn gains<S: Stored<Real = f32>, const N: usize>(
    gain: &Gain,
    row: &Row,
    place: &Place<N>,
) -> [f32; N] {
    // SAFETY: the caller's conditions.
    let weights = unsafe { place.read::<S>(gain.weight, row.column_of(place).into()) };
    core::array::from_fn(|i| gain.offset + weights[i])
}
