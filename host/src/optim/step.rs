//! The mixed-precision step.

use std::mem::offset_of;
use std::sync::Arc;

use fusedstep_kernels::abi::{
    Clip, Controls, DecideArgs, Flag, NormJob, Operand, Progress, Ptr, Scalar, Steering, StepCount,
    TensorNorms, WatchArgs,
};
use fusedstep_kernels::list;
use fusedstep_kernels::rules::norm::NormKind;

use super::control::{Control, Scaling};
use super::family::Families;
use super::mailbox::NormMailbox;
use super::model::Ranks;
use super::object::{Latest, Optimizer};
use super::params::check_unmoved;
use super::registry::Param;
use super::state::Storage;
use crate::algorithm::columns;
use crate::check::{Access, Types};
use crate::distributed::{Communicator, Exchange, Mode};
use crate::memory::{Array, Shapeless};
use crate::plan::{Call, Launcher, Slot};
use crate::{GroupSettings, MaybeTensor, Result, Stream, TensorMut, TensorRef, ViewMut};

/// One parameter and its gradient, for [`Optimizer::step`].
#[derive(Debug)]
pub struct Update<'a> {
    // A step needs no shapes, which would nearly double what it copies for each parameter.
    param: Shapeless<'a>,
    grad: Option<Shapeless<'a>>,
}

impl<'a> Update<'a> {
    /// A parameter with a gradient, which may be `f32`, `f16` or `bf16` whatever the parameter is.
    pub fn new(param: impl Into<TensorMut<'a>>, grad: impl Into<TensorRef<'a>>) -> Self {
        Self::maybe(param, MaybeTensor(Some(grad.into())))
    }

    /// A parameter with no gradient this step. It, its state and its step count stay as they are.
    pub fn without_grad(param: impl Into<TensorMut<'a>>) -> Self {
        Self::maybe(param, MaybeTensor(None))
    }

    /// [`new`](Self::new) for a gradient that is `Some`, and otherwise
    /// [`without_grad`](Self::without_grad).
    pub fn maybe(param: impl Into<TensorMut<'a>>, grad: impl Into<MaybeTensor<'a>>) -> Self {
        Self { param: param.into().0.shapeless(), grad: grad.into().0.map(TensorRef::shapeless) }
    }
}

impl<A: GroupSettings> Optimizer<A> {
    /// Queues one step, given every parameter in the order that it was added.
    ///
    /// One pass finds the norm of the unscaled gradients. If that is not finite, the whole step is
    /// skipped and no bit of any parameter or state changes. Otherwise a second pass unscales,
    /// clips and updates. Then the loss scale moves, unless the scaler is shared.
    ///
    /// It leaves the gradients unchanged, and they may be at new addresses each time. It does not
    /// wait for the device or allocate, except that each capture in a graph gets its own table and
    /// scratch: 32 bytes for each 8,192 elements and under 200 for each parameter. They are freed
    /// with the [`Graph`](crate::Graph), or with the optimizer if the graph is another library's.
    ///
    /// The first step after a [load](Self::load_with) may wait, to check the parameters.
    pub fn step<'t>(
        &mut self,
        stream: &Stream,
        updates: impl IntoIterator<Item = Update<'t>>,
    ) -> Result<()> {
        self.require_ready()?;
        let queue = stream.queue()?;
        let is_capturing = queue.is_capturing()?;
        if is_capturing {
            self.graphs.capture(stream, &self.model.plan)?;
            self.model.storage.retain(stream);
        }
        let (plan, ranks) = (&mut self.model.plan, &mut self.model.ranks);
        let (params, graphs) = (&self.model.registry.params, &self.graphs);
        let launches = Launches {
            control: &self.control,
            storage: &self.model.storage,
            families: &self.model.families,
            has_running_norms: self.model.has_running_norms,
            grad_norms: self.model.grad_norms.as_ref(),
            norm_mailbox: self.model.norm_mailbox.as_ref(),
            clip_epsilon: self.model.clip_epsilon,
        };
        // SAFETY: both callers have a launcher of the model's plan, whose call checked the device.
        // The gradients are set, and the parameters were found at their registered addresses.
        let queue_all = |own: &Launcher<'_>, others: Option<Others<'_>>| unsafe {
            if !is_capturing {
                graphs.upload(queue)?;
            }
            launches.queue(own, others)
        };

        let mut finish_loading = || match is_capturing {
            true => Ok(()),
            // SAFETY: both callers have just found the parameters at their registered addresses.
            false => unsafe { self.resumption.before_step(stream, params, self.peers.as_ref()) },
        };

        if let (Some(Ranks { plan: whole, exchange }), Some(peers)) = (ranks, &self.peers) {
            if stream.retains() {
                stream.retain(&Arc::new(peers.communicator.clone()));
            }
            let (ranks, is_sharded) =
                (&*peers.communicator, self.model.options.mode == Some(Mode::Sharded));
            let call = check_updates(whole.call(stream)?, Slot::X, params, updates)?;
            finish_loading()?;
            // SAFETY: `given` has the caller's gradients, and the averages as its outputs. Those
            // are the gradients of `own`. The parameters are live, and borrowed for writing.
            call.finish(|given| unsafe {
                exchange.average_grads(ranks, given)?;
                let others = Others { ranks, exchange, given, is_sharded };
                plan.call(stream)?.finish(|own| queue_all(own, Some(others)))?;
                let bytes = |index: usize| params[index].tensor(stream).region.as_bytes();
                exchange.gather_params(ranks, stream, bytes)
            })?;
        } else {
            let call = check_updates(plan.call(stream)?, columns::GRAD, params, updates)?;
            finish_loading()?;
            call.finish(|own| queue_all(own, None))?;
        }
        if is_capturing {
            // SAFETY: the step has just been captured.
            unsafe { self.resumption.guard_replays(stream, params) };
        }
        self.latest = Latest::Step;
        Ok(())
    }
}

