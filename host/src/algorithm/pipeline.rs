//! The launches of one update, for every algorithm, stateless or not.

use fusedstep_kernels::abi::{
    Clip, CompactArgs, Flag, Groups, LambArgs, NormJob, PrepareArgs, Ptr, Scalar, StepCount,
    TensorNorms, UpdateArgs,
};
use fusedstep_kernels::kernel::{Entry, Kernel};
use fusedstep_kernels::list;
use fusedstep_kernels::rules::norm::NormKind;

use crate::Result;
use crate::plan::{Launcher, Slot};

/// An algorithm's kernels. They must agree on the type of the prepared step.
pub(crate) struct Kernels<Rule: 'static> {
    pub(crate) prepare: &'static Kernel<PrepareArgs<Rule>>,
    pub(crate) passes: Passes,
}

/// An update kernel for each [`Compact`](fusedstep_kernels::rules::compact::Compact), in order.
pub(crate) type CompactKernels = [&'static Kernel<CompactArgs>; 3];

#[derive(Clone, Copy)]
pub(crate) enum Passes {
    One(&'static Kernel<UpdateArgs>),
    /// One pass over compact state, with the rest of its [`CompactArgs`].
    Compact {
        kernel: &'static Kernel<CompactArgs>,
        keys: Ptr<u32>,
        counters: Ptr<u64>,
    },
    /// Moments, norms, then the update.
    Lamb,
    /// LAMB's moments alone, with the direction stored in [`Slot::COPY`].
    LambStage1,
}

/// What steers an update, besides its tensors.
pub(crate) struct Controls<Rule> {
    pub groups: Groups<Rule>,
    pub votes: Option<Ptr<f32>>,
    pub count: StepCount,
    pub lr: Option<Ptr<f32>>,
    pub decay_rates: Option<Ptr<f32>>,
    pub inv_scale: Scalar,
    pub clip: Clip,
    pub running_norms: Option<Ptr<f32>>,
    pub skip: Flag,
    pub overflow: Flag,
}

impl<Rule> Kernels<Rule> {
    /// Every kernel that [`Self::launch`] may use.
    pub(crate) fn entries(&self) -> Vec<&'static Entry> {
        let mut entries = vec![&self.prepare.entry];
        match self.passes {
            Passes::One(update) => entries.push(&update.entry),
            Passes::Compact { kernel, .. } => entries.push(&kernel.entry),
            Passes::LambStage1 => entries.push(&list::lamb_stages::first.entry),
            Passes::Lamb => entries.extend([
                &list::lamb::moments.entry,
                &list::norm::combine.entry,
                &list::lamb::update.entry,
            ]),
        }
        entries
    }

    /// Queues the update.
    ///
    /// # Safety
    /// The launcher's call set the gradient, weight, copy and state columns to types that these
    /// kernels take, and checked or owns every address in `controls`. If there are running norms,
    /// an earlier launch left the gradients' norms in the launcher's scratch.
    pub(crate) unsafe fn launch(
        &self,
        launcher: &Launcher<'_>,
        controls: Controls<Rule>,
    ) -> Result<()> {
        let Controls {
            groups,
            votes,
            count,
            lr,
            decay_rates,
            inv_scale,
            clip,
            running_norms,
            skip,
            overflow,
        } = controls;
        let (tensors, steps, grad) =
            (launcher.tensors(), launcher.scratch(), launcher.column(Slot::GRAD));
        let [l2, max] = launcher.norms();
        let tensor_norms = TensorNorms { running: running_norms, l2, max };
        let prepare = PrepareArgs {
            tensors,
            grad,
            votes,
            groups,
            count,
            lr,
            decay_rates,
            skip,
            inv_scale,
            clip,
            tensor_norms,
            steps,
        };
        let update = UpdateArgs {
            chunks: launcher.chunks(),
            steps,
            grad,
            weight: launcher.column(Slot::WEIGHT),
            copy: launcher.column(Slot::COPY),
            state: Slot::STATE.map(|slot| launcher.column(slot)),
            overflow,
        };
        let blocks = tensors.div_ceil(self.prepare.entry.bounds.threads);
        // SAFETY: the caller's conditions. `prepare` gets a thread for each tensor, and writes the
        // steps that the passes read.
        unsafe {
            launcher.stream.launch(self.prepare, blocks, prepare)?;
            match self.passes {
                Passes::One(kernel) => launcher.over_chunks(kernel, update),
                Passes::Compact { kernel, keys, counters } => {
                    launcher.over_chunks(kernel, CompactArgs { update, keys, counters })
                }
                Passes::Lamb => lamb(launcher, update),
                Passes::LambStage1 => {
                    launcher.over_chunks(&list::lamb_stages::first, lamb_args(launcher, update))
                }
            }
        }
    }
}

fn lamb_args(launcher: &Launcher<'_>, update: UpdateArgs) -> LambArgs {
    let [weight_squares, direction_squares] = launcher.partials();
    let [weight_norms, direction_norms] = launcher.norms();
    LambArgs { update, weight_squares, direction_squares, weight_norms, direction_norms }
}

/// # Safety
/// As for [`Kernels::launch`], and LAMB's steps are prepared.
unsafe fn lamb(launcher: &Launcher<'_>, update: UpdateArgs) -> Result<()> {
    let args = lamb_args(launcher, update);
    let job = |partials, norms| NormJob {
        kind: NormKind::L2,
        partials,
        total: None,
        per_tensor: Some(norms),
    };
    let weights = job(args.weight_squares, args.weight_norms);
    let directions = job(args.direction_squares, args.direction_norms);
    let per_chunk = list::lamb::moments.entry.bounds.blocks_per_chunk;
    // SAFETY: the caller's conditions, and each launch reads scratch that the one before wrote.
    unsafe {
        launcher.over_chunks(&list::lamb::moments, args)?;
        launcher.combine(weights, Some(directions), per_chunk, update.overflow)?;
        launcher.over_chunks(&list::lamb::update, args)
    }
}
