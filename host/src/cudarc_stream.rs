//! cudarc's streams and slices as ours.

use std::cell::RefCell;
use std::fmt;
use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use cudarc::driver::sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;
use cudarc::driver::{
    CudaSlice, CudaStream, CudaView, CudaViewMut, DevicePtr, DevicePtrMut, DriverError, SyncOnDrop,
};

use crate::{Device, Element, Error, Result, Stream, View, ViewMut};

/// A stream of [cudarc](https://docs.rs/cudarc), on which its slices can be our views. It
/// dereferences to a [`Stream`].
///
/// ```no_run
/// use cudarc::driver::CudaContext;
/// use fusedstep::{CudarcStream, Device, Optimizer, Sgd, Update};
///
/// let theirs = CudaContext::new(0)?.new_stream()?;
/// let mut weight = theirs.clone_htod(&[1.0_f32; 4])?;
/// let grad = theirs.clone_htod(&[2.0_f32; 4])?;
///
/// let stream = CudarcStream::new(&Device::cuda(0)?, theirs.clone())?;
/// let mut sgd = stream.scope(|scope| {
///     Optimizer::builder(&stream).group("all", Sgd::new(0.25), [("w", scope.view(&weight)?)]).build()
/// })?;
/// stream.scope(|scope| {
///     sgd.step(&stream, [Update::new(scope.view_mut(&mut weight)?, scope.view(&grad)?)])
/// })?;
/// assert_eq!(theirs.clone_dtoh(&weight)?, [0.5; 4]);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
///
/// While cudarc is capturing the stream, every call on it fails with [`Error::Capturing`], because
/// that graph would keep nothing alive. [`Stream::from_raw`] allows it.
///
/// If it has borrowed a slice that another stream allocated, dropping it waits for the stream.
#[derive(Debug)]
pub struct CudarcStream {
    /// First, so that it is dropped before what it borrows.
    ours: Stream,
    theirs: Arc<CudaStream>,
    borrowed_from_other_streams: AtomicBool,
}

impl CudarcStream {
    /// Shares `stream`, which may also be the legacy or the per-thread one.
    ///
    /// # Errors
    /// [`Error::WrongDevice`] unless it is in the primary context of `device`.
    pub fn new(device: &Device, stream: Arc<CudaStream>) -> Result<Self> {
        let context = stream.context();
        if device.ordinal() != Some(context.ordinal()) || !context.is_primary() {
            let kind = if context.is_primary() { "the primary" } else { "another" };
            return Err(Error::WrongDevice {
                tensor: "the `Device`".into(),
                found: device.to_string(),
                expected: format!("{kind} context of GPU {}", context.ordinal()),
            });
        }
        // SAFETY: `theirs` keeps the stream alive, and each launch first checks that it is not being
        // captured. Only a capture begun on another thread just after that check escapes, as it
        // does from all of cudarc's own safe calls.
        let ours = unsafe { Stream::from_raw(device, stream.cu_stream().cast()) }?;
        Ok(Self {
            ours: ours.refusing_capture(),
            theirs: stream,
            borrowed_from_other_streams: AtomicBool::new(false),
        })
    }

    /// Runs `work`, which may borrow slices as views for calls on this stream.
    ///
    /// If cudarc is tracking events, the stream waits for each slice's earlier uses as it is
    /// borrowed, and the slice's later uses wait for all that `work` queued. The stream that
    /// allocated a slice, and will free it, always waits for that work. The host waits for nothing.
    /// Views cannot leave the scope.
    pub fn scope<'env, T>(
        &'env self,
        work: impl FnOnce(&CudarcScope<'env>) -> Result<T>,
    ) -> Result<T> {
        let value = work(&CudarcScope {
            stream: self,
            guards: RefCell::default(),
            owners: RefCell::default(),
        })?;
        self.check_events().map(|()| value)
    }

    /// cudarc stores the errors of its waits and records, to be collected later.
    fn check_events(&self) -> Result<()> {
        self.theirs.context().check_err().map_err(driver_error("cudarc's event tracking"))
    }
}

impl Drop for CudarcStream {
    /// cudarc stops tracking events when a context's last extra stream is dropped, even if that
    /// still has work queued. A slice keeps its own stream alive, so only other slices are at risk.
    fn drop(&mut self) {
        if *self.borrowed_from_other_streams.get_mut() && !is_capturing(&self.theirs) {
            self.theirs.context().record_err(self.theirs.synchronize());
        }
    }
}

fn is_capturing(stream: &CudaStream) -> bool {
    stream.capture_status() != Ok(CU_STREAM_CAPTURE_STATUS_NONE)
}

impl Deref for CudarcStream {
    type Target = Stream;

    fn deref(&self) -> &Stream {
        &self.ours
    }
}

