//! Passes results from earlier blocks of a launch to later ones.

use super::reduce::SHARED_BYTES;
use crate::abi::Ptr;
use crate::device::{counter, shared, thread};

/// Some blocks [`arrive`](Self::arrive), and the last of them [`open`](Self::open)s a gate, at
/// which later blocks [`wait`](Self::wait). Several rendezvous may share a gate, and must then all
/// open it. The last call on each counter returns it to 0, so the next launch needs no reset.
///
/// Every thread of a block makes each call, and the launch has [`SHARED_BYTES`] of shared memory.
#[derive(Clone, Copy)]
pub struct Rendezvous {
    pub counter: Ptr<u32>,
    pub arrivals: u32,
    pub gate: Ptr<u32>,
    pub openers: u32,
    pub waiters: u32,
}

impl Rendezvous {
    /// The word of shared memory in which thread 0 tells its block whether it arrived last. It is
    /// part of the block reductions' area, which no reduction is using at the time.
    const ANSWER: u32 = SHARED_BYTES - 4;

    /// Publishes the block's writes. In the last block to arrive, it returns true, and all the
    /// others' writes are visible.
    ///
    /// # Safety
    /// The counters are live, and are used only as the type describes.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn arrive(self) -> bool {
        // SAFETY: the caller's conditions, and barriers lie on both sides of the shared word's write.
        unsafe {
            thread::sync_threads();
            if thread::thread_idx_x() == 0 {
                let earlier = counter::advance_in_order(self.counter.address(), self.arrivals - 1);
                shared::store(Self::ANSWER, u32::from(earlier == self.arrivals - 1));
            }
            thread::sync_threads();
            shared::load(Self::ANSWER) != 0
        }
    }

    /// Publishes the last block's writes, and lets the waiting blocks go on.
    ///
    /// # Safety
    /// As for [`Self::arrive`], which returned true.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn open(self) {
        // SAFETY: the caller's conditions.
        unsafe {
            thread::sync_threads();
            if thread::thread_idx_x() == 0 {
                counter::advance_in_order(self.gate.address(), self.openers + self.waiters - 1);
            }
        }
    }

    /// Returns once what was published before [`Self::open`] is visible.
    ///
    /// # Safety
    /// As for [`Self::arrive`], and all blocks that arrive at any rendezvous of this gate have
    /// lower indices than this one. The wait then ends, so long as the GPU starts blocks in order.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn wait(self) {
        // SAFETY: the caller's conditions. The gate wraps only after every waiter has passed.
        unsafe {
            if thread::thread_idx_x() == 0 {
                counter::wait_above(self.gate.address(), self.openers - 1);
                counter::advance(self.gate.address(), self.openers + self.waiters - 1);
            }
            thread::sync_threads();
        }
    }
}
