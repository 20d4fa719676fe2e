//! The warps that multiply: their two kinds of product, and the storing of their results.

use core::marker::PhantomData;

use super::tiling::{GROUP_WARPS, Tiling, WARP_ROWS};
use crate::abi::{NN, NT, TensorMap};
use crate::collective::matrix::accumulator::Accumulator;
use crate::collective::matrix::ring::Ring;
use crate::collective::matrix::tile::Tile;
use crate::device::hopper::{is_leader, tma, wgmma};
use crate::device::{LeftOperand, afresh, warp};
use crate::rules::Stored;
use crate::shapes::STEP_BYTES;

/// The k-blocks, of 16 each, in the longest step.
const MAX_K_BLOCKS: usize = 8;

/// A warp's weights for one step, as left operands. K-blocks that are never used take no registers.
pub type Weights = [[u32; 4]; MAX_K_BLOCKS];

/// A warp with 16 of a job's kept rows.
///
/// For every unsafe method: the contract and the conditions of [`Ring`] hold, and the whole warpgroup
/// makes the call. A product's operands and result are left alone until it is [`finish`]ed.
pub struct Consumer<T, const W: usize, const N: usize> {
    tiling: Tiling,
    warp: u32,
    kept: Ring,
    walked: Ring,
    /// The address of the first result's tensor map.
    maps: u64,
    element: PhantomData<T>,
}

impl<T: Stored, const W: usize, const N: usize> Consumer<T, W, N> {
    #[cfg_attr(gpu, inline(always))]
    pub fn new(tiling: Tiling, warp: u32, maps: u64) -> Self {
        let [kept, walked] = tiling.rings();
        Self { tiling, warp, kept, walked, maps, element: PhantomData }
    }

    /// The first of this warp's rows in the kept tiles.
    #[cfg_attr(gpu, inline(always))]
    pub fn top(&self) -> u32 {
        self.warp * WARP_ROWS
    }

    #[cfg_attr(gpu, inline(always))]
    pub fn kept_tile(&self, which: u32) -> Tile<T> {
        self.tiling.kept_tile(self.kept, which)
    }

