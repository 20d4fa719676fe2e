//! How a launch of the row engine covers a matrix.
//!
//! Beyond the launch contract: a geometry was made for its kernel's [`RowLimits`], and a block has
//! at least [`RowGeometry::threads`].

use super::{Divisor, Operand, Ptr};

/// The most elements in a row.
pub const MAX_ROW_LEN: u32 = 1 << 30;

/// What one row kernel was compiled for.
#[derive(Clone, Copy, Debug)]
pub struct RowLimits {
    /// The 16-byte packs of each input that a thread holds in registers.
    pub packs: usize,
    /// The most threads in a block, and so in a team.
    pub max_threads: u32,
    /// Small teams share a block of this many threads.
    pub block_threads: u32,
}

/// Which threads take which rows. Each row belongs to one team of neighbouring threads.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct RowGeometry {
    /// How many rows.
    pub rows: u64,
    /// The elements in each.
    pub len: u32,
    /// The threads in a team: a power of two below 32, or a multiple of 32.
    pub team: Divisor,
    /// The teams in a block.
    pub rows_per_block: u32,
    /// Each team prefetches the row this far from its own into the L2 cache, unless this is 0.
    pub rows_ahead: i32,
    /// Whether loads are marked as streaming, so that the cache evicts their lines first.
    pub streaming: bool,
}

impl RowGeometry {
    /// The threads that a block needs, in whole warps.
    pub fn threads(&self) -> u32 {
        (self.rows_per_block * self.team.value).next_multiple_of(crate::device::WARP_SIZE)
    }

    /// The blocks that give each row a team of its own.
    pub fn blocks(&self) -> u64 {
        self.rows.div_ceil(self.rows_per_block.into())
    }
}

/// The rows of one matrix, which may be longer than a team's registers hold.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Rows {
    /// Which threads take which rows.
    pub geometry: RowGeometry,
    /// The elements from the start of one row to the start of the next.
    pub pitch: u64,
    /// How many times a team fills its registers to read a row. Above 1, a block has one team.
    pub rounds: u32,
}

/// Where the blocks of a launch leave their sums down the columns.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct ColumnPartials {
    /// For each kind of sum, a matrix with a row for each block. It is aligned to 16 bytes, and
    /// absent if no sums are wanted.
    pub first: Option<Ptr<f32>>,
    /// The elements in a row: the columns, rounded up to a multiple of 8.
    pub pitch: u32,
    /// The rows of each matrix. Times the pitch, it is at most 2³⁰.
    pub blocks: u32,
}

impl ColumnPartials {
    /// The matrix of sum number `which`.
    #[inline(always)]
    #[cfg_attr(not(feature = "layers"), allow(dead_code))]
    pub(crate) fn matrix(&self, which: usize) -> Option<Ptr<f32>> {
        self.first.map(|first| first.at(which * (self.blocks * self.pitch) as usize))
    }
}

/// Adds up [`ColumnPartials`], with [`Self::blocks_per_sum`] blocks for each kind of sum.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct ColumnTotalsArgs {
    /// What an earlier launch wrote.
    pub partials: ColumnPartials,
    /// For each kind of sum, a tensor that receives `columns` totals, if it is present.
    pub totals: [Operand; 2],
    /// How many columns.
    pub columns: u32,
}

impl ColumnTotalsArgs {
    /// A block takes as many columns as a warp has lanes, so that its loads coalesce.
    #[inline(always)]
    pub fn blocks_per_sum(&self) -> u32 {
        self.columns.div_ceil(crate::device::WARP_SIZE)
    }
}
