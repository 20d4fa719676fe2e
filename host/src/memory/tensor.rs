//! Views whose floating-point type is a value, so that one list can mix types.

use super::{Buffer, DType, Float, Region, Shape, View, ViewMut};

/// A tensor of any [`Float`] type, borrowed for reading. Buffers and views convert to it.
///
/// Elements are paired by their position in memory, so most calls need no shape.
#[derive(Clone, Copy, Debug)]
pub struct TensorRef<'a> {
    pub(crate) region: Region<'a>,
    pub(crate) contiguous: bool,
    pub(crate) shape: Shape,
}

impl<'a> TensorRef<'a> {
    /// A dense tensor of unknown shape.
    #[inline]
    pub(crate) fn flat(region: Region<'a>) -> Self {
        Self { region, contiguous: true, shape: Shape::UNKNOWN }
    }

    #[inline]
    pub(crate) fn shapeless(self) -> Shapeless<'a> {
        Shapeless { region: self.region, contiguous: self.contiguous }
    }

    /// The element type.
    pub fn dtype(&self) -> DType {
        self.region.dtype
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.region.len
    }

    /// Whether there are no elements.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The sizes of its axes, if they were [stated](Self::with_layout).
    pub fn shape(&self) -> Option<Vec<usize>> {
        self.shape.sizes()
    }

    /// States the shape and strides, in elements, that another library gives this memory.
    ///
    /// Unless they cover it densely in row-major order, a call that is given the tensor fails
    /// with [`Error::NotContiguous`](crate::Error::NotContiguous), naming it. The stride of an
    /// axis of size 1 does not matter.
    ///
    /// The tensor keeps the shape if that has at most six axes, of under 2³² elements each. An
    /// [`Optimizer`](crate::Optimizer) records the shapes of its parameters.
    #[must_use]
    pub fn with_layout(self, shape: &[usize], strides: &[usize]) -> Self {
        let dense_len =
            shape.iter().zip(strides).rev().try_fold(1_usize, |len, (&size, &stride)| {
                (size == 1 || stride == len).then_some(len)?.checked_mul(size)
            });
        let covers =
            if shape.contains(&0) { self.is_empty() } else { dense_len == Some(self.len()) };
        Self {
            contiguous: covers && shape.len() == strides.len(),
            shape: Shape::new(shape),
            ..self
        }
    }

    /// States the shape of a dense, row-major tensor. This is [`with_layout`](Self::with_layout)
    /// with the strides that follow from `shape`, which must have as many elements as the tensor.
    #[must_use]
    pub fn with_shape(self, shape: &[usize]) -> Self {
        let len = shape.iter().fold(1_usize, |len, &size| len.saturating_mul(size));
        Self { contiguous: self.contiguous && len == self.len(), shape: Shape::new(shape), ..self }
    }
}

/// A tensor of any [`Float`] type, borrowed for writing. Buffers and views convert to it.
#[derive(Debug)]
pub struct TensorMut<'a>(pub(crate) TensorRef<'a>);

impl TensorMut<'_> {
    /// Borrows it for reading.
    pub fn view(&self) -> TensorRef<'_> {
        self.0
    }

    /// Borrows it for writing, so that it can be used again afterwards.
    pub fn view_mut(&mut self) -> TensorMut<'_> {
        TensorMut(self.0)
    }

    /// See [`TensorRef::with_layout`].
    #[must_use]
    pub fn with_layout(self, shape: &[usize], strides: &[usize]) -> Self {
        Self(self.0.with_layout(shape, strides))
    }

    /// See [`TensorRef::with_shape`].
    #[must_use]
    pub fn with_shape(self, shape: &[usize]) -> Self {
        Self(self.0.with_shape(shape))
    }
}

/// A [`TensorRef`] without the room for a shape.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Shapeless<'a> {
    region: Region<'a>,
    contiguous: bool,
}

impl<'a> Shapeless<'a> {
    #[inline]
    pub(crate) fn tensor(self) -> TensorRef<'a> {
        TensorRef { contiguous: self.contiguous, ..TensorRef::flat(self.region) }
    }
}

impl<'a, T: Float> From<View<'a, T>> for TensorRef<'a> {
    fn from(view: View<'a, T>) -> Self {
        Self::flat(view.region)
    }
}

impl<'a, T: Float> From<&'a Buffer<T>> for TensorRef<'a> {
    fn from(buffer: &'a Buffer<T>) -> Self {
        buffer.view().into()
    }
}

impl<'a> From<TensorMut<'a>> for TensorRef<'a> {
    fn from(tensor: TensorMut<'a>) -> Self {
        tensor.0
    }
}

impl<'a, T: Float> From<ViewMut<'a, T>> for TensorMut<'a> {
    fn from(view: ViewMut<'a, T>) -> Self {
        Self(View::from(view).into())
    }
}

impl<'a, T: Float> From<&'a mut Buffer<T>> for TensorMut<'a> {
    fn from(buffer: &'a mut Buffer<T>) -> Self {
        buffer.view_mut().into()
    }
}

/// A [`TensorRef`] that may be absent, like the gradient of an unused parameter. Whatever converts
/// to a `TensorRef` converts to it, and so does an `Option` of that.
#[derive(Clone, Copy, Debug)]
pub struct MaybeTensor<'a>(pub(crate) Option<TensorRef<'a>>);

impl<'a, T: Into<TensorRef<'a>>> From<T> for MaybeTensor<'a> {
    fn from(tensor: T) -> Self {
        Self(Some(tensor.into()))
    }
}

impl<'a, T: Into<TensorRef<'a>>> From<Option<T>> for MaybeTensor<'a> {
    fn from(tensor: Option<T>) -> Self {
        Self(tensor.map(Into::into))
    }
}

/// Like [`MaybeTensor`], for a [`TensorMut`].
#[derive(Debug)]
pub struct MaybeTensorMut<'a>(pub(crate) Option<TensorMut<'a>>);

impl<'a, T: Into<TensorMut<'a>>> From<T> for MaybeTensorMut<'a> {
    fn from(tensor: T) -> Self {
        Self(Some(tensor.into()))
    }
}

impl<'a, T: Into<TensorMut<'a>>> From<Option<T>> for MaybeTensorMut<'a> {
    fn from(tensor: Option<T>) -> Self {
        Self(tensor.map(Into::into))
    }
}
