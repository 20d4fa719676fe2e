//! The tiles of the MLP's kernels, and the reasons for them. Figures are from an H100.

use crate::abi::{FORWARD, INPUT_GRAD, Product};
use crate::kernel::{Bounds, Target};

/// What one step of a main loop takes from each row of an operand: the span of the swizzle, and a
/// whole cache line.
pub const STEP_BYTES: u32 = 128;

/// Threads in a block of every kernel but Hopper's.
pub const THREADS: u32 = 256;

/// Jobs go down a band of this many tiles' columns, so that those that run together share most of
/// their operands in the L2 cache.
pub const BAND_TILES: u32 = 8;

/// The part of a product that a block computes at once.
#[derive(Clone, Copy, Debug, PartialEq)]
#[allow(missing_docs)]
pub struct Shape {
    pub rows: u32,
    pub columns: u32,
    /// Steps whose operands shared memory holds at once.
    pub stages: u32,
    /// About how long a job takes over one step, for choosing between schedules.
    pub step_cycles: u32,
    /// The jobs that it takes to keep a multiprocessor busy.
    pub jobs_at_once: u32,
    /// Blocks in a job: 1, or 2 whose tiles lie one above the other, and so share the loads of `B`.
    pub cluster: u32,
}

/// Without tensor cores. A small tile fills the GPU with a batch of 1,024, and a thread still has
/// the 8 × 8 results that keep it from waiting on shared memory. Going forward, one block with all
/// the registers is 6% faster than two that share them.
pub const SCALAR: Shape =
    Shape { rows: 64, columns: 64, stages: 4, step_cycles: 1400, jobs_at_once: 1, cluster: 1 };

/// With `mma.sync`. Three stages are 96 KiB, and sm_86 and sm_89 give a block 99.
pub const MMA: Shape =
    Shape { rows: 128, columns: 128, stages: 3, step_cycles: 1100, jobs_at_once: 1, cluster: 1 };

/// With `wgmma`, for large products: the most that registers hold, and so the fewest loads. A
/// fourth stage would leave no room for the results, which leave while the next tile is computed.
/// A pair of blocks reads `B` once for two tiles.
pub const HOPPER_LARGE: Shape =
    Shape { rows: 128, columns: 256, stages: 3, step_cycles: 1100, jobs_at_once: 1, cluster: 2 };

/// For products that would give large tiles to only part of the GPU.
pub const HOPPER_MEDIUM: Shape =
    Shape { rows: 128, columns: 128, stages: 6, step_cycles: 680, jobs_at_once: 1, cluster: 1 };

/// For products that are mostly latency. Two blocks fit on a multiprocessor, so the next product
/// starts up while this one runs.
pub const HOPPER_SMALL: Shape =
    Shape { rows: 64, columns: 128, stages: 4, step_cycles: 520, jobs_at_once: 1, cluster: 1 };

/// Likewise, for the smallest.
pub const HOPPER_TINY: Shape =
    Shape { rows: 64, columns: 64, stages: 6, step_cycles: 360, jobs_at_once: 1, cluster: 1 };

impl Shape {
    /// The rows of a job.
    pub const fn job_rows(self) -> u32 {
        self.rows * self.cluster
    }

    /// The bytes of one step's operands.
    pub const fn stage_bytes(self) -> u32 {
        (self.rows + self.columns) * STEP_BYTES
    }

    /// The columns, in the eights that matrix instructions count in.
    pub const fn eights(self) -> usize {
        self.columns as usize / 8
    }

    /// Results pass through the stages' memory once the main loop is done with it.
    pub(crate) const fn portable(self, min_blocks: u32) -> Bounds {
        Bounds::new(THREADS, min_blocks, self.stages * self.stage_bytes())
    }

    /// A warp multiplies each 16 rows, and one more loads. After the stages and the results come
    /// two barriers for each stage, and one for each multiplying warp.
    pub(crate) const fn hopper(self) -> Bounds {
        let warps = self.rows / 16;
        let bytes = self.hopper_barriers() + 8 * (2 * self.stages + warps);
        Bounds {
            target: Target::Hopper,
            cluster: self.cluster,
            ..Bounds::new(32 * (warps + 1), 1, bytes)
        }
    }

    pub(crate) const fn hopper_barriers(self) -> u32 {
        self.stages * self.stage_bytes() + self.rows * self.columns * 2
    }
}

/// Lanes that share a cell's worth of a thin layer's `dW`. A warp then reads whole 32-byte sectors.
pub const THIN_TEAM: u32 = 16;

/// For a layer in `f32` or `f64` with no more outputs than a cell has `lanes`.
pub const fn thin(product: Product, lanes: u32) -> Shape {
    let (rows, columns, step_cycles) = match product {
        FORWARD => (THREADS / 32, lanes, 240),
        INPUT_GRAD => (THREADS / 32, 32 * lanes, 240),
        _ => (lanes, THREADS / THIN_TEAM * lanes, 1800),
    };
    Shape { rows, columns, stages: 0, step_cycles, jobs_at_once: DIRECT.min_blocks, cluster: 1 }
}

/// The widths for which all layers run in one kernel.
pub const NARROW_WIDTHS: [u32; 2] = [64, 128];

/// The activations that a block of that kernel holds: 64 for each thread's registers.
const NARROW_ELEMENTS: u32 = 64 * THREADS;

/// The rows that a block takes at once, in the kernel for `width`.
pub const fn narrow_rows(width: u32) -> u32 {
    NARROW_ELEMENTS / width
}

/// Blocks of that kernel that share a multiprocessor, so that one loads while the other multiplies.
/// At the greater width, the backward pass needs all the registers for one.
pub const fn narrow_blocks(width: u32, backward: bool) -> u32 {
    if backward && width > NARROW_WIDTHS[0] { 1 } else { 2 }
}

/// Going forward a block holds activations and two layers' weights. Going backward it holds
/// activations, their gradient and one layer's weights. Either is at most 96 KiB.
pub(crate) const fn narrow(width: u32, backward: bool) -> Bounds {
    let (activations, weights) = (2 * NARROW_ELEMENTS, 2 * width * width);
    let bytes = activations + weights + if backward { activations } else { weights };
    Bounds::new(THREADS, narrow_blocks(width, backward), bytes)
}

/// For the kernels that have no tile in shared memory.
pub(crate) const DIRECT: Bounds = Bounds::new(THREADS, 3, 0);
