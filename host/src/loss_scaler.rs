//! A loss scale that lives on the device.

use std::fmt;
use std::mem::offset_of;
use std::sync::Arc;

use fusedstep_kernels::abi::{Ptr, Scaler};
use fusedstep_kernels::list;

use crate::memory::Array;
use crate::ops::{Scale, ScaleTensors};
use crate::{Device, Error, LossScale, MaybeTensorMut, Plan, Result, Stream, View, ViewMut};

/// A loss scale on the device, used alone or shared by several optimizers.
///
/// One optimizer needs only [`loss_scale`](crate::OptimizerBuilder::loss_scale). With several,
/// give each the [`shared_scaler`](crate::OptimizerBuilder::shared_scaler), step them all, and then
/// [`update`](Self::update) once. As in PyTorch, each skips on its own overflow, and any overflow
/// lowers the scale.
///
/// Alone, it works like `GradScaler`, without waiting for the device:
///
/// ```
/// use fusedstep::ops::{Step, StepTensors};
/// use fusedstep::{Buffer, Device, LossScale, LossScaler, Plan, Sgd, Stream};
///
/// let stream = Stream::new(&Device::emulator())?;
/// let mut plan = Plan::new(&stream, [1])?;
/// let mut scaler = LossScaler::new(&stream, LossScale::dynamic().initial(8.0))?;
/// let mut weight = Buffer::from_slice(&stream, &[1.0_f32])?;
/// let mut grad = Buffer::from_slice(&stream, &[f32::INFINITY])?;
///
/// scaler.unscale(&stream, &mut plan, [&mut grad])?;
/// let step = Step::new(Sgd::new(0.1), 1).skip_if(scaler.overflow());
/// step.run(&stream, &mut plan, [StepTensors::new(&mut weight, &grad)])?;
/// scaler.update(&stream)?;
/// assert_eq!((weight.to_vec(&stream)?, scaler.status(&stream)?.scale), (vec![1.0], 4.0));
/// # Ok::<(), fusedstep::Error>(())
/// ```
pub struct LossScaler {
    /// Its count of owners is one more than the optimizers that share it.
    cell: Arc<Array<Scaler>>,
    unscaled: Unscaled,
    /// The policy's floor, so that an optimizer can check a scale for its own scaler without a wait.
    floor: f32,
}

/// Whether `unscale` has been called since the last `update`.
#[derive(Clone, Copy, PartialEq)]
enum Unscaled {
    No,
    Eagerly,
    /// By the capture on the stream with this id. That ran nothing, so it binds no other work.
    InCapture(u64),
    /// A graph holds an `update`, and the host does not see its replays.
    Unknown,
}

/// A [`LossScaler`]'s state.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct ScalerStatus {
    /// The current scale.
    pub scale: f32,
    /// Clean steps since the last overflow or growth.
    pub growth_tracker: u32,
    /// Whether the last update met an overflow with a scale that cannot fall: one that is at its
    /// floor, or fixed.
    pub overflow_at_floor: bool,
}

impl LossScaler {
    /// A scaler with these settings. It compiles the kernels and waits for `stream`.
    pub fn new(stream: &Stream, settings: LossScale) -> Result<Self> {
        let scaler = Self::for_optimizer(stream, settings)?;
        let unscale = [&list::scale::apply.entry, &list::scale_f64::apply.entry];
        for kernel in unscale.into_iter().chain([&list::control::update_scaler.entry]) {
            stream.device().backend().load(kernel)?;
        }
        Ok(scaler)
    }

    /// Compiles nothing, because an optimizer's own kernels unscale and move its scale.
    pub(crate) fn for_optimizer(stream: &Stream, settings: LossScale) -> Result<Self> {
        let scaler = settings.to_scaler()?;
        Ok(Self {
            cell: Arc::new(Array::from_slice(stream, "a loss scaler", &[scaler])?),
            unscaled: Unscaled::No,
            floor: scaler.policy.floor,
        })
    }

