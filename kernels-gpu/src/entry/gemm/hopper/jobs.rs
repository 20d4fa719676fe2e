//! The jobs that a block takes in turn, and its waits for earlier kernels.

use crate::abi::{HopperArgs, Layout, Schedule};
use crate::collective::matrix::job::Job;
use crate::device::hopper::dependent_launch;
use crate::device::{afresh, thread};
use crate::shapes::TileShape;

/// Waits until the kernels that this one depends on have ended. A warp must call it before it touches
/// global memory.
#[cfg_attr(gpu, inline(always))]
pub fn wait_for_inputs<L, E>(args: &HopperArgs<L, E>) {
    if !args.is_independent {
        dependent_launch::wait_for_earlier();
    }
}

/// Calls `work` with each of this block's jobs. The first is worked out ahead of `before_first`, which may
/// [wait](wait_for_inputs).
///
/// `work` is also given the next job's number, and must return that job if there is one. That takes
/// a chain of divisions, for which a consumer has time only in the middle of its work.
#[cfg_attr(gpu, inline(always))]
pub fn each_job<L: Layout, E>(
    args: &HopperArgs<L, E>,
    shape: TileShape,
    before_first: impl FnOnce(),
    mut work: impl FnMut(&Job, u32) -> Job,
) {
    let (schedule, mut index) = (&args.gemm.schedule, thread::block_idx_x());
    let mut job = Job::new(schedule, shape, index);
    before_first();
    loop {
        if L::IS_CHOSEN_AT_LAUNCH {
            job.unfold(&args.gemm, shape);
        }
        if !L::IS_BATCHED_ON_HOPPER {
            // It is 0 already, but now the compiler knows.
            job.batch_index = 0;
        }
        index += thread::grid_dim_x();
        job = work(&job, index);
        if !is_job(schedule, shape, index) {
            // A later kernel waits only for this one, so this one must outlast the one before it.
            return dependent_launch::wait_for_earlier();
        }
    }
}

/// Whether there is a job of this number.
#[cfg_attr(gpu, inline(always))]
pub fn is_job(schedule: &Schedule, shape: TileShape, index: u32) -> bool {
    // Otherwise the compiler makes a second copy of the main loop, for a block's last job.
    afresh(index) < schedule.jobs() * shape.cluster
}
