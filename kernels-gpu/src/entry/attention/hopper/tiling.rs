//! The kernels' tiles, and where they lie in shared memory.
//!
//! ```text
//! | each warp's results | ring of kept tiles | ring of walked tiles | mbarriers of each ring |
//! ```

use crate::abi::{HOPPER_JOB_ROWS, TensorMap};
use crate::collective::matrix::ring::{Ring, Stages};
use crate::collective::matrix::tile::Tile;
use crate::device::WARP_SIZE;
use crate::kernel::{Bounds, Target};
use crate::rules::Stored;
use crate::shapes::HOPPER_SHARED_BYTES;

pub const WARP_ROWS: u32 = TensorMap::RESULT_BOX_ROWS;
pub const CONSUMER_WARPS: u32 = HOPPER_JOB_ROWS / WARP_ROWS;
/// The warps of a warpgroup.
pub const GROUP_WARPS: u32 = 4;

/// The tiles of one kernel.
#[derive(Clone, Copy)]
pub struct Tiling {
    /// The head's width.
    pub width: u32,
    /// The positions of a walked tile.
    pub step: u32,
    /// The tensors of which a job keeps a tile.
    pub kept: u32,
    /// The jobs whose kept tiles fit in shared memory at once.
    kept_stages: u32,
    /// The walked tiles that fit. A step has two.
    walked_stages: u32,
    /// The tensors that a job stores.
    results: u32,
}

impl Tiling {
    /// Each kernel takes the longest step that its registers hold, and the stages that then fit.
    pub const fn forward(width: u32) -> Self {
        let (kept_stages, walked_stages) = if width == 64 { (2, 8) } else { (1, 5) };
        Self { width, step: 128, kept: 1, kept_stages, walked_stages, results: 1 }
    }

    pub const fn query_grad(width: u32) -> Self {
        let step = if width == 64 { 128 } else { 64 };
        Self { step, kept: 3, walked_stages: 6, ..Self::forward(width) }
    }

    pub const fn key_grad(width: u32) -> Self {
        let walked_stages = if width == 64 { 12 } else { 6 };
        Self { step: 64, kept: 2, walked_stages, results: 2, ..Self::forward(width) }
    }

    /// A third warpgroup has the producer, since only whole warpgroups can give up registers.
    pub const fn bounds(self) -> Bounds {
        let bytes = self.mbarriers(2);
        assert!(bytes <= HOPPER_SHARED_BYTES);
        let threads = (CONSUMER_WARPS + GROUP_WARPS) * WARP_SIZE;
        Bounds { target: Target::Hopper, ..Bounds::new(threads, 1, bytes) }
    }

    #[cfg_attr(gpu, inline(always))]
    const fn bytes(self, rows: u32) -> u32 {
        2 * rows * self.width
    }

    /// The tile in which a consumer warp stages its rows of result `which`.
    #[cfg_attr(gpu, inline(always))]
    pub fn result<T: Stored>(self, warp: u32, which: u32) -> Tile<T> {
        Tile::new(self.bytes(which * HOPPER_JOB_ROWS + warp * WARP_ROWS), [WARP_ROWS, self.width])
    }

    #[cfg_attr(gpu, inline(always))]
    const fn kept_offset(self, stage: u32, which: u32) -> u32 {
        self.bytes((self.results + stage * self.kept + which) * HOPPER_JOB_ROWS)
    }

    #[cfg_attr(gpu, inline(always))]
    pub fn kept_tile<T: Stored>(self, ring: Ring, which: u32) -> Tile<T> {
        Tile::new(self.kept_offset(ring.stage, which), [HOPPER_JOB_ROWS, self.width])
    }

    #[cfg_attr(gpu, inline(always))]
    const fn walked_offset(self, stage: u32) -> u32 {
        self.kept_offset(self.kept_stages, 0) + stage * self.bytes(self.step)
    }

    #[cfg_attr(gpu, inline(always))]
    pub fn walked_tile<T: Stored>(self, ring: Ring) -> Tile<T> {
        Tile::new(self.walked_offset(ring.stage), [self.step, self.width])
    }

    /// The offset of the mbarriers of ring `which`. Neither has more than the walked tiles'.
    #[cfg_attr(gpu, inline(always))]
    const fn mbarriers(self, which: u32) -> u32 {
        self.walked_offset(self.walked_stages)
            + which * 8 * (2 * self.walked_stages + CONSUMER_WARPS)
    }

    /// The rings of the kept tiles and of the walked ones.
    #[cfg_attr(gpu, inline(always))]
    pub fn rings(self) -> [Ring; 2] {
        let ring = |which, count, bytes| {
            let other_bytes = self.mbarriers(which) - count * bytes;
            Ring::new(Stages {
                count,
                bytes,
                other_bytes,
                consumer_warps: CONSUMER_WARPS,
                cluster: 1,
            })
        };
        [
            ring(0, self.kept_stages, self.kept * self.bytes(HOPPER_JOB_ROWS)),
            ring(1, self.walked_stages, self.bytes(self.step)),
        ]
    }
}
