//! The gated activation of SwiGLU and GeGLU.

use candle_core::{DType, Module, Result, Tensor};
use candle_nn::Activation;
use fusedstep::layers::{Gated, GatedBackward, GatedForward};

use super::arguments::{Arguments, require};
use super::autograd::{attach, gradient_for};
use super::kernels::{bridge_to, lend};

/// `activation(gate)·up`, for two tensors of one shape and type.
///
/// SiLU and both GELUs have a kernel. Any other activation is made of candle's operations.
pub fn gated(gate: &Tensor, up: &Tensor, activation: Activation) -> Result<Tensor> {
    let (arguments, gate) = Arguments::new("gated", "gate", gate)?;
    let up = arguments.alike("up", up, gate.dims())?;
    let expected = "`Silu`, since `Swiglu` splits its input and applies a gate of its own";
    require("activation", "Swiglu", activation != Activation::Swiglu, expected)?;
    let layer = match activation {
        Activation::Silu | Activation::Swish => Some(Gated::silu()),
        Activation::Gelu => Some(Gated::gelu()),
        Activation::NewGelu | Activation::GeluPytorchTanh => Some(Gated::gelu_tanh()),
        _ => None,
    };
    let Some((layer, bridge)) = layer.zip(bridge_to(gate.device())?) else {
        let y = activation.forward(&gate.to_dtype(DType::F32)?)? * up.to_dtype(DType::F32)?;
        return y?.to_dtype(gate.dtype());
    };

    let y = bridge.output(gate.shape(), gate.dtype())?;
    lend!(bridge, [y], [gate, up], {
        layer.forward(bridge.stream(), GatedForward::new(gate.tensor()?, up.tensor()?, y.tensor()?))
    })?;
    Ok(attach(vec![Some(gate.clone()), Some(up.clone())], y, move |bridge, _, dy| {
        let (dgate, dup) = (gradient_for(bridge, &gate)?, gradient_for(bridge, &up)?);
        lend!(bridge, [dgate, dup], [gate, up, dy], {
            let tensors = GatedBackward::new(gate.tensor()?, up.tensor()?, dy.tensor()?);
            layer.backward(bridge.stream(), tensors.dgate(dgate.optional()?).dup(dup.optional()?))
        })?;
        Ok(vec![dgate, dup])
    })?)
}
