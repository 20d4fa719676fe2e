//! The gated feed-forward network.

use candle_core::{Module, Result, Tensor};
use candle_nn::{Activation, VarBuilder};
use fusedstep::layers::Gated;

use super::arguments::Arguments;
use super::branch::{Backward, Branch, Fuse, Fused, backward_around, forward_alone};
use super::gated;
use super::linear::{Linear, with_any_bias};
use crate::bridge::Bridge;

const NAMES: [&str; 3] = ["gate_proj", "up_proj", "down_proj"];

/// `down(activation(gate(x))·up(x))`, as in Llama's `mlp`. With SiLU or a GELU it is one operation.
///
/// ```
/// use candle_core::{DType, Device, Module, Tensor};
/// use candle_nn::{Activation, VarBuilder, VarMap};
/// use fusedstep_candle::layers;
///
/// let vb = VarBuilder::from_varmap(&VarMap::new(), DType::BF16, &Device::Cpu);
/// let mlp = layers::feed_forward(64, 256, Activation::Silu, vb.pp("mlp"))?;
/// let x = Tensor::ones((2, 5, 64), DType::BF16, &Device::Cpu)?;
/// assert_eq!(mlp.forward(&x)?.dims(), x.dims());
/// # Ok::<(), candle_core::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct FeedForward {
    linears: [Linear; 3],
    activation: Activation,
}

impl FeedForward {
    /// `gate` and `up` have one shape, and `down` leads back to the width of their inputs.
    pub fn new(gate: Linear, up: Linear, down: Linear, activation: Activation) -> Self {
        Self { linears: [gate, up, down], activation }
    }
}

impl Module for FeedForward {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let [gate, up, down] = &self.linears;
        forward_alone(("feed_forward", self), x, |x| {
            down.forward(&gated::gated(&gate.forward(x)?, &up.forward(x)?, self.activation)?)
        })
    }
}

impl Branch for FeedForward {}

impl Fuse for FeedForward {
    fn fuse(&self, arguments: &Arguments, x: &Tensor) -> crate::Result<Option<Box<dyn Fused>>> {
        let (_, width) = arguments.rows("x", x)?;
        let [hidden, _] = arguments.matrix("gate_proj.weight", self.linears[0].weight())?;
        let check = |i: usize, shape| self.linears[i].checked_as(arguments, NAMES[i], shape);
        let linears =
            [check(0, [hidden, width])?, check(1, [hidden, width])?, check(2, [width, hidden])?];
        let gated = gated::kernel_for(self.activation)?;
        Ok(gated.map(|gated| Box::new(Checked { linears, gated }) as _))
    }
}

struct Checked {
    linears: [Linear; 3],
    gated: Gated,
}

impl Fused for Checked {
    fn linears(&self) -> &[Linear] {
        &self.linears
    }

    fn forward(
        self: Box<Self>,
        bridge: &Bridge,
        x: Tensor,
        residual: Option<Tensor>,
    ) -> crate::Result<(Tensor, Backward)> {
        let Self { linears, gated } = *self;
        let project = |i: usize| linears[i].launch_forward(bridge, &x, None);
        let inputs = [project(0)?, project(1)?];
        let hidden = gated::launch_forward(bridge, gated, &inputs)?;
        let y = linears[2].launch_forward(bridge, &hidden, residual)?;

        let backward = move |bridge: &Bridge, dy, needs_dx| {
            backward_around(bridge, &linears, [&x, &hidden], (dy, needs_dx), |dhidden| {
                gated::launch_backward(bridge, gated, &inputs, dhidden, [true; 2])
            })
        };
        Ok((y, Box::new(backward)))
    }
}

/// Loads or makes `gate_proj`, `up_proj` and `down_proj`, as transformers names them. Each has a bias
/// if `vb` already holds one for it.
pub fn feed_forward(
    width: usize,
    hidden_width: usize,
    activation: Activation,
    vb: VarBuilder,
) -> Result<FeedForward> {
    let [gate, up, down] = NAMES.map(|name| vb.pp(name));
    Ok(FeedForward::new(
        with_any_bias(width, hidden_width, gate)?,
        with_any_bias(width, hidden_width, up)?,
        with_any_bias(hidden_width, width, down)?,
        activation,
    ))
}
