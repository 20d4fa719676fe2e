//! The argument of attention's kernels for Hopper.

use super::{TensorMap, TileOrder};

/// The queries or keys that a block keeps during one job: 64 for each of two warpgroups.
pub const HOPPER_JOB_ROWS: u32 = 128;

/// A pass, with its tensors described for TMA: each as a batch of sequences, of a batch of heads.
///
/// | Kernel | `kept` | `walked` | `results` |
/// | --- | --- | --- | --- |
/// | Forward | `q` | `k`, `v` | `y` |
/// | Queries' gradient | `q`, `dy`, `y` | `k`, `v` | `dq` |
/// | Keys' gradient | `k`, `v` | `q`, `dy` | `dk`, `dv` |
///
/// There are queries and keys, and the grid has no more blocks than `order` has tiles.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct HopperAttentionArgs<Pass> {
    /// What a job loads once, in boxes of [`TensorMap::OPERAND_BOX_ROWS`].
    pub kept: [TensorMap; 3],
    /// What it loads a tile of at each step, likewise.
    pub walked: [TensorMap; 2],
    /// What it stores, in boxes of [`TensorMap::RESULT_BOX_ROWS`]. An absent gradient has no map.
    pub results: [TensorMap; 2],
    /// The same tensors, and the settings.
    pub pass: Pass,
    /// The jobs, which are tiles of [`HOPPER_JOB_ROWS`].
    pub order: TileOrder,
}
