//! The host's side of the row engine: which threads take which rows, and the launch.
//!
//! The size of a team depends only on the row's length and type, and so does the order of its sums.

use fusedstep_kernels::abi::{Divisor, Format, MAX_ROW_LEN, Operand, RowGeometry, RowLimits, Rows};
use fusedstep_kernels::kernel::{Grid, Kernel};

use crate::{Error, Result, Stream, settings};

/// The widest access of the hardware, and so the size of a pack.
pub const PACK_BYTES: u64 = 16;
/// The packs in a cache line.
pub const LINE_PACKS: u64 = 8;
pub const WARP: u64 = 32;

/// A team of four reads whole 32-byte sectors. On rows of 64 `f16` on an H100, weight norm's forward
/// pass takes 92 µs with four, and 104 with eight, whose threads are half empty.
const SMALLEST_TEAM: u64 = 4;
/// Above this, only one or two teams fit on a multiprocessor, and memory idles while they reduce.
const LARGE_TEAM: u64 = 512;
/// So such a team prefetches the row that its multiprocessor will take next, were there as many as on
/// an H100. There, that takes weight norm of rows of 11,264 `f32` from 33.8 to 32.8 µs.
const ROWS_AHEAD: i32 = 132;

/// The most blocks in a CUDA grid.
const MAX_BLOCKS: u64 = i32::MAX as u64;

/// A matrix, as the row engine sees it.
#[derive(Clone, Copy)]
pub struct RowShape {
    pub rows: u64,
    pub len: u32,
    /// The elements from the start of one row to the start of the next.
    pub pitch: u64,
    pub format: Format,
}

impl RowShape {
    /// The elements in a pack.
    pub fn pack_len(self) -> u64 {
        PACK_BYTES / u64::from(self.format.size())
    }

    /// Whether rows start in the middle of packs that count from the tensor's start.
    pub fn is_ragged(self) -> bool {
        !self.pitch.is_multiple_of(self.pack_len())
    }

    /// The most packs that a row touches.
    pub fn packs(self) -> u64 {
        u64::from(self.len).div_ceil(self.pack_len()) + u64::from(self.is_ragged())
    }

    /// The smallest team that holds a row, or else the largest that the kernel allows.
    pub fn cover(self, limits: RowLimits) -> Rows {
        self.cover_packs(self.packs(), limits)
    }

    /// Like [`Self::cover`], for rows that are known to touch at most `packs`.
    pub fn cover_packs(self, packs: u64, limits: RowLimits) -> Rows {
        let needed = packs.div_ceil(limits.packs as u64).max(SMALLEST_TEAM);
        let team =
            if needed < WARP { needed.next_power_of_two() } else { needed.next_multiple_of(WARP) };
        let team = team.min(limits.max_threads.into());
        let rounds = needed.div_ceil(team) as u32;
        let geometry = RowGeometry {
            rows: self.rows,
            len: self.len,
            team: Divisor::new(team as u32),
            rows_per_block: (limits.block_threads / team as u32).max(1),
            // With several rounds, the cache is needed for the second reading.
            rows_ahead: if team > LARGE_TEAM && rounds == 1 { ROWS_AHEAD } else { 0 },
            // A small team reads part of a cache line at a time, and comes back for the rest.
            streaming: team >= LINE_PACKS,
        };
        Rows { geometry, pitch: self.pitch, rounds }
    }
}

/// Checks the length of a row, which the caller knows as `setting`.
pub fn checked_len(setting: &str, len: usize) -> Result<u32> {
    let in_range = (1..=MAX_ROW_LEN as usize).contains(&len);
    settings::require(setting, len, in_range, "a number from 1 to 2^30").map(|len| len as u32)
}

/// Whether all of `tensors` that are present start on a pack.
pub fn are_aligned(tensors: &[Operand]) -> bool {
    tensors.iter().all(|tensor| tensor.address().is_multiple_of(PACK_BYTES))
}

/// The grid that gives each row a team of its own.
pub fn grid(rows: &Rows) -> Result<Grid> {
    match rows.geometry.blocks() {
        blocks @ ..=MAX_BLOCKS => {
            Ok(Grid { blocks: blocks as u32, threads: rows.geometry.threads() })
        }
        _ => Err(Error::TooLarge { what: "the number of blocks of rows", limit: MAX_BLOCKS }),
    }
}

/// Queues a row kernel with a team for each row.
///
/// # Safety
/// As for [`Stream::launch`]. `args` holds `rows`, which was made for the kernel's limits.
pub unsafe fn launch<A>(
    stream: &Stream,
    kernel: &'static Kernel<A>,
    rows: &Rows,
    args: A,
) -> Result<()> {
    // SAFETY: the caller's conditions.
    unsafe { stream.launch_grid(kernel, grid(rows)?, args) }
}
