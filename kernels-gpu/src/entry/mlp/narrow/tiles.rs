//! The backward pass's tiles of [`SIDE`] rows in shared memory, and how they are loaded and stored.

use core::marker::PhantomData;

use crate::abi::Matrix;
use crate::collective::matrix::tile::{Team, Tile, moved};
use crate::collective::matrix::vector::Vector;
use crate::device::{WARP_SIZE, afresh, copy, global, thread};
use crate::rules::Stored;
use crate::shapes::STEP_BYTES;
use crate::shapes::narrow::{SIDE, WARPGROUP};

/// Two for gradients, two that take turns to hold `x`, and then one for each later layer's input. They
/// are `8·N` wide.
pub struct Tiles<T, const N: usize> {
    /// Which of the two has this turn's `x`.
    turn: u32,
    element: PhantomData<T>,
}

impl<T: Stored, const N: usize> Tiles<T, N> {
    pub const WIDTH: u32 = 8 * N as u32;
    pub const THREADS: u32 = Self::WIDTH / SIDE * WARPGROUP;
    const WARP_ROWS: u32 = SIDE * WARP_SIZE / Self::THREADS;
    pub const FIRST_TURN: Self = Self { turn: 0, element: PhantomData };

    #[cfg_attr(gpu, inline(always))]
    fn nth(number: u32) -> Tile<T> {
        Tile::new(number * 2 * SIDE * Self::WIDTH, [SIDE, Self::WIDTH])
    }

    /// The offset just past them, in a kernel for this many layers.
    #[cfg_attr(gpu, inline(always))]
    pub fn end(layers: usize) -> u32 {
        Self::nth(3 + layers as u32).start()
    }

    #[cfg_attr(gpu, inline(always))]
    pub fn next_turn(&self) -> Self {
        Self { turn: self.turn ^ 1, ..*self }
    }

    #[cfg_attr(gpu, inline(always))]
    pub fn input(&self, layer: u32) -> Tile<T> {
        Self::nth(if layer == 0 { 2 + self.turn } else { 3 + layer })
    }

    /// For the gradient of a layer's input, or with the launch's depth, of its last output.
    /// Neighbouring layers have different ones.
    #[cfg_attr(gpu, inline(always))]
    pub fn gradient(&self, layer: u32) -> Tile<T> {
        Self::nth(layer % 2)
    }

    /// The rows of a tile in which this warp moves vectors.
    #[cfg_attr(gpu, inline(always))]
    pub fn own_rows() -> Team {
        let rank = afresh(thread::thread_idx_x());
        Team::warp(rank % WARP_SIZE, rank / WARP_SIZE * Self::WARP_ROWS, Self::WARP_ROWS)
    }

    /// Like [`Tile::fill`], from row `top` on. Each warp fills its [own rows](Self::own_rows). It stays fast
    /// for a matrix that is narrower than the tile.
    ///
    /// # Safety
    /// As for that, in a block of [`Self::THREADS`].
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn fill(tile: &Tile<T>, matrix: &Matrix, top: u32) {
        let matrix = &anew(matrix);
        let (rank, down) = (afresh(thread::thread_idx_x()), WARP_SIZE / N as u32);
        let own_top = rank / WARP_SIZE * Self::WARP_ROWS;
        let first @ [row, column] = [own_top + rank % WARP_SIZE / N as u32, rank % N as u32 * 8];
        let offset = |round: u32| tile.at_from(first, [round * down, 0]);
        // SAFETY: the caller's conditions. Each vector falls to one thread, which reads only what the
        // matrix has.
        unsafe {
            if matrix.is_aligned() {
                let bytes = 2 * matrix.columns.saturating_sub(column).min(8);
                let mut address = matrix.address_of(top + row, column, 2);
                for round in 0..Self::WARP_ROWS / down {
                    let is_inside = top + row + round * down < matrix.rows;
                    copy::start(offset(round), address, if is_inside { bytes } else { 0 });
                    address += u64::from(down) * matrix.pitch;
                }
                return;
            }
            // Each round of these loads is waited for, so a few columns must take few rounds.
            let reached = tile.columns_in(matrix, [0, 0]);
            Self::own_rows().each_vector::<T>(reached, |at| {
                Vector::<T>::load(matrix, moved([top, 0], at)).store_shared(tile.at(at));
            });
            if column >= reached {
                for round in 0..Self::WARP_ROWS / down {
                    Vector::<T>::ZERO.store_shared(offset(round));
                }
            }
        }
    }
}

/// `matrix`, with its shape hidden from the optimiser. What follows from that would otherwise be
/// computed before the loop over the tiles, and take registers throughout.
#[cfg_attr(gpu, inline(always))]
pub fn anew(matrix: &Matrix) -> Matrix {
    Matrix { rows: afresh(matrix.rows), columns: afresh(matrix.columns), ..*matrix }
}

/// Starts bringing a tile's rows into the L2 cache. Each thread takes a line.
#[cfg_attr(gpu, inline(always))]
pub fn prefetch(matrix: &Matrix, top: u32) {
    let bytes = SIDE.min(matrix.rows.saturating_sub(top)) * matrix.pitch as u32;
    let offset = afresh(thread::thread_idx_x()) * STEP_BYTES;
    if offset < bytes {
        global::prefetch(matrix.address_of(top, offset, 1));
    }
}
