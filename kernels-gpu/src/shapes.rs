//! The tiles of the GEMM's and the MLP's kernels, and the reasons for them. Figures are from an H100.

pub mod narrow;

use crate::abi::{Format, Layout, TensorMap};
use crate::kernel::{Bounds, Target};

/// What one step of a main loop takes from each row of an operand: the span of the swizzle, and a
/// whole cache line.
pub const STEP_BYTES: u32 = 128;

/// The most shared memory that Hopper gives a block.
pub(crate) const HOPPER_SHARED_BYTES: u32 = 227 << 10;

/// Threads in a block of every kernel but the GEMMs on tensor cores.
pub const THREADS: u32 = 256;

/// The tile of `C` that a block computes at once, and the pipeline that feeds it.
#[derive(Clone, Copy, Debug, PartialEq)]
#[allow(missing_docs)]
pub struct TileShape {
    pub rows: u32,
    pub columns: u32,
    /// Steps whose operands shared memory holds at once.
    pub stages: u32,
    /// About how long a job takes over one step, for choosing between schedules.
    pub step_cycles: u32,
    /// The jobs that it takes to keep a multiprocessor busy.
    pub jobs_at_once: u32,
    /// Blocks in a cluster: 1, or 2 whose tiles lie one above the other and so need the same `B`.
    pub cluster: u32,
}

/// Without tensor cores. A small tile fills the GPU with a batch of 1,024, and a thread still has
/// the 8 × 8 results that keep it from waiting on shared memory. For `A·Bᵀ`, one block with all
/// the registers is 6% faster than two that share them.
pub const SCALAR: TileShape =
    TileShape { rows: 64, columns: 64, stages: 4, step_cycles: 1400, jobs_at_once: 1, cluster: 1 };

/// With `mma.sync`. Three stages are 96 KiB, and sm_86 and sm_89 allow a block 99 KiB.
pub const MMA: TileShape = TileShape {
    rows: 128,
    columns: 128,
    stages: 3,
    step_cycles: 1100,
    jobs_at_once: 1,
    cluster: 1,
};

/// Four warps share that tile, with 64 × 64 results each. Eight would read half as much again from
/// shared memory, and have no registers to read ahead in.
pub(crate) const MMA_BOUNDS: Bounds = Bounds { threads: 128, ..MMA.portable(2) };

/// With `wgmma`, for large GEMMs: the largest accumulator that registers hold, and so the fewest
/// loads. Three stages leave room to stage all the results, which are stored while the next tile is
/// computed. A cluster of two blocks reads `B` once for both tiles.
pub const HOPPER_LARGE: TileShape = TileShape {
    rows: 128,
    columns: 256,
    stages: 3,
    step_cycles: 1100,
    jobs_at_once: 1,
    cluster: 2,
};

/// For a forward GEMM whose results TMA stores. A fourth stage leaves room for only half of the results, so
/// the rest wait in registers. That is up to 12% faster, but slower with a smooth activation.
pub const HOPPER_DEEP: TileShape = TileShape { stages: 4, ..HOPPER_LARGE };

/// For widths such as 576, of which large tiles would waste a quarter.
pub const HOPPER_192: TileShape =
    TileShape { rows: 128, columns: 192, stages: 4, step_cycles: 860, jobs_at_once: 1, cluster: 2 };

/// For symmetric matrices, which need square tiles. It divides 576 and 768, whose triangles it covers
/// with less waste than a cluster of large tiles. It also suits the gradient of a weight with 576 rows.
/// Three warpgroups multiply.
pub const HOPPER_SQUARE: TileShape = TileShape {
    rows: 192,
    columns: 192,
    stages: 3,
    step_cycles: 1250,
    jobs_at_once: 1,
    cluster: 1,
};

/// For GEMMs that would give large tiles to only part of the GPU.
pub const HOPPER_MEDIUM: TileShape =
    TileShape { rows: 128, columns: 128, stages: 6, step_cycles: 680, jobs_at_once: 1, cluster: 1 };

/// For GEMMs that are mostly latency. Two blocks fit on a multiprocessor. If this GEMM needs only one
/// of those places, the next starts up in the other.
pub const HOPPER_SMALL: TileShape =
    TileShape { rows: 64, columns: 128, stages: 4, step_cycles: 520, jobs_at_once: 1, cluster: 1 };

/// Likewise, for the smallest.
pub const HOPPER_TINY: TileShape =
    TileShape { rows: 64, columns: 64, stages: 6, step_cycles: 360, jobs_at_once: 1, cluster: 1 };

/// For TF32, whose results take twice the room to stage. A large tile is faster, but stages them in
/// halves, which leaves no room for an epilogue's source. So only the forward GEMM has both.
pub const HOPPER_TF32: TileShape =
    TileShape { rows: 128, columns: 128, stages: 5, step_cycles: 820, jobs_at_once: 1, cluster: 2 };

