//! Which part of a product a job is.

use core::num::NonZeroU32;
use core::ops::Range;

use crate::abi::Schedule;
use crate::shapes::{BAND_TILES, Shape};

pub struct Job {
    /// The first row and column of its tile.
    pub corner: [u32; 2],
    pub part: u32,
    pub steps: Range<u32>,
}

impl Job {
    /// The share of block number `block`, were there one for each tile of each job.
    #[inline(always)]
    pub fn new(schedule: &Schedule, shape: Shape, block: u32) -> Self {
        let (index, member) = divide(block, shape.cluster);
        let [down, across] = schedule.tiles;
        let (part, in_part) = divide(index, down * across);
        let (band, in_band) = divide(in_part, down * BAND_TILES);
        let (row, column) = divide(in_band, BAND_TILES.min(across - band * BAND_TILES));
        let first_step = part * schedule.steps_per_part;
        Self {
            corner: [
                row * shape.job_rows() + member * shape.rows,
                (band * BAND_TILES + column) * shape.columns,
            ],
            part,
            steps: first_step..schedule.steps.min(first_step + schedule.steps_per_part),
        }
    }
}

/// The quotient and the remainder, with no panic to compile.
#[inline(always)]
pub fn divide(dividend: u32, divisor: u32) -> (u32, u32) {
    let divisor = NonZeroU32::new(divisor).unwrap_or(NonZeroU32::MIN);
    (dividend / divisor, dividend % divisor)
}
