//! Turns a tensor whose storage is locked into one of fusedstep's views.

use candle_core::{DType, Device, Layout, Tensor};
use fusedstep::{Element, Stream, TensorMut, TensorRef, View, ViewMut, bf16, f16};

use super::memory::Memory;
use crate::{Error, Result};

/// A tensor to lend, with what errors call it.
#[derive(Clone, Copy)]
pub struct Loan<'a> {
    pub role: &'static str,
    pub name: &'a str,
    pub tensor: &'a Tensor,
}

impl Loan<'_> {
    pub fn describe(&self) -> String {
        format!("{} `{}`", self.role, self.name)
    }

    pub fn check_device(&self, expected: &Device) -> Result<()> {
        if self.tensor.device().same_device(expected) {
            return Ok(());
        }
        Err(Error::WrongDevice {
            tensor: self.describe(),
            found: format!("{:?}", self.tensor.device()),
            expected: format!("{expected:?}"),
        })
    }

    fn wrong_type(&self) -> Error {
        Error::WrongType { tensor: self.describe(), found: self.tensor.dtype() }
    }
}

/// A tensor that is lent for reading, unless it was absent.
#[derive(Clone, Copy)]
pub struct Input<'a>(Option<Locked<'a>>);

/// A tensor that is lent for writing, unless it was absent.
pub struct Output<'a>(Option<Locked<'a>>);

#[derive(Clone, Copy)]
struct Locked<'a> {
    loan: Loan<'a>,
    /// `None` if the storage is not one that we can use.
    memory: Option<Memory>,
    stream: &'a Stream,
    /// Whether it is lent with the gaps between its elements.
    is_span: bool,
}

const ABSENT: &str = "a tensor that is always lent is absent";

/// The `view` of an [`Input`] or [`Output`] in its tensor's own floating-point type, if it is present.
macro_rules! float_view {
    ($handle:ident) => {{
        let Some(Locked { loan, .. }) = $handle.0 else { return Ok(None) };
        Ok(Some(match loan.tensor.dtype() {
            DType::F32 => $handle.view::<f32>()?.into(),
            DType::F16 => $handle.view::<f16>()?.into(),
            DType::BF16 => $handle.view::<bf16>()?.into(),
            _ => return Err(loan.wrong_type()),
        }))
    }};
}

impl<'a> Input<'a> {
    /// # Safety
    /// For all of `'a`, the memory meets the conditions of [`View::lent`].
    pub(super) unsafe fn new(stream: &'a Stream, lent: Option<(Loan<'a>, Option<Memory>)>) -> Self {
        Self(lent.map(|(loan, memory)| Locked { loan, memory, stream, is_span: false }))
    }

    pub fn is_present(self) -> bool {
        self.0.is_some()
    }

    /// As a floating-point tensor that may be absent.
    pub fn optional(self) -> Result<Option<TensorRef<'a>>> {
        float_view!(self)
    }

    /// As a floating-point tensor. It must be present.
    pub fn tensor(self) -> Result<TensorRef<'a>> {
        Ok(self.optional()?.expect(ABSENT))
    }

    /// Like [`Self::tensor`] for any strides: all of its storage from its first element to its last.
    pub fn span(self) -> Result<TensorRef<'a>> {
        Self(self.0.map(|locked| Locked { is_span: true, ..locked })).tensor()
    }

    /// As elements of `T`, which has the size of the tensor's own. It must be present. Ids that
    /// are `u32` can be read as `i32`: those from 2³¹ on are then negative, and so out of range.
    pub fn view<T: Element>(self) -> Result<View<'a, T>> {
        let locked = self.0.expect(ABSENT);
        let (address, len) = locked.locate::<T>()?;
        // SAFETY: the conditions of `new`, and `locate` found the elements inside the memory.
        Ok(unsafe { View::lent(locked.stream, address, len) }?)
    }
}

impl<'a> Output<'a> {
    /// # Safety
    /// For all of `'a`, the memory meets the conditions of [`ViewMut::lent`].
    pub(super) unsafe fn new(stream: &'a Stream, lent: Option<(Loan<'a>, Option<Memory>)>) -> Self {
        Self(lent.map(|(loan, memory)| Locked { loan, memory, stream, is_span: false }))
    }

    /// As a floating-point tensor that may be absent.
    pub fn optional(self) -> Result<Option<TensorMut<'a>>> {
        float_view!(self)
    }

    /// As a floating-point tensor. It must be present.
    pub fn tensor(self) -> Result<TensorMut<'a>> {
        Ok(self.optional()?.expect(ABSENT))
    }

    /// As elements of `T`, such as bytes of scratch. See [`Input::view`].
    pub fn view<T: Element>(self) -> Result<ViewMut<'a, T>> {
        let locked = self.0.expect(ABSENT);
        let (address, len) = locked.locate::<T>()?;
        // SAFETY: the conditions of `new`, and `locate` found the elements inside the memory.
        Ok(unsafe { ViewMut::lent(locked.stream, address, len) }?)
    }
}

impl Locked<'_> {
    /// The elements' address and number. Safe code can pair any storage with any shape, so
    /// nothing about them is taken on trust.
    fn locate<T: Element>(&self) -> Result<(u64, usize)> {
        let tensor = self.loan.tensor;
        let bad = |problem| Error::BadStorage { tensor: self.loan.describe(), problem };
        let as_said = |memory: &Memory| {
            memory.dtype == tensor.dtype() && memory.dtype.size_in_bytes() == size_of::<T>()
        };
        let memory = self.memory.filter(as_said);
        let memory = memory.ok_or_else(|| bad("is not stored as its type and device say"))?;
        let layout = tensor.layout();
        let offsets = if self.is_span { Some(span(layout)) } else { layout.contiguous_offsets() };
        let (start, end) = offsets.ok_or_else(|| bad("is not contiguous"))?;
        if start == end {
            return Ok((0, 0));
        }
        if start > end || end > memory.bytes / size_of::<T>() {
            return Err(bad("has more elements than its storage"));
        }
        Ok((memory.address + (start * size_of::<T>()) as u64, end - start))
    }
}

/// The offset of the first element, and that of the one after the last.
fn span(layout: &Layout) -> (usize, usize) {
    let start = layout.start_offset();
    if layout.dims().contains(&0) {
        return (start, start);
    }
    let axes = layout.dims().iter().zip(layout.stride());
    let reaches = axes.map(|(size, stride)| (size - 1).saturating_mul(*stride));
    (start, reaches.fold(start.saturating_add(1), usize::saturating_add))
}
