//! What an operation can expect of a tensor: its type and its length.

use crate::{DType, Error, Result};

/// The types that a tensor may have. A [`DType`] converts to it.
#[derive(Clone, Copy, PartialEq)]
pub enum Types {
    /// `f32`, `f16` and `bf16`: the types that kernels compute on in `f32`.
    UpToF32,
    /// `f16` and `bf16`, for kernels that only run on tensor cores.
    Half,
    Only(DType),
    /// This type or `f32`, as for the weights of a layer whose inputs have half precision.
    OrF32(DType),
    /// `f64`, because the call's first tensor is.
    F64,
}

impl Types {
    /// For a call whose first tensor is `first`, in an operation that has an `f64` kernel.
    pub fn following(first: DType) -> Self {
        if first == DType::F64 { Self::F64 } else { Self::UpToF32 }
    }

    /// For state that must have the type that the call computes in.
    pub fn exact(self) -> Self {
        if self == Self::F64 { Self::F64 } else { Self::Only(DType::F32) }
    }

    #[inline]
    pub(super) fn admits(self, dtype: DType) -> bool {
        match self {
            Self::UpToF32 => dtype != DType::F64,
            Self::Half => matches!(dtype, DType::F16 | DType::Bf16),
            Self::Only(only) => dtype == only,
            Self::OrF32(other) => dtype == other || dtype == DType::F32,
            Self::F64 => dtype == DType::F64,
        }
    }

    pub(super) fn describe(self) -> &'static str {
        match self {
            Self::UpToF32 => "f32, f16 or bf16",
            Self::Half => "f16 or bf16",
            Self::OrF32(DType::F16) => "f16 or f32",
            Self::OrF32(DType::Bf16) => "bf16 or f32",
            Self::Only(dtype) | Self::OrF32(dtype) => dtype.name(),
            Self::F64 => "f64, like the call's first tensor",
        }
    }
}

impl From<DType> for Types {
    #[inline(always)]
    fn from(dtype: DType) -> Self {
        Self::Only(dtype)
    }
}

/// How many elements a tensor must have. A `usize` converts to [`Len::Exactly`].
#[derive(Clone, Copy)]
pub enum Len {
    Exactly(usize),
    /// Only this many are used, so the rest may overlap other tensors.
    AtLeast(usize),
}

impl Len {
    /// How many elements the call uses, and whether a tensor with `found` will do.
    #[inline(always)]
    pub(super) fn compare(self, found: usize) -> (usize, bool) {
        match self {
            Self::Exactly(len) => (len, found == len),
            Self::AtLeast(len) => (len, found >= len),
        }
    }
}

impl From<usize> for Len {
    #[inline(always)]
    fn from(len: usize) -> Self {
        Self::Exactly(len)
    }
}

/// The alignment of the address that [`Checker::scratch`](super::Checker::scratch) returns.
pub(super) const SCRATCH_ALIGNMENT: usize = 256;

/// How many bytes a caller must pass so that `needed` aligned ones fit, wherever they start.
pub fn scratch_bytes(needed: usize) -> usize {
    if needed == 0 { 0 } else { needed.saturating_add(SCRATCH_ALIGNMENT - 1) }
}

/// How many rows of `width` there are in the `len` elements of the tensor called `role`.
/// An empty tensor has none, whatever the width.
pub fn rows(role: &'static str, len: usize, width: usize) -> Result<usize> {
    if !len.is_multiple_of(width) {
        return Err(Error::NotWholeRows { tensor: format!("`{role}`"), len, width });
    }
    Ok(len.checked_div(width).unwrap_or(0))
}

/// Calls `bind` with each item and its index, and fails unless there are as many as `expected`.
#[inline]
pub fn each_of<T>(
    items: impl IntoIterator<Item = T>,
    expected: usize,
    mut bind: impl FnMut(usize, T) -> Result<()>,
) -> Result<()> {
    let mut items = items.into_iter();
    for index in 0..expected {
        let Some(item) = items.next() else {
            return Err(Error::CountMismatch { found: index, expected });
        };
        bind(index, item)?;
    }
    // Bounded, since the iterator may be endless.
    match items.take(1 << 20).count() {
        0 => Ok(()),
        extra => Err(Error::CountMismatch { found: expected + extra, expected }),
    }
}
