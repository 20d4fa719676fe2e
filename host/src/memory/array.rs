//! Owned device memory of any `Copy` type. It holds the library's tables, and every `Buffer` wraps one.

use std::marker::PhantomData;
use std::mem::MaybeUninit;
use std::ops::Range;
use std::sync::Arc;

use fusedstep_kernels::abi::Ptr;

use super::{Allocation, Element, Owner, Region, View};
use crate::backend::{Queue, Space};
use crate::{Device, Result, Stream};

/// `len` values of `T` on a device. Clones share the memory.
#[derive(Clone)]
pub struct Array<T> {
    allocation: Arc<Allocation>,
    len: usize,
    element: PhantomData<fn() -> T>,
}

impl<T: Copy> Array<T> {
    /// Memory with no particular contents. `what` names it if there is no room.
    pub fn uninit_in(
        space: Space,
        device: &Device,
        what: &'static str,
        len: usize,
    ) -> Result<Self> {
        let allocation =
            Allocation::new(space, device, what, len as u128 * size_of::<T>() as u128)?;
        Ok(Self { allocation: Arc::new(allocation), len, element: PhantomData })
    }

    pub fn uninit(device: &Device, what: &'static str, len: usize) -> Result<Self> {
        Self::uninit_in(Space::Device, device, what, len)
    }

    /// Zero bytes, ready on every stream.
    pub fn zeroed(stream: &Stream, what: &'static str, len: usize) -> Result<Self> {
        let queue = stream.eager("allocating")?;
        let array = Self::uninit(stream.device(), what, len)?;
        if len != 0 {
            // SAFETY: the range is the allocation, and the queue is not capturing.
            unsafe { queue.zero(array.address(), array.allocation.bytes) }?;
            queue.synchronize()?;
        }
        Ok(array)
    }

    /// A copy of `values`, ready on every stream.
    pub fn from_slice(stream: &Stream, what: &'static str, values: &[T]) -> Result<Self> {
        let queue = stream.eager("allocating")?;
        let array = Self::uninit(stream.device(), what, values.len())?;
        if !values.is_empty() {
            // SAFETY: both ranges have this size, and `values` is borrowed until after the wait.
            unsafe { queue.upload(array.address(), values.as_ptr().cast(), size_of_val(values)) }?;
            queue.synchronize()?;
        }
        Ok(array)
    }

    pub fn len(&self) -> usize {
        self.len
    }

    pub fn device(&self) -> &Device {
        &self.allocation.device
    }

    pub fn allocation(&self) -> &Arc<Allocation> {
        &self.allocation
    }

    pub fn address(&self) -> u64 {
        self.allocation.start.address()
    }

    /// The address for a launch on `stream`, whose graph, if it has one, now keeps this alive.
    pub fn ptr(&self, stream: &Stream) -> Ptr<T> {
        stream.retain(&self.allocation);
        self.allocation.start.cast()
    }

    /// Queues a copy of `values` to `start` onwards, without waiting for the device.
    ///
    /// # Safety
    /// `queue` is of this device and not capturing, and `values` is in ordinary memory.
    pub unsafe fn write(&self, queue: &dyn Queue, start: usize, values: &[T]) -> Result<()> {
        assert!(start + values.len() <= self.len, "a write inside the library is out of range");
        let target = self.address() + (start * size_of::<T>()) as u64;
        // SAFETY: the caller's conditions, and the range was checked.
        unsafe { queue.upload_staged(target, values.as_ptr().cast(), size_of_val(values)) }
    }

    /// Waits for `stream`, and returns the values.
    ///
    /// # Safety
    /// Every value is a valid `T`.
    pub unsafe fn read(&self, stream: &Stream) -> Result<Vec<T>> {
        self.device().require_same(stream.device(), "the state")?;
        let queue = stream.eager("reading from the device")?;
        let mut values = vec![MaybeUninit::<T>::uninit(); self.len];
        if self.len != 0 {
            // SAFETY: both ranges have this size, and the queue is not capturing.
            unsafe {
                queue.download(values.as_mut_ptr().cast(), self.address(), self.allocation.bytes)
            }?;
        }
        // SAFETY: the download wrote them all, and the caller vouches for them.
        Ok(values.into_iter().map(|value| unsafe { value.assume_init() }).collect())
    }

    /// The `len` elements of `E` that begin `offset` bytes in: a field, or part of the array.
    pub fn view_at<E: Element>(&self, offset: usize, len: usize) -> View<'_, E> {
        let inside = offset + len * size_of::<E>() <= self.allocation.bytes;
        assert!(
            inside && offset.is_multiple_of(size_of::<E>()),
            "a view inside the library is out of range"
        );
        let owner = Owner::Library(&self.allocation);
        View::new(Region { address: self.address() + offset as u64, len, dtype: E::DTYPE, owner })
    }
}

impl<T: Element> Array<T> {
    pub fn view(&self, range: Range<usize>) -> View<'_, T> {
        self.view_at(range.start * size_of::<T>(), range.len())
    }
}
