//! The output layer, fused with its cross-entropy.

use candle_core::{DType, Result, Tensor};
use fusedstep::layers::{
    LinearCrossEntropy, LinearCrossEntropyBackward, LinearCrossEntropyForward,
};
use parking_lot::Mutex;

use super::arguments::Arguments;
use super::autograd::{attach, gradient_for};
use super::cross_entropy::CrossEntropy;
use super::kernels::{bridge_to, core_type, lend, scratch};
use super::linear::Linear;
use crate::bridge::Bridge;

impl CrossEntropy {
    /// The loss of the logits `x·weightᵀ`, for a `weight` of classes × width. On a GPU it holds only
    /// some rows of the logits at a time, in at most 1 GiB.
    ///
    /// In `f32` and `bf16` the gradients are found here, while the logits exist, so detach the inputs
    /// if you only want the loss. In `f16` the backward pass makes the logits again, because without
    /// the loss scale their gradient would underflow.
    pub fn linear_loss(&self, x: &Tensor, weight: &Tensor, labels: &Tensor) -> Result<Tensor> {
        let (arguments, x) = Arguments::new("linear_loss", "x", x)?;
        let (leading, width) = arguments.rows("x", &x)?;
        let linear = Linear::new(weight.clone(), None).checked(&arguments, "", width)?;
        let (loss, labels) = self.checked(&arguments, labels, leading, weight.dim(0)?)?;
        let Some(bridge) = bridge_to(x.device())? else {
            let linear = Linear::new(self.without_padding(linear.weight(), 0)?, None);
            return self.composed(&linear.composed(&x)?, &labels.values);
        };

        let (layer, weight) = (LinearCrossEntropy::new(width, loss), linear.weight().clone());
        let inputs = vec![Some(x.clone()), Some(weight.clone())];
        let batch = Batch { layer, x, weight, labels: labels.tensor };
        let early =
            (batch.x.dtype() != DType::F16).then(|| batch.gradients(&bridge)).transpose()?;
        let loss = batch.run(&bridge, early.clone().unwrap_or_default(), None)?;

        // They are scaled in place, so a second backward pass must find its own.
        let early = Mutex::new(early);
        Ok(attach(inputs, loss, move |bridge, _, dloss| {
            let Some([dx, dweight]) = early.lock().take() else {
                let gradients = batch.gradients(bridge)?;
                batch.run(bridge, gradients.clone(), Some(dloss))?;
                return Ok(gradients.into());
            };
            lend!(bridge, [dx, dweight], [dloss], {
                let tensors = LinearCrossEntropyBackward::new(dloss.view::<f32>()?);
                layer.backward(
                    bridge.stream(),
                    tensors.dx(dx.optional()?).dweight(dweight.optional()?),
                )
            })?;
            Ok(vec![dx, dweight])
        })?)
    }
}

struct Batch {
    layer: LinearCrossEntropy,
    x: Tensor,
    weight: Tensor,
    labels: Tensor,
}

impl Batch {
    fn gradients(&self, bridge: &Bridge) -> crate::Result<[Option<Tensor>; 2]> {
        Ok([gradient_for(bridge, &self.x)?, gradient_for(bridge, &self.weight)?])
    }

    /// Returns the loss, and writes the gradients that it is given, times `dloss` if there is one.
    fn run(
        &self,
        bridge: &Bridge,
        [dx, dweight]: [Option<Tensor>; 2],
        dloss: Option<Tensor>,
    ) -> crate::Result<Tensor> {
        let (x, weight, labels) = (self.x.clone(), self.weight.clone(), self.labels.clone());
        let scratch =
            scratch(bridge, self.layer.scratch_bytes(labels.elem_count(), core_type(&x))?)?;
        let (loss, is_scaled) = (bridge.output((), DType::F32)?, dloss.is_some());
        lend!(bridge, [loss, dx, dweight, scratch], [x, weight, labels, dloss], {
            let (x, weight, labels) = (x.tensor()?, weight.tensor()?, labels.view()?);
            let mut tensors =
                LinearCrossEntropyForward::new(x, weight, labels, loss.view()?, scratch.view()?);
            if is_scaled {
                tensors = tensors.loss_scale(dloss.view::<f32>()?);
            }
            self.layer
                .forward(bridge.stream(), tensors.dx(dx.optional()?).dweight(dweight.optional()?))
        })?;
        Ok(loss)
    }
}
