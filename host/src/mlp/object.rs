//! An MLP that owns its parameters, activations and gradients.

use std::fmt;
use std::path::Path;

use fusedstep_kernels::rules::activation::Activation;

use super::bind::Binder;
use super::file::OtherTensors;
use super::parameters::Parameters;
use super::{Backward, Forward, Inference, Network, file, init, passes};
use crate::memory::Arena;
use crate::{Error, Float, Result, Stream, TensorMut, TensorRef, Update, View, ViewMut, settings};

/// A [`Network`] with all the memory that training it needs. See the [module's example](super).
///
/// Neither pass of training waits or allocates, so both can be captured in a [`Graph`](crate::Graph).
///
/// Its parameters are named `LAYER.weight` and `LAYER.bias`. Every list of them, or of their
/// gradients, has the weights from the first layer to the last, and then the biases.
pub struct Mlp<T: Float> {
    network: Network,
    max_batch: usize,
    params: Parameters<T>,
    /// [`OUTPUT`], [`RESERVED`] and [`WORKSPACE`], for the greatest batch.
    space: Arena,
    /// The batch of the last forward pass, and the address of its `x`.
    last_forward: Option<(usize, u64)>,
    binder: Binder,
}

const OUTPUT: usize = 0;
const RESERVED: usize = 1;
const WORKSPACE: usize = 2;

impl<T: Float> Mlp<T> {
    /// Allocates for batches of up to `max_batch` rows, draws the parameters and compiles the
    /// kernels. Waits for `stream`.
    ///
    /// As in Apex, they are normal about 0, with a variance of `2 / (outputs + inputs)` for weights
    /// and `1 / outputs` for biases. A seed gives the same numbers, rounded to `T`, on every
    /// machine and in every release.
    ///
    /// # Errors
    /// [`Error::WrongType`] unless the network's type is `T`, [`Error::TooLarge`] and
    /// [`Error::OutOfMemory`].
    pub fn new(stream: &Stream, network: Network, max_batch: usize, seed: u64) -> Result<Self> {
        if network.dtype() != T::DTYPE {
            let (tensor, expected) = ("the network's type".into(), T::DTYPE.name());
            return Err(Error::WrongType { tensor, found: network.dtype(), expected });
        }
        let (reserved, workspace) =
            (network.reserved_len(max_batch)?, network.workspace_len(max_batch)?);
        let lengths = [max_batch * network.widths()[network.layers()], reserved, workspace];
        let space = lengths.into_iter().map(|len| (T::DTYPE, len));
        let space = Arena::zeroed_as(stream, "an MLP's activations", space)?;

        passes::load_kernels(stream.device(), &network)?;
        let mut params = Parameters::zeroed(stream, &network)?;
        init::draw(stream, &mut params, seed)?;
        let (binder, names) = (Binder::new(&network), sequential_names(&network));
        Self { network, max_batch, params, space, last_forward: None, binder }
            .with_layer_names(names)
    }

    /// Names the layers, for files, optimizers and errors.
    ///
    /// By default each has its position in a `torch.nn.Sequential` of the layers and activations:
    /// `0`, `2`, `4` and so on. An empty name gives plain `weight` and `bias`, as a lone `Linear` has.
    ///
    /// # Errors
    /// [`Error::InvalidSetting`] unless there is a name for each layer, and [`Error::DuplicateName`].
    pub fn with_layer_names(
        mut self,
        names: impl IntoIterator<Item = impl Into<String>>,
    ) -> Result<Self> {
        let layers = self.network.layers();
        let names: Vec<String> = names.into_iter().take(layers + 1).map(Into::into).collect();
        settings::require("names", &names, names.len() == layers, "one name for each layer")?;
        settings::unique("layer", &names)?;
        self.params.rename(&names);
        self.binder.names = names;
        Ok(self)
    }

    /// What it computes.
    pub fn network(&self) -> &Network {
        &self.network
    }

    /// The most rows that it takes at once.
    pub fn max_batch(&self) -> usize {
        self.max_batch
    }

