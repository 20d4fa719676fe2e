//! What ties a norm's packs to columns, each of which has its own weight.

use crate::abi::Gain;
use crate::collective::held::Place;
use crate::collective::rows::{Packing, Row};
use crate::rules::Stored;

/// Packs count from the start of each row. A kernel for `WHOLE` rows is launched only if they are
/// aligned and have one round, and gives the same bits in fewer instructions and registers.
#[cfg_attr(gpu, inline(always))]
pub fn packing<const WHOLE: bool>(aligned: bool) -> Packing {
    if WHOLE { Packing::Whole } else { Packing::FromRow { aligned } }
}

/// `γ` for the columns of a pack of `row`. Every row reads the weights again, from the L1 cache.
///
/// # Safety
/// The contract holds for `gain`, and the row's packs start at multiples of `N` columns.
#[cfg_attr(gpu, inline(always))]
pub unsafe fn gains<S: Stored<Real = f32>, const N: usize>(
    gain: &Gain,
    row: &Row,
    place: &Place<N>,
) -> [f32; N] {
    // SAFETY: the caller's conditions.
    let weights = unsafe { place.read::<S>(gain.weight, row.column_of(place).into()) };
    core::array::from_fn(|i| gain.offset + weights[i])
}
