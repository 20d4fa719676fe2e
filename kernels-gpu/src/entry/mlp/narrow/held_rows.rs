//! A warp's [`WARP_ROWS`] rows of a half-precision matrix, in registers.

use crate::abi::Matrix;
use crate::collective::matrix::accumulator::Accumulator;
use crate::collective::matrix::vector::Vector;
use crate::device::{Reuse, afresh, lane_afresh, opaque};
use crate::rules::Stored;
use crate::shapes::narrow::WARP_ROWS;

/// The columns that the four lanes of a row move with one vector each.
pub const GROUP: u32 = 32;

/// Whether `columns`, which are at least 1, reach into a group.
#[cfg_attr(gpu, inline(always))]
pub fn is_reached(group: u32, columns: u32) -> bool {
    group == 0 || GROUP * group < columns
}

/// Swaps the two ways to count a group's pairs of columns: from 4 vectors of 4 words, to 4 fragments
/// of 4 lanes. It is its own inverse.
#[cfg_attr(gpu, inline(always))]
pub fn interleaved(column: u32) -> u32 {
    column / GROUP * GROUP + column % 8 / 2 * 8 + column % GROUP / 8 * 2 + column % 2
}

/// In lane `l`, the four words `[group][i]` are the vector in row `8·i + l / 4` that starts at column
/// `8·(l % 4)` of the group, which suits memory.
///
/// The tensor cores take `A`, and leave their results, with word `n` of a lane in column
/// `8·n + 2·(l % 4)`. To them the columns are therefore [`interleaved`]. If a weight's rows and columns
/// are too, nothing has to move between lanes.
#[derive(Clone, Copy)]
pub struct HeldRows<const GROUPS: usize>([[[u32; 4]; 4]; GROUPS]);

impl<const GROUPS: usize> HeldRows<GROUPS> {
    pub const ZERO: Self = Self([[[0; 4]; 4]; GROUPS]);

    /// Reads the rows from `top` on, with zeros outside the matrix.
    ///
    /// # Safety
    /// The matrix is live and of `T`, and nothing is writing it.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn load<T: Stored>(matrix: &Matrix, top: u32) -> Self {
        let mut rows = Self::ZERO;
        if has_whole_vectors(matrix, top) {
            Self::each_address(matrix, top, |[group, i], address| {
                // SAFETY: the caller's conditions, and the vector is aligned and inside the matrix.
                rows.0[group][i] = unsafe { Vector::<T>::load_aligned(address) }.words();
            });
        } else {
            // SAFETY: the caller's conditions.
            rows.map_vectors(top, matrix.columns, |at, _| unsafe { Vector::<T>::load(matrix, at) });
        }
        rows
    }

    /// Writes the rows from `top` on.
    ///
    /// # Safety
    /// The matrix is live and of `T`, and [has whole vectors](has_whole_vectors) in those rows, which
    /// the warp alone uses.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn store_whole<T: Stored>(&self, matrix: &Matrix, top: u32) {
        Self::each_address(matrix, top, |[group, i], address| {
            // SAFETY: the caller's conditions, and each vector falls to one lane.
            unsafe {
                Vector::<T>::from_words(self.0[group][i]).store_aligned(address, Reuse::Soon)
            };
        });
    }

    /// Calls `visit` with the indices and the address of each vector that the matrix has, unrolled.
    #[cfg_attr(gpu, inline(always))]
    fn each_address(matrix: &Matrix, top: u32, mut visit: impl FnMut([usize; 2], u64)) {
        let [row, column] = first_vector(top);
        for group in 0..GROUPS {
            let column = column + GROUP * group as u32;
            if column < matrix.columns {
                for i in 0..4 {
                    visit([group, i], matrix.address_of(row + 8 * i as u32, column, 2));
                }
            }
        }
    }

    /// Replaces each vector of the groups that `columns` reach. `change` is also told its place in a
    /// matrix in which the rows start at `top`. Its code is not repeated, so it may be long.
    #[cfg_attr(gpu, inline(always))]
    pub fn map_vectors<T: Stored>(
        &mut self,
        top: u32,
        columns: u32,
        change: impl Fn([u32; 2], Vector<T>) -> Vector<T>,
    ) {
        each_in_turn(&mut self.0, |group, vectors| {
            if GROUP * group < columns {
                each_in_turn(vectors, |i, words| {
                    let [row, column] = first_vector(top);
                    let at = [row + 8 * i, column + GROUP * group];
                    *words = change(at, Vector::from_words(*words)).words();
                });
            }
        });
    }

    /// Writes zeros to all but the first `columns` of a group.
    #[cfg_attr(gpu, inline(always))]
    pub fn keep_columns<T: Stored>(&mut self, group: usize, columns: u32) {
        let len = columns.saturating_sub(first_vector(0)[1]).min(8);
        let masks = Vector::<T>::from_words([u32::MAX; 4]).first(len).words();
        for i in 0..4 {
            for n in 0..4 {
                self.0[group][i][n] &= masks[n];
            }
        }
    }

    /// The fragments of `A` for one k-block, in the upper 16 rows and in the lower.
    #[cfg_attr(gpu, inline(always))]
    pub fn as_operand(&self, k_block: usize) -> [[u32; 4]; 2] {
        let (group, n) = (&self.0[k_block / 2], k_block % 2 * 2);
        [0, 2].map(|i| [group[i][n], group[i + 1][n], group[i][n + 1], group[i + 1][n + 1]])
    }

    /// Sets a group, where `round` turns a pair of sums into a word.
    #[cfg_attr(gpu, inline(always))]
    pub fn set(&mut self, group: usize, sums: &Accumulator<2, 4>, round: impl Fn([f32; 2]) -> u32) {
        for i in 0..4 {
            for n in 0..4 {
                let (four, first) = (sums.fragments[i / 2][n], i % 2 * 2);
                self.0[group][i][n] = round([four[first], four[first + 1]]);
            }
        }
    }

    /// The same rows, which the compiler must have made by this point, as a `wgmma`'s fence needs.
    #[cfg_attr(gpu, inline(always))]
    pub fn pinned(mut self) -> Self {
        for word in self.0.as_flattened_mut().as_flattened_mut() {
            *word = afresh(*word);
        }
        self
    }
}

/// Whether the matrix has all of a warp's rows from `top` on, and they are whole, aligned vectors.
#[cfg_attr(gpu, inline(always))]
pub fn has_whole_vectors(matrix: &Matrix, top: u32) -> bool {
    matrix.is_aligned() & matrix.columns.is_multiple_of(8) & (top + WARP_ROWS <= matrix.rows)
}

/// Where this lane's first vector is.
#[cfg_attr(gpu, inline(always))]
fn first_vector(top: u32) -> [u32; 2] {
    let lane = lane_afresh();
    [top + lane / 4, lane % 4 * 8]
}

/// Visits each item in a loop that is not unrolled. A loop cannot index registers, so each round works
/// on the first item and then rotates them all.
#[cfg_attr(gpu, inline(always))]
fn each_in_turn<Item: Copy, const N: usize>(items: &mut [Item; N], visit: impl Fn(u32, &mut Item)) {
    let mut round = 0;
    while opaque(round) < N as u32 {
        let mut first = items[0];
        visit(round, &mut first);
        for i in 1..N {
            items[i - 1] = items[i];
        }
        items[N - 1] = first;
        round += 1;
    }
}