    /// Queues the forward pass on the rows of `x`, and returns its [`output`](Self::output).
    ///
    /// # Errors
    /// [`Error::LengthMismatch`] unless `x` is whole rows, and [`Error::TooLarge`] if they are more
    /// than [`max_batch`](Self::max_batch), besides those for a bad tensor.
    pub fn forward<'t>(
        &mut self,
        stream: &Stream,
        x: impl Into<TensorRef<'t>>,
    ) -> Result<View<'_, T>> {
        let x = x.into();
        let batch = self.rows_of(x)?;
        if batch > self.max_batch {
            return Err(Error::TooLarge { what: "the batch", limit: self.max_batch as u64 });
        }
        let Self { network, params, space, binder, .. } = self;
        let tensors = Forward {
            x,
            y: TensorMut(output_of::<T>(space, network, batch)?.into()),
            reserved: TensorMut(space.tensor(RESERVED)),
        };
        binder.forward(stream, network, batch, tensors, params.layers())?;
        self.last_forward = Some((batch, x.region.address));
        Ok(self.output())
    }

    /// Queues [`MlpInference`](super::MlpInference) with these parameters, on any number of rows. It uses
    /// none of the memory for training, so it may come between `forward` and `backward`. Like a stateless
    /// call, it may wait for a kernel to compile the first time.
    ///
    /// # Errors
    /// [`Error::LengthMismatch`] unless `x` is whole rows, besides those for a bad tensor.
    pub fn infer(&mut self, stream: &Stream, tensors: Inference<'_>) -> Result<()> {
        let batch = self.rows_of(tensors.x)?;
        self.binder.infer(stream, &self.network, batch, tensors, self.params.layers())
    }

    /// The output of the last call of [`forward`](Self::forward), and empty before the first.
    ///
    /// A graph's replay rewrites the elements, but cannot change how many this gives.
    pub fn output(&self) -> View<'_, T> {
        output_of(&self.space, &self.network, self.last_forward.map_or(0, |(batch, _)| batch))
            .expect("a forward pass has at most `max_batch` rows")
    }

    /// Queues the backward pass, which overwrites the gradients. `x` is that of the last forward
    /// pass, and `dy` is the gradient of its output. Between the two passes, do not change `x` or
    /// the parameters, or replay a graph that has another forward pass.
    ///
    /// # Errors
    /// [`Error::BackwardBeforeForward`], and [`Error::LengthMismatch`] or [`Error::InputChanged`] for
    /// another `x`, besides those for bad tensors. A captured forward pass counts, so replay it
    /// before an eager backward one.
    pub fn backward<'t>(
        &mut self,
        stream: &Stream,
        x: impl Into<TensorRef<'t>>,
        dy: impl Into<TensorRef<'t>>,
    ) -> Result<()> {
        self.run_backward(stream, x.into(), dy.into(), None)
    }

    /// Like [`backward`](Self::backward), and also writes the gradient of `x` to `dx`.
    pub fn backward_with_input_grad<'t>(
        &mut self,
        stream: &Stream,
        x: impl Into<TensorRef<'t>>,
        dy: impl Into<TensorRef<'t>>,
        dx: impl Into<TensorMut<'t>>,
    ) -> Result<()> {
        self.run_backward(stream, x.into(), dy.into(), Some(dx.into()))
    }

    fn run_backward(
        &mut self,
        stream: &Stream,
        x: TensorRef<'_>,
        dy: TensorRef<'_>,
        dx: Option<TensorMut<'_>>,
    ) -> Result<()> {
        let (batch, address) = self.last_forward.ok_or(Error::BackwardBeforeForward)?;
        let Self { network, params, space, binder, .. } = self;
        let expected = batch * network.widths()[0];
        if x.len() != expected {
            let tensor = format!("after a forward pass on a batch of {batch}, `x`");
            return Err(Error::LengthMismatch { tensor, found: x.len(), expected });
        }
        if batch != 0 && x.region.address != address {
            return Err(Error::InputChanged);
        }
        let tensors = Backward {
            x,
            y: output_of::<T>(space, network, batch)?.into(),
            reserved: space.tensor(RESERVED),
            dy,
            workspace: TensorMut(space.tensor(WORKSPACE)),
        };
        binder.backward(stream, network, batch, (tensors, dx), params.weights_and_grads())
    }

    fn rows_of(&self, x: TensorRef<'_>) -> Result<usize> {
        let (found, width) = (x.len(), self.network.widths()[0]);
        if !found.is_multiple_of(width) {
            let (tensor, expected) = (format!("`x`, in rows of {width},"), found / width * width);
            return Err(Error::LengthMismatch { tensor, found, expected: expected.max(width) });
        }
        Ok(found / width)
    }

    /// Every parameter with its name, for [`OptimizerBuilder::group`](crate::OptimizerBuilder::group).
    pub fn params(&self) -> impl ExactSizeIterator<Item = (&str, View<'_, T>)> {
        self.params.names().iter().map(String::as_str).zip(self.params.values())
    }

    /// The weights among [`params`](Self::params). To give the biases other settings, add a group
    /// of these and then one of [`biases`](Self::biases): [`updates`](Self::updates) has that order.
    pub fn weights(&self) -> impl ExactSizeIterator<Item = (&str, View<'_, T>)> {
        self.params().take(self.network.layers())
    }

    /// The biases among [`params`](Self::params), if there are any.
    pub fn biases(&self) -> impl ExactSizeIterator<Item = (&str, View<'_, T>)> {
        self.params().skip(self.network.layers())
    }

    /// Every parameter with its gradient, for [`Optimizer::step`](crate::Optimizer::step).
    pub fn updates(&mut self) -> impl ExactSizeIterator<Item = Update<'_>> {
        let pairs = self.params.values().zip(self.params.grads());
        pairs.map(|(param, grad)| Update::new(ViewMut::new(param), grad))
    }

    /// Every parameter, for writing. An optimizer with master weights then needs
    /// [`refresh_params`](crate::Optimizer::refresh_params), unless it did the writing.
    pub fn params_mut(&mut self) -> impl ExactSizeIterator<Item = ViewMut<'_, T>> {
        self.params.values().map(ViewMut::new)
    }

    /// Every gradient from the last backward pass, and zeros before the first.
    pub fn grads(&self) -> impl ExactSizeIterator<Item = View<'_, T>> {
        self.params.grads()
    }

    /// Every gradient, for writing.
    pub fn grads_mut(&mut self) -> impl ExactSizeIterator<Item = ViewMut<'_, T>> {
        self.params.grads().map(ViewMut::new)
    }

    /// The parameter of this name. A weight is outputs × inputs.
    pub fn param(&self, name: &str) -> Result<View<'_, T>> {
        Ok(self.params.value(self.params.position(name)?))
    }

    /// The parameter of this name, for writing. See [`params_mut`](Self::params_mut).
    pub fn param_mut(&mut self, name: &str) -> Result<ViewMut<'_, T>> {
        self.param(name).map(ViewMut::new)
    }

    /// The gradient of the parameter of this name.
    pub fn grad(&self, name: &str) -> Result<View<'_, T>> {
        Ok(self.params.grad(self.params.position(name)?))
    }

    /// Saves the parameters as a safetensors file, in `torch.nn.Linear`'s layout. Waits for `stream`.
    ///
    /// The file is replaced atomically: after a crash or a full disk, the old one is whole. The
    /// values pass through a few megabytes of host memory.
    pub fn save(&self, stream: &Stream, path: impl AsRef<Path>) -> Result<()> {
        file::save(stream, path.as_ref(), &self.params)
    }

    /// Loads the parameters from a safetensors file that has exactly their names and shapes, in any
    /// floating-point types. Waits for `stream`. Graphs that were captured before stay valid.
    ///
    /// An optimizer that already exists would overwrite half-precision parameters from its master
    /// weights. So [`load`](crate::Optimizer::load) it too, or call its
    /// [`refresh_params`](crate::Optimizer::refresh_params).
    ///
    /// # Errors
    /// [`Error::Checkpoint`] for a truncated, foreign or mismatched file, or a value too large for
    /// `T`. All of it is checked first, so the parameters are then unchanged.
    pub fn load(&mut self, stream: &Stream, path: impl AsRef<Path>) -> Result<()> {
        file::load(stream, path.as_ref(), &mut self.params, OtherTensors::Refuse)
    }

    /// Like [`load`](Self::load), for the file of a larger model. It reads only the layers that
    /// [`with_layer_names`](Self::with_layer_names) named, and ignores the other tensors.
    ///
    /// # Errors
    /// As for `load`. A bias of one of those layers is still refused if the network has no biases.
    pub fn load_from_model(&mut self, stream: &Stream, path: impl AsRef<Path>) -> Result<()> {
        file::load(stream, path.as_ref(), &mut self.params, OtherTensors::Ignore)
    }
}

fn output_of<'a, T: Float>(
    space: &'a Arena,
    network: &Network,
    batch: usize,
) -> Result<View<'a, T>> {
    space.view_as(OUTPUT).slice(..batch * network.widths()[network.layers()])
}

/// Each layer's position among the layers and their activations.
fn sequential_names(network: &Network) -> Vec<String> {
    let modules_per_layer = if network.activation_of(0) == Activation::None { 1 } else { 2 };
    (0..network.layers()).map(|layer| (modules_per_layer * layer).to_string()).collect()
}

impl<T: Float> fmt::Debug for Mlp<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Mlp")
            .field("network", &self.network)
            .field("layers", &self.binder.names)
            .field("max_batch", &self.max_batch)
            .finish_non_exhaustive()
    }
}