    /// Waits for the job's kept tiles.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn begin(&self) {
        // SAFETY: the type's conditions.
        unsafe { self.kept.wait_until_full() }
    }

    /// Says that nothing will read the kept tiles any more.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn end(&mut self) {
        tma::fence();
        // SAFETY: the type's conditions.
        unsafe { self.kept.release() };
        self.kept.advance();
    }

    /// The stages of the next step's two tiles, which the caller releases.
    #[cfg_attr(gpu, inline(always))]
    pub fn next_step(&mut self) -> [Ring; 2] {
        let first = self.walked;
        self.walked.advance();
        let second = self.walked;
        self.walked.advance();
        [first, second]
    }

    /// Waits for a stage, and starts the dot product of each row of its tile with each of this warp's
    /// rows of kept tile `which`.
    ///
    /// Those rows could stay in registers, which is up to 4% faster. But ptxas 13.0 may overwrite a
    /// `wgmma`'s left operand in a loop whose next round needs it again.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn start_dot_products(&self, which: u32, stage: Ring) -> Accumulator<1, N> {
        let (kept, walked) = (self.kept_tile(which), self.tiling.walked_tile::<T>(stage));
        let group_top = self.warp / GROUP_WARPS * GROUP_WARPS * WARP_ROWS;
        let mut products = Accumulator::zero([0, 0]);
        // SAFETY: the type's conditions.
        unsafe {
            stage.wait_until_full();
            wgmma::fence();
            for k_block in 0..W as u32 / 2 {
                let at = [0, 16 * k_block];
                let operands = (
                    LeftOperand::Shared(kept.operand(kept.start() + group_top * STEP_BYTES, at)),
                    walked.operand(walked.start(), at),
                );
                wgmma::start::<NT, N>(
                    T::STORED_AS,
                    operands,
                    &mut products.fragments[0],
                    k_block != 0,
                );
            }
            wgmma::commit();
        }
        products
    }

    /// Rounds weights to `T`, for [`Self::start_adding`].
    #[cfg_attr(gpu, inline(always))]
    pub fn round(&self, weights: &Accumulator<1, N>) -> Weights {
        let mut rounded = [[0; 4]; MAX_K_BLOCKS];
        for k_block in 0..N / 2 {
            let [words] = weights.as_operand::<T>(k_block);
            for word in 0..4 {
                // This keeps the rounding ahead of the next `wgmma::fence`.
                rounded[k_block][word] = afresh(words[word]);
            }
        }
        rounded
    }

    /// Starts adding the rows of a full stage's tile to each row of `sums`, under `weights`.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn start_adding(
        &self,
        sums: &mut Accumulator<1, W>,
        weights: &Weights,
        stage: Ring,
    ) {
        let (sums, tile) = (&mut sums.fragments[0], self.tiling.walked_tile::<T>(stage));
        wgmma::pin(sums);
        // SAFETY: the type's conditions.
        unsafe {
            wgmma::fence();
            for k_block in 0..N / 2 {
                let rows = tile.operand(tile.start(), [16 * k_block as u32, 0]);
                let operands = (LeftOperand::Registers(weights[k_block]), rows);
                wgmma::start::<NN, W>(T::STORED_AS, operands, sums, true);
            }
            wgmma::commit();
        }
    }

    /// The offset of 2 KiB of shared memory that the warp alone has until its next [`Self::store`].
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn scratch(&self) -> u32 {
        // SAFETY: the type's conditions.
        unsafe {
            tma::wait_for_stores();
            warp::sync_warp();
        }
        self.tiling.result::<T>(self.warp, 0).start()
    }

    /// Stores the warp's rows of each result that is wanted, from position `top` of a head on.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn store<const COUNT: usize>(
        &self,
        results: [(&mut Accumulator<1, W>, bool); COUNT],
        [sequence, head]: [u32; 2],
        top: u32,
    ) {
        // SAFETY: the type's conditions. The warp alone has these tiles, and its barriers lie between
        // its writes to them and TMA's reads.
        unsafe {
            tma::wait_for_stores();
            warp::sync_warp();
            for which in 0..COUNT {
                let tile = self.tiling.result::<T>(self.warp, which as u32);
                results[which].0.stage(&tile);
                tma::fence();
                warp::sync_warp();
                if results[which].1 && is_leader() {
                    let map = TensorMap::nth(self.maps, which as u32);
                    for panel in 0..tile.columns / TensorMap::BOX_COLUMNS {
                        let column = panel * TensorMap::BOX_COLUMNS;
                        tma::store(tile.at([0, column]), map, &[sequence, head, top, column]);
                    }
                }
                warp::sync_warp();
            }
        }
    }
}

/// Waits for the oldest unfinished product, whose result is `result`. `LATER` have been started since.
///
/// # Safety
/// The whole warpgroup makes this call.
#[cfg_attr(gpu, inline(always))]
pub unsafe fn finish<const LATER: u32, const N: usize>(result: &mut Accumulator<1, N>) {
    // SAFETY: the caller's condition.
    unsafe { wgmma::finish::<LATER>(&mut result.fragments[0]) }
}

/// Like [`finish`] for the last product, but only once `made` has been computed and `stage` is full.
///
/// ptxas would move the wait for the product above the arithmetic that is meant to overlap it. It does
/// not move it across the loop that waits for a stage, even for one that is full already.
///
/// # Safety
/// As for [`finish`] and [`Ring::wait_until_full`].
#[cfg_attr(gpu, inline(always))]
pub unsafe fn finish_after<const N: usize, const MADE: usize>(
    result: &mut Accumulator<1, N>,
    made: &mut Accumulator<1, MADE>,
    stage: Ring,
) {
    wgmma::pin(&mut made.fragments[0]);
    // SAFETY: the caller's conditions.
    unsafe {
        stage.wait_until_full();
        finish::<0, N>(result);
    }
}
