//! Weight norm that keeps its own norms.

use std::fmt;

use super::ops::check_epsilon;
use super::tensors::Roles;
use super::{Backward, Forward, Layer, PartialBackward, WeightNormPlan};
use crate::memory::Arena;
use crate::settings::NameIndex;
use crate::{Error, Float, Result, Stream, TensorMut, TensorRef, View, settings};

/// A model's weight-normed layers. It keeps their norms from the forward pass for the backward one.
///
/// Each pass takes every layer's tensors in order, and neither waits nor allocates, so it can be
/// captured in a [`Graph`](crate::Graph). See the [module's example](super).
pub struct WeightNorm {
    plan: WeightNormPlan,
    indices: NameIndex,
    norms: Arena,
    epsilon: f64,
    has_norms: bool,
}

impl WeightNorm {
    /// Starts building one on the stream's device.
    pub fn builder(stream: &Stream) -> WeightNormBuilder<'_> {
        WeightNormBuilder { stream, names: Vec::new(), layers: Vec::new(), epsilon: 0.0 }
    }

    /// Starts from existing weights. Given each layer's `(v, g)`, with the weight as `v`, sets
    /// `g = √(Σ v² + ε)`, so that the forward pass gives the weight back.
    pub fn init_gains<'t>(
        &mut self,
        stream: &Stream,
        layers: impl IntoIterator<Item = (impl Into<TensorRef<'t>>, impl Into<TensorMut<'t>>)>,
    ) -> Result<()> {
        self.plan.run(stream, false, self.epsilon, layers, |(v, g), _| {
            let (v, gain_out) = (Some(("v", v.into())), Some(("g", g.into().0)));
            Roles { v, dw: None, out: None, gain: None, norms: None, gain_out }
        })
    }

    /// Queues every layer's forward pass.
    pub fn forward<'t>(
        &mut self,
        stream: &Stream,
        layers: impl IntoIterator<Item = Forward<'t>>,
    ) -> Result<()> {
        self.plan.run(stream, false, self.epsilon, layers, |tensors, index| {
            tensors.roles(self.norms.tensor(index))
        })?;
        self.has_norms = true;
        Ok(())
    }

    /// Queues every layer's backward pass, with the norms of the last forward one.
    ///
    /// # Errors
    /// [`Error::BackwardBeforeForward`], besides those for bad tensors. A forward pass that was
    /// only captured in a graph avoids that error, so replay it before an eager backward pass.
    pub fn backward<'t>(
        &mut self,
        stream: &Stream,
        layers: impl IntoIterator<Item = Backward<'t>>,
    ) -> Result<()> {
        if !self.has_norms {
            return Err(Error::BackwardBeforeForward);
        }
        self.plan.run(stream, true, 0.0, layers, |tensors, index| {
            PartialBackward::from(tensors).roles(self.norms.tensor(index))
        })
    }

    /// A layer's norms from the last forward pass. `T` is its [`norm_dtype`](Layer::norm_dtype).
    pub fn norms<T: Float>(&self, layer: &str) -> Result<View<'_, T>> {
        let index = self.indices.position("layer", layer)?;
        if T::DTYPE != self.plan.layers()[index].norm_dtype() {
            let tensor = format!("the type asked for the norms of `{layer}`");
            return Err(Error::WrongType {
                tensor,
                found: T::DTYPE,
                expected: "the layer's `norm_dtype`",
            });
        }
        Ok(self.norms.view_as(index))
    }
}

impl fmt::Debug for WeightNorm {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("WeightNorm").field("layers", &self.plan.names()).finish_non_exhaustive()
    }
}

/// Gathers a [`WeightNorm`]'s layers and options.
#[derive(Debug)]
#[must_use = "a builder does nothing until it is built"]
pub struct WeightNormBuilder<'a> {
    stream: &'a Stream,
    names: Vec<String>,
    layers: Vec<Layer>,
    epsilon: f64,
}

impl WeightNormBuilder<'_> {
    /// Adds a layer. Each pass takes them in the order that they are added.
    pub fn layer(mut self, name: impl Into<String>, layer: Layer) -> Self {
        self.names.push(name.into());
        self.layers.push(layer);
        self
    }

    /// Adds `epsilon` under the root. Without it, as in PyTorch, a slice of zeros gives NaN.
    pub fn epsilon(self, epsilon: f64) -> Self {
        Self { epsilon, ..self }
    }

    /// Allocates the norms and scratch, and compiles the kernels. Waits for the stream.
    pub fn build(self) -> Result<WeightNorm> {
        settings::unique("layer", &self.names)?;
        let epsilon = check_epsilon(self.epsilon, &self.layers)?;
        // The plan goes first, because it refuses layers that are too large.
        let plan = WeightNormPlan::named(self.stream, "the weight norm", self.layers, self.names)?;
        let norms = plan.layers().iter().map(|layer| (layer.norm_dtype(), layer.slices()));
        let norms = Arena::zeroed_as(self.stream, "weight norm's norms", norms)?;
        Ok(WeightNorm {
            indices: NameIndex::of(plan.names()),
            plan,
            norms,
            epsilon,
            has_norms: false,
        })
    }
}
