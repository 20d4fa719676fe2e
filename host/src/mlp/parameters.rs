//! The parameters of an [`Mlp`](super::Mlp) and their gradients: the weights, and then the biases.

use std::marker::PhantomData;

use bytemuck::cast;

use super::{Linear, Network};
use crate::memory::Arena;
use crate::settings::NameIndex;
use crate::{DType, Float, Result, Stream, TensorMut, TensorRef, View, bf16, f16};

pub struct Parameters<T> {
    layers: usize,
    names: Vec<String>,
    indices: NameIndex,
    /// `[outputs, inputs]` or `[outputs]`.
    shapes: Vec<Vec<usize>>,
    values: Arena,
    grads: Arena,
    element: PhantomData<T>,
}

impl<T: Float> Parameters<T> {
    /// They have no names until they are [renamed](Self::rename).
    pub fn zeroed(stream: &Stream, network: &Network) -> Result<Self> {
        let layers = network.widths().array_windows();
        let weights = layers.clone().map(|&[inputs, outputs]| vec![outputs, inputs]);
        let biases = layers.filter(|_| network.has_bias()).map(|&[_, outputs]| vec![outputs]);
        let shapes: Vec<_> = weights.chain(biases).collect();
        let tensors = || shapes.iter().map(|shape| (T::DTYPE, shape.iter().product()));
        Ok(Self {
            layers: network.layers(),
            names: Vec::new(),
            indices: NameIndex::default(),
            values: Arena::zeroed_as(stream, "an MLP's parameters", tensors())?,
            grads: Arena::zeroed_as(stream, "an MLP's gradients", tensors())?,
            shapes,
            element: PhantomData,
        })
    }

    /// Names them after their layers.
    pub fn rename(&mut self, layers: &[String]) {
        let name = |index: usize| {
            let role = if index < self.layers { "weight" } else { "bias" };
            match layers[index % self.layers].as_str() {
                "" => role.to_owned(),
                layer => format!("{layer}.{role}"),
            }
        };
        self.names = (0..self.shapes.len()).map(name).collect();
        self.indices = NameIndex::of(&self.names);
    }

    pub fn names(&self) -> &[String] {
        &self.names
    }

    pub fn shapes(&self) -> &[Vec<usize>] {
        &self.shapes
    }

    pub fn position(&self, name: &str) -> Result<usize> {
        self.indices.position("parameter", name)
    }

    pub fn value(&self, index: usize) -> View<'_, T> {
        self.values.view_as(index)
    }

    pub fn grad(&self, index: usize) -> View<'_, T> {
        self.grads.view_as(index)
    }

    pub fn values(&self) -> impl ExactSizeIterator<Item = View<'_, T>> {
        (0..self.shapes.len()).map(|index| self.value(index))
    }

    pub fn grads(&self) -> impl ExactSizeIterator<Item = View<'_, T>> {
        (0..self.shapes.len()).map(|index| self.grad(index))
    }

    /// What a forward pass takes.
    pub fn layers(&self) -> impl Iterator<Item = Linear<TensorRef<'_>>> {
        self.by_layer(|index| self.values.tensor(index))
    }

    /// What a backward pass takes.
    pub fn weights_and_grads(
        &mut self,
    ) -> impl Iterator<Item = (TensorRef<'_>, Linear<TensorMut<'_>>)> {
        let grads = self.by_layer(|index| TensorMut(self.grads.tensor(index)));
        self.layers().map(|layer| layer.weight).zip(grads)
    }

    fn by_layer<U>(&self, tensor: impl Fn(usize) -> U) -> impl Iterator<Item = Linear<U>> {
        let (layers, has_bias) = (self.layers, self.shapes.len() > self.layers);
        (0..layers).map(move |layer| Linear {
            weight: tensor(layer),
            bias: has_bias.then(|| tensor(layers + layer)),
        })
    }
}

/// Half precision is rounded by way of `f32`: `half`'s direct conversion differs between processors.
pub fn round<T: Float>(value: f64) -> T {
    match T::DTYPE {
        DType::F16 => cast(f16::from_f32(value as f32)),
        DType::Bf16 => cast(bf16::from_f32(value as f32)),
        DType::F32 => cast(value as f32),
        _ => cast(value),
    }
}
