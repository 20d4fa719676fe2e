//! Values that the host changes and kernels read.

use std::ops::Range;
use std::sync::{Mutex, MutexGuard, PoisonError};

use fusedstep_kernels::abi::Ptr;

use super::Array;
use crate::backend::Queue;
use crate::{Result, Stream};

/// An array on the device with a copy on the host. A change touches only the copy, so any number
/// of changes cost one [`Upload::upload`].
pub struct Mirrored<T> {
    device: Array<T>,
    host: Mutex<HostCopy<T>>,
}

struct HostCopy<T> {
    values: Vec<T>,
    /// Where the device's values may differ.
    stale: Option<Range<usize>>,
}

/// A [`Mirrored`] array of any type.
pub trait Upload: Send + Sync {
    /// Queues a copy of what has changed, if anything has.
    ///
    /// # Safety
    /// `queue` is of the array's device, and is not capturing.
    unsafe fn upload(&self, queue: &dyn Queue) -> Result<()>;
}

impl<T: Copy> Mirrored<T> {
    /// A copy of `values`, ready on every stream.
    pub fn new(stream: &Stream, what: &'static str, values: Vec<T>) -> Result<Self> {
        let device = Array::from_slice(stream, what, &values)?;
        Ok(Self { device, host: Mutex::new(HostCopy { values, stale: None }) })
    }

    pub fn change(&self, index: usize, change: impl FnOnce(&mut T)) {
        let mut host = self.host();
        change(&mut host.values[index]);
        let stale = host.stale.get_or_insert(index..index);
        *stale = stale.start.min(index)..stale.end.max(index + 1);
    }

    /// See [`Array::ptr`].
    pub fn ptr(&self, stream: &Stream) -> Ptr<T> {
        self.device.ptr(stream)
    }

    fn host(&self) -> MutexGuard<'_, HostCopy<T>> {
        self.host.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl<T: Copy + Send> Upload for Mirrored<T> {
    unsafe fn upload(&self, queue: &dyn Queue) -> Result<()> {
        let mut host = self.host();
        if let Some(stale) = host.stale.clone() {
            // SAFETY: the caller's conditions, and the host's copy is ordinary memory.
            unsafe { self.device.write(queue, stale.start, &host.values[stale]) }?;
            host.stale = None;
        }
        Ok(())
    }
}
