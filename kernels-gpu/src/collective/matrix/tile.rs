//! Part of a matrix in shared memory.

use core::marker::PhantomData;

use super::vector::Vector;
use crate::abi::{Layout, Matrix, VECTOR_BYTES};
use crate::device::{Reuse, SharedOperand, WARP_SIZE, afresh, copy, opaque};
use crate::rules::Stored;
use crate::shapes::{STEP_BYTES, THREADS, TileShape};

/// `rows` × `columns` elements, as panels side by side that are each [`STEP_BYTES`] wide.
///
/// In a panel, vector `c` of row `r` lies at position `c ^ r % 8`. Eight vectors along a row or
/// down a column then fall in different banks. This is the 128-byte swizzle of TMA and `wgmma`.
pub struct Tile<T> {
    offset: u32,
    pub rows: u32,
    pub columns: u32,
    element: PhantomData<T>,
}

impl<T: Stored> Tile<T> {
    /// The columns of a panel, which are also the values of `k` in one step of a GEMM.
    pub const STEP: u32 = STEP_BYTES / Vector::<T>::SIZE;

    /// `offset` is a multiple of 1,024, `rows` a multiple of 8, and `columns` whole panels. It may
    /// also be half of one, and the tile then takes up a whole panel, which [`Self::end`] ignores.
    #[cfg_attr(gpu, inline(always))]
    pub fn new(offset: u32, [rows, columns]: [u32; 2]) -> Self {
        Self { offset, rows, columns, element: PhantomData }
    }

    /// The tiles of `A` and `B` in one of a GEMM's stages, which start at offset 0.
    #[cfg_attr(gpu, inline(always))]
    pub fn stage<L: Layout>(shape: TileShape, stage: u32) -> [Self; 2] {
        let extents = |which: usize, extent| swapped_if(L::MN_MAJOR[which], [extent, Self::STEP]);
        let a = Self::new(stage * shape.stage_bytes(), extents(0, shape.rows));
        let b = Self::new(a.end(), extents(1, shape.columns));
        [a, b]
    }

    /// The offset of its first element.
    #[cfg_attr(gpu, inline(always))]
    pub fn start(&self) -> u32 {
        self.offset
    }

    /// The offset just past it.
    #[cfg_attr(gpu, inline(always))]
    pub fn end(&self) -> u32 {
        self.offset + self.rows * self.columns * Vector::<T>::SIZE
    }

    /// The offset of an element.
    #[cfg_attr(gpu, inline(always))]
    pub fn at(&self, [row, column]: [u32; 2]) -> u32 {
        let (panel, byte) = (column / Self::STEP, column % Self::STEP * Vector::<T>::SIZE);
        self.offset + (byte ^ (row % 8 * VECTOR_BYTES)) + (panel * self.rows + row) * STEP_BYTES
    }

    /// The offset of the element at `first + by`. The two columns must have no set bit in common,
    /// and nor must the two rows modulo 8. The swizzle then distributes over the sum, so a constant
    /// `by` costs at most one exclusive or.
    #[cfg_attr(gpu, inline(always))]
    pub fn at_from(&self, first: [u32; 2], by: [u32; 2]) -> u32 {
        let step = Self::new(0, [self.rows, self.columns]).at(by);
        opaque(opaque(self.at(first)) ^ (step % STEP_BYTES)) + step / STEP_BYTES * STEP_BYTES
    }

    /// The `wgmma` operand that lies a constant `by` rows and columns on from the offset `start`. Both
    /// are at the corner of a panel, except along `k`.
    #[cfg_attr(gpu, inline(always))]
    pub fn operand(&self, start: u32, by: [u32; 2]) -> SharedOperand {
        let skip = Self::new(0, [self.rows, self.columns]).at(by);
        SharedOperand { tile: start, skip, panel_bytes: self.rows * STEP_BYTES }
    }

