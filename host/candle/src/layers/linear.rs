//! The linear layer.

use std::iter::once;

use candle_core::{DType, Module, Result, Tensor};
use candle_nn::VarBuilder;
use fusedstep::layers::{Dense, DenseBackward, DenseForward};

use super::arguments::Arguments;
use super::autograd::{attach, gradient_for};
use super::kernels::{bridge_to, lend, scratch};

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

    /// From candle's operations: a matrix in `f32`, with a row for each of those of `x`.
    pub(super) fn composed(&self, x: &Tensor) -> Result<Tensor> {
        let inputs = self.weight.dim(1)?;
        let x = x.reshape((x.elem_count() / inputs, inputs))?.to_dtype(DType::F32)?;
        let y = x.matmul(&self.weight.to_dtype(DType::F32)?.t()?)?;
        let Some(bias) = &self.bias else { return Ok(y) };
        y.broadcast_add(&bias.to_dtype(DType::F32)?)
    }
}

impl Module for Linear {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let (arguments, x) = Arguments::new("linear", "x", x)?;
        let (leading, inputs) = arguments.rows("x", &x)?;
        let checked = self.checked(&arguments, "", inputs)?;
        let (rows, outputs) = (leading.iter().product(), checked.weight.dim(0)?);
        let shape = [leading, &[outputs]].concat();
        let Some(bridge) = bridge_to(x.device())? else {
            return checked.composed(&x)?.to_dtype(x.dtype())?.reshape(shape);
        };

        let (Self { weight, bias }, layer) = (checked, Dense::new(inputs, outputs));
        let scratch_bytes = layer.scratch_bytes(rows).map_err(crate::Error::from)?;
        let (y, space) = (bridge.output(shape, x.dtype())?, scratch(&bridge, scratch_bytes)?);
        lend!(bridge, [y, space], [x, weight, bias], {
            let tensors =
                DenseForward::new(x.tensor()?, weight.tensor()?, y.tensor()?, space.view()?);
            layer.forward(bridge.stream(), tensors.bias(bias.optional()?))
        })?;
        let inputs = vec![Some(x.clone()), Some(weight.clone()), bias.clone()];
        Ok(attach(inputs, y, move |bridge, _, dy| {
            let (dx, dweight) = (gradient_for(bridge, &x)?, gradient_for(bridge, &weight)?);
            let (dbias, space) = (gradient_for(bridge, &bias)?, scratch(bridge, scratch_bytes)?);
            lend!(bridge, [dx, dweight, dbias, space], [x, weight, dy], {
                let tensors =
                    DenseBackward::new(x.tensor()?, weight.tensor()?, dy.tensor()?, space.view()?);
                let tensors = tensors.dx(dx.optional()?).dweight(dweight.optional()?);
                layer.backward(bridge.stream(), tensors.dbias(dbias.optional()?))
            })?;
            Ok(vec![dx, dweight, dbias])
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

/// `x·weightᵀ + bias`, where `bias` may be `None`. See [`Linear`].
pub fn apply<'a>(
    x: &Tensor,
    weight: &Tensor,
    bias: impl Into<Option<&'a Tensor>>,
) -> Result<Tensor> {
    Linear::new(weight.clone(), bias.into().cloned()).forward(x)
}
