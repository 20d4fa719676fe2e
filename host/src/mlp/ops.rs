//! An MLP's passes, on the caller's buffers.

use super::bind::Binder;
use super::network::Network;
use super::tensors::{Backward, Forward, Linear};
use crate::{Result, Stream, TensorMut, TensorRef};

/// The forward pass of a [`Network`].
#[derive(Clone, Copy, Debug)]
#[must_use = "an operation does nothing until it is run"]
pub struct MlpForward<'a> {
    network: &'a Network,
    batch: usize,
}

impl<'a> MlpForward<'a> {
    /// For `batch` rows, which may be 0.
    pub fn new(network: &'a Network, batch: usize) -> Self {
        Self { network, batch }
    }

    /// Queues the operation, given each layer's parameters from the first to the last.
    pub fn run<'t>(
        self,
        stream: &Stream,
        tensors: Forward<'t>,
        layers: impl IntoIterator<Item = Linear<TensorRef<'t>>>,
    ) -> Result<()> {
        let Self { network, batch } = self;
        Binder::with_spare(network, |binder| {
            binder.forward(stream, network, batch, tensors, layers)
        })
    }
}

/// The backward pass of a [`Network`].
#[derive(Debug)]
#[must_use = "an operation does nothing until it is run"]
pub struct MlpBackward<'a> {
    network: &'a Network,
    batch: usize,
    dx: Option<TensorMut<'a>>,
}

impl<'a> MlpBackward<'a> {
    /// For the network and batch of the forward pass. A batch of 0 gives zero gradients.
    pub fn new(network: &'a Network, batch: usize) -> Self {
        Self { network, batch, dx: None }
    }

    /// Also writes the input's gradient to `dx`.
    pub fn input_grad(self, dx: impl Into<TensorMut<'a>>) -> Self {
        Self { dx: Some(dx.into()), ..self }
    }

    /// Queues the operation, given each layer's weight and the tensors that receive its gradients,
    /// from the first layer to the last.
    pub fn run<'t>(
        self,
        stream: &Stream,
        tensors: Backward<'t>,
        layers: impl IntoIterator<Item = (impl Into<TensorRef<'t>>, Linear<TensorMut<'t>>)>,
    ) -> Result<()> {
        let Self { network, batch, dx } = self;
        let layers = layers.into_iter().map(|(weight, grads)| (weight.into(), grads));
        Binder::with_spare(network, |binder| {
            binder.backward(stream, network, batch, (tensors, dx), layers)
        })
    }
}
