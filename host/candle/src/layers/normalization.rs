//! Layer norm and RMS norm, as functions of their parameters.

use candle_core::{D, DType, Tensor};
use fusedstep::layers::{Normalization, NormalizationBackward, NormalizationForward};

use super::arguments::{Arguments, require, require_positive};
use super::autograd::{Gradients, attach, attach_pair, gradient_for, is_tracked};
use super::kernels::{bridge_to, lend, output_if, scratch};
use crate::Result;
use crate::bridge::Bridge;

/// Either norm of the last axis.
#[derive(Clone, Debug)]
pub struct Norm {
    /// Layer norm does, and RMS norm does not.
    pub removes_mean: bool,
    pub weight: Option<Tensor>,
    pub bias: Option<Tensor>,
    pub eps: f64,
    /// Added to the weight.
    pub offset: f64,
}

impl Norm {
    pub fn new(
        removes_mean: bool,
        weight: Option<&Tensor>,
        bias: Option<&Tensor>,
        eps: f64,
    ) -> Self {
        Self { removes_mean, weight: weight.cloned(), bias: bias.cloned(), eps, offset: 0.0 }
    }

    pub fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let (norm, _, x) = self.checked(x)?;
        let Some(bridge) = bridge_to(x.device())? else { return norm.composed(&x) };
        let (y, statistics) = norm.launch_forward(&bridge, x.clone(), None)?;
        let inputs = vec![Some(x.clone()), norm.weight.clone(), norm.bias.clone()];
        attach(inputs, y, move |bridge, _, dy| {
            let dx = gradient_for(bridge, &x)?;
            norm.launch_backward(bridge, [x.clone(), statistics.clone(), dy], None, dx)
        })
    }

    /// The norm of `x + residual`, and that sum.
    pub fn forward_with_residual(&self, x: &Tensor, residual: &Tensor) -> Result<(Tensor, Tensor)> {
        let (norm, arguments, x) = self.checked(x)?;
        let residual = arguments.alike("residual", residual, x.dims())?;
        let Some(bridge) = bridge_to(x.device())? else {
            let sum = (x + residual)?;
            return Ok((norm.composed(&sum)?, sum));
        };
        let sum = bridge.output(x.shape(), x.dtype())?;
        let added = Some((residual.clone(), sum.clone()));
        let (y, statistics) = norm.launch_forward(&bridge, x.clone(), added)?;

        let needs_dx = is_tracked(&x) || is_tracked(&residual);
        let inputs = vec![Some(x), norm.weight.clone(), norm.bias.clone(), Some(residual)];
        let [y, sum] = attach_pair(inputs, [y, sum], move |bridge, [_, sum], [dy, dsum]| {
            let dy = dy.map_or_else(|| sum.zeros_like(), Ok)?;
            let dx = output_if(needs_dx, bridge, &sum)?;
            let mut gradients =
                norm.launch_backward(bridge, [sum, statistics.clone(), dy], dsum, dx)?;
            gradients.push(gradients[0].clone());
            Ok(gradients)
        })?;
        Ok((y, sum))
    }

    /// This norm and `x`, with every tensor contiguous.
    pub fn checked(&self, x: &Tensor) -> Result<(Self, Arguments, Tensor)> {
        if self.eps != 0.0 {
            require_positive("eps", self.eps)?;
        }
        require("weight_offset", self.offset, (self.offset as f32).is_finite(), "a finite number")?;
        let layer = if self.removes_mean { "layer_norm" } else { "rms_norm" };
        let (arguments, x) = Arguments::new(layer, "x", x)?;
        let (_, width) = arguments.rows("x", &x)?;
        let parameter = |name, tensor: &Option<Tensor>| {
            tensor.as_ref().map(|tensor| arguments.alike_or_f32(name, tensor, &[width])).transpose()
        };
        let (weight, bias) = (parameter("weight", &self.weight)?, parameter("bias", &self.bias)?);
        Ok((Self { weight, bias, ..*self }, arguments, x))
    }

    fn composed(&self, x: &Tensor) -> Result<Tensor> {
        let mut y = x.to_dtype(DType::F32)?;
        if self.removes_mean {
            y = y.broadcast_sub(&y.mean_keepdim(D::Minus1)?)?;
        }
        y = y.broadcast_div(&(y.sqr()?.mean_keepdim(D::Minus1)? + self.eps)?.sqrt()?)?;
        if let Some(weight) = &self.weight {
            y = y.broadcast_mul(&(weight.to_dtype(DType::F32)? + self.offset)?)?;
        }
        if let Some(bias) = &self.bias {
            y = y.broadcast_add(&bias.to_dtype(DType::F32)?)?;
        }
        Ok(y.to_dtype(x.dtype())?)
    }

    /// The core's layer for `x`, and the number of its rows.
    fn layer_for(&self, x: &Tensor) -> Result<(Normalization, usize)> {
        let width = x.dim(D::Minus1)?;
        let layer =
            if self.removes_mean { Normalization::layer_norm } else { Normalization::rms_norm };
        Ok((layer(width).epsilon(self.eps).weight_offset(self.offset), x.elem_count() / width))
    }

    /// Returns `y` and the statistics. `added` is the residual, and the tensor that receives the sum.
    pub fn launch_forward(
        &self,
        bridge: &Bridge,
        x: Tensor,
        added: Option<(Tensor, Tensor)>,
    ) -> Result<(Tensor, Tensor)> {
        let (Self { weight, bias, .. }, (residual, sum)) = (self.clone(), added.unzip());
        let (layer, rows) = self.layer_for(&x)?;
        let y = bridge.output(x.shape(), x.dtype())?;
        let statistics = bridge.output(layer.statistics_len(rows), DType::F32)?;
        lend!(bridge, [y, sum, statistics], [x, residual, weight, bias], {
            let mut tensors = NormalizationForward::new(x.tensor()?, y.tensor()?)
                .weight(weight.optional()?)
                .bias(bias.optional()?)
                .statistics(statistics.view()?);
            if let Some(residual) = residual.optional()? {
                tensors = tensors.residual(residual, sum.tensor()?);
            }
            layer.forward(bridge.stream(), tensors)
        })?;
        Ok((y, statistics))
    }

    /// Returns `dx`, and the gradients of the weight and the bias.
    pub fn launch_backward(
        &self,
        bridge: &Bridge,
        [x, statistics, dy]: [Tensor; 3],
        dsum: Option<Tensor>,
        dx: Option<Tensor>,
    ) -> Result<Gradients> {
        let (weight, (layer, rows)) = (self.weight.clone(), self.layer_for(&x)?);
        let (dweight, dbias) = (gradient_for(bridge, &weight)?, gradient_for(bridge, &self.bias)?);
        let sums_columns = dweight.is_some() || dbias.is_some();
        let scratch = scratch(bridge, if sums_columns { layer.scratch_bytes(rows)? } else { 0 })?;
        lend!(bridge, [dx, dweight, dbias, scratch], [x, statistics, dy, dsum, weight], {
            let tensors = NormalizationBackward::new(x.tensor()?, statistics.view()?, dy.tensor()?)
                .weight(weight.optional()?)
                .dsum(dsum.optional()?)
                .dx(dx.optional()?)
                .dweight(dweight.optional()?)
                .dbias(dbias.optional()?);
            layer.backward(bridge.stream(), tensors.scratch(scratch.view()?))
        })?;
        Ok(vec![dx, dweight, dbias])
    }
}

/// In place of [`candle_nn::ops::layer_norm`], which cuts the gradient. It normalizes the last axis.
/// `weight` and `bias` may each be `None`, or `f32` under half-precision rows.
pub fn layer_norm<'a>(
    x: &Tensor,
    weight: impl Into<Option<&'a Tensor>>,
    bias: impl Into<Option<&'a Tensor>>,
    eps: impl Into<f64>,
) -> candle_core::Result<Tensor> {
    Ok(Norm::new(true, weight.into(), bias.into(), eps.into()).forward(x)?)
}

/// In place of [`candle_nn::ops::rms_norm`], which cuts the gradient. Otherwise as [`layer_norm`].
pub fn rms_norm<'a>(
    x: &Tensor,
    weight: impl Into<Option<&'a Tensor>>,
    eps: impl Into<f64>,
) -> candle_core::Result<Tensor> {
    Ok(Norm::new(false, weight.into(), None, eps.into()).forward(x)?)
}
