//! The tensors of the fused output layer's passes.

use crate::memory::optional_tensors;
use crate::ops::Scalar;
use crate::{MaybeTensorMut, TensorMut, TensorRef, View, ViewMut};

/// The tensors of a [`LinearCrossEntropy`](super::LinearCrossEntropy)'s forward pass. The input, the
/// weight and their gradients have one type.
#[derive(Debug)]
#[non_exhaustive]
pub struct LinearCrossEntropyForward<'a> {
    pub(super) x: TensorRef<'a>,
    pub(super) weight: TensorRef<'a>,
    pub(super) labels: View<'a, i32>,
    pub(super) loss: ViewMut<'a, f32>,
    pub(super) scratch: ViewMut<'a, u8>,
    pub(super) dx: Option<TensorMut<'a>>,
    pub(super) dweight: Option<TensorMut<'a>>,
    pub(super) row_losses: Option<ViewMut<'a, f32>>,
    pub(super) loss_scale: Scalar<'a>,
}

impl<'a> LinearCrossEntropyForward<'a> {
    /// `x` has a row for each of `labels`, `weight` has a row for each class, `loss` is one element,
    /// and `scratch` has at least [`scratch_bytes`](super::LinearCrossEntropy::scratch_bytes).
    pub fn new(
        x: impl Into<TensorRef<'a>>,
        weight: impl Into<TensorRef<'a>>,
        labels: impl Into<View<'a, i32>>,
        loss: impl Into<ViewMut<'a, f32>>,
        scratch: impl Into<ViewMut<'a, u8>>,
    ) -> Self {
        Self {
            x: x.into(),
            weight: weight.into(),
            labels: labels.into(),
            loss: loss.into(),
            scratch: scratch.into(),
            dx: None,
            dweight: None,
            row_losses: None,
            loss_scale: Scalar::Host(1.0),
        }
    }

    optional_tensors! {
        /// Receives the gradient of `x`.
        dx: MaybeTensorMut<'a>,
        /// Receives the gradient of the weight.
        dweight: MaybeTensorMut<'a>,
    }

    /// Receives each row's own loss.
    #[must_use]
    pub fn row_losses(self, row_losses: impl Into<ViewMut<'a, f32>>) -> Self {
        Self { row_losses: Some(row_losses.into()), ..self }
    }

    /// Multiplies the gradients before anything is rounded, and leaves the losses unscaled. Pass
    /// [`Optimizer::loss_scale`](crate::Optimizer::loss_scale), or a positive number.
    #[must_use]
    pub fn loss_scale(self, scale: impl Into<Scalar<'a>>) -> Self {
        Self { loss_scale: scale.into(), ..self }
    }
}

/// The tensors of a [`LinearCrossEntropy`](super::LinearCrossEntropy)'s backward pass.
#[derive(Debug)]
#[non_exhaustive]
pub struct LinearCrossEntropyBackward<'a> {
    pub(super) dloss: Scalar<'a>,
    pub(super) dx: Option<TensorMut<'a>>,
    pub(super) dweight: Option<TensorMut<'a>>,
}

impl<'a> LinearCrossEntropyBackward<'a> {
    /// `dloss` is the gradient that arrives at the loss: a finite number, or one `f32` on the device.
    pub fn new(dloss: impl Into<Scalar<'a>>) -> Self {
        Self { dloss: dloss.into(), dx: None, dweight: None }
    }

    optional_tensors! {
        /// The `dx` that the forward pass wrote.
        dx: MaybeTensorMut<'a>,
        /// The `dweight` that the forward pass wrote.
        dweight: MaybeTensorMut<'a>,
    }
}
