//! Part of a matrix in shared memory.

use core::marker::PhantomData;

use super::cell::Cell;
use crate::abi::{CELL_BYTES, Matrix};
use crate::device::{Reuse, WARP_SIZE, copy, opaque};
use crate::rules::Stored;
use crate::shapes::{STEP_BYTES, THREADS};

/// `rows` × `columns` elements, as panels side by side that are each [`STEP_BYTES`] wide.
///
/// In a panel, cell `c` of row `r` lies at position `c ^ r % 8`. Eight cells along a row or down a
/// column then fall in different banks. Hopper's copy engine and `wgmma` use this same swizzle.
pub struct Tile<T> {
    offset: u32,
    pub rows: u32,
    pub columns: u32,
    element: PhantomData<T>,
}

impl<T: Stored> Tile<T> {
    /// The columns of a panel, which are also the values of `k` in one step of a product.
    pub const STEP: u32 = STEP_BYTES / Cell::<T>::SIZE;

    /// At `offset`, a multiple of 1,024, with rows in eights and columns in whole panels.
    #[inline(always)]
    pub fn new(offset: u32, [rows, columns]: [u32; 2]) -> Self {
        Self { offset, rows, columns, element: PhantomData }
    }

    /// One step of an operand that has `extent` values of `m` or `n`.
    #[inline(always)]
    pub fn operand(offset: u32, extent: u32, transposed: bool) -> Self {
        Self::new(offset, swapped_if(transposed, [extent, Self::STEP]))
    }

    /// The offset just past it.
    #[inline(always)]
    pub fn end(&self) -> u32 {
        self.offset + self.rows * self.columns * Cell::<T>::SIZE
    }

    /// The offset of an element.
    #[inline(always)]
    pub fn at(&self, [row, column]: [u32; 2]) -> u32 {
        let (panel, byte) = (column / Self::STEP, column % Self::STEP * Cell::<T>::SIZE);
        self.offset + (byte ^ (row % 8 * CELL_BYTES)) + (panel * self.rows + row) * STEP_BYTES
    }

    /// The offset of the element `by` on from `first`, where the sum carries no bit of a column or
    /// of a row's place in its eight. A constant `by` then costs one exclusive or, at most.
    #[inline(always)]
    pub fn at_from(&self, first: [u32; 2], by: [u32; 2]) -> u32 {
        let step = Self::new(0, [self.rows, self.columns]).at(by);
        opaque(opaque(self.at(first)) ^ (step % STEP_BYTES)) + step / STEP_BYTES * STEP_BYTES
    }

    /// Starts filling it from `corner` of `matrix` on, with zeros outside that. [`copy::wait`] and
    /// a barrier end it.
    ///
    /// # Safety
    /// All [`THREADS`] make this call, with their `rank`s, and none uses the tile meanwhile. The
    /// matrix is live and of `T`, and nothing is writing it. `corner` is the start of a cell.
    #[inline(always)]
    pub unsafe fn fill(&self, rank: u32, matrix: &Matrix, corner: [u32; 2]) {
        let (team, size) = (Team::block(rank, self.rows), Cell::<T>::SIZE);
        // SAFETY: the caller's conditions. Each cell falls to one thread, which copies only bytes
        // that the matrix has.
        unsafe {
            if self.is_wholly_in(matrix, corner) {
                return self.each_address(team, matrix, corner, |offset, address| {
                    copy::start(offset, address, CELL_BYTES)
                });
            }
            team.each_cell::<T>(self.columns, |at| {
                let from @ [row, column] = moved(corner, at);
                if matrix.is_aligned() {
                    let bytes = Cell::<T>::lanes_in(matrix, from) * size;
                    copy::start(self.at(at), matrix.address_of(row, column, size), bytes);
                } else {
                    Cell::<T>::load(matrix, from).store_shared(self.at(at));
                }
            });
        }
    }

