//! Ordered queues of work.

use std::any::Any;
use std::cell::Cell;
use std::ffi::c_void;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread::{self, ThreadId};
use std::time::Duration;
use std::{fmt, ptr};

use fusedstep_kernels::kernel::{Grid, Kernel};

use crate::backend::{Event, Queue, RawStream};
use crate::{Device, Error, Result};

/// Something that a graph keeps alive.
pub(crate) type Retained = Arc<dyn Any + Send + Sync>;

thread_local! {
    /// The stream that this thread is capturing a [`Graph`](crate::Graph) from.
    pub(crate) static CAPTURING: Cell<Option<u64>> = const { Cell::new(None) };
}

/// A queue of work on one device. Work on a stream runs in order, and calls return before it has.
///
/// Nothing orders work on different streams, so [`synchronize`](Self::synchronize) one before
/// another uses what it wrote. Constructors wait for their own work, so what they return is ready
/// on every stream.
pub struct Stream {
    queue: Box<dyn Queue>,
    device: Device,
    id: u64,
    /// Only the stream that a `Graph` captures has this: the memory that its launches use.
    retained: Option<Mutex<Vec<Retained>>>,
    /// Set for a borrowed stream whose owner lets safe code capture it. That graph would not keep
    /// our memory alive, so no work may be queued during such a capture.
    refuses_capture: bool,
}

impl Stream {
    /// A new stream that does not wait for CUDA's legacy default stream.
    pub fn new(device: &Device) -> Result<Self> {
        Ok(Self::with_queue(device, device.backend().new_queue()?))
    }

    /// Borrows another library's `CUstream`: also null for the legacy stream, or 2 for the
    /// per-thread one. The emulator ignores the handle.
    ///
    /// # Safety
    /// The stream outlives the result, and no other thread starts or ends a capture on it during
    /// a call that uses it. If its owner captures our work in a graph, every buffer, plan and
    /// object that the work used outlives the graph's last replay.
    pub unsafe fn from_raw(device: &Device, stream: *mut c_void) -> Result<Self> {
        // SAFETY: the caller's conditions; the back end checks the device.
        Ok(Self::with_queue(device, unsafe { device.backend().borrow_queue(RawStream(stream)) }?))
    }

    fn with_queue(device: &Device, queue: Box<dyn Queue>) -> Self {
        static COUNT: AtomicU64 = AtomicU64::new(0);
        Self {
            queue,
            device: device.clone(),
            id: COUNT.fetch_add(1, Ordering::Relaxed),
            retained: None,
            refuses_capture: false,
        }
    }

    /// The `CUstream`, for queueing your own kernels. Null on the emulator.
    pub fn as_raw(&self) -> *mut c_void {
        self.queue.raw().0
    }

    /// The device that it runs on.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// Waits for all the work queued so far.
    pub fn synchronize(&self) -> Result<()> {
        self.eager("waiting for a stream")?.synchronize()
    }

    /// The device's time for the work that `work` queues on this stream. Waits for it.
    pub fn time(&self, work: impl FnOnce() -> Result<()>) -> Result<Duration> {
        let (mut work, mut outcome) = (Some(work), Ok(()));
        let mut once = || outcome = work.take().map_or(Ok(()), |work| work());
        let elapsed = self.eager("timing")?.time(&mut once);
        outcome.and(elapsed)
    }

    /// A stream that keeps alive the memory that its launches use.
    pub(crate) fn for_capture(device: &Device) -> Result<Self> {
        Ok(Self { retained: Some(Mutex::default()), ..Self::new(device)? })
    }

    /// The same stream, on which every call fails with [`Error::Capturing`] while its owner is
    /// capturing it. A safe wrapper of [`from_raw`](Self::from_raw) needs this, because the owner's
    /// graph would keep nothing alive.
    #[must_use]
    pub fn refusing_capture(self) -> Self {
        Self { refuses_capture: true, ..self }
    }

    pub(crate) fn id(&self) -> u64 {
        self.id
    }

    /// Whether this is the stream of a `Graph`.
    pub(crate) fn retains(&self) -> bool {
        self.retained.is_some()
    }

