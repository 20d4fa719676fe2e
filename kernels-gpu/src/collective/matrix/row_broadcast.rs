//! Adds one row of numbers to every row of a warp's accumulator.

use core::array::from_fn;

use super::accumulator::Accumulator;
use super::vector::Vector;
use crate::abi::Matrix;
use crate::collective::pack::Pack;
use crate::device::{Reuse, WARP_SIZE, global, warp};
use crate::rules::Stored;

/// A warp's columns of the row, as stored. Lane `l` holds columns `l`, `l + 32` and so on, which
/// takes few enough registers to load it before the main loop and so hide the latency.
pub struct RowBroadcast([u32; 8]);

impl RowBroadcast {
    /// Starts reading `8·fragments` columns from `first` on. An absent row gives zeros.
    ///
    /// # Safety
    /// `row` is live and of `T`, and nothing is writing it.
    #[inline(always)]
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
    #[inline(always)]
    pub unsafe fn add_to<T: Stored<Real = f32>, const M: usize, const N: usize>(
        &self,
        accumulator: &mut Accumulator<M, N>,
    ) {
        for n in 0..N {
            for next in 0..2 {
                let holder = 8 * n as u32 % WARP_SIZE + warp::lane_id() % 4 * 2 + next as u32;
                let [held] = Pack::from_words([self.0[n / 4], 0, 0, 0]).decode::<f32>(T::STORED_AS);
                // SAFETY: the caller's condition.
                let value = f32::from_bits(unsafe { warp::shuffle(held.to_bits(), holder) });
                for row in 0..2 * M {
                    accumulator.fragments[row / 2][n][row % 2 * 2 + next] += value;
                }
            }
        }
    }
}
