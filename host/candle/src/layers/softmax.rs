//! The scaled softmax.

use candle_core::{D, DType, Module, Result, Tensor};
use fusedstep::layers::{self, SoftmaxBackward, SoftmaxForward};

use super::arguments::{Arguments, require_positive};
use super::autograd::attach;
use super::kernels::{bridge_to, lend};

/// The softmax along the last axis, of the inputs times a scale. An input of −∞ is masked, and a row
/// that is wholly masked gives zeros.
#[derive(Clone, Copy, Debug)]
pub struct Softmax {
    scale: f64,
}

impl Softmax {
    /// With a positive `scale`, such as attention's `1/√d`.
    pub fn new(scale: f64) -> Self {
        Self { scale }
    }
}

impl Module for Softmax {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        require_positive("scale", self.scale)?;
        let (arguments, x) = Arguments::new("softmax", "x", x)?;
        let (_, width) = arguments.rows("x", &x)?;
        let Some(bridge) = bridge_to(x.device())? else {
            let (weights, _) = exponentials(&(x.to_dtype(DType::F32)? * self.scale)?)?;
            let total = weights.sum_keepdim(D::Minus1)?;
            let one_if_masked = total.eq(0.0)?.to_dtype(DType::F32)?;
            return weights.broadcast_div(&(total + one_if_masked)?)?.to_dtype(x.dtype());
        };

        let layer = layers::Softmax::new(width).scale(self.scale);
        let y = bridge.output(x.shape(), x.dtype())?;
        lend!(bridge, [y], [x], {
            layer.forward(bridge.stream(), SoftmaxForward::new(x.tensor()?, y.tensor()?))
        })?;
        Ok(attach(vec![Some(x)], y, move |bridge, y, dy| {
            let dx = bridge.output(y.shape(), y.dtype())?;
            lend!(bridge, [dx], [y, dy], {
                let tensors = SoftmaxBackward::new(y.tensor()?, dy.tensor()?, dx.tensor()?);
                layer.backward(bridge.stream(), tensors)
            })?;
            Ok(vec![Some(dx)])
        })?)
    }
}

/// In place of [`candle_nn::ops::softmax_last_dim`], which cuts the gradient. See [`Softmax`].
pub fn softmax_last_dim(x: &Tensor) -> Result<Tensor> {
    Softmax::new(1.0).forward(x)
}

/// `exp(z − m)` and `m`, from candle's operations, where `m` is each row's largest element. It is a
/// constant to the backward pass, and is finite even in a row that is all −∞.
pub(super) fn exponentials(z: &Tensor) -> Result<(Tensor, Tensor)> {
    let largest = match z.elem_count() {
        // candle refuses the maximum of an empty tensor.
        0 => z.detach().sum_keepdim(D::Minus1)?,
        _ => z.detach().max_keepdim(D::Minus1)?.maximum(f32::MIN)?,
    };
    Ok((z.broadcast_sub(&largest)?.exp()?, largest))
}
