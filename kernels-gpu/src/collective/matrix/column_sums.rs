//! The sums down a tile's columns, which are a layer's `db`.

use super::cell::{Cell, Values};
use super::tile::Tile;
use crate::abi::Matrix;
use crate::collective::reduce;
use crate::device::{WARP_SIZE, afresh, thread, warp};
use crate::rules::{Real, Stored};

/// A warp's sums of some neighbouring columns. A team of lanes goes down each cell's worth.
pub struct ColumnSums<T: Stored> {
    sums: Values<T>,
    /// This lane's first column in the tile.
    column: u32,
    team: u32,
}

impl<T: Stored> ColumnSums<T> {
    const LANES: usize = Cell::<T>::LANES as usize;

    /// For the `columns` from `first` on, which are 2 or 4 cells.
    #[inline(always)]
    pub fn new(first: u32, columns: u32) -> Self {
        let team = WARP_SIZE / (columns / Cell::<T>::LANES);
        let column = first + warp::lane_id() / team * Cell::<T>::LANES;
        Self { sums: [T::Real::ZERO; 8], column, team }
    }

    /// # Safety
    /// The tile is filled, and nothing is writing it.
    #[inline(always)]
    pub unsafe fn add(&mut self, tile: &Tile<T>) {
        let row = afresh(thread::thread_idx_x()) % self.team;
        for round in 0..tile.rows / self.team {
            let offset = tile.at_from([row, self.column], [round * self.team, 0]);
            // SAFETY: the caller's conditions.
            let values = unsafe { Cell::<T>::load_shared(offset) }.values();
            for lane in 0..Self::LANES {
                self.sums[lane] = self.sums[lane] + values[lane];
            }
        }
    }

    /// Writes the sums to the one row of `out`, as `Out`, where the tile began at column `left`.
    ///
    /// # Safety
    /// Every lane makes this call. `out` is live and of `Out`, and no other warp uses these columns.
    #[inline(always)]
    pub unsafe fn store<Out: Stored<Real = T::Real>>(&self, out: &Matrix, left: u32) {
        // SAFETY: the caller's condition.
        let totals = unsafe { reduce::lanes_of_each(self.sums, Self::LANES, self.team) };
        if !warp::lane_id().is_multiple_of(self.team) {
            return;
        }
        for cell in 0..Cell::<T>::LANES / Cell::<Out>::LANES {
            let first = cell * Cell::<Out>::LANES;
            let at = [0, left + self.column + first];
            // SAFETY: the caller's conditions, and one lane of the team is left.
            unsafe {
                Cell::<Out>::from_fn(|lane| totals[first as usize + lane]).store(out, at);
            }
        }
    }
}
