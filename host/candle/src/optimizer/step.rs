//! From a loss to updated variables.

use candle_core::backprop::GradStore;
use candle_core::{DType, Tensor};
use fusedstep::ops::{Scale, ScaleTensors};
use fusedstep::{GradAccumulator, GroupSettings, TensorMut, TensorRef, Update};

use super::{Masters, Optimizer};
use crate::bridge::Loan;
use crate::{Error, Result, layers};

impl<A: GroupSettings> Optimizer<A> {
    /// Scales `loss`, runs the [backward pass](layers::backward) and takes a [`step`](Self::step).
    pub fn backward_step(&mut self, loss: &Tensor) -> Result<()> {
        let grads = layers::backward(&self.scale(loss)?)?;
        self.step(&grads)
    }

    /// `loss` times the loss scale, in at least `f32` so that the product does not overflow. It
    /// does not wait for the device. Without loss scaling the scale is 1.
    pub fn scale(&mut self, loss: &Tensor) -> Result<Tensor> {
        let Self { inner, scalar_plan, bridge, .. } = self;
        // A new tensor each time, because the loss's graph keeps it.
        let scale = Tensor::zeros((), DType::F32, bridge.device())?;
        let loan = Loan { role: "the tensor for", name: "scale", tensor: &scale };
        bridge.lend(&[loan], &[], |copies, _| {
            let copies = copies.into_iter().map(|copy| ScaleTensors::new(inner.loss_scale(), copy));
            Scale::new(1.0).run(bridge.stream(), scalar_plan, copies)
        })?;
        let wide = if loss.dtype() == DType::F64 { DType::F64 } else { DType::F32 };
        Ok(loss.to_dtype(wide)?.broadcast_mul(&scale.to_dtype(wide)?.to_device(loss.device())?)?)
    }

    /// Sets the optimizer's own loss scale. See [`fusedstep::Optimizer::set_loss_scale`].
    ///
    /// # Errors
    /// Also [`Error::PendingSums`], since those have the old scale.
    pub fn set_loss_scale(&mut self, scale: f64) -> Result<()> {
        self.require_no_pending_sums()?;
        Ok(self.inner.set_loss_scale(self.bridge.stream(), scale)?)
    }

    /// Queues one step: see [`fusedstep::Optimizer::step`]. With loss scaling, `grads` must come
    /// from a [scaled](Self::scale) loss.
    ///
    /// A variable with no gradient stays as it is, with its state and step count. That is usually a
    /// mistake, so it gives a warning, or an error in [strict mode](crate::OptimizerBuilder::strict).
    ///
    /// The gradients are unchanged, and this thread may drop them at once. Only one that is not
    /// contiguous is copied.
    ///
    /// `Device::new_cuda` gives each thread a stream of its own, and nothing orders those. So, as
    /// for candle's own operations, make, use and drop the gradients and variables on one thread,
    /// or synchronize the device before handing them on. Otherwise the step may touch freed memory.
    /// `Device::new_cuda_with_stream` has no such condition.
    ///
    /// With half-precision variables or a moving average, the first step waits for the device, to
    /// copy the variables' values, and so does the first after a load. No other step does.
    ///
    /// # Errors
    /// Also [`Error::PendingSums`], between [`accumulate`](Self::accumulate) and
    /// [`step_accumulated`](Self::step_accumulated).
    pub fn step(&mut self, grads: &GradStore) -> Result<()> {
        self.require_no_pending_sums()?;
        let grads = self.vars.dense_grads(grads)?;
        self.check_gradients(|index| grads[index].is_some())?;
        self.prepare_step()?;
        let Self { inner, vars, bridge, .. } = self;
        bridge.lend(&vars.loans(), &vars.grad_loans(&grads), |params, grads| {
            inner.step(bridge.stream(), updates(params, grads))
        })?;
        self.masters = Masters::Settled;
        Ok(())
    }

    /// Adds `weight` times a micro-batch's gradients to sums in `f32`, in one launch. The first
    /// call allocates those, and waits for the device.
    pub fn accumulate(&mut self, grads: &GradStore, weight: f64) -> Result<()> {
        let grads = self.vars.dense_grads(grads)?;
        let Self { sums, vars, bridge, .. } = self;
        let sums = match sums {
            Some(sums) => sums,
            None => sums.insert(GradAccumulator::new(bridge.stream(), vars.lengths())?),
        };
        bridge.lend(&[], &vars.grad_loans(&grads), |_, grads| {
            sums.add(bridge.stream(), weight, grads)
        })
    }

    /// Waits for the device, and returns a copy of one variable's [accumulated](Self::accumulate)
    /// sum, in `f32` and still multiplied by the loss scale. It is `None` if no micro-batch since
    /// the last step had a gradient for the variable.
    pub fn read_accumulated(&self, name: &str) -> Result<Option<Vec<f32>>> {
        let index = self.vars.position(name)?;
        let sum = self.sums.as_ref().and_then(|sums| sums.get(index));
        Ok(sum.map(|sum| sum.to_vec(self.bridge.stream())).transpose()?)
    }

    /// Takes a [`step`](Self::step) with the [accumulated](Self::accumulate) sums, and clears
    /// them. A variable that no micro-batch had a gradient for counts as missing one. If strict
    /// mode refuses the step for that, the sums are kept.
    pub fn step_accumulated(&mut self) -> Result<()> {
        if let Some(sums) = &self.sums {
            self.check_gradients(|index| sums.get(index).is_some())?;
        }
        self.prepare_step()?;
        let Self { inner, sums: Some(sums), vars, bridge, .. } = self else {
            return self.step(&GradStore::default());
        };
        bridge.lend(&vars.loans(), &[], |params, _| {
            // A variable may have been frozen since its gradients were added.
            let grads = sums.received().zip(vars.roles());
            let grads =
                grads.map(|(sum, (_, role))| sum.filter(|_| !role.is_frozen).map(Into::into));
            inner.step(bridge.stream(), updates(params, grads))
        })?;
        self.masters = Masters::Settled;
        self.clear_sums()
    }

    pub(super) fn clear_sums(&mut self) -> Result<()> {
        Ok(self.sums.as_mut().map_or(Ok(()), |sums| sums.zero(self.bridge.stream()))?)
    }

    pub(super) fn require_no_pending_sums(&self) -> Result<()> {
        let pending = self.sums.iter().flat_map(GradAccumulator::received).any(|sum| sum.is_some());
        if pending { Err(Error::PendingSums) } else { Ok(()) }
    }

    fn prepare_step(&mut self) -> Result<()> {
        match self.refused_rate.take() {
            Some(error) => Err(error),
            None => self.refresh_masters(),
        }
    }
}

fn updates<'a>(
    params: Vec<TensorMut<'a>>,
    grads: impl IntoIterator<Item = Option<TensorRef<'a>>>,
) -> impl Iterator<Item = Update<'a>> {
    params.into_iter().zip(grads).map(|(param, grad)| Update::maybe(param, grad))
}
