//! A weight's shape, as weight norm sees it.

use fusedstep_kernels::abi::{Format, Operand};

use crate::{DType, Error, Result};

/// How a weight is cut into slices, each of which has one norm and one gain.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Axis {
    /// A slice for each index on this axis. This is PyTorch's `dim`, whose default is 0.
    Keep(usize),
    /// One slice. This is PyTorch's `dim=None`, or −1.
    Whole,
}

/// A dense, row-major weight's shape, slices and type.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Layer {
    /// The weight is `outer × slices × inner`, and `outer` is 1 whenever slices are contiguous.
    pub(super) outer: usize,
    pub(super) slices: usize,
    pub(super) inner: usize,
    dtype: DType,
    pub(super) format: Format,
}

impl Layer {
    /// A weight whose `v`, `g`, `w` and gradients are all `dtype`. Any size may be 0.
    ///
    /// # Errors
    /// [`Error::BadAxis`], [`Error::WrongType`] unless it is floating-point, and [`Error::TooLarge`].
    pub fn new(shape: &[usize], axis: Axis, dtype: DType) -> Result<Self> {
        let Some(format) = dtype.format() else {
            return Err(Error::WrongType {
                tensor: "the layer".into(),
                found: dtype,
                expected: "f64, f32, f16 or bf16",
            });
        };
        let (before, slices, after) = match axis {
            Axis::Whole => (&shape[..0], 1, shape),
            Axis::Keep(axis) if axis < shape.len() => {
                (&shape[..axis], shape[axis], &shape[axis + 1..])
            }
            Axis::Keep(axis) => return Err(Error::BadAxis { axis, rank: shape.len() }),
        };
        let product = |sizes: &[usize]| {
            sizes.iter().fold(1_usize, |product, &size| product.saturating_mul(size))
        };
        let (outer, inner) = (product(before), product(after));
        let (slice_len, limit) = (product(&[outer, inner]), Operand::ADDRESS_LIMIT / 8);
        if product(&[slices, slice_len]).max(slices) as u64 > limit {
            return Err(Error::TooLarge { what: "the weight's number of elements", limit });
        }
        let (outer, inner) = match (slices, slice_len) {
            (0, _) => (1, 0),
            (1, _) | (_, 0) => (1, slice_len),
            _ => (outer, inner),
        };
        Ok(Self { outer, slices, inner, dtype, format })
    }

    /// The elements in `v`, `w` and their gradients.
    pub fn elements(&self) -> usize {
        self.outer * self.slices * self.inner
    }

    /// The elements in `g`, its gradient and the norms.
    pub fn slices(&self) -> usize {
        self.slices
    }

    /// The type of everything but the norms.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The type of the norms: `f64` for an `f64` layer, and otherwise `f32`.
    pub fn norm_dtype(&self) -> DType {
        if self.dtype == DType::F64 { DType::F64 } else { DType::F32 }
    }
}
