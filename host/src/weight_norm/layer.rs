//! A weight's shape, as weight norm sees it.

use fusedstep_kernels::abi::Format;

use crate::{DType, Error, Result};

/// The most that one pass may write: 128 GiB. No GPU holds that much and the inputs and gradients.
/// A plan's tables grow with its layers, so a mistyped size must fail before they are made.
const MAX_BYTES: u64 = 1 << 37;

pub(super) fn check_bytes(what: &'static str, bytes: u64) -> Result<()> {
    if bytes > MAX_BYTES {
        return Err(Error::TooLarge { what, limit: MAX_BYTES });
    }
    Ok(())
}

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
    /// [`Error::BadAxis`], [`Error::WrongType`] unless it is floating-point, and [`Error::TooLarge`]
    /// if the weight and its norms would take more than 128 GiB.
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
        let slice_len = product(&[outer, inner]);
        let (outer, inner) = match (slices, slice_len) {
            (0, _) => (1, 0),
            (1, _) | (_, 0) => (1, slice_len),
            _ => (outer, inner),
        };
        let layer = Self { outer, slices, inner, dtype, format };
        check_bytes("the weight's size in bytes", layer.output_bytes())?;
        Ok(layer)
    }

    /// The bytes of `w` and the norms. The arithmetic saturates instead of overflowing.
    pub(super) fn output_bytes(&self) -> u64 {
        let slice = self.outer.saturating_mul(self.inner).saturating_mul(self.dtype.size());
        slice.saturating_add(self.norm_dtype().size()).saturating_mul(self.slices) as u64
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