    /// Starts filling it from `corner` of `matrix` on, with zeros outside the matrix. It is filled
    /// after [`copy::wait`] and a barrier.
    ///
    /// # Safety
    /// All [`THREADS`] make this call, with their `rank`s, and none uses the tile meanwhile. The
    /// matrix is live and of `T`, and nothing is writing it. `corner` is the start of a vector.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn fill(&self, rank: u32, matrix: &Matrix, corner: [u32; 2]) {
        // SAFETY: the caller's conditions.
        unsafe { self.fill_among((rank, THREADS), matrix, corner, false) }
    }

    /// Like [`Self::fill`], in a block of any number of `threads`. If the kernel `is_tight` on
    /// registers, none of them holds the addresses that only a tile at the matrix's edge needs.
    ///
    /// # Safety
    /// As for that.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn fill_among(
        &self,
        (rank, threads): (u32, u32),
        matrix: &Matrix,
        corner: [u32; 2],
        is_tight: bool,
    ) {
        let team = Team::among((rank, threads), self.rows);
        // SAFETY: the caller's conditions. Each vector falls to one thread, which copies only bytes
        // that the matrix has.
        unsafe {
            if self.is_wholly_in(matrix, corner) {
                return self.each_address(team, matrix, corner, |offset, address| {
                    copy::start(offset, address, VECTOR_BYTES)
                });
            }
            let rank = if is_tight { afresh(rank) } else { rank };
            Team { rank, ..team }.each_vector::<T>(self.columns, |at| {
                if matrix.is_aligned() {
                    self.copy_vector(at, matrix, corner);
                } else {
                    Vector::<T>::load(matrix, moved(corner, at)).store_shared(self.at(at));
                }
            });
        }
    }

    /// Starts filling the vector at `at` with as much of it as `matrix` has, and then zeros.
    ///
    /// # Safety
    /// As for [`Self::fill`], for one thread and that vector. The matrix is aligned.
    #[cfg_attr(gpu, inline(always))]
    pub(super) unsafe fn copy_vector(&self, at: [u32; 2], matrix: &Matrix, corner: [u32; 2]) {
        let (from @ [row, column], size) = (moved(corner, at), Vector::<T>::SIZE);
        let bytes = Vector::<T>::len_in(matrix, from) * size;
        // SAFETY: the caller's conditions.
        unsafe { copy::start(self.at(at), matrix.address_of(row, column, size), bytes) }
    }

    /// Writes the team's rows to `matrix`, as far as that reaches.
    ///
    /// # Safety
    /// A barrier has followed the writing of those rows. The matrix is live and of `T`, and only the
    /// team uses that part of it.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn drain(&self, team: Team, matrix: &Matrix, corner: [u32; 2], reuse: Reuse) {
        // SAFETY: the caller's conditions, and each vector falls to one thread.
        unsafe {
            if self.is_wholly_in(matrix, corner) {
                return self.each_address(team, matrix, corner, |offset, address| {
                    Vector::<T>::load_shared(offset).store_aligned(address, reuse);
                });
            }
            team.each_vector::<T>(self.columns_in(matrix, corner), |at| {
                Vector::<T>::load_shared(self.at(at)).store(matrix, moved(corner, at));
            });
        }
    }

    /// How many of the tile's columns the matrix has, rounded up to a power of two of at least 16.
    #[cfg_attr(gpu, inline(always))]
    pub fn columns_in(&self, matrix: &Matrix, [_, left]: [u32; 2]) -> u32 {
        matrix.columns.saturating_sub(left).min(self.columns).next_power_of_two().max(16)
    }

    /// Whether every vector is inside the matrix, and aligned there.
    #[cfg_attr(gpu, inline(always))]
    fn is_wholly_in(&self, matrix: &Matrix, [top, left]: [u32; 2]) -> bool {
        matrix.is_aligned()
            & (top + self.rows <= matrix.rows)
            & (left + self.columns <= matrix.columns)
    }

    /// Calls `visit` with the offset and the address of each of this thread's vectors, unrolled.
    #[cfg_attr(gpu, inline(always))]
    fn each_address(
        &self,
        team: Team,
        matrix: &Matrix,
        corner: [u32; 2],
        visit: impl Fn(u32, u64),
    ) {
        let (first, down) = team.first_vector::<T>(self.columns);
        let [row, column] = moved(corner, first);
        let mut address = matrix.address_of(row, column, Vector::<T>::SIZE);
        for round in 0..team.rows / down {
            visit(self.at_from(first, [round * down, 0]), address);
            address += u64::from(down) * matrix.pitch;
        }
    }
}

/// Threads that share out the vectors in some rows of a tile.
#[derive(Clone, Copy)]
pub struct Team {
    pub top: u32,
    rows: u32,
    threads: u32,
    /// This thread's place among them.
    rank: u32,
}

impl Team {
    #[cfg_attr(gpu, inline(always))]
    pub fn block(rank: u32, rows: u32) -> Self {
        Self::among((rank, THREADS), rows)
    }

    /// A block of any number of `threads`.
    #[cfg_attr(gpu, inline(always))]
    pub fn among((rank, threads): (u32, u32), rows: u32) -> Self {
        Self { top: 0, rows, threads, rank }
    }

    #[cfg_attr(gpu, inline(always))]
    pub fn warp(lane: u32, top: u32, rows: u32) -> Self {
        Self { top, rows, threads: WARP_SIZE, rank: lane }
    }

    /// This thread's first vector among `columns`, a power of two, and the rows down to its next.
    #[cfg_attr(gpu, inline(always))]
    pub(super) fn first_vector<T: Stored>(self, columns: u32) -> ([u32; 2], u32) {
        let (rank, across) = (self.rank, columns / Vector::<T>::LEN);
        let shift = across.trailing_zeros();
        (
            [self.top + (rank >> shift), (rank & (across - 1)) * Vector::<T>::LEN],
            self.threads >> shift,
        )
    }

    /// Calls `visit` with the position of each of this thread's vectors among the first `columns`, a
    /// power of two. The loop is not unrolled.
    #[cfg_attr(gpu, inline(always))]
    pub fn each_vector<T: Stored>(self, columns: u32, mut visit: impl FnMut([u32; 2])) {
        let ([mut row, column], down) = self.first_vector::<T>(columns);
        while opaque(row) < self.top + self.rows {
            visit([row, column]);
            row += down;
        }
    }
}

/// `at`, counted from `corner`.
#[cfg_attr(gpu, inline(always))]
pub fn moved(corner: [u32; 2], at: [u32; 2]) -> [u32; 2] {
    [corner[0] + at[0], corner[1] + at[1]]
}

/// Turns `[m or n, k]` into the row and column at which an operand stores it.
#[cfg_attr(gpu, inline(always))]
pub fn swapped_if(transposed: bool, [first, second]: [u32; 2]) -> [u32; 2] {
    if transposed { [second, first] } else { [first, second] }
}
