//! On Hopper, a warp has 16 whole rows of a tile. This moves them between its accumulator and shared
//! memory, for a half type two fragments to an instruction (`ldmatrix` and `stmatrix`).

use super::accumulator::{Accumulator, first_pair};
use super::tile::Tile;
use super::vector::Vector;
use crate::device::{afresh, hopper, matrix, shared, warp};
use crate::rules::Stored;

/// For every unsafe method: `tile` has just those rows and is the warp's, and every lane makes the call.
impl<const N: usize> Accumulator<1, N> {
    /// Adds the same pair to both of this lane's rows, in each fragment.
    #[cfg_attr(gpu, inline(always))]
    pub fn add_row(&mut self, pairs: &[[f32; 2]; N]) {
        for n in 0..N {
            for i in 0..4 {
                self.fragments[0][n][i] += pairs[n][i % 2];
            }
        }
    }

    /// Replaces each sum by `combine(sum, element)`, with the element at its place in a filled tile.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn combine_rows<T: Stored<Real = f32>>(
        &mut self,
        tile: &Tile<T>,
        combine: impl Fn(f32, f32) -> f32,
    ) {
        let (first_vector, first_pair) = (first_vector(), self.first_pair());
        for left in 0..N / 2 {
            let (column, mut elements) = (16 * left as u32, [0.0; 8]);
            if T::STORED_AS.is_half() {
                // SAFETY: the conditions above.
                let words = unsafe { matrix::load(tile.at_from(first_vector, [0, column]), false) };
                elements = Vector::<T>::from_words(words).values();
            } else {
                for i in 0..8 {
                    let pair = tile.at_from(first_pair, place_of(i / 2, column));
                    // SAFETY: the conditions above.
                    elements[i as usize] =
                        f32::from_bits(unsafe { shared::load(pair + i % 2 * 4) });
                }
            }
            for i in 0..8 {
                let sum = &mut self.fragments[0][2 * left + i / 4][i % 4];
                *sum = combine(*sum, elements[i]);
            }
        }
    }

    /// Fills `tile` with the sums from column `left` on. `round` turns a pair of them into the words
    /// that store it.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn stage_rows<T: Stored>(
        &self,
        (tile, left): (&Tile<T>, u32),
        round: impl Fn([f32; 2]) -> [u32; 4],
    ) {
        // SAFETY: the conditions above.
        unsafe { stage_pairs((tile, left), |n, half| round(self.pair(n, half))) }
    }

    /// Rounds the sums to a half type, as [`Self::stage_rows`] would.
    #[cfg_attr(gpu, inline(always))]
    pub fn round_rows(&self, round: impl Fn([f32; 2]) -> [u32; 4]) -> RoundedRows<N> {
        let mut rounded = RoundedRows::ZERO;
        for n in 0..N {
            for half in 0..2 {
                rounded.0[n][half] = round(self.pair(n, half))[0];
            }
        }
        rounded
    }

    /// This lane's pair in the upper or lower `half` of fragment `n`.
    #[cfg_attr(gpu, inline(always))]
    fn pair(&self, n: usize, half: usize) -> [f32; 2] {
        [self.fragments[0][n][2 * half], self.fragments[0][n][2 * half + 1]]
    }
}

/// A warp's rows in a half type, with a word for each pair. The next job reads only the right half,
/// so the compiler keeps only that half in registers.
pub struct RoundedRows<const N: usize>([[u32; 2]; N]);

impl<const N: usize> RoundedRows<N> {
    pub const ZERO: Self = Self([[0; 2]; N]);

    /// Fills `tile` with the results from column `left` on. `T` is the half type that they were rounded to.
    ///
    /// # Safety
    /// As for [`Accumulator::stage_rows`].
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn stage<T: Stored>(&self, (tile, left): (&Tile<T>, u32)) {
        // SAFETY: the caller's conditions.
        unsafe { stage_pairs((tile, left), |n, half| [self.0[n][half]; 4]) }
    }
}

/// Fills `tile` with the pairs from column `left` on. `words_of` is given a fragment's number and half.
///
/// # Safety
/// As for [`Accumulator::stage_rows`].
#[cfg_attr(gpu, inline(always))]
unsafe fn stage_pairs<T: Stored>(
    (tile, left): (&Tile<T>, u32),
    words_of: impl Fn(usize, usize) -> [u32; 4],
) {
    let (first_vector, first_pair) = (first_vector(), first_pair());
    for column in (0..tile.columns / 16).map(|index| 16 * index) {
        let mut words = [0; 4];
        for pair in 0..4 {
            let rounded = words_of((left + column) as usize / 8 + pair / 2, pair % 2);
            words[pair] = rounded[0];
            if !T::STORED_AS.is_half() {
                let offset = tile.at_from(first_pair, place_of(pair as u32, column));
                // SAFETY: the caller's conditions, and each pair has one lane.
                unsafe { (0..2).for_each(|i| shared::store(offset + 4 * i, rounded[i as usize])) };
            }
        }
        if T::STORED_AS.is_half() {
            // SAFETY: the caller's conditions.
            unsafe { hopper::store_fragments(tile.at_from(first_vector, [0, column]), words) };
        }
    }
}

/// Where a lane's pair number `pair` is in the two fragments from `column` on, counted from its first.
#[cfg_attr(gpu, inline(always))]
fn place_of(pair: u32, column: u32) -> [u32; 2] {
    [pair % 2 * 8, column + pair / 2 * 8]
}

/// The vector whose offset this lane gives for the first two fragments.
#[cfg_attr(gpu, inline(always))]
fn first_vector() -> [u32; 2] {
    let lane = afresh(warp::lane_id());
    [lane % 16, lane / 16 * 8]
}
