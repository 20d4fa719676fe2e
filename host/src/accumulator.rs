//! Gradient accumulation in full precision.

use std::fmt;

use fusedstep_kernels::list;

use crate::interop::WarnOnce;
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
/// // Step with `Update::maybe` on each of `sums.received()`, then call `sums.zero(&stream)`.
/// assert_eq!(sums.received().next().flatten().unwrap().to_vec(&stream)?, [128.5]);
/// # Ok::<(), fusedstep::Error>(())
/// ```
pub struct GradAccumulator {
    plan: Plan,
    sums: Arena,
    added: Vec<Added>,
    /// Which gradients the current call of `add` has, until it is known to succeed.
    adding: Vec<bool>,
    zeros_returned: WarnOnce,
}

/// Whether a sum has received a gradient.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Added {
    Nothing,
    SinceZero,
    /// A graph adds to it. The host does not see replays, so it must always count as received.
    ByGraph,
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
        let (added, adding) = (vec![Added::Nothing; sums.count()], vec![false; sums.count()]);
        Ok(Self { plan, sums, added, adding, zeros_returned: WarnOnce::new() })
    }

    /// Adds `weight` times each gradient, in one launch. A `None` adds nothing.
    pub fn add<'w, 't>(
        &mut self,
        stream: &Stream,
        weight: impl Into<Scalar<'w>>,
        grads: impl IntoIterator<Item = Option<impl Into<TensorRef<'t>>>>,
    ) -> Result<()> {
        let Self { sums, adding, .. } = self;
        let tensors = grads.into_iter().enumerate().map(|(index, grad)| {
            if let Some(adding) = adding.get_mut(index) {
                *adding = grad.is_some();
            }
            // An extra gradient gets an empty sum, and the operation then refuses the list.
            let sum = if index < sums.count() { sums.view(index) } else { sums.empty_view() };
            AxpbyTensors::over_y_if(grad.map(Into::into), ViewMut::new(sum).into())
        });
        Axpby::new(weight, 1.0).run(stream, &mut self.plan, tensors)?;
        let how = if stream.queue()?.is_capturing()? { Added::ByGraph } else { Added::SinceZero };
        for (added, _) in self.added.iter_mut().zip(&self.adding).filter(|(_, adding)| **adding) {
            *added = how.max(*added);
        }
        Ok(())
    }

    /// The sums, with `None` for each that has received no gradient since the last
    /// [`zero`](Self::zero). Pass them to [`Update::maybe`](crate::Update::maybe), and the step
    /// leaves such a parameter alone. A sum that a graph adds to is never `None`.
    pub fn received(&self) -> impl ExactSizeIterator<Item = Option<View<'_, f32>>> {
        (0..self.added.len()).map(|index| self.get(index))
    }

    /// Item number `index` of [`received`](Self::received), or `None` if there is no such item.
    pub fn get(&self, index: usize) -> Option<View<'_, f32>> {
        (*self.added.get(index)? != Added::Nothing).then(|| self.sums.view(index))
    }

    /// All the sums. One that received nothing is zeros, which an optimizer takes for a gradient:
    /// its parameter decays, and moves with its momentum. So this warns once if only some sums have
    /// received a gradient. [`received`](Self::received) leaves the others out.
    pub fn grads(&self) -> impl ExactSizeIterator<Item = View<'_, f32>> {
        let missing = self.added.iter().position(|&added| added == Added::Nothing);
        if let Some(index) =
            missing.filter(|_| self.added.iter().any(|&added| added != Added::Nothing))
        {
            self.zeros_returned.warn(format_args!(
                "accumulated sum {index} received no gradient, so `grads` gives zeros for it and a step \
                 would still decay its parameter; use `received` and `Update::maybe` to leave it out"
            ));
        }
        self.sums.views()
    }

    /// The sums, for clipping, unscaling or reducing them in place.
    pub fn grads_mut(&mut self) -> impl ExactSizeIterator<Item = ViewMut<'_, f32>> {
        self.sums.views().map(ViewMut::new)
    }

    /// Sets the sums to zero, in one launch.
    pub fn zero(&mut self, stream: &Stream) -> Result<()> {
        ops::zero(stream, &mut self.plan, self.sums.views().map(ViewMut::new))?;
        // A captured `zero` has not run yet, so the sums still hold what was added before it.
        if !stream.queue()?.is_capturing()? {
            let eager = self.added.iter_mut().filter(|added| **added == Added::SinceZero);
            eager.for_each(|added| *added = Added::Nothing);
        }
        Ok(())
    }
}

impl fmt::Debug for GradAccumulator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("GradAccumulator").field("plan", &self.plan).finish_non_exhaustive()
    }
}
