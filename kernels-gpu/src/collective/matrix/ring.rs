//! Hopper's pipeline: a ring of stages in shared memory, which a producer warp fills through TMA
//! while consumer warps multiply, each at its own pace.
//!
//! ```text
//! shared memory:  | stage 0: A, B | stage 1 | … | each consumer's results | mbarriers |
//! ```

use super::tile::Tile;
use crate::abi::{Layout, TensorMap};
use crate::device::hopper::{cluster, is_leader, mbarrier};
use crate::device::{Mbarrier, warp};
use crate::rules::Stored;
use crate::shapes::TileShape;

/// One warp's place in the ring. Each stage has an mbarrier that says it is full, and one that says
/// it is empty. Their phases flip once a lap. In a cluster, a stage is empty only once it is in both
/// blocks, because a multicast load writes to both.
///
/// For every unsafe method: the launch has [`TileShape::hopper`]'s bounds, a barrier for the cluster
/// has followed [`Self::init`], and all lanes of the warp make the call.
#[derive(Clone, Copy)]
pub struct Ring {
    shape: TileShape,
    stage: u32,
    lap_parity: u32,
}

impl Ring {
    #[inline(always)]
    pub fn new(shape: TileShape) -> Self {
        Self { shape, stage: 0, lap_parity: 0 }
    }

    /// Sets up the stages' mbarriers and the consumers' own. Thread `rank` does one of them.
    ///
    /// # Safety
    /// The launch has [`TileShape::hopper`]'s bounds, and nothing else is using the mbarriers.
    #[inline(always)]
    pub unsafe fn init(self, rank: u32) {
        let (stages, consumers) = (self.shape.stages, self.shape.consumer_warps());
        if rank < 2 * stages + consumers {
            let arrivals = if rank < stages { consumers * self.shape.cluster } else { 1 };
            // SAFETY: the caller's conditions.
            unsafe { mbarrier::init(self.mbarrier(rank), arrivals) };
        }
    }

    #[inline(always)]
    fn mbarrier(self, index: u32) -> Mbarrier {
        Mbarrier(self.shape.mbarriers_offset() + 8 * index)
    }

    #[inline(always)]
    fn empty(self) -> Mbarrier {
        self.mbarrier(self.stage)
    }

    #[inline(always)]
    fn full(self) -> Mbarrier {
        self.mbarrier(self.shape.stages + self.stage)
    }

    /// The mbarrier for a consumer warp's own loads.
    #[inline(always)]
    pub fn own_mbarrier(self, warp: u32) -> Mbarrier {
        self.mbarrier(2 * self.shape.stages + warp)
    }

    /// The tile in which a consumer warp stages its results.
    #[inline(always)]
    pub fn own_results<T: Stored>(self, warp: u32) -> Tile<T> {
        let (shape, rows) = (self.shape, TensorMap::RESULT_BOX_ROWS);
        let offset = shape.stages * shape.stage_bytes() + warp * rows * shape.columns * 2;
        Tile::new(offset, [rows, shape.columns])
    }

    /// This stage's tiles of `A` and `B`.
    #[inline(always)]
    pub fn operands<T: Stored, L: Layout>(self) -> [Tile<T>; 2] {
        Tile::stage::<L>(self.shape, self.stage)
    }

    #[inline(always)]
    pub fn advance(&mut self) {
        self.stage += 1;
        if self.stage == self.shape.stages {
            (self.stage, self.lap_parity) = (0, self.lap_parity ^ 1);
        }
    }

    /// Waits until the stage is empty. One lane then calls `load`, which must load all the stage's
    /// bytes and count them at the mbarrier that it is given.
    #[inline(always)]
    pub unsafe fn fill(self, load: impl FnOnce(Mbarrier)) {
        // SAFETY: the type's conditions. On the first lap the wait returns at once.
        unsafe {
            mbarrier::wait(self.empty(), self.lap_parity ^ 1);
            if is_leader() {
                mbarrier::arrive_expecting(self.full(), self.shape.stage_bytes());
                load(self.full());
            }
            warp::sync_warp();
        }
    }

    #[inline(always)]
    pub unsafe fn wait_until_full(self) {
        // SAFETY: the type's conditions.
        unsafe { mbarrier::wait(self.full(), self.lap_parity) };
    }

    /// Says that this warp has finished with the stage.
    #[inline(always)]
    pub unsafe fn release(self) {
        // SAFETY: the type's conditions.
        unsafe {
            warp::sync_warp();
            if is_leader() {
                match self.shape.cluster {
                    1 => mbarrier::arrive(self.empty()),
                    _ => cluster::arrive(self.empty()),
                }
            }
        }
    }
}
