//! Gradient accumulation in full precision.

use std::fmt;

use fusedstep_kernels::list;

use crate::memory::Arena;
use crate::ops::{self, Axpby, AxpbyTensors, Scalar};
use crate::plan::{collect_tensors, count_chunks};
use crate::{Plan, Result, Stream, TensorRef, View, ViewMut};

/// Sums the gradients of several micro-batches in `f32`, whatever their own types.
///
/// An overflow in any micro-batch survives in the sums, so the optimizer's step still finds it.
///
/// ```
/// use fusedstep::{Buffer, Device, GradAccumulator, Stream, bf16};
///
/// let stream = Stream::new(&Device::emulator())?;
/// let mut sums = GradAccumulator::new(&stream, [1])?;
/// for value in [256.0, 1.0] {
///     let grad = Buffer::from_slice(&stream, &[bf16::from_f32(value)])?;
///     sums.add(&stream, 0.5, [Some(&grad)])?;
/// }
/// // Step with `sums.grads()`, then call `sums.zero(&stream)`.
/// assert_eq!(sums.grads().next().unwrap().to_vec(&stream)?, [128.5]);
/// # Ok::<(), fusedstep::Error>(())
/// ```
pub struct GradAccumulator {
    plan: Plan,
    sums: Arena,
}

impl GradAccumulator {
    /// Zeros for gradients with these lengths, within the limits of a [`Plan`]. It compiles the
    /// kernels and waits for `stream`, so that no later call has to.
    pub fn new(stream: &Stream, lengths: impl IntoIterator<Item = usize>) -> Result<Self> {
        let lengths = collect_tensors(lengths)?;
        count_chunks(&lengths)?;
        // The sums come first: if they do not fit, the plan's tables would be made for nothing.
        let sums = Arena::zeroed(stream, "accumulated gradients", lengths.iter().copied())?;
        let plan = Plan::new(stream, lengths)?;
        for kernel in [&list::axpby::apply.entry, &list::zero::apply.entry] {
            stream.device().backend().load(kernel)?;
        }
        Ok(Self { plan, sums })
    }

    /// Adds `weight` times each gradient, in one launch. A `None` adds nothing.
    pub fn add<'w, 't>(
        &mut self,
        stream: &Stream,
        weight: impl Into<Scalar<'w>>,
        grads: impl IntoIterator<Item = Option<impl Into<TensorRef<'t>>>>,
    ) -> Result<()> {
        let sums = &self.sums;
        let tensors = grads.into_iter().enumerate().map(|(index, grad)| {
            // An extra gradient gets an empty sum, and the operation then refuses the list.
            let sum = if index < sums.count() { sums.view(index) } else { sums.empty_view() };
            AxpbyTensors::over_y_if(grad.map(Into::into), ViewMut::new(sum).into())
        });
        Axpby::new(weight, 1.0).run(stream, &mut self.plan, tensors)
    }

    /// The sums. One that received nothing is zeros, which an optimizer does not treat as missing.
    pub fn grads(&self) -> impl ExactSizeIterator<Item = View<'_, f32>> {
        self.sums.views()
    }

    /// The sums, for clipping, unscaling or reducing them in place.
    pub fn grads_mut(&mut self) -> impl ExactSizeIterator<Item = ViewMut<'_, f32>> {
        self.sums.views().map(ViewMut::new)
    }

    /// Sets the sums to zero, in one launch.
    pub fn zero(&mut self, stream: &Stream) -> Result<()> {
        ops::zero(stream, &mut self.plan, self.sums.views().map(ViewMut::new))
    }
}

impl fmt::Debug for GradAccumulator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("GradAccumulator").field("plan", &self.plan).finish_non_exhaustive()
    }
}