/// Lends cudarc's slices until its [`scope`](CudarcStream::scope) ends.
///
/// Its views work only on that stream. Any other, a [`Graph`](crate::Graph)'s included, gives
/// [`Error::WrongStream`], since cudarc would not know of the work.
pub struct CudarcScope<'env> {
    stream: &'env CudarcStream,
    /// Each records its slice's event when it is dropped.
    guards: RefCell<Vec<SyncOnDrop<'env>>>,
    /// The other streams that allocated the borrowed slices.
    owners: RefCell<Vec<Arc<CudaStream>>>,
}

impl<'env> CudarcScope<'env> {
    /// Borrows `slice` for reading.
    ///
    /// # Errors
    /// [`Error::WrongDevice`] unless it is from the stream's own `CudaContext`.
    pub fn view<T: Element>(&self, slice: &'env impl CudarcSlice<T>) -> Result<View<'_, T>> {
        let (len, address) = (slice.len(), self.address(slice)?);
        // SAFETY: the slice is on this device and borrowed beyond the view, and `address` has
        // ordered its other uses and its freeing with the work on this stream.
        unsafe { View::lent(self.stream, address, len) }
    }

    /// Like [`Self::view`], for writing.
    pub fn view_mut<T: Element>(
        &self,
        slice: &'env mut (impl CudarcSlice<T> + DevicePtrMut<T>),
    ) -> Result<ViewMut<'_, T>> {
        let (len, address) = (slice.len(), self.address_mut(slice)?);
        // SAFETY: as in `view`, and the borrow is exclusive.
        unsafe { ViewMut::lent(self.stream, address, len) }
    }

    /// Borrows a slice of any type as [`Self::view`] does, and returns its address. It is for an
    /// adapter that cuts its own views out of the slice, with [`View::lent`].
    pub fn address<T>(&self, slice: &'env impl CudarcSlice<T>) -> Result<u64> {
        self.note_owner(slice.stream())?;
        self.hold(slice.device_ptr(&self.stream.theirs))
    }

    /// Like [`Self::address`], for writing.
    pub fn address_mut<T>(
        &self,
        slice: &'env mut (impl CudarcSlice<T> + DevicePtrMut<T>),
    ) -> Result<u64> {
        self.note_owner(slice.stream())?;
        self.hold(slice.device_ptr_mut(&self.stream.theirs))
    }

    /// Checks the stream that allocated a slice, and remembers it if it is not ours.
    fn note_owner(&self, owner: &Arc<CudaStream>) -> Result<()> {
        let ours = &self.stream.theirs;
        // Two `CudaContext`s of one GPU are equal, but do not track each other's streams.
        if !Arc::ptr_eq(owner.context(), ours.context()) {
            return Err(Error::WrongDevice {
                tensor: "the slice".into(),
                found: format!("another `CudaContext`, of GPU {}", owner.context().ordinal()),
                expected: self.stream.device().to_string(),
            });
        }
        let mut owners = self.owners.borrow_mut();
        if owner == ours || owners.contains(owner) {
            return Ok(());
        }
        if is_capturing(owner) || is_capturing(ours) {
            return Err(Error::Capturing {
                action: "using a slice that was borrowed from another stream",
            });
        }
        self.stream.borrowed_from_other_streams.store(true, Ordering::Relaxed);
        owners.push(owner.clone());
        Ok(())
    }

    fn hold(&self, (address, guard): (u64, SyncOnDrop<'env>)) -> Result<u64> {
        self.guards.borrow_mut().push(guard);
        self.stream.check_events().map(|()| address)
    }
}

impl Drop for CudarcScope<'_> {
    /// A slice has one event for all its readers, and the next reader overwrites what we record.
    /// So its freeing would not wait for our work unless the stream that frees it does.
    fn drop(&mut self) {
        let ours = &self.stream.theirs;
        for owner in self.owners.get_mut() {
            ours.context().record_err(owner.join(ours));
        }
    }
}

impl fmt::Debug for CudarcScope<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CudarcScope").field("stream", self.stream).finish_non_exhaustive()
    }
}

/// `CudaSlice`, `CudaView` or `CudaViewMut`. It is sealed, because safe code can implement
/// `DevicePtr` with any address.
pub trait CudarcSlice<T>: DevicePtr<T> + sealed::Sealed {}

impl<T, S: DevicePtr<T> + sealed::Sealed> CudarcSlice<T> for S {}

mod sealed {
    pub trait Sealed {}
}

impl<T> sealed::Sealed for CudaSlice<T> {}
impl<T> sealed::Sealed for CudaView<'_, T> {}
impl<T> sealed::Sealed for CudaViewMut<'_, T> {}

pub(crate) fn driver_error(call: &'static str) -> impl Fn(DriverError) -> Error {
    move |error| Error::Driver {
        call,
        code: error.0 as i32,
        name: format!("{:?}", error.0),
        detail: error.error_string().unwrap_or_default().to_string_lossy().into_owned(),
    }
}
