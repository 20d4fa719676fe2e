//! Borrowed device memory.

use std::fmt;
use std::marker::PhantomData;
use std::ops::{Bound, RangeBounds};
use std::sync::Arc;

use fusedstep_kernels::abi::{Operand, Ptr};

use super::{Allocation, DType, Element, host_vec};
use crate::{Device, Error, Result, Stream};

/// What keeps a region's memory alive.
#[derive(Clone, Copy)]
pub enum Owner<'a> {
    /// One of our allocations, which a graph can keep alive.
    Library(&'a Arc<Allocation>),
    /// The caller of `from_raw`. Such a region may overlap another, unseen by the borrow checker.
    Foreign(&'a Device),
    /// A lender, such as cudarc, which keeps it alive and ordered only for work on this stream.
    Lent(&'a Stream),
}

/// A view without its element type: live, aligned elements on a device, below [`Operand::ADDRESS_LIMIT`].
#[derive(Clone, Copy)]
pub struct Region<'a> {
    pub address: u64,
    pub len: usize,
    pub dtype: DType,
    pub owner: Owner<'a>,
}

impl<'a> Region<'a> {
    #[inline]
    pub fn device(&self) -> &'a Device {
        match self.owner {
            Owner::Library(allocation) => &allocation.device,
            Owner::Foreign(device) => device,
            Owner::Lent(stream) => stream.device(),
        }
    }

    /// Whether work on `stream` may use it.
    #[inline]
    pub fn suits(&self, stream: &Stream) -> bool {
        match self.owner {
            Owner::Lent(lender) => lender.id() == stream.id(),
            _ => self.device() == stream.device(),
        }
    }

    /// Fails unless work on `stream` may use it. The error calls it `what`.
    pub fn require_suits(&self, stream: &Stream, what: &str) -> Result<()> {
        self.device().require_same(stream.device(), what)?;
        if self.suits(stream) { Ok(()) } else { Err(Error::WrongStream { tensor: what.into() }) }
    }

    /// The same memory, as bytes.
    pub fn as_bytes(&self) -> View<'a, u8> {
        View::new(Region { len: self.bytes(), dtype: DType::U8, ..*self })
    }

    #[inline]
    pub fn bytes(&self) -> usize {
        self.len * self.dtype.size()
    }
}

impl fmt::Debug for Region<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {} at {:#x} on {}", self.len, self.dtype, self.address, self.device())
    }
}

/// Device memory borrowed for reading, like `&[T]`. It cannot outlive its buffer.
#[derive(Clone, Copy, Debug)]
pub struct View<'a, T: Element> {
    pub(crate) region: Region<'a>,
    element: PhantomData<&'a [T]>,
}

impl<'a, T: Element> View<'a, T> {
    pub(crate) fn new(region: Region<'a>) -> Self {
        Self { region, element: PhantomData }
    }

    /// The same memory as elements of `U`, to which it must be aligned.
    pub(crate) fn cast<U: Element>(self) -> View<'a, U> {
        assert!(self.address().is_multiple_of(size_of::<U>() as u64), "a view is misaligned");
        let len = self.region.bytes() / size_of::<U>();
        View::new(Region { len, dtype: U::DTYPE, ..self.region })
    }

    /// Borrows `len` elements of another library's memory. On the emulator, `address` is a host
    /// pointer.
    ///
    /// Raw views may overlap each other: a call that would write one of them is refused.
    ///
    /// # Safety
    /// The elements are initialised, are on `device`, and stay allocated until all work queued
    /// with the view has finished, replays of graphs included. On the emulator, nothing else
    /// writes them while that work runs.
    ///
    /// # Errors
    /// [`Error::BadAddress`] if a non-empty view is null, misaligned or runs past all memory.
    pub unsafe fn from_raw(device: &'a Device, address: u64, len: usize) -> Result<Self> {
        let size = size_of::<T>() as u64;
        let end = u128::from(address) + len as u128 * u128::from(size);
        let usable =
            address != 0 && address.is_multiple_of(size) && end < Operand::ADDRESS_LIMIT.into();
        if !usable && len != 0 {
            return Err(Error::BadAddress { address, len, dtype: T::DTYPE });
        }
        let address = Ptr::<T>::new(if usable { address } else { 0 }).address();
        Ok(Self::new(Region { address, len, dtype: T::DTYPE, owner: Owner::Foreign(device) }))
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.region.len
    }

    /// Whether there are no elements.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The first element's address, for your own kernels.
    pub fn address(&self) -> u64 {
        self.region.address
    }

    /// Part of the view. Any start will do, though one that is not a multiple of 16 bytes is slower.
    pub fn slice(self, range: impl RangeBounds<usize>) -> Result<Self> {
        let start = match range.start_bound() {
            Bound::Included(&start) => start,
            Bound::Excluded(&start) => start.saturating_add(1),
            Bound::Unbounded => 0,
        };
        let end = match range.end_bound() {
            Bound::Included(&end) => end.saturating_add(1),
            Bound::Excluded(&end) => end,
            Bound::Unbounded => self.len(),
        };
        if start > end || end > self.len() {
            return Err(Error::OutOfRange { start, end, len: self.len() });
        }
        let address = self.address() + (start * size_of::<T>()) as u64;
        Ok(Self::new(Region { address, len: end - start, ..self.region }))
    }

    /// Consecutive parts with these lengths, from the start.
    pub fn split(self, lengths: impl IntoIterator<Item = usize>) -> Result<Vec<Self>> {
        let mut end = 0_usize;
        let next_part = |len| {
            let start = end;
            end = end.saturating_add(len);
            self.slice(start..end)
        };
        lengths.into_iter().map(next_part).collect()
    }

    /// Waits for `stream`, and copies the elements to the host.
    pub fn to_vec(&self, stream: &Stream) -> Result<Vec<T>> {
        let mut values = host_vec("a copy of a view", self.len())?;
        values.resize(self.len(), T::zeroed());
        self.region.require_suits(stream, "the view")?;
        let queue = stream.eager("copying to the host")?;
        if self.is_empty() {
            queue.synchronize()?;
        } else {
            // SAFETY: both ranges are live and have this size, and any bits are a valid `T`.
            unsafe {
                queue.download(values.as_mut_ptr().cast(), self.address(), self.region.bytes())
            }?;
        }
        Ok(values)
    }
}

