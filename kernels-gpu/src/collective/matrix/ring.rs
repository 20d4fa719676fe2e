//! Hopper's stages, which one warp fills and the others multiply, each at its own pace.

use crate::device::hopper::{is_leader, pair, phase};
use crate::device::warp;
use crate::shapes::Shape;

/// One warp's place in the ring. Each stage has a barrier that says it is full, and one that says
/// it is free. Their phases end once a lap. In a cluster, a stage is free once it is in both blocks.
///
/// For every unsafe method: the launch has [`Shape::hopper`]'s bounds, a barrier for the cluster has
/// followed [`Self::init`], and all lanes of the warp make the call.
#[derive(Clone, Copy)]
pub struct Ring {
    shape: Shape,
    stage: u32,
    lap_parity: u32,
}

impl Ring {
    #[inline(always)]
    pub fn new(shape: Shape) -> Self {
        Self { shape, stage: 0, lap_parity: 0 }
    }

    /// Sets up the ring's barriers and the warps' own. Thread `rank` does its share.
    ///
    /// # Safety
    /// The launch has [`Shape::hopper`]'s bounds, and nothing else is using the barriers.
    #[inline(always)]
    pub unsafe fn init(self, rank: u32) {
        let (stages, warps) = (self.shape.stages, self.shape.rows / 16);
        if rank < 2 * stages + warps {
            let arrivals = if rank < stages { warps * self.shape.cluster } else { 1 };
            // SAFETY: the caller's conditions.
            unsafe { phase::init(self.barrier(rank), arrivals) };
        }
    }

    #[inline(always)]
    fn barrier(self, index: u32) -> u32 {
        self.shape.hopper_barriers() + 8 * index
    }

    /// A barrier for a multiplying warp's own loads.
    #[inline(always)]
    pub fn own_barrier(self, warp: u32) -> u32 {
        self.barrier(2 * self.shape.stages + warp)
    }

    /// Where the stage's operands are.
    #[inline(always)]
    pub fn offset(self) -> u32 {
        self.stage * self.shape.stage_bytes()
    }

    #[inline(always)]
    pub fn advance(&mut self) {
        self.stage += 1;
        if self.stage == self.shape.stages {
            (self.stage, self.lap_parity) = (0, self.lap_parity ^ 1);
        }
    }

    /// Waits until the stage is free, and has one lane `load` all its bytes through a barrier.
    #[inline(always)]
    pub unsafe fn fill(self, load: impl FnOnce(u32)) {
        let full = self.barrier(self.shape.stages + self.stage);
        // SAFETY: the type's conditions. On the first lap there is no phase to wait for.
        unsafe {
            phase::wait(self.barrier(self.stage), self.lap_parity ^ 1);
            if is_leader() {
                phase::arrive_expecting(full, self.shape.stage_bytes());
                load(full);
            }
            warp::sync_warp();
        }
    }

    #[inline(always)]
    pub unsafe fn wait_until_full(self) {
        // SAFETY: the type's conditions.
        unsafe { phase::wait(self.barrier(self.shape.stages + self.stage), self.lap_parity) };
    }

    /// Says that this warp has finished with the stage.
    #[inline(always)]
    pub unsafe fn release(self) {
        // SAFETY: the type's conditions.
        unsafe {
            warp::sync_warp();
            if is_leader() {
                let free = self.barrier(self.stage);
                if self.shape.cluster == 1 { phase::arrive(free) } else { pair::arrive(free) }
            }
        }
    }
}