    /// Writes the team's rows to `matrix`, as far as that reaches.
    ///
    /// # Safety
    /// A barrier has followed the writing of those rows. The matrix is live and of `T`, and only the
    /// team uses that part of it.
    #[inline(always)]
    pub unsafe fn drain(&self, team: Team, matrix: &Matrix, corner: [u32; 2], reuse: Reuse) {
        // SAFETY: the caller's conditions, and each cell falls to one thread.
        unsafe {
            if self.is_wholly_in(matrix, corner) {
                return self.each_address(team, matrix, corner, |offset, address| {
                    Cell::<T>::load_shared(offset).store_aligned(address, reuse);
                });
            }
            team.each_cell::<T>(self.columns_in(matrix, corner), |at| {
                Cell::<T>::load_shared(self.at(at)).store(matrix, moved(corner, at));
            });
        }
    }

    /// A power of two, at least 16, that covers the columns that the matrix has.
    #[inline(always)]
    pub fn columns_in(&self, matrix: &Matrix, [_, left]: [u32; 2]) -> u32 {
        matrix.columns.saturating_sub(left).min(self.columns).next_power_of_two().max(16)
    }

    /// Whether every cell is inside the matrix, and aligned there.
    #[inline(always)]
    fn is_wholly_in(&self, matrix: &Matrix, [top, left]: [u32; 2]) -> bool {
        matrix.is_aligned()
            & (top + self.rows <= matrix.rows)
            & (left + self.columns <= matrix.columns)
    }

    /// Calls `visit` with the offset and the address of each of this thread's cells, unrolled.
    #[inline(always)]
    fn each_address(
        &self,
        team: Team,
        matrix: &Matrix,
        corner: [u32; 2],
        visit: impl Fn(u32, u64),
    ) {
        let (first, down) = team.first_cell::<T>(self.columns);
        let [row, column] = moved(corner, first);
        let mut address = matrix.address_of(row, column, Cell::<T>::SIZE);
        for round in 0..team.rows / down {
            visit(self.at_from(first, [round * down, 0]), address);
            address += u64::from(down) * matrix.pitch;
        }
    }
}

/// Threads that share out the cells in some rows of a tile.
#[derive(Clone, Copy)]
pub struct Team {
    pub top: u32,
    rows: u32,
    threads: u32,
    /// This thread's place among them.
    rank: u32,
}

impl Team {
    #[inline(always)]
    pub fn block(rank: u32, rows: u32) -> Self {
        Self { top: 0, rows, threads: THREADS, rank }
    }

    #[inline(always)]
    pub fn warp(lane: u32, top: u32, rows: u32) -> Self {
        Self { top, rows, threads: WARP_SIZE, rank: lane }
    }

    /// This thread's first cell among `columns`, a power of two, and the rows down to its next.
    #[inline(always)]
    fn first_cell<T: Stored>(self, columns: u32) -> ([u32; 2], u32) {
        let (rank, across) = (self.rank, columns / Cell::<T>::LANES);
        let shift = across.trailing_zeros();
        (
            [self.top + (rank >> shift), (rank & (across - 1)) * Cell::<T>::LANES],
            self.threads >> shift,
        )
    }

    /// Calls `visit` with the position of each of this thread's cells among the first `columns`, a
    /// power of two. The loop is not unrolled.
    #[inline(always)]
    pub fn each_cell<T: Stored>(self, columns: u32, mut visit: impl FnMut([u32; 2])) {
        let ([mut row, column], down) = self.first_cell::<T>(columns);
        while opaque(row) < self.top + self.rows {
            visit([row, column]);
            row += down;
        }
    }
}

/// `at`, counted from `corner`.
#[inline(always)]
pub fn moved(corner: [u32; 2], at: [u32; 2]) -> [u32; 2] {
    [corner[0] + at[0], corner[1] + at[1]]
}

/// Turns `[m or n, k]` into the row and column at which an operand stores it.
#[inline(always)]
pub fn swapped_if(transposed: bool, [first, second]: [u32; 2]) -> [u32; 2] {
    if transposed { [second, first] } else { [first, second] }
}
