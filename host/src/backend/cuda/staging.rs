//! Pinned host memory that small uploads pass through, so that they do not wait for the device.
//!
//! CUDA may wait for the stream before it copies from pageable memory, however small the copy. From
//! pinned memory it does not, but it reads the bytes only when the copy runs. So each upload takes
//! a slot of its own, and an event tells when the slot can be used again.

use std::ptr;
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering};

use super::current::Current;
use super::driver::{self, Handle, call};
use crate::Result;

/// One column of a table of 1,024 tensors, so that a step's new gradients usually take one slot.
const SLOT_BYTES: usize = 8 << 10;

/// CUDA itself makes the host wait once about this many operations are queued on a stream.
const SLOTS: usize = 1024;

/// The slots of one GPU. Like its context, they last as long as the process.
pub struct Staging {
    slots: Vec<Mutex<Slot>>,
    /// Counts uploads. The slots are taken in turn, so the next is the one that was used longest ago.
    next: AtomicUsize,
}

struct Slot {
    bytes: *mut u8,
    /// Recorded after the last copy from `bytes`.
    copied: Handle,
}

impl Staging {
    pub fn new(_: &Current) -> Result<Self> {
        let mut start = 0;
        call!(cuMemHostAlloc(&mut start, SLOTS * SLOT_BYTES, 0))?;
        let slot = |index: usize| {
            let mut copied = ptr::null_mut();
            call!(cuEventCreate(&mut copied, driver::EVENT_WITHOUT_TIMING))?;
            let bytes = (start as usize + index * SLOT_BYTES) as *mut u8;
            Ok(Mutex::new(Slot { bytes, copied }))
        };
        Ok(Self { slots: (0..SLOTS).map(slot).collect::<Result<_>>()?, next: AtomicUsize::new(0) })
    }

    /// Queues a copy of `bytes` from `source`, which may change as soon as this returns.
    ///
    /// # Safety
    /// Both ranges are live, and `source` is not pinned. `stream` is a live stream of the current
    /// context, and is not being captured.
    pub unsafe fn upload(
        &self,
        _: &Current,
        stream: Handle,
        (target, source): (u64, *const u8),
        bytes: usize,
    ) -> Result<()> {
        // SAFETY: the caller's conditions.
        let unstaged = |done: usize| unsafe {
            call!(cuMemcpyHtoDAsync_v2(
                target + done as u64,
                source.add(done),
                bytes - done,
                stream
            ))
        };
        // An idle stream has nothing to wait for, and the driver's own staging is quicker.
        // SAFETY: the stream is live.
        if unsafe { driver::cuStreamQuery(stream) }.0 == 0 {
            return unstaged(0);
        }
        for done in (0..bytes).step_by(SLOT_BYTES) {
            let (target, piece) = (target + done as u64, SLOT_BYTES.min(bytes - done));
            let slot = self.slots[self.next.fetch_add(1, Ordering::Relaxed) % SLOTS].try_lock();
            // SAFETY: the caller's conditions. A piece fits in a slot, the lock keeps other threads
            // out of that, and its event shows that the device has finished reading it.
            unsafe {
                let Some(slot) = slot.ok().filter(|slot| driver::cuEventQuery(slot.copied).0 == 0)
                else {
                    // The host is a whole ring of uploads ahead of the device. The driver stages
                    // the rest itself, and may wait to do so.
                    return unstaged(done);
                };
                ptr::copy_nonoverlapping(source.add(done), slot.bytes, piece);
                call!(cuMemcpyHtoDAsync_v2(target, slot.bytes, piece, stream))?;
                call!(cuEventRecord(slot.copied, stream))?;
            }
        }
        Ok(())
    }
}
