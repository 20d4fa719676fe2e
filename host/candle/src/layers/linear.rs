//! The linear layer.

use std::iter::once;

use candle_core::{DType, Module, Result, Tensor};
use candle_nn::VarBuilder;
use fusedstep::layers::{Dense, DenseBackward, DenseForward};

use super::arguments::Arguments;
use super::autograd::{attach, gradient_for, is_tracked};
use super::kernels::{bridge_to, lend, output_if, scratch};
use crate::bridge::Bridge;

/// In place of [`candle_nn::Linear`]: `x·weightᵀ + bias`, as one operation for any number of axes.
#[derive(Clone, Debug)]
pub struct Linear {
    weight: Tensor,
    bias: Option<Tensor>,
}

impl Linear {
    /// `weight` is outputs × inputs, and `bias` has an element for each output.
    pub fn new(weight: Tensor, bias: Option<Tensor>) -> Self {
        Self { weight, bias }
    }

    /// The weight.
    pub fn weight(&self) -> &Tensor {
        &self.weight
    }

    /// The bias, if there is one.
    pub fn bias(&self) -> Option<&Tensor> {
        self.bias.as_ref()
    }

    pub(super) fn parameters(&self) -> impl Iterator<Item = &Tensor> {
        once(&self.weight).chain(&self.bias)
    }

    /// The layer with contiguous tensors, if it takes rows of `inputs`. Errors put `prefix` before a
    /// tensor's name.
    pub(super) fn checked(
        &self,
        arguments: &Arguments,
        prefix: &str,
        inputs: usize,
    ) -> Result<Self> {
        let name = format!("{prefix}weight");
        let [outputs, _] = arguments.matrix(&name, &self.weight)?;
        let weight = arguments.alike(&name, &self.weight, &[outputs, inputs])?;
        let bias =
            self.bias().map(|bias| arguments.alike(&format!("{prefix}bias"), bias, &[outputs]));
        Ok(Self { weight, bias: bias.transpose()? })
    }

    /// Like [`Self::checked`], for the layer `name` of a larger module, whose weight has this shape.
    pub(super) fn checked_as(
        &self,
        arguments: &Arguments,
        name: &str,
        shape: [usize; 2],
    ) -> Result<Self> {
        arguments.require_alike(&format!("{name}.weight"), &self.weight, &shape)?;
        self.checked(arguments, &format!("{name}."), shape[1])
    }

    /// From candle's operations: a matrix in `f32`, with a row for each of those of `x`.
    pub(super) fn composed(&self, x: &Tensor) -> Result<Tensor> {
        let inputs = self.weight.dim(1)?;
        let x = x.reshape((x.elem_count() / inputs, inputs))?.to_dtype(DType::F32)?;
        let y = x.matmul(&self.weight.to_dtype(DType::F32)?.t()?)?;
        let Some(bias) = &self.bias else { return Ok(y) };
        y.broadcast_add(&bias.to_dtype(DType::F32)?)
    }

    /// Queues `x·weightᵀ + bias + residual`. The layer and the tensors have been checked.
    pub(super) fn launch_forward(
        &self,
        bridge: &Bridge,
        x: &Tensor,
        residual: Option<Tensor>,
    ) -> crate::Result<Tensor> {
        let (Self { weight, bias }, (layer, space)) = (self, self.layer_for(bridge, x)?);
        let y = bridge.output(self.output_shape(x), x.dtype())?;
        lend!(bridge, [y, space], [x, weight, bias, residual], {
            let tensors =
                DenseForward::new(x.tensor()?, weight.tensor()?, y.tensor()?, space.view()?);
            let tensors = tensors.bias(bias.optional()?).residual(residual.optional()?);
            layer.forward(bridge.stream(), tensors)
        })?;
        Ok(y)
    }

    /// Returns `dx` plus any `other_dx`, and the gradients of the weight and the bias.
    pub(super) fn launch_backward(
        &self,
        bridge: &Bridge,
        x: &Tensor,
        dy: Tensor,
        needs_dx: bool,
        other_dx: Option<Tensor>,
    ) -> crate::Result<[Option<Tensor>; 3]> {
        let (Self { weight, bias }, (layer, space)) = (self, self.layer_for(bridge, x)?);
        let dx = output_if(needs_dx, bridge, x)?;
        let (dweight, dbias) = (gradient_for(bridge, weight)?, gradient_for(bridge, bias)?);
        lend!(bridge, [dx, dweight, dbias, space], [x, weight, dy, other_dx], {
            let tensors =
                DenseBackward::new(x.tensor()?, weight.tensor()?, dy.tensor()?, space.view()?)
                    .other_dx(other_dx.optional()?)
                    .dx(dx.optional()?)
                    .dweight(dweight.optional()?)
                    .dbias(dbias.optional()?);
            layer.backward(bridge.stream(), tensors)
        })?;
        Ok([dx, dweight, dbias])
    }

    /// The core's layer, and its scratch for the rows of `x`.
    fn layer_for(&self, bridge: &Bridge, x: &Tensor) -> crate::Result<(Dense, Tensor)> {
        let (outputs, inputs) = self.weight.dims2()?;
        let layer = Dense::new(inputs, outputs);
        Ok((layer, scratch(bridge, layer.scratch_bytes(x.elem_count() / inputs)?)?))
    }

    fn output_shape(&self, x: &Tensor) -> Vec<usize> {
        [&x.dims()[..x.rank() - 1], &self.weight.dims()[..1]].concat()
    }
}

impl Module for Linear {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let (arguments, x) = Arguments::new("linear", "x", x)?;
        let (_, inputs) = arguments.rows("x", &x)?;
        let checked = self.checked(&arguments, "", inputs)?;
        let Some(bridge) = bridge_to(x.device())? else {
            return checked.composed(&x)?.to_dtype(x.dtype())?.reshape(checked.output_shape(&x));
        };

        let y = checked.launch_forward(&bridge, &x, None)?;
        let inputs = vec![Some(x.clone()), Some(checked.weight.clone()), checked.bias.clone()];
        Ok(attach(inputs, y, move |bridge, _, dy| {
            Ok(checked.launch_backward(bridge, &x, dy, is_tracked(&x), None)?.into())
        })?)
    }
}

/// Loads or makes `weight` and `bias`, as [`candle_nn::linear()`] does.
pub fn linear(inputs: usize, outputs: usize, vb: VarBuilder) -> Result<Linear> {
    linear_b(inputs, outputs, true, vb)
}

/// Like [`linear()`], with only `weight`.
pub fn linear_no_bias(inputs: usize, outputs: usize, vb: VarBuilder) -> Result<Linear> {
    linear_b(inputs, outputs, false, vb)
}

/// Like [`linear()`], with a bias if `bias` is true.
pub fn linear_b(inputs: usize, outputs: usize, bias: bool, vb: VarBuilder) -> Result<Linear> {
    let theirs = candle_nn::linear_b(inputs, outputs, bias, vb)?;
    Ok(Linear::new(theirs.weight().clone(), theirs.bias().cloned()))
}

/// Like [`linear()`], with a bias if `vb` already holds one.
pub fn with_any_bias(inputs: usize, outputs: usize, vb: VarBuilder) -> Result<Linear> {
    linear_b(inputs, outputs, vb.contains_tensor("bias"), vb)
}

/// `x·weightᵀ + bias`, where `bias` may be `None`. See [`Linear`].
pub fn apply<'a>(
    x: &Tensor,
    weight: &Tensor,
    bias: impl Into<Option<&'a Tensor>>,
) -> Result<Tensor> {
    Linear::new(weight.clone(), bias.into().cloned()).forward(x)
}
