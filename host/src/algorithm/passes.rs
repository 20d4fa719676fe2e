//! The launches of one update: `prepare`, and then the passes that are the algorithm's own.

use fusedstep_kernels::abi::{
    AverageArgs, Controls, Groups, PrepareArgs, Ptr, TensorStep, UpdateArgs,
};
use fusedstep_kernels::kernel::Kernel;
use fusedstep_kernels::rules::Prepare;
use fusedstep_kernels::rules::compact::Compact;

use super::columns;
use crate::Result;
use crate::memory::{Array, Shape};
use crate::plan::{Launcher, SCRATCH_BYTES_PER_TENSOR};

/// The launches that apply prepared steps of type `Step`, with any scratch that they need.
pub(crate) trait Passes<Step: Prepare>: Send + Sync {
    /// Queues them. A tensor whose step is not `active` must be left untouched.
    ///
    /// # Safety
    /// `update` is `launcher`'s, whose columns hold what these passes were made for, and an earlier
    /// launch prepared the step of every tensor that has chunks.
    unsafe fn launch(&self, launcher: &Launcher<'_>, update: UpdateArgs<Step>) -> Result<()>;
}

/// The parameters of an `Optimizer` that share one algorithm and one state format.
pub(crate) struct Members<'a, Settings: ?Sized> {
    /// The settings of their groups.
    pub groups: Vec<&'a Settings>,
    pub params: &'a [Member<'a>],
    /// How many parameters the optimizer has in all.
    pub tensors: usize,
    /// How their state is stored, unless it is in full.
    pub compact: Option<Compact>,
    /// Whether the passes must update the moving average too.
    pub averages: bool,
    /// The most scratch to allocate, unless one matrix needs more.
    pub max_scratch_bytes: usize,
    /// For each of the optimizer's parameters, its key to the bits that round its state.
    pub keys: &'a Array<u32>,
    /// For each of the optimizer's parameters, its step number once `prepare` has run.
    pub counters: &'a Array<u64>,
}

/// One of [`Members`].
#[cfg_attr(
    not(any(test, feature = "muon")),
    expect(dead_code, reason = "only algorithms on matrices read all of it")
)]
pub(crate) struct Member<'a> {
    /// Its row in the launcher's columns.
    pub index: usize,
    /// Its group's position in [`Members::groups`].
    pub group: usize,
    pub name: &'a str,
    pub shape: Shape,
    /// The elements to update here: all of them, or none if another rank updates it.
    pub len: usize,
}

/// A whole update, with the type of its prepared step hidden.
pub(crate) trait Launch<Settings> {
    /// Queues it. `average_rate` is read only by passes that were made to keep an average.
    ///
    /// # Safety
    /// The launcher's call set the [`columns`] to what the passes were made for, and checked or
    /// owns every other address. Every tensor that has chunks has a group. If `controls` has
    /// running norms, an earlier launch wrote the gradients' norms.
    unsafe fn launch(
        &self,
        launcher: &Launcher<'_>,
        groups: Groups<Settings>,
        controls: Controls,
        average_rate: Option<Ptr<f32>>,
    ) -> Result<()>;
}

/// A `prepare` kernel and the passes that follow it. Both name the same `Step`, so kernels of
/// different rules cannot be paired.
pub(crate) struct Pipeline<'a, Step: Prepare> {
    pub prepare: &'static Kernel<PrepareArgs<Step>>,
    pub passes: &'a dyn Passes<Step>,
}

impl<Step: Prepare> Launch<Step::Settings> for Pipeline<'_, Step> {
    unsafe fn launch(
        &self,
        launcher: &Launcher<'_>,
        groups: Groups<Step::Settings>,
        controls: Controls,
        average_rate: Option<Ptr<f32>>,
    ) -> Result<()> {
        const { assert!(size_of::<TensorStep<Step>>() <= SCRATCH_BYTES_PER_TENSOR) };
        let (tensors, steps) = (launcher.tensors(), launcher.scratch());
        let grad = launcher.column(columns::GRAD);
        let update = UpdateArgs {
            chunks: launcher.chunks(),
            steps,
            grad,
            weight: launcher.column(columns::WEIGHT),
            copy: launcher.column(columns::COPY),
            state: columns::STATE.map(|slot| launcher.column(slot)),
            overflow: controls.overflow,
            average: AverageArgs {
                values: launcher.column(columns::AVERAGE),
                rate: average_rate.unwrap_or(Ptr::new(0)),
            },
        };
        let prepare = PrepareArgs { tensors, grad, groups, controls, steps };
        let blocks = tensors.div_ceil(self.prepare.entry.bounds.threads);
        // SAFETY: the caller's conditions. `prepare` gets a thread and room for each tensor's step.
        unsafe {
            launcher.stream.launch(self.prepare, blocks, prepare)?;
            self.passes.launch(launcher, update)
        }
    }
}
