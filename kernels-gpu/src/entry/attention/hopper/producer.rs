//! The warp that has TMA load the tiles.

use core::marker::PhantomData;

use super::tiling::Tiling;
use crate::abi::TensorMap;
use crate::collective::matrix::ring::Ring;
use crate::collective::matrix::tile::Tile;
use crate::device::Mbarrier;
use crate::device::hopper::tma;
use crate::rules::Stored;

/// For every unsafe method: the contract and the conditions of [`Ring`] hold.
pub struct Producer<T> {
    tiling: Tiling,
    kept: Ring,
    walked: Ring,
    /// The addresses of the first tensor map for each ring.
    maps: [u64; 2],
    element: PhantomData<T>,
}

impl<T: Stored> Producer<T> {
    #[cfg_attr(gpu, inline(always))]
    pub fn new(tiling: Tiling, maps: [u64; 2]) -> Self {
        let [kept, walked] = tiling.rings();
        Self { tiling, kept, walked, maps, element: PhantomData }
    }

    /// One thread makes this call.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn prefetch_maps(&self) {
        for (first, count) in [(self.maps[0], self.tiling.kept), (self.maps[1], 2)] {
            // SAFETY: the type's conditions, and the kernel uses these maps.
            (0..count).for_each(|which| unsafe { tma::prefetch_map(TensorMap::nth(first, which)) });
        }
    }

    /// Loads a job's kept tiles, from position `top` of a head on.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn keep(&mut self, head: [u32; 2], top: u32) {
        // SAFETY: the type's conditions, and the tiles make up the stage.
        unsafe {
            self.kept.fill(|full| {
                for which in 0..self.tiling.kept {
                    let map = TensorMap::nth(self.maps[0], which);
                    load(
                        self.tiling.kept_tile::<T>(self.kept, which),
                        map,
                        (head, top as i32),
                        full,
                    );
                }
            });
        }
        self.kept.advance();
    }

    /// Loads the next tile of walked tensor `which`, from position `top` of a head on.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn walk(&mut self, which: u32, head: [u32; 2], top: i32) {
        let tile = self.tiling.walked_tile::<T>(self.walked);
        let map = TensorMap::nth(self.maps[1], which);
        // SAFETY: the type's conditions, and the tile is the stage.
        unsafe { self.walked.fill(|full| load(tile, map, (head, top), full)) };
        self.walked.advance();
    }
}

/// # Safety
/// As for [`tma::load`], for each box of the tile.
#[cfg_attr(gpu, inline(always))]
unsafe fn load<T: Stored>(
    tile: Tile<T>,
    map: u64,
    ([sequence, head], top): ([u32; 2], i32),
    full: Mbarrier,
) {
    for across in 0..tile.columns / TensorMap::BOX_COLUMNS {
        for down in 0..tile.rows / TensorMap::OPERAND_BOX_ROWS {
            let (row, column) =
                (down * TensorMap::OPERAND_BOX_ROWS, across * TensorMap::BOX_COLUMNS);
            let corner = [sequence, head, (top + row as i32) as u32, column];
            // SAFETY: the caller's conditions.
            unsafe { tma::load(tile.at([row, column]), map, &corner, full) };
        }
    }
}
