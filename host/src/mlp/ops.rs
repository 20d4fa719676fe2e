//! An MLP's passes, on the caller's buffers.

use super::Network;
use super::bind::Binder;
use crate::{Result, Stream, TensorMut, TensorRef};

/// One layer's weight and bias, or their gradients.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Linear<Tensor> {
    /// Outputs × inputs.
    pub weight: Tensor,
    /// One for each output, if the network has biases.
    pub bias: Option<Tensor>,
}

impl<Tensor> Linear<Tensor> {
    /// A layer with no bias.
    pub fn new(weight: impl Into<Tensor>) -> Self {
        Self { weight: weight.into(), bias: None }
    }

    /// Adds the bias.
    #[must_use]
    pub fn bias(self, bias: impl Into<Tensor>) -> Self {
        Self { bias: Some(bias.into()), ..self }
    }
}

/// A batch's tensors, going forward.
#[derive(Debug)]
pub struct Forward<'a> {
    /// The input: batch × the first width.
    pub x: TensorRef<'a>,
    /// Receives the output: batch × the last width.
    pub y: TensorMut<'a>,
    /// Receives the hidden activations and scratch, in a private layout: at least
    /// [`Network::reserved_len`].
    pub reserved: TensorMut<'a>,
}

/// A batch's tensors, going backward. `x`, `y` and `reserved` are as the forward pass left them.
#[derive(Debug)]
pub struct Backward<'a> {
    /// The input.
    pub x: TensorRef<'a>,
    /// The output.
    pub y: TensorRef<'a>,
    /// The hidden activations.
    pub reserved: TensorRef<'a>,
    /// The output's gradient.
    pub dy: TensorRef<'a>,
    /// Scratch, whose contents do not matter: at least [`Network::workspace_len`].
    pub workspace: TensorMut<'a>,
}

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
