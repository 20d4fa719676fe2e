//! Several kernels that candle sees as one operation.
//!
//! candle adds the gradient of each operation's input to a new tensor of zeros. Inside one operation,
//! a gradient goes straight from the kernel that writes it to the one that reads it.

use std::fmt::Debug;
use std::iter::{once, zip};

use candle_core::{Module, Tensor};

use super::arguments::Arguments;
use super::autograd::{Gradients, attach, is_tracked};
use super::kernels::bridge_to;
use super::linear::Linear;
use crate::Result;
use crate::bridge::Bridge;

/// What a [`ResidualStack`](super::ResidualStack) can hold: [`SelfAttention`](super::SelfAttention) or
/// [`FeedForward`](super::FeedForward). It is sealed.
pub trait Branch: Fuse + Module + Debug + Send + Sync + 'static {}

/// The private part of [`Branch`].
pub trait Fuse {
    /// Checks the module for inputs like `x`, which is contiguous. Returns `None` if some part of it
    /// has no kernel.
    fn fuse(&self, arguments: &Arguments, x: &Tensor) -> Result<Option<Box<dyn Fused>>>;
}

/// A branch that has been checked, and is all kernels.
pub trait Fused {
    /// Its only parameters.
    fn linears(&self) -> &[Linear];

    /// Queues the forward pass, and returns its result plus any `residual`.
    fn forward(
        self: Box<Self>,
        bridge: &Bridge,
        x: Tensor,
        residual: Option<Tensor>,
    ) -> Result<(Tensor, Backward)>;

    /// Each linear layer's weight and bias.
    fn parameters(&self) -> Vec<Option<Tensor>> {
        let pair = |linear: &Linear| [Some(linear.weight().clone()), linear.bias().cloned()];
        self.linears().iter().flat_map(pair).collect()
    }
}

/// Given `dy` and whether `dx` is needed, returns `dx` and then the gradients of the
/// [parameters](Fused::parameters). It owns what the forward pass saved.
pub type Backward = Box<dyn Fn(&Bridge, Tensor, bool) -> Result<Gradients> + Send + Sync>;

/// `branch` as a module by itself: one operation if it can be, and otherwise `layer_by_layer`.
pub fn forward_alone(
    (name, branch): (&'static str, &impl Fuse),
    x: &Tensor,
    layer_by_layer: impl FnOnce(&Tensor) -> candle_core::Result<Tensor>,
) -> candle_core::Result<Tensor> {
    let (arguments, x) = Arguments::new(name, "x", x)?;
    let Some((fused, bridge)) = branch.fuse(&arguments, &x)?.zip(bridge_to(x.device())?) else {
        return layer_by_layer(&x);
    };
    let (inputs, needs_dx) =
        (once(Some(x.clone())).chain(fused.parameters()).collect(), is_tracked(&x));
    let (y, backward) = fused.forward(&bridge, x, None)?;
    Ok(attach(inputs, y, move |bridge, _, dy| backward(bridge, dy, needs_dx))?)
}

/// The backward pass of a branch. All its `linears` but the last take `x`, a middle part makes `hidden` from
/// their outputs, and the last takes that. `middle` turns the gradient of `hidden` into those of the outputs.
pub fn backward_around<const N: usize>(
    bridge: &Bridge,
    linears: &[Linear],
    [x, hidden]: [&Tensor; 2],
    (dy, needs_dx): (Tensor, bool),
    middle: impl FnOnce(Tensor) -> Result<[Option<Tensor>; N]>,
) -> Result<Gradients> {
    const COMPUTED: &str = "every gradient inside a branch is computed";
    let [dhidden, of_last @ ..] = linears[N].launch_backward(bridge, hidden, dy, true, None)?;
    let mut gradients = vec![None];
    for (linear, dy) in zip(linears, middle(dhidden.expect(COMPUTED))?) {
        let [dx, dweight, dbias] = linear.launch_backward(
            bridge,
            x,
            dy.expect(COMPUTED),
            needs_dx,
            gradients[0].take(),
        )?;
        gradients[0] = dx;
        gradients.extend([dweight, dbias]);
    }
    gradients.extend(of_last);
    Ok(gradients)
}
