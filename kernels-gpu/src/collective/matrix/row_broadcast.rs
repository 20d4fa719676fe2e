//! Adds one row of numbers to every row of a warp's accumulator.

use core::array::from_fn;

use super::accumulator::Accumulator;
use super::vector::Vector;
use crate::abi::Matrix;
use crate::collective::pack::Pack;
use crate::device::{Reuse, WARP_SIZE, afresh, global, warp};
use crate::rules::Stored;

/// A warp's columns of the row, as stored. Lane `l` holds columns `l`, `l + 32` and so on, which
/// takes few enough registers to load it before the main loop and so hide the latency.
pub struct RowBroadcast([u32; 8]);

impl RowBroadcast {
    pub const ZERO: Self = Self([0; 8]);

    /// Starts reading `8·fragments` columns from `first` on. An absent row gives zeros.
    ///
    /// # Safety
    /// `row` is live and of `T`, and nothing is writing it.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn load<T: Stored>(row: &Matrix, first: u32, fragments: usize) -> Self {
        let size = Vector::<T>::SIZE;
        Self(from_fn(|i| match first + i as u32 * WARP_SIZE + warp::lane_id() {
            // SAFETY: the caller's conditions, and the row has this column.
            column if i < fragments / 4 && column < row.columns => unsafe {
                global::load(row.address_of(0, column, size), size as usize, Reuse::Soon)[0]
            },
            _ => 0,
        }))
    }

    /// # Safety
    /// Every lane of the warp makes this call.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn add_to<T: Stored<Real = f32>, const M: usize, const N: usize>(
        &self,
        accumulator: &mut Accumulator<M, N>,
    ) {
        for n in 0..N {
            for next in 0..2 {
                // SAFETY: the caller's condition.
                let value = unsafe { self.in_fragment::<T>(n, next) };
                for row in 0..2 * M {
                    accumulator.fragments[row / 2][n][row % 2 * 2 + next] += value;
                }
            }
        }
    }

    /// This lane's pair of columns in each fragment, for adding later.
    ///
    /// # Safety
    /// Every lane of the warp makes this call.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn spread<T: Stored<Real = f32>, const N: usize>(&self) -> [[f32; 2]; N] {
        // Otherwise the compiler decodes each word where it is loaded, and so waits for it there.
        let loaded = Self(self.0.map(afresh));
        let mut pairs = [[0.0; 2]; N];
        for n in 0..N {
            for next in 0..2 {
                // SAFETY: the caller's condition.
                pairs[n][next] = unsafe { loaded.in_fragment::<T>(n, next) };
            }
        }
        pairs
    }

    /// The first or the `next` of this lane's two columns in fragment `n`.
    ///
    /// # Safety
    /// Every lane of the warp makes this call.
    #[cfg_attr(gpu, inline(always))]
    unsafe fn in_fragment<T: Stored<Real = f32>>(&self, n: usize, next: usize) -> f32 {
        let holder = 8 * n as u32 % WARP_SIZE + warp::lane_id() % 4 * 2 + next as u32;
        let [held] = Pack::from_words([self.0[n / 4], 0, 0, 0]).decode::<f32>(T::STORED_AS);
        // SAFETY: the caller's condition.
        f32::from_bits(unsafe { warp::shuffle(held.to_bits(), holder) })
    }
}
