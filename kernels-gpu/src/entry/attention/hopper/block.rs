//! Starts a block, and gives each warp its role.

use super::consumer::Consumer;
use super::job::{Job, each_job};
use super::producer::Producer;
use super::tiling::{CONSUMER_WARPS, Tiling};
use crate::abi::{AttentionShape, HopperAttentionArgs};
use crate::device::hopper::{registers, tma};
use crate::device::{WARP_SIZE, argument, thread, warp};
use crate::rules::Stored;

/// A block starts with 168 registers a thread. The producer's warpgroup hands most of its own on.
const PRODUCER_REGISTERS: u32 = 40;
const CONSUMER_REGISTERS: u32 = 232;

/// Calls `produce` in the producer warp and `consume` in the consumers, for each of the block's jobs.
///
/// # Safety
/// The contract, with the bounds of `tiling`. `args` is the kernel's argument, and every thread makes
/// this call.
#[cfg_attr(gpu, inline(always))]
pub unsafe fn run<T: Stored, const W: usize, const N: usize, Pass>(
    (args, shape): (&HopperAttentionArgs<Pass>, &AttentionShape),
    tiling: Tiling,
    produce: impl Fn(&mut Producer<T>, Job),
    consume: impl Fn(&mut Consumer<T, W, N>, Job),
) {
    // SAFETY: the caller's conditions. The shuffle tells the compiler that all lanes of a warp take the
    // same branches.
    unsafe {
        let warp = warp::shuffle(thread::thread_idx_x() / WARP_SIZE, 0);
        let maps = |offset| argument::address(args, offset);
        let kept = maps(core::mem::offset_of!(HopperAttentionArgs<Pass>, kept));
        let walked = maps(core::mem::offset_of!(HopperAttentionArgs<Pass>, walked));
        let results = maps(core::mem::offset_of!(HopperAttentionArgs<Pass>, results));
        let [kept_ring, walked_ring] = tiling.rings();
        kept_ring.init(thread::thread_idx_x());
        walked_ring.init(thread::thread_idx_x());
        let mut producer = Producer::new(tiling, [kept, walked]);
        if thread::thread_idx_x() == CONSUMER_WARPS * WARP_SIZE {
            producer.prefetch_maps();
        }
        tma::fence();
        thread::sync_threads();
        if warp >= CONSUMER_WARPS {
            registers::shrink_to::<PRODUCER_REGISTERS>();
            if warp == CONSUMER_WARPS {
                each_job(args.order, shape, |job| produce(&mut producer, job));
            }
        } else {
            registers::grow_to::<CONSUMER_REGISTERS>();
            let mut consumer = Consumer::new(tiling, warp, results);
            each_job(args.order, shape, |job| consume(&mut consumer, job));
            tma::wait_for_stores();
        }
    }
}