    /// One element: what to multiply the loss by.
    pub fn scale(&self) -> View<'_, f32> {
        self.cell.view_at(offset_of!(Scaler, state.scale), 1)
    }

    /// One element: `1/scale`, for [`Step::unscale`](crate::ops::Step::unscale) and the like.
    pub fn inv_scale(&self) -> View<'_, f32> {
        self.cell.view_at(offset_of!(Scaler, inv_scale), 1)
    }

    /// A flag that is raised if an overflow has been found since the last update.
    pub fn overflow(&self) -> View<'_, i32> {
        self.cell.view_at(offset_of!(Scaler, overflow), 1)
    }

    /// Divides `grads` by the scale in place, and raises [`overflow`](Self::overflow) if a result
    /// is not finite. One call takes all the gradients, and leaves out any that is `None`.
    ///
    /// # Errors
    /// [`Error::UnscaledTwice`] if an optimizer shares this scaler, or on a second call before
    /// [`update`](Self::update). Once a graph has captured `update`, a second call goes unnoticed.
    pub fn unscale<'t>(
        &mut self,
        stream: &Stream,
        plan: &mut Plan,
        grads: impl IntoIterator<Item = impl Into<MaybeTensorMut<'t>>>,
    ) -> Result<()> {
        self.check_device(stream)?;
        let now = match stream.queue()?.is_capturing()? {
            true => Unscaled::InCapture(stream.id()),
            false => Unscaled::Eagerly,
        };
        if Arc::strong_count(&self.cell) > 1 || self.unscaled == now {
            return Err(Error::UnscaledTwice);
        }
        let unscale = Scale::new(self.inv_scale()).overflow(ViewMut::new(self.overflow()));
        let grads = grads.into_iter().map(|grad| ScaleTensors::in_place_if(grad.into().0));
        unscale.run(stream, plan, grads)?;
        self.track(now);
        Ok(())
    }

    /// Queues an update of the scale from [`overflow`](Self::overflow), and clears that.
    pub fn update(&mut self, stream: &Stream) -> Result<()> {
        self.check_device(stream)?;
        let captured = stream.queue()?.is_capturing()?;
        // SAFETY: the cell is one valid `Scaler` on this device.
        unsafe { stream.launch(&list::control::update_scaler, 1, self.ptr(stream)) }?;
        self.track(if captured { Unscaled::Unknown } else { Unscaled::No });
        Ok(())
    }

    /// Sets the scale, and leaves the count of clean steps alone. Waits for `stream`.
    pub fn set_scale(&mut self, stream: &Stream, scale: f64) -> Result<()> {
        let mut scaler = self.read(stream)?;
        let fresh = LossScale::of(&scaler).initial(scale).to_scaler_naming("scale")?;
        (scaler.state.scale, scaler.inv_scale) = (fresh.state.scale, fresh.inv_scale);
        self.write(stream, scaler)
    }

    /// Waits for `stream`, and returns the state.
    pub fn status(&self, stream: &Stream) -> Result<ScalerStatus> {
        let Scaler { state, stuck_at_floor, .. } = self.read(stream)?;
        Ok(ScalerStatus {
            scale: state.scale,
            growth_tracker: state.growth_tracker.unsigned_abs(),
            overflow_at_floor: stuck_at_floor != 0,
        })
    }

    /// Like [`Self::set_scale`] without the wait, for a scaler that is not shared.
    pub(crate) fn queue_scale(&self, stream: &Stream, scale: f64) -> Result<()> {
        let fresh = LossScale::fixed(scale).floor(self.floor.into()).to_scaler_naming("scale")?;
        self.check_device(stream)?;
        let queue = stream.eager("changing a loss scaler")?;
        for (field, value) in
            [(self.scale(), fresh.state.scale), (self.inv_scale(), fresh.inv_scale)]
        {
            let source = (&raw const value).cast();
            // SAFETY: the field is one live `f32` on this device, the value is on the stack, and
            // the queue is not capturing.
            unsafe { queue.upload_staged(field.address(), source, size_of::<f32>()) }?;
        }
        Ok(())
    }

    fn track(&mut self, now: Unscaled) {
        if self.unscaled != Unscaled::Unknown {
            self.unscaled = now;
        }
    }

    /// Takes a checkpoint's state. That abandons the step in progress, so `unscale` may follow.
    pub(crate) fn restore(&mut self, stream: &Stream, scaler: Scaler) -> Result<()> {
        self.write(stream, scaler)?;
        self.floor = scaler.policy.floor;
        self.track(Unscaled::No);
        Ok(())
    }

    pub(crate) fn share(&self) -> Self {
        Self { cell: self.cell.clone(), unscaled: Unscaled::No, floor: self.floor }
    }

    pub(crate) fn device(&self) -> &Device {
        self.cell.device()
    }

    pub(crate) fn check_device(&self, stream: &Stream) -> Result<()> {
        self.device().require_same(stream.device(), "the loss scaler")
    }

    pub(crate) fn ptr(&self, stream: &Stream) -> Ptr<Scaler> {
        self.cell.ptr(stream)
    }

    /// The address of `1/scale`.
    pub(crate) fn inv_scale_ptr(&self, stream: &Stream) -> Ptr<f32> {
        self.ptr(stream).field(offset_of!(Scaler, inv_scale))
    }

    pub(crate) fn read(&self, stream: &Stream) -> Result<Scaler> {
        self.check_device(stream)?;
        // SAFETY: a `Scaler` is all numbers, so any bits are valid.
        Ok(unsafe { self.cell.read(stream) }?[0])
    }

    fn write(&self, stream: &Stream, scaler: Scaler) -> Result<()> {
        self.check_device(stream)?;
        let queue = stream.eager("changing a loss scaler")?;
        // SAFETY: the queue is this device's and not capturing, and the value is on the stack.
        unsafe { self.cell.write(queue, 0, &[scaler]) }?;
        queue.synchronize()
    }
}

impl fmt::Debug for LossScaler {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("LossScaler").field("device", self.device()).finish_non_exhaustive()
    }
}
