//! From a loss to updated variables.

use std::iter::zip;

use fusedstep::ops::{self, Scale, ScaleTensors};
use fusedstep::{GroupSettings, Update};
use tch::{COptimizer, Kind, Tensor};

use super::member::{Member, optional_views, views};
use super::{Optimizer, lend_params};
use crate::Result;

impl<A: GroupSettings> Optimizer<A> {
    /// [Drops](Self::drop_grad) the old gradients, runs the backward pass of the
    /// [scaled](Self::scale) `loss` and takes a [`step`](Self::step).
    pub fn backward_step(&mut self, loss: &Tensor) -> Result<()> {
        self.store.require_grouped()?;
        let loss = self.scale(loss)?;
        self.drop_grad()?;
        loss.f_backward()?;
        self.step()
    }

    /// `loss` times the loss scale, in at least `Float` so that the product does not overflow. It
    /// does not wait for the device. Without loss scaling the scale is 1.
    pub fn scale(&mut self, loss: &Tensor) -> Result<Tensor> {
        let Self { inner, scalar_plan, bridge, .. } = self;
        // A new tensor each time, because the loss's graph keeps it.
        let scale = Tensor::f_zeros([0_i64; 0], (Kind::Float, bridge.device()))?;
        let loan = bridge.borrow(&scale, "the tensor for", "scale")?;
        let copy = ScaleTensors::new(inner.loss_scale(), loan.view()?);
        Scale::new(1.0).run(bridge.stream(), scalar_plan, [copy])?;
        let wide = if loss.f_kind()? == Kind::Double { Kind::Double } else { Kind::Float };
        Ok(loss.f_to_kind(wide)?.f_mul(&scale.f_to_device(loss.device())?)?)
    }

    /// Sets the optimizer's own loss scale. Gradients from before the call have the old one, so
    /// make it after a step. See [`fusedstep::Optimizer::set_loss_scale`].
    pub fn set_loss_scale(&mut self, scale: f64) -> Result<()> {
        Ok(self.inner.set_loss_scale(self.bridge.stream(), scale)?)
    }

    /// Queues one step: see [`fusedstep::Optimizer::step`]. With loss scaling, the gradients must
    /// come from [scaled](Self::scale) losses. They are left as they are, even by clipping.
    ///
    /// A variable that is frozen, or whose gradient is undefined, keeps its values, state and step
    /// count. The step waits for the device only if it has to [follow](Self::reload_vars) a change to
    /// the variables, or is the first after a load.
    ///
    /// autograd does not notice the update, so never step between a forward pass and its backward
    /// pass. Nor step inside `tch::autocast`, which keeps its copies of the weights until it ends.
    pub fn step(&mut self) -> Result<()> {
        self.store.require_grouped()?;
        self.refresh_masters()?;
        let Self { inner, members, bridge, .. } = self;
        let params = lend_params(inner, members, bridge)?;
        let grads = members.iter().map(|member| match member.tensor.requires_grad() {
            true => member.lend_grad(bridge),
            false => Ok(None),
        });
        let grads = grads.collect::<Result<Vec<_>>>()?;
        let pairs = zip(views(&params)?, optional_views(&grads)?);
        inner.step(bridge.stream(), pairs.map(|(param, grad)| Update::maybe(param, grad)))?;
        if self.is_resuming { self.mark_followed() } else { Ok(()) }
    }

    /// Sets every defined gradient to zero, in one launch.
    ///
    /// They stay defined, so a variable that the next backward pass does not reach is still decayed
    /// and moved by its momentum. To leave it out, use [`drop_grad`](Self::drop_grad).
    ///
    /// autograd sometimes gives several variables one gradient's memory. So a gradient that was undefined
    /// before the last backward pass first gets memory of its own, at the cost of a launch.
    pub fn zero_grad(&mut self) -> Result<()> {
        // This refuses an unsuitable gradient before any is replaced.
        self.members.iter().try_for_each(|member| member.lend_grad(&self.bridge).map(drop))?;
        self.members.iter_mut().try_for_each(Member::unshare_grad)?;
        let Self { members, grad_plan, bridge, .. } = self;
        let grads = members.iter().map(|member| member.lend_grad(bridge));
        let grads = grads.collect::<Result<Vec<_>>>()?;
        Ok(ops::zero(bridge.stream(), grad_plan, optional_views(&grads)?)?)
    }

    /// Makes every gradient undefined and frees its memory, with no launch. This is what tch's own
    /// `zero_grad` does, and PyTorch's by default.
    pub fn drop_grad(&mut self) -> Result<()> {
        // tch can make a gradient undefined only through one of libtorch's optimizers. This one
        // allocates no state, because it never steps.
        let mut theirs = COptimizer::sgd(0.0, 0.0, 0.0, 0.0, false)?;
        for member in &mut self.members {
            theirs.add_parameters(&member.tensor, 0)?;
            member.grad_storage = None;
        }
        Ok(theirs.zero_grad()?)
    }
}