/// What a step's kernels need besides the tensors. Most fields are the model's.
struct Launches<'a> {
    control: &'a Control,
    storage: &'a Storage,
    families: &'a Families,
    has_running_norms: bool,
    grad_norms: Option<&'a Array<f32>>,
    norm_mailbox: Option<&'a NormMailbox>,
    clip_epsilon: f32,
}

/// The other ranks of a distributed step.
#[derive(Clone, Copy)]
struct Others<'a> {
    ranks: &'a dyn Communicator,
    exchange: &'a Exchange,
    /// The launcher for the caller's own gradients.
    given: &'a Launcher<'a>,
    is_sharded: bool,
}

impl Launches<'_> {
    /// Queues the norm, the decision and the update.
    ///
    /// # Safety
    /// `launcher` is of the model's own plan. The gradients' column is set, without `f64`, and the
    /// parameters are live at their registered addresses and borrowed for writing.
    unsafe fn queue(&self, launcher: &Launcher<'_>, others: Option<Others<'_>>) -> Result<()> {
        let (stream, control) = (launcher.stream, self.control);
        let controls = self.controls(stream, others.map(|others| others.exchange.votes(stream)));
        // The norm is unscaled by the scaler itself, since `decide` has not moved that yet.
        let inv_scale = Scalar::Device(control.scaler.inv_scale_ptr(stream));
        let average_rate = control.steering.ptr(stream).field(offset_of!(Steering, average_rate));
        // SAFETY: the caller's conditions, and `Model::set_columns` set the other columns. Every
        // other address is the optimizer's, and each launch reads what those before it wrote.
        unsafe {
            launcher.norm_partials(
                columns::GRAD,
                inv_scale,
                Flag::default(),
                self.has_running_norms,
            )?;
            let (squares, count) = match others {
                Some(Others { ranks, exchange, given, .. }) => {
                    (exchange.sum_norms(ranks, given, launcher)?, 1)
                }
                None => (launcher.partials()[0], launcher.chunk_count()),
            };
            let decide = DecideArgs {
                squares,
                count,
                scaler: control.scaler.ptr(stream),
                update_scaler: control.scaling != Scaling::Shared,
                progress: control.progress.ptr(stream),
                mailbox: control.mailbox.words.ptr(stream),
            };
            stream.launch(&list::control::decide, 1, decide)?;
            self.norm_of_each(launcher, &controls, others)?;
            self.families.launch(launcher, controls, average_rate)
        }
    }

    /// Queues each gradient's own norms, and their posting to the host, if anything needs them.
    /// They come from the partial sums of the global norm, so no gradient is read again.
    ///
    /// # Safety
    /// As for [`Self::queue`], after the launches of the partial sums and of `decide`.
    unsafe fn norm_of_each(
        &self,
        launcher: &Launcher<'_>,
        controls: &Controls,
        others: Option<Others<'_>>,
    ) -> Result<()> {
        let Some(norms) = self.grad_norms else { return Ok(()) };
        let (stream, tensors) = (launcher.stream, launcher.tensors());
        let TensorNorms { l2, max, .. } = controls.tensor_norms;
        let job = |kind, out| NormJob { per_tensor: Some(out), ..launcher.norm_job(kind) };
        let maxima = self.has_running_norms.then(|| job(NormKind::Max, max));
        // SAFETY: the caller's conditions, and `norms` has room for two norms of each tensor.
        unsafe { launcher.combine(job(NormKind::L2, l2), maxima, 1, Flag::default()) }?;

        let Some(mailbox) = self.norm_mailbox else { return Ok(()) };
        if let Some(others) = others.filter(|others| others.is_sharded && tensors != 0) {
            // Every rank but a tensor's owner has a norm of 0 for it.
            others.ranks.sum(stream, ViewMut::new(norms.view(0..tensors as usize)), None)?;
        }
        let args = WatchArgs {
            tensors,
            grad: launcher.column(columns::GRAD),
            votes: controls.votes,
            norms: l2,
            progress: self.control.progress.ptr(stream),
            latest: mailbox.latest.ptr(stream),
            last_skipped: mailbox.last_skipped.ptr(stream),
        };
        let kernel = &list::watch::post;
        // SAFETY: the caller's conditions. Each tensor has a thread, and a word in each mailbox.
        unsafe { stream.launch(kernel, tensors.div_ceil(kernel.entry.bounds.threads), args) }
    }

    /// What steers the update. All of it is on the device, so that graphs follow its changes.
    fn controls(&self, stream: &Stream, votes: Option<Ptr<f32>>) -> Controls {
        let (progress, steering) =
            (self.control.progress.ptr(stream), self.control.steering.ptr(stream));
        let tensor_norms = |norms: &Array<f32>| TensorNorms {
            running: Some(self.storage.running_norms.ptr(stream)),
            l2: norms.ptr(stream),
            max: norms.ptr(stream).at(norms.len() / 2),
        };
        Controls {
            votes,
            count: StepCount::Counters(self.storage.counters.ptr(stream)),
            lr: None,
            lr_multiplier: Some(steering.field(offset_of!(Steering, lr_multiplier))),
            decay_rates: None,
            inv_scale: Scalar::Device(progress.field(offset_of!(Progress, inv_scale))),
            clip: Clip {
                norm: Some(progress.field(offset_of!(Progress, grad_norm))),
                max_norm: Scalar::Device(steering.field(offset_of!(Steering, max_norm))),
                epsilon: self.clip_epsilon,
            },
            tensor_norms: self.grad_norms.map_or(TensorNorms::none(), tensor_norms),
            // No flag is needed: a norm that is not finite is what skips the step.
            skip: Flag::default(),
            overflow: Flag::default(),
        }
    }
}

/// Checks that the parameters are the registered ones, and puts the gradients in column `grads`.
#[inline(always)]
fn check_updates<'c, 't>(
    mut call: Call<'c>,
    grads: Slot,
    registered: &[Param],
    updates: impl IntoIterator<Item = Update<'t>>,
) -> Result<Call<'c>> {
    call.each(updates, |call, Update { param, grad }| {
        check_unmoved(call, registered, param.tensor())?;
        let grad = grad.map(|grad| call.check("grad", grad.tensor(), Types::UpToF32, Access::Read));
        call.set(grads, grad.transpose()?.unwrap_or(Operand::ABSENT));
        Ok(())
    })?;
    Ok(call)
}
