//! Waiting for all queued work before memory is freed.
//!
//! `cuMemFree` only *may* wait for the kernels that use the memory, and `cuMemFreeHost` promises
//! nothing. `cuCtxSynchronize` would wait, but it also invalidates any graph capture that is under
//! way, on any thread. So we keep a list of the streams that we know, and wait for each of those.

use std::ptr;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use super::current::Current;
use super::driver::{self, Handle, call};

/// The streams of one GPU that may have work of ours queued.
#[derive(Default)]
pub struct InFlight(Mutex<Streams>);

#[derive(Default)]
struct Streams {
    /// One entry for each live queue, so a stream that is borrowed twice is here twice.
    live: Vec<Handle>,
    /// Whether a default stream has been borrowed. Those last for ever, and waiting for the legacy
    /// one also waits for every thread's own.
    uses_default: bool,
    /// The ends of queues that were dropped, until their work is seen to have finished.
    dropped: Vec<Arc<Marker>>,
}

impl InFlight {
    /// # Safety
    /// `stream` is of this GPU, and stays live until it is [removed](Self::remove).
    pub unsafe fn add(&self, stream: Handle) {
        let mut streams = self.lock();
        if is_default(stream) { streams.uses_default = true } else { streams.live.push(stream) }
    }

    /// Stops using the handle. With `current`, later waits still cover the work that it has now.
    pub fn remove(&self, current: Option<&Current>, stream: Handle) {
        let mut streams = self.lock();
        let Some(position) = streams.live.iter().position(|&live| live == stream) else { return };
        streams.live.swap_remove(position);
        if let Some(current) = current {
            streams.dropped.retain(|marker| !marker.has_passed());
            // SAFETY: the stream was in the list, so it is live until this call returns.
            streams.dropped.extend(unsafe { Marker::at_end_of(current, stream) }.map(Arc::new));
        }
    }

    /// Waits for the work that is queued now. A failure is left for the next call to report.
    pub fn wait(&self, current: &Current) {
        let markers: Vec<_> = {
            let mut streams = self.lock();
            streams.dropped.retain(|marker| !marker.has_passed());
            let legacy = streams.uses_default.then_some(ptr::null_mut());
            let live = streams.live.iter().copied().chain(legacy);
            // SAFETY: a stream in the list is live while the lock is held.
            let ends = live.filter_map(|stream| unsafe { Marker::at_end_of(current, stream) });
            ends.map(Arc::new).chain(streams.dropped.iter().cloned()).collect()
        };
        for marker in markers {
            // SAFETY: the event is live.
            let _ = unsafe { driver::cuEventSynchronize(marker.0) };
        }
    }

    fn lock(&self) -> MutexGuard<'_, Streams> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Whether this is the null stream, `CU_STREAM_LEGACY` or `CU_STREAM_PER_THREAD`.
fn is_default(stream: Handle) -> bool {
    stream.addr() <= 2
}

/// An event that was recorded after all of a stream's work.
struct Marker(Handle);

// SAFETY: the driver's events are thread-safe.
unsafe impl Send for Marker {}
// SAFETY: as above.
unsafe impl Sync for Marker {}

impl Marker {
    /// `None` if the stream is being captured, since waiting for it would invalidate the capture.
    /// Only the driver's own wait then covers what was queued before the capture began.
    ///
    /// # Safety
    /// `stream` is a live stream of the current context.
    unsafe fn at_end_of(_: &Current, stream: Handle) -> Option<Self> {
        let not_capturing = || {
            let mut capturing = 0;
            // SAFETY: the caller's condition.
            unsafe { call!(cuStreamIsCapturing(stream, &mut capturing)) }.ok()?;
            (capturing == 0).then_some(())
        };
        not_capturing()?;
        let mut event = ptr::null_mut();
        call!(cuEventCreate(&mut event, driver::EVENT_WITHOUT_TIMING)).ok()?;
        let marker = Self(event);
        // SAFETY: the event was just made, and the stream is live.
        unsafe { call!(cuEventRecord(event, stream)) }.ok()?;
        // The stream's owner may have begun a capture on another thread in the meantime.
        not_capturing().map(|()| marker)
    }

    fn has_passed(&self) -> bool {
        // SAFETY: the event is live.
        unsafe { driver::cuEventQuery(self.0) != driver::NOT_READY }
    }
}

impl Drop for Marker {
    fn drop(&mut self) {
        // SAFETY: the event is ours. The driver defers the release while it is in use.
        let _ = unsafe { driver::cuEventDestroy_v2(self.0) };
    }
}
