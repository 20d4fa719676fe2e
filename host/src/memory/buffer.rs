//! Owned device memory.

use std::fmt;

use super::{Array, Element, View, ViewMut};
use crate::{Device, Result, Stream};

/// An owned array on a device. `&buffer` and `&mut buffer` convert to every kind of view.
///
/// Dropping it waits for work that is already queued.
pub struct Buffer<T: Element>(Array<T>);

impl<T: Element> Buffer<T> {
    /// `len` zeros. Waits for `stream`.
    pub fn zeroed(stream: &Stream, len: usize) -> Result<Self> {
        Array::zeroed(stream, "a buffer", len).map(Self)
    }

    /// A copy of `values`. Waits for `stream`.
    pub fn from_slice(stream: &Stream, values: &[T]) -> Result<Self> {
        Array::from_slice(stream, "a buffer", values).map(Self)
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.0.len()
    }

    /// Whether there are no elements.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The device that it is on.
    pub fn device(&self) -> &Device {
        self.0.device()
    }

    /// Borrows it for reading.
    pub fn view(&self) -> View<'_, T> {
        self.0.view(0..self.len())
    }

    /// Borrows it for writing.
    pub fn view_mut(&mut self) -> ViewMut<'_, T> {
        ViewMut::new(self.view())
    }

    /// See [`View::to_vec`].
    pub fn to_vec(&self, stream: &Stream) -> Result<Vec<T>> {
        self.view().to_vec(stream)
    }

    /// See [`ViewMut::copy_from`].
    pub fn copy_from(&mut self, stream: &Stream, values: &[T]) -> Result<()> {
        self.view_mut().copy_from(stream, values)
    }
}

impl<T: Element> fmt::Debug for Buffer<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Buffer").field(&self.view().region).finish()
    }
}

impl<'a, T: Element> From<&'a Buffer<T>> for View<'a, T> {
    fn from(buffer: &'a Buffer<T>) -> Self {
        buffer.view()
    }
}

impl<'a, T: Element> From<&'a mut Buffer<T>> for ViewMut<'a, T> {
    fn from(buffer: &'a mut Buffer<T>) -> Self {
        buffer.view_mut()
    }
}