/// For the small kernels between Hopper's GEMMs, which are dependent launches too.
pub(crate) const DIRECT_ON_HOPPER: Bounds = Bounds { target: Target::Hopper, ..DIRECT };

impl TileShape {
    /// The rows of a job.
    pub const fn job_rows(self) -> u32 {
        self.rows * self.cluster
    }

    /// The bytes of one step's operands.
    pub const fn stage_bytes(self) -> u32 {
        (self.rows + self.columns) * STEP_BYTES
    }

    /// The accumulator's fragments across the tile, each of 8 columns.
    pub const fn fragments_across(self) -> usize {
        self.columns as usize / 8
    }

    /// The bounds of a portable kernel. It stages its results in the memory of the finished pipeline.
    pub(crate) const fn portable(self, min_blocks: u32) -> Bounds {
        Bounds::new(THREADS, min_blocks, self.stages * self.stage_bytes())
    }

    /// On Hopper, the warps that multiply. The next is the producer.
    pub(crate) const fn consumer_warps(self) -> u32 {
        self.rows / TensorMap::RESULT_BOX_ROWS
    }

    /// On Hopper, whether one warpgroup has the whole tile. Two such blocks share a multiprocessor.
    pub const fn is_small(self) -> bool {
        self.rows == TensorMap::OPERAND_BOX_ROWS
    }

    /// On Hopper, whether the consumers need more than the 168 registers that they start with. Only
    /// a whole warpgroup can give them its own, so the producer then has three idle warps beside it.
    pub(crate) const fn moves_registers(self) -> bool {
        self.rows == HOPPER_LARGE.rows && self.columns == HOPPER_LARGE.columns
    }

    /// On Hopper, whether it is meant only for results that TMA stores.
    pub const fn is_deep(self) -> bool {
        self.columns == HOPPER_DEEP.columns && self.stages == HOPPER_DEEP.stages
    }

    /// The bounds of a Hopper kernel for a half type.
    pub(crate) const fn hopper(self) -> Bounds {
        self.hopper_for(Format::F16)
    }

    /// The bounds of a Hopper kernel. It has two mbarriers for each stage, and one for each consumer.
    pub(crate) const fn hopper_for(self, format: Format) -> Bounds {
        let mbarriers = 2 * self.stages + self.consumer_warps();
        let bytes = self.stages * self.stage_bytes() + self.result_bytes(format) + 8 * mbarriers;
        assert!(bytes <= HOPPER_SHARED_BYTES);
        let warps = self.consumer_warps() + if self.moves_registers() { 4 } else { 1 };
        Bounds {
            target: Target::Hopper,
            cluster: self.cluster,
            ..Bounds::new(32 * warps, 1, bytes)
        }
    }

    /// The columns of results that are staged at once: half of them, if the stages leave no room for all.
    pub(crate) const fn staged_columns(self, format: Format) -> u32 {
        let bytes = self.stages * self.stage_bytes() + self.rows * self.columns * format.size();
        // An exact fit would leave nothing for the mbarriers.
        if bytes < HOPPER_SHARED_BYTES { self.columns } else { self.columns / 2 }
    }

    /// The bytes of the staged results.
    pub(crate) const fn result_bytes(self, format: Format) -> u32 {
        self.rows * self.staged_columns(format) * format.size()
    }
}

/// Threads that share a vector of `C` in the thin kernel for a small `m`. A block then reads 256 bytes
/// of each row.
pub const THIN_TEAM: u32 = 16;

/// That kernel passes a vector of each thread's sums through shared memory.
pub(crate) const THIN_TEAM_BOUNDS: Bounds = Bounds { shared_bytes: THREADS * 16, ..DIRECT };

/// For TF32's thin kernel. With few loads in flight twice the blocks fit, so short rows take fewer waves.
pub(crate) const THIN_TF32_BOUNDS: Bounds = Bounds { min_blocks: 6, ..DIRECT };

/// The rows of `C` that a thread writes in the thin kernel for a small `k`. With one, finding its
/// job and reading `B` take longer than the store.
pub(crate) const THIN_ROWS: u32 = 4;

/// For `f32` or `f64`, when one extent is at most the `len` of a vector: `n` for `A·Bᵀ`, `k` for
/// `A·B`, and `m` for `Aᵀ·B`.
pub const fn thin<L: Layout>(len: u32) -> TileShape {
    let (rows, columns, step_cycles) = match L::MN_MAJOR {
        [false, false] => (THREADS / 32, len, 240),
        [false, true] => (THREADS / 32 * THIN_ROWS, 32 * len, 240),
        [true, _] => (len, THREADS / THIN_TEAM * len, 1800),
    };
    TileShape { rows, columns, stages: 0, step_cycles, jobs_at_once: DIRECT.min_blocks, cluster: 1 }
}

/// For the kernels that have no tile in shared memory.
pub(crate) const DIRECT: Bounds = Bounds::new(THREADS, 3, 0);
