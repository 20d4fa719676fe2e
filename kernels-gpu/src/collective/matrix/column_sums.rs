//! The sums down the columns of tiles in shared memory.

use super::tile::Tile;
use super::vector::{Values, Vector};
use crate::abi::Matrix;
use crate::collective::reduce;
use crate::device::{WARP_SIZE, afresh, opaque, thread, warp};
use crate::rules::{Real, Stored};

/// A warp's sums of some neighbouring columns. Each vector of columns has a team of lanes,
/// which take the rows in turn.
pub struct ColumnSums<T: Stored> {
    sums: Values<T>,
    /// The lanes in a team.
    team: u32,
}

impl<T: Stored> ColumnSums<T> {
    const LEN: usize = Vector::<T>::LEN as usize;

    /// The block's warps lie side by side, and each has `columns`, which are 2, 4 or 8 vectors.
    #[cfg_attr(gpu, inline(always))]
    pub fn new(columns: u32) -> Self {
        Self { sums: [T::Real::ZERO; 8], team: WARP_SIZE / (columns / Vector::<T>::LEN) }
    }

    /// This lane's first row and column in a tile. It is worked out anew each time, because the
    /// main loops have no register to keep it in.
    #[cfg_attr(gpu, inline(always))]
    fn first(&self) -> [u32; 2] {
        let rank = afresh(thread::thread_idx_x());
        [rank % self.team, rank / self.team * Vector::<T>::LEN]
    }

    /// # Safety
    /// The tile is filled, and nothing is writing it.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn add(&mut self, tile: &Tile<T>) {
        // SAFETY: the caller's conditions.
        unsafe { self.add_rows(tile, self.first(), tile.rows) }
    }

    /// Like [`Self::add`], in a loop of two rounds. ptxas keeps a loop behind its branch, where it would
    /// predicate straight code, and so make the blocks that sum nothing issue all of it.
    ///
    /// # Safety
    /// As for that.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn add_in_loop(&mut self, tile: &Tile<T>) {
        let ([mut row, column], half) = (self.first(), tile.rows / 2);
        while opaque(row) < tile.rows {
            // SAFETY: the caller's conditions.
            unsafe { self.add_rows(tile, [row, column], half) };
            row += half;
        }
    }

    /// Adds this lane's share of so many `rows`, from its `first` vector down.
    ///
    /// # Safety
    /// As for [`Self::add`].
    #[cfg_attr(gpu, inline(always))]
    unsafe fn add_rows(&mut self, tile: &Tile<T>, first: [u32; 2], rows: u32) {
        for round in 0..rows / self.team {
            let offset = tile.at_from(first, [round * self.team, 0]);
            // SAFETY: the caller's conditions.
            let values = unsafe { Vector::<T>::load_shared(offset) }.values();
            for i in 0..Self::LEN {
                self.sums[i] = self.sums[i] + values[i];
            }
        }
    }

    /// Writes the sums to the one row of `out`, as `Out`, where the tile began at column `left`.
    ///
    /// # Safety
    /// Every lane makes this call. `out` is live and of `Out`, and no other warp uses these columns.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn store<Out: Stored<Real = T::Real>>(&self, out: &Matrix, left: u32) {
        // SAFETY: the caller's condition.
        let totals = unsafe { reduce::lanes_of_each(self.sums, Self::LEN, self.team) };
        if !warp::lane_id().is_multiple_of(self.team) {
            return;
        }
        for vector in 0..Vector::<T>::LEN / Vector::<Out>::LEN {
            let first = vector * Vector::<Out>::LEN;
            let at = [0, left + self.first()[1] + first];
            // SAFETY: the caller's conditions, and only one lane of the team gets here.
            unsafe {
                Vector::<Out>::from_fn(|i| totals[first as usize + i]).store(out, at);
            }
        }
    }
}