    /// If this is the stream of a `Graph`, makes that keep `resource` alive.
    #[inline(always)]
    pub(crate) fn retain(&self, resource: &Arc<impl Any + Send + Sync>) {
        #[cold]
        fn keep(retained: &Mutex<Vec<Retained>>, resource: Retained) {
            retained.lock().unwrap_or_else(PoisonError::into_inner).push(resource);
        }
        if let Some(retained) = &self.retained {
            keep(retained, resource.clone());
        }
    }

    pub(crate) fn into_retained(self) -> Vec<Retained> {
        self.retained.unwrap_or_default().into_inner().unwrap_or_else(PoisonError::into_inner)
    }

    /// The queue. While this thread captures a graph, any other stream is refused, because work on
    /// it would run once now and be missing from the replays.
    pub(crate) fn queue(&self) -> Result<&dyn Queue> {
        match CAPTURING.get() {
            Some(id) if id != self.id => {
                Err(Error::Capturing { action: "using a stream other than the closure's own" })
            }
            _ if self.refuses_capture && self.queue.is_capturing()? => {
                Err(Error::Capturing { action: "using a stream borrowed from another library" })
            }
            _ => Ok(&*self.queue),
        }
    }

    /// The queue, for an `action` that a graph cannot hold. It fails during a capture.
    pub(crate) fn eager(&self, action: &'static str) -> Result<&dyn Queue> {
        let queue = self.queue()?;
        if queue.is_capturing()? { Err(Error::Capturing { action }) } else { Ok(queue) }
    }

    /// Queues a kernel, unless it has no blocks.
    ///
    /// # Safety
    /// The launch meets the contract in [`fusedstep_kernels::abi`], and every address in `args`
    /// came from an allocation that this stream was asked to [`retain`](Self::retain).
    pub(crate) unsafe fn launch<A>(
        &self,
        kernel: &'static Kernel<A>,
        blocks: u32,
        args: A,
    ) -> Result<()> {
        // SAFETY: the caller's conditions.
        unsafe {
            self.launch_grid(kernel, Grid { blocks, threads: kernel.entry.bounds.threads }, args)
        }
    }

    /// # Safety
    /// As for [`Self::launch`], with a size of block that the kernel's argument allows.
    pub(crate) unsafe fn launch_grid<A>(
        &self,
        kernel: &'static Kernel<A>,
        grid: Grid,
        args: A,
    ) -> Result<()> {
        if grid.blocks == 0 {
            return Ok(());
        }
        // SAFETY: the caller's conditions, and `A` is the kernel's argument type.
        unsafe {
            self.queue()?.launch(&kernel.entry, grid, ptr::from_ref(&args).cast(), size_of::<A>())
        }
    }
}

impl fmt::Debug for Stream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Stream").field("device", &self.device).field("raw", &self.as_raw()).finish()
    }
}

/// Keeps the uses of an object's device memory in order when they move between streams. Without
/// it, one call could rewrite a table of addresses that another's kernels are reading.
pub(crate) struct Sequencer {
    last_use: Box<dyn Event>,
    /// The stream's id and the calling thread. CUDA's per-thread stream has the same handle on every
    /// thread, but is a different stream on each.
    last_stream: Option<(u64, ThreadId)>,
}

impl Sequencer {
    pub fn new(device: &Device) -> Result<Self> {
        Ok(Self { last_use: device.backend().new_event()?, last_stream: None })
    }

    /// Makes `queue` wait, on the device, for all work that went through here. It is not capturing.
    pub fn hold(&self, queue: &dyn Queue) -> Result<()> {
        self.last_stream.map_or(Ok(()), |_| self.last_use.hold(queue))
    }

    /// Queues `work` after all earlier work that went through here. The stream is not capturing.
    pub fn run<T>(&mut self, stream: &Stream, work: impl FnOnce() -> Result<T>) -> Result<T> {
        let (queue, this_stream) = (stream.queue()?, (stream.id, thread::current().id()));
        if self.last_stream.is_some_and(|last| last != this_stream) {
            self.last_use.hold(queue)?;
        }
        self.last_stream = Some(this_stream);
        let outcome = work();
        self.last_use.record(queue).and(outcome)
    }
}
