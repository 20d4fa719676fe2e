//! The gated activation of SwiGLU and GeGLU.

use candle_core::{DType, Module, Result, Tensor};
use candle_nn::Activation;
use fusedstep::layers::{Gated, GatedBackward, GatedForward};

use super::arguments::{Arguments, require};
use super::autograd::{attach, is_tracked};
use super::kernels::{bridge_to, lend, output_if};
use crate::bridge::Bridge;

/// `activation(gate)·up`, for two tensors of one shape and type.
///
/// SiLU and both GELUs have a kernel. Any other activation is made of candle's operations.
pub fn gated(gate: &Tensor, up: &Tensor, activation: Activation) -> Result<Tensor> {
    let (arguments, gate) = Arguments::new("gated", "gate", gate)?;
    let up = arguments.alike("up", up, gate.dims())?;
    let Some((layer, bridge)) = kernel_for(activation)?.zip(bridge_to(gate.device())?) else {
        let y = activation.forward(&gate.to_dtype(DType::F32)?)? * up.to_dtype(DType::F32)?;
        return y?.to_dtype(gate.dtype());
    };

    let inputs = [gate, up];
    let y = launch_forward(&bridge, layer, &inputs)?;
    Ok(attach(inputs.clone().map(Some).into(), y, move |bridge, _, dy| {
        Ok(launch_backward(bridge, layer, &inputs, dy, inputs.each_ref().map(is_tracked))?.into())
    })?)
}

/// The core's layer, if it has one for `activation`.
pub(super) fn kernel_for(activation: Activation) -> crate::Result<Option<Gated>> {
    let expected = "`Silu`, since `Swiglu` splits its input and applies a gate of its own";
    require("activation", "Swiglu", activation != Activation::Swiglu, expected)?;
    Ok(match activation {
        Activation::Silu | Activation::Swish => Some(Gated::silu()),
        Activation::Gelu => Some(Gated::gelu()),
        Activation::NewGelu | Activation::GeluPytorchTanh => Some(Gated::gelu_tanh()),
        _ => None,
    })
}

pub(super) fn launch_forward(
    bridge: &Bridge,
    layer: Gated,
    [gate, up]: &[Tensor; 2],
) -> crate::Result<Tensor> {
    let y = bridge.output(gate.shape(), gate.dtype())?;
    lend!(bridge, [y], [gate, up], {
        layer.forward(bridge.stream(), GatedForward::new(gate.tensor()?, up.tensor()?, y.tensor()?))
    })?;
    Ok(y)
}

/// Returns the gradient of each input that is `wanted`.
pub(super) fn launch_backward(
    bridge: &Bridge,
    layer: Gated,
    [gate, up]: &[Tensor; 2],
    dy: Tensor,
    wanted: [bool; 2],
) -> crate::Result<[Option<Tensor>; 2]> {
    let (dgate, dup) = (output_if(wanted[0], bridge, gate)?, output_if(wanted[1], bridge, up)?);
    lend!(bridge, [dgate, dup], [gate, up, dy], {
        let tensors = GatedBackward::new(gate.tensor()?, up.tensor()?, dy.tensor()?);
        layer.backward(bridge.stream(), tensors.dgate(dgate.optional()?).dup(dup.optional()?))
    })?;
    Ok([dgate, dup])
}