/// Device memory borrowed for writing, like `&mut [T]`. Nothing else can borrow its buffer meanwhile.
#[derive(Debug)]
pub struct ViewMut<'a, T: Element>(View<'a, T>);

impl<'a, T: Element> ViewMut<'a, T> {
    /// For memory that the caller may write, although it holds only a `View` of it.
    pub(crate) fn new(view: View<'a, T>) -> Self {
        Self(view)
    }

    pub(crate) fn region(&self) -> Region<'a> {
        self.0.region
    }

    /// Like [`View::from_raw`], for writing.
    ///
    /// # Safety
    /// As for [`View::from_raw`], and the elements may be written. On the emulator, nothing else
    /// reads them while the work runs.
    pub unsafe fn from_raw(device: &'a Device, address: u64, len: usize) -> Result<Self> {
        // SAFETY: the caller's conditions.
        unsafe { View::from_raw(device, address, len) }.map(Self)
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.0.len()
    }

    /// Whether there are no elements.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The first element's address, for your own kernels.
    pub fn address(&self) -> u64 {
        self.0.address()
    }

    /// Borrows it for reading.
    pub fn view(&self) -> View<'_, T> {
        self.0
    }

    /// Borrows it for writing, so that it can be used again afterwards.
    pub fn view_mut(&mut self) -> ViewMut<'_, T> {
        ViewMut(self.0)
    }

    /// See [`View::slice`].
    pub fn slice(self, range: impl RangeBounds<usize>) -> Result<Self> {
        self.0.slice(range).map(Self)
    }

    /// See [`View::split`].
    pub fn split(self, lengths: impl IntoIterator<Item = usize>) -> Result<Vec<Self>> {
        Ok(self.0.split(lengths)?.into_iter().map(Self).collect())
    }

    /// Copies `values`, which must be as many, from the host. Waits for `stream`.
    pub fn copy_from(&mut self, stream: &Stream, values: &[T]) -> Result<()> {
        if values.len() != self.len() {
            let tensor = "the host slice".into();
            return Err(Error::LengthMismatch {
                tensor,
                found: values.len(),
                expected: self.len(),
            });
        }
        self.0.region.require_suits(stream, "the view")?;
        let queue = stream.eager("copying from the host")?;
        if !values.is_empty() {
            // SAFETY: both ranges have this size, and `values` is borrowed until after the wait.
            unsafe { queue.upload(self.address(), values.as_ptr().cast(), size_of_val(values)) }?;
        }
        queue.synchronize()
    }
}

impl<'a, T: Element> From<ViewMut<'a, T>> for View<'a, T> {
    fn from(view: ViewMut<'a, T>) -> Self {
        view.0
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Buffer, Graph, Plan, ops};

    #[test]
    fn a_lent_view_works_only_on_its_own_stream() -> Result<()> {
        let device = Device::emulator();
        let (lender, other) = (Stream::new(&device)?, Stream::new(&device)?);
        let (buffer, mut plan) =
            (Buffer::from_slice(&lender, &[1.0_f32])?, Plan::new(&lender, [1])?);
        let region = Region { owner: Owner::Lent(&lender), ..buffer.view().region };
        let lent = || ViewMut::<f32>::new(View::new(region));

        for refused in [
            lent().view().to_vec(&other).map(drop),
            lent().copy_from(&other, &[2.0]),
            ops::zero(&other, &mut plan, [lent()]),
            Graph::capture(&device, |stream| ops::zero(stream, &mut plan, [lent()])).map(drop),
        ] {
            assert!(matches!(refused, Err(Error::WrongStream { .. })), "{refused:?}");
        }
        assert_eq!(lent().view().to_vec(&lender)?, [1.0]);
        ops::zero(&lender, &mut plan, [lent()])?;
        assert_eq!(buffer.to_vec(&lender)?, [0.0]);
        Ok(())
    }
}
