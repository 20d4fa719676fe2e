//! Hopper's pipeline: a ring of stages in shared memory, which a producer warp fills through TMA
//! while consumer warps multiply, each at its own pace. A GEMM's is laid out like this:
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

/// What a [`Ring`] needs to know of its stages.
/// Each has an mbarrier that says it is empty, and one that says it is full. After those, each consumer
/// warp has one of its own.
#[derive(Clone, Copy)]
pub struct Stages {
    pub count: u32,
    /// What TMA loads into each.
    pub bytes: u32,
    /// The bytes of shared memory, other than the stages', that come before the mbarriers.
    pub other_bytes: u32,
    /// The warps of a block that release each stage.
    pub consumer_warps: u32,
    /// The blocks that share each stage's loads.
    pub cluster: u32,
}

/// One warp's place in the ring. The phases of a stage's mbarriers flip once a lap. In a cluster, a
/// stage is empty only once it is in both blocks, because a multicast load writes to both.
///
/// For every unsafe method: the launch has the shared memory and the warps that the [`Stages`] name, a
/// barrier for the cluster has followed [`Self::init`], and all lanes of the warp make the call.
#[derive(Clone, Copy)]
pub struct Ring {
    stages: Stages,
    pub stage: u32,
    lap_parity: u32,
}

impl Ring {
    #[cfg_attr(gpu, inline(always))]
    pub fn new(stages: Stages) -> Self {
        Self { stages, stage: 0, lap_parity: 0 }
    }

    /// Sets up the stages' mbarriers and the consumers' own. Thread `rank` does one of them.
    ///
    /// # Safety
    /// The mbarriers are in the launch's shared memory, and nothing else is using them.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn init(self, rank: u32) {
        let (stages, consumers) = (self.stages.count, self.stages.consumer_warps);
        if rank < 2 * stages + consumers {
            let arrivals = if rank < stages { consumers * self.stages.cluster } else { 1 };
            // SAFETY: the caller's conditions.
            unsafe { mbarrier::init(self.mbarrier(rank), arrivals) };
        }
    }

    #[cfg_attr(gpu, inline(always))]
    fn mbarrier(self, index: u32) -> Mbarrier {
        Mbarrier(self.stages.count * self.stages.bytes + self.stages.other_bytes + 8 * index)
    }

    #[cfg_attr(gpu, inline(always))]
    fn empty(self) -> Mbarrier {
        self.mbarrier(self.stage)
    }

    #[cfg_attr(gpu, inline(always))]
    fn full(self) -> Mbarrier {
        self.mbarrier(self.stages.count + self.stage)
    }

    /// A consumer warp's own mbarrier, which waits for one arrival.
    #[cfg_attr(gpu, inline(always))]
    pub fn own_mbarrier(self, warp: u32) -> Mbarrier {
        self.mbarrier(2 * self.stages.count + warp)
    }

    #[cfg_attr(gpu, inline(always))]
    pub fn advance(&mut self) {
        self.stage += 1;
        if self.stage == self.stages.count {
            (self.stage, self.lap_parity) = (0, self.lap_parity ^ 1);
        }
    }

    /// Waits until the stage is empty. One lane then calls `load`, which must load all the stage's
    /// bytes and count them at the mbarrier that it is given.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn fill(self, load: impl FnOnce(Mbarrier)) {
        // SAFETY: the type's conditions. On the first lap the wait returns at once.
        unsafe {
            mbarrier::wait(self.empty(), self.lap_parity ^ 1);
            if is_leader() {
                mbarrier::arrive_expecting(self.full(), self.stages.bytes);
                load(self.full());
            }
            warp::sync_warp();
        }
    }

    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn wait_until_full(self) {
        // SAFETY: the type's conditions.
        unsafe { mbarrier::wait(self.full(), self.lap_parity) };
    }

    /// Says that this warp has finished with the stage.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn release(self) {
        // SAFETY: the type's conditions.
        unsafe {
            warp::sync_warp();
            if is_leader() {
                match self.stages.cluster {
                    1 => mbarrier::arrive(self.empty()),
                    _ => cluster::arrive(self.empty()),
                }
            }
        }
    }
}

/// A GEMM's ring, in tiles of `shape`.
impl Ring {
    #[cfg_attr(gpu, inline(always))]
    pub fn of_gemm<T: Stored>(shape: TileShape) -> Self {
        Self::new(Stages {
            count: shape.stages,
            bytes: shape.stage_bytes(),
            other_bytes: shape.result_bytes(T::STORED_AS),
            consumer_warps: shape.consumer_warps(),
            cluster: shape.cluster,
        })
    }

    /// The tile in which a consumer warp stages its results.
    #[cfg_attr(gpu, inline(always))]
    pub fn own_results<T: Stored>(shape: TileShape, warp: u32) -> Tile<T> {
        let [rows, columns] = [TensorMap::RESULT_BOX_ROWS, shape.staged_columns(T::STORED_AS)];
        let offset = warp * rows * columns * T::STORED_AS.size();
        Tile::new(shape.stages * shape.stage_bytes() + offset, [rows, columns])
    }

    /// This stage's tiles of `A` and `B`.
    #[cfg_attr(gpu, inline(always))]
    pub fn operands<T: Stored, L: Layout>(self, shape: TileShape) -> [Tile<T>; 2] {
        Tile::stage::<L>(shape, self.stage)
    }
}
