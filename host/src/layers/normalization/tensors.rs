//! The tensors of a norm's two passes.

use crate::memory::optional_tensors;
use crate::{MaybeTensor, MaybeTensorMut, TensorMut, TensorRef, View, ViewMut};

/// The tensors of [`Normalization::forward`](super::Normalization::forward).
#[derive(Debug)]
#[non_exhaustive]
pub struct NormalizationForward<'a> {
    pub(super) x: TensorRef<'a>,
    pub(super) y: TensorMut<'a>,
    pub(super) weight: Option<TensorRef<'a>>,
    pub(super) bias: Option<TensorRef<'a>>,
    pub(super) residual: Option<(TensorRef<'a>, TensorMut<'a>)>,
    pub(super) statistics: Option<ViewMut<'a, f32>>,
}

impl<'a> NormalizationForward<'a> {
    /// `x` is whole rows, and `y` has its type and length.
    pub fn new(x: impl Into<TensorRef<'a>>, y: impl Into<TensorMut<'a>>) -> Self {
        Self {
            x: x.into(),
            y: y.into(),
            weight: None,
            bias: None,
            residual: None,
            statistics: None,
        }
    }

    optional_tensors! {
        /// One element for each column.
        weight: MaybeTensor<'a>,
        /// One element for each column.
        bias: MaybeTensor<'a>,
    }

    /// Writes `x + residual` to `sum`, and normalizes that instead of `x`. The norm sees the sum after
    /// it is rounded, so the results are those of two separate operations.
    #[must_use]
    pub fn residual(
        self,
        residual: impl Into<TensorRef<'a>>,
        sum: impl Into<TensorMut<'a>>,
    ) -> Self {
        Self { residual: Some((residual.into(), sum.into())), ..self }
    }

    /// Receives what a backward pass needs: [`statistics_len`](super::Normalization::statistics_len)
    /// elements.
    #[must_use]
    pub fn statistics(self, statistics: impl Into<ViewMut<'a, f32>>) -> Self {
        Self { statistics: Some(statistics.into()), ..self }
    }
}

/// The tensors of [`Normalization::backward`](super::Normalization::backward). Only the gradients that
/// it is given are computed.
#[derive(Debug)]
#[non_exhaustive]
pub struct NormalizationBackward<'a> {
    pub(super) x: TensorRef<'a>,
    pub(super) statistics: View<'a, f32>,
    pub(super) dy: TensorRef<'a>,
    pub(super) weight: Option<TensorRef<'a>>,
    pub(super) dsum: Option<TensorRef<'a>>,
    pub(super) dx: Option<TensorMut<'a>>,
    pub(super) dweight: Option<TensorMut<'a>>,
    pub(super) dbias: Option<TensorMut<'a>>,
    pub(super) scratch: Option<ViewMut<'a, u8>>,
}

impl<'a> NormalizationBackward<'a> {
    /// `x` is what the forward pass normalized, which is its `sum` if it had a residual. `statistics`
    /// is what it saved, and `dy` is the gradient of its `y`.
    pub fn new(
        x: impl Into<TensorRef<'a>>,
        statistics: impl Into<View<'a, f32>>,
        dy: impl Into<TensorRef<'a>>,
    ) -> Self {
        let (x, statistics, dy) = (x.into(), statistics.into(), dy.into());
        let (weight, dsum, dx, dweight, dbias, scratch) = Default::default();
        Self { x, statistics, dy, weight, dsum, dx, dweight, dbias, scratch }
    }

    optional_tensors! {
        /// The forward pass's weight, if it had one.
        weight: MaybeTensor<'a>,
        /// The gradient that reaches the forward pass's `sum` from its other uses. It is added to `dx`.
        dsum: MaybeTensor<'a>,
        /// Receives the gradient of `x`, which is also that of the residual.
        dx: MaybeTensorMut<'a>,
        /// Receives the weight's gradient. It needs the [`weight`](Self::weight) and
        /// [`scratch`](Self::scratch).
        dweight: MaybeTensorMut<'a>,
        /// Receives the bias's gradient. It needs [`scratch`](Self::scratch).
        dbias: MaybeTensorMut<'a>,
    }

    /// At least [`scratch_bytes`](super::Normalization::scratch_bytes), whose contents do not matter.
    #[must_use]
    pub fn scratch(self, scratch: impl Into<ViewMut<'a, u8>>) -> Self {
        Self { scratch: Some(scratch.into()), ..self }
    }
}
