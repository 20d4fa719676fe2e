//! Which tile, split-K slice and matrix of the batch a block works on.

use core::num::NonZeroU32;
use core::ops::Range;

use crate::abi::{Schedule, TileSet};
use crate::shapes::{BAND_TILES, TileShape};

/// One block's share of a job.
pub struct Job {
    /// The first row and column of its tile.
    pub corner: [u32; 2],
    pub slice: u32,
    pub batch_index: u32,
    /// The slice's steps along `k`.
    pub steps: Range<u32>,
}

impl Job {
    /// The share of block number `block`, in a grid that has a cluster for every job.
    #[inline(always)]
    pub fn new(schedule: &Schedule, shape: TileShape, block: u32) -> Self {
        let (index, rank_in_cluster) = divide(block, shape.cluster);
        let (plane, tile) = divide(index, schedule.tiles.count());
        // A division is slow, and most GEMMs have one matrix.
        let (batch_index, slice) =
            if schedule.batch == 1 { (0, plane) } else { divide(plane, schedule.slices) };
        let [row, column] = position(schedule.tiles, tile);
        let first_step = slice * schedule.steps_per_slice;
        Self {
            corner: [row * shape.job_rows() + rank_in_cluster * shape.rows, column * shape.columns],
            slice,
            batch_index,
            steps: first_step..schedule.steps.min(first_step + schedule.steps_per_slice),
        }
    }
}

/// The row and column of tile number `index`. The order goes down one band of columns at a time.
#[inline(always)]
fn position(TileSet { down, across }: TileSet, index: u32) -> [u32; 2] {
    let (band, in_band) = divide(index, down * BAND_TILES);
    let (row, column) = divide(in_band, BAND_TILES.min(across - band * BAND_TILES));
    [row, band * BAND_TILES + column]
}

/// The quotient and the remainder. Plain `/` would leave a panic for zero in the kernel.
#[inline(always)]
pub fn divide(dividend: u32, divisor: u32) -> (u32, u32) {
    let divisor = NonZeroU32::new(divisor).unwrap_or(NonZeroU32::MIN);
    (dividend / divisor, dividend % divisor)
}
