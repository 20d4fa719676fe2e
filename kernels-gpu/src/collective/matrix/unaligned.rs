//! Moves a tile from or to a matrix whose rows do not start on 16 bytes.
//!
//! Such a matrix is accessed an element at a time. Neighbouring lanes take neighbouring words instead of
//! vectors, so that a warp's access still covers only a few sectors.

use super::tile::Tile;
use super::vector::Vector;
use crate::abi::Matrix;
use crate::device::{copy, global, opaque, shared};
use crate::rules::Stored;

/// The words that a thread starts to read before it waits for the first. They pass through registers,
/// because `cp.async` cannot copy 2 bytes.
const IN_FLIGHT: u32 = 16;

/// One thread's words of a tile, which lie one below another.
pub struct Words<'a, T> {
    tile: &'a Tile<T>,
    /// The element that the first word starts in, and the bytes of it that come before.
    first: [u32; 2],
    skip: u32,
    /// The rows from one word to the next.
    down: u32,
    /// The address of the thread's column in the tile's top row.
    top: u64,
    pitch: u64,
    /// For each piece of a word, the tile's rows in which the matrix has it.
    rows: [u32; 2],
}

impl<'a, T: Stored> Words<'a, T> {
    /// The bytes of one access: a half type's word is two pieces.
    const PIECE: u32 = if T::STORED_AS.is_half() { 2 } else { 4 };

    /// Those of thread `rank` among `threads`, in a tile that lies at `corner` of `matrix`.
    #[cfg_attr(gpu, inline(always))]
    pub fn new(
        tile: &'a Tile<T>,
        (rank, threads): (u32, u32),
        matrix: &Matrix,
        [top, left]: [u32; 2],
    ) -> Self {
        let size = Vector::<T>::SIZE;
        let across = tile.columns * size / 4;
        let (row, byte, down) = (rank / across, rank % across * 4, threads / across);
        let (column, skip) = (byte / size, byte % size);
        let rows = |piece| match left + column + piece < matrix.columns {
            true => matrix.rows.saturating_sub(top).min(tile.rows),
            false => 0,
        };
        Self {
            tile,
            first: [row, column],
            skip,
            down,
            top: matrix.address_of(top, left + column, size) + u64::from(skip),
            pitch: matrix.pitch,
            rows: [rows(0), rows(1)],
        }
    }

    /// Copies them from the matrix, with zeros outside it.
    ///
    /// # Safety
    /// As for [`Tile::fill`].
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn fill(self) {
        let ([mut row, column], count) = (self.first, IN_FLIGHT.min(self.tile.rows / self.down));
        while opaque(row) < self.tile.rows {
            // Otherwise the compiler keeps a pointer for each word in flight.
            let mut address = self.top + u64::from(opaque(row)) * self.pitch;
            let rows_left = [self.rows[0].saturating_sub(row), self.rows[1].saturating_sub(row)];
            let mut words = [0; IN_FLIGHT as usize];
            // SAFETY: the caller's conditions. Only pieces that the matrix has are read, and each word
            // falls to one thread.
            unsafe {
                for i in 0..count {
                    words[i as usize] =
                        copy::load_pieces(address, Self::PIECE, i * self.down, rows_left);
                    address += u64::from(self.down) * self.pitch;
                }
                for i in 0..count {
                    let offset = self.tile.at_from([row, column], [i * self.down, 0]) + self.skip;
                    shared::store(offset, words[i as usize]);
                }
            }
            row += count * self.down;
        }
    }

    /// Copies them to the matrix, as far as that reaches.
    ///
    /// # Safety
    /// As for [`Tile::drain`].
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn drain(self) {
        let [mut row, column] = self.first;
        while opaque(row) < self.rows[0] {
            let address = self.top + u64::from(row) * self.pitch;
            // SAFETY: the caller's conditions. Each word falls to one thread, which writes only the
            // pieces that the matrix has.
            unsafe {
                let word = shared::load(self.tile.at([row, column]) + self.skip);
                global::store(address, Self::PIECE as usize, [word; 4]);
                if Self::PIECE == 2 && self.rows[1] != 0 {
                    global::store(address + 2, 2, [word >> 16; 4]);
                }
            }
            row += self.down;
        }
    }
}
