//! cudarc's streams and slices as ours.

use std::cell::RefCell;
use std::fmt;
use std::ops::Deref;
use std::sync::Arc;

use cudarc::driver::{
    CudaSlice, CudaStream, CudaView, CudaViewMut, DevicePtr, DevicePtrMut, DriverError, SyncOnDrop,
};

use crate::memory::{Owner, Region};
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
#[derive(Debug)]
pub struct CudarcStream {
    /// First, so that it is dropped before what it borrows.
    ours: Stream,
    theirs: Arc<CudaStream>,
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
        Ok(Self { ours: ours.refusing_capture(), theirs: stream })
    }

    /// Runs `work`, which may borrow slices as views for calls on this stream.
    ///
    /// If cudarc is tracking events, the stream waits for each slice's earlier uses as it is
    /// borrowed, and its later uses, freeing included, wait for all that `work` queued. The host
    /// waits for nothing. Views cannot leave the scope:
    ///
    /// ```compile_fail
    /// fn escape(stream: &fusedstep::CudarcStream, slice: &cudarc::driver::CudaSlice<f32>) {
    ///     let view = stream.scope(|scope| scope.view(slice));
    /// }
    /// ```
    pub fn scope<'env, T>(
        &'env self,
        work: impl FnOnce(&CudarcScope<'env>) -> Result<T>,
    ) -> Result<T> {
        let value = work(&CudarcScope { stream: self, guards: RefCell::default() })?;
        self.check_events().map(|()| value)
    }

    /// cudarc stores the errors of its waits and records, to be collected later.
    fn check_events(&self) -> Result<()> {
        self.theirs.context().check_err().map_err(driver_error("cudarc's event tracking"))
    }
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
}

impl<'env> CudarcScope<'env> {
    /// Borrows `slice` for reading.
    ///
    /// # Errors
    /// [`Error::WrongDevice`] unless it is from the stream's own `CudaContext`.
    pub fn view<T: Element>(&self, slice: &'env impl CudarcSlice<T>) -> Result<View<'_, T>> {
        self.check_context(slice.stream())?;
        self.lend(slice.len(), slice.device_ptr(&self.stream.theirs))
    }

    /// Like [`Self::view`], for writing.
    pub fn view_mut<T: Element>(
        &self,
        slice: &'env mut (impl CudarcSlice<T> + DevicePtrMut<T>),
    ) -> Result<ViewMut<'_, T>> {
        self.check_context(slice.stream())?;
        self.lend(slice.len(), slice.device_ptr_mut(&self.stream.theirs)).map(ViewMut::new)
    }

    /// Two `CudaContext`s of one GPU do not track each other's streams, so equality is not enough.
    fn check_context(&self, owner: &CudaStream) -> Result<()> {
        if Arc::ptr_eq(owner.context(), self.stream.theirs.context()) {
            return Ok(());
        }
        Err(Error::WrongDevice {
            tensor: "the slice".into(),
            found: format!("another `CudaContext`, of GPU {}", owner.context().ordinal()),
            expected: self.stream.device().to_string(),
        })
    }

    fn lend<T: Element>(
        &self,
        len: usize,
        (address, guard): (u64, SyncOnDrop<'env>),
    ) -> Result<View<'_, T>> {
        self.guards.borrow_mut().push(guard);
        self.stream.check_events()?;
        // SAFETY: the slice is on this device and borrowed beyond the view. As `Lent`, it is only
        // used on this stream, where the guard makes cudarc order its freeing after our work.
        let raw = unsafe { View::<T>::from_raw(self.stream.device(), address, len) }?;
        Ok(View::new(Region { owner: Owner::Lent(self.stream), ..raw.region }))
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
