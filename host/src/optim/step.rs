//! The mixed-precision step.

use std::mem::offset_of;
use std::sync::Arc;

use fusedstep_kernels::abi::{
    Clip, DecideArgs, Flag, Groups, Operand, Progress, Ptr, Scalar, Scaler, StepCount,
};
use fusedstep_kernels::list;
use fusedstep_kernels::rules::compact::Compact;
use fusedstep_kernels::rules::norm::NormKind;

use super::format::Part;
use super::ranks::{Ranks, SumNorms};
use super::{Optimizer, Param, Scaling};
use crate::algorithm::pipeline::{Controls, Kernels, Passes};
use crate::ops::scale_args;
use crate::plan::{Access, Call, Launcher, Slot, Types};
use crate::{Algorithm, DType, Error, Result, State, Stream, TensorMut, TensorRef};

/// One parameter and its gradient, for [`Optimizer::step`].
#[derive(Debug)]
pub struct Update<'a> {
    param: TensorMut<'a>,
    grad: Option<TensorRef<'a>>,
}

impl<'a> Update<'a> {
    /// A parameter with a gradient, which may be `f32`, `f16` or `bf16` whatever the parameter is.
    pub fn new(param: impl Into<TensorMut<'a>>, grad: impl Into<TensorRef<'a>>) -> Self {
        Self { param: param.into(), grad: Some(grad.into()) }
    }

    /// A parameter with no gradient this step. It, its state and its step count stay as they are.
    pub fn without_grad(param: impl Into<TensorMut<'a>>) -> Self {
        Self { param: param.into(), grad: None }
    }
}

impl<A: Algorithm> Optimizer<A> {
    /// Queues one step, given every parameter in the order that the builder was.
    ///
    /// One pass finds the norm of the unscaled gradients. If that is not finite, the whole step is
    /// skipped and no bit of any parameter or state changes. Otherwise a second pass unscales,
    /// clips and updates. Then the loss scale moves, unless the scaler is shared.
    ///
    /// It leaves the gradients unchanged, and they may be at new addresses each time. It does not
    /// wait for the device or allocate, except that each capture in a graph gets its own table and
    /// scratch: 32 bytes for each 8,192 elements and under 200 for each parameter. They are freed
    /// with the [`Graph`](crate::Graph), or with the optimizer if the graph is another library's.
    pub fn step<'t>(
        &mut self,
        stream: &Stream,
        updates: impl IntoIterator<Item = Update<'t>>,
    ) -> Result<()> {
        if self.partly_loaded {
            return Err(Error::PartlyLoaded);
        }
        let (launches, params) = (self.launches(stream), &self.params);
        let (Some(Ranks { plan, exchange }), Some(peers)) = (&mut self.ranks, &self.peers) else {
            let call = check_updates(self.plan.call(stream)?, params, updates)?;
            // SAFETY: the gradients were just set, and the parameters found at their addresses.
            return call.finish(|launcher| unsafe { launches.queue(launcher, None) });
        };

        if stream.retains() {
            stream.retain(&Arc::new(peers.communicator.clone()));
        }
        let ranks = &*peers.communicator;
        // SAFETY: `given` has the caller's gradients and, since it was built, the averages as its
        // outputs. Those are the gradients of `own`. The parameters were found at their addresses,
        // and are borrowed for writing.
        check_updates(plan.call(stream)?, params, updates)?.finish(|given| unsafe {
            exchange.average_grads(ranks, given)?;
            let sum_norms = |own: &Launcher<'_>| exchange.sum_norms(ranks, given, own);
            self.plan.call(stream)?.finish(|own| launches.queue(own, Some(&sum_norms)))?;
            exchange.gather_params(ranks, stream, |index| params[index].bytes(stream))
        })
    }

    /// The kernels for the state's format.
    pub(super) fn kernels(&self, stream: &Stream) -> Kernels<A::Rule> {
        let Some((format, kernels)) = self.storage.format.compact().zip(A::COMPACT_KERNELS) else {
            return A::KERNELS;
        };
        let (keys, counters) = (self.storage.keys.ptr(stream), self.storage.counters.ptr(stream));
        let passes = Passes::Compact { kernel: kernels[format as usize], keys, counters };
        Kernels { passes, ..A::KERNELS }
    }

    /// The addresses that steer a step. `stream`'s graph, if it has one, now keeps them alive.
    fn launches(&self, stream: &Stream) -> Launches<A> {
        self.storage.retain(stream);
        let progress = self.progress.ptr(stream);
        let field = |offset| progress.field::<f32>(offset);
        let controls = Controls {
            groups: Groups::Table {
                groups: self.group_table.ptr(stream),
                group_of: self.group_of.ptr(stream),
            },
            votes: self.ranks.as_ref().map(|ranks| ranks.exchange.votes(stream)),
            count: StepCount::Counters(self.storage.counters.ptr(stream)),
            lr: None,
            decay_rates: None,
            inv_scale: Scalar::Device(field(offset_of!(Progress, inv_scale))),
            clip: Clip {
                norm: Some(field(offset_of!(Progress, grad_norm))),
                max_norm: Scalar::Device(field(offset_of!(Progress, max_norm))),
                epsilon: A::CLIP_EPSILON,
            },
            running_norms: self.storage.running_norms(stream),
            // A norm that is not finite is what skips the step.
            skip: Flag::default(),
            overflow: Flag::default(),
        };
        Launches {
            kernels: self.kernels(stream),
            controls,
            inv_scale: Scalar::Device(self.scaler.inv_scale_ptr(stream)),
            scaler: self.scaler.ptr(stream),
            update_scaler: self.scaling != Scaling::Shared,
            progress,
            mailbox: self.mailbox.ptr(stream),
        }
    }

    /// Takes the parameters again, after you have changed their values and perhaps moved them.
    /// Waits for `stream`.
    ///
    /// Master weights restart from the parameters' values; without this call, the next step would
    /// overwrite your changes. So call it before [`load`](Self::load), not after.
    pub fn reload_params<'t>(
        &mut self,
        stream: &Stream,
        params: impl IntoIterator<Item = impl Into<TensorRef<'t>>>,
    ) -> Result<()> {
        stream.eager("reloading parameters")?;
        self.bind_params(stream, params, Masters::Restart)
    }

    /// Takes the parameters' new addresses, after you have moved them. Waits for `stream`.
    ///
    /// Master weights and all other state are kept. A graph that was captured before still uses
    /// the old addresses, so capture it again.
    pub fn rebind_params<'t>(
        &mut self,
        stream: &Stream,
        params: impl IntoIterator<Item = impl Into<TensorRef<'t>>>,
    ) -> Result<()> {
        stream.eager("rebinding parameters")?;
        self.bind_params(stream, params, Masters::Keep)
    }

    /// Sets every column but the caller's gradients'. The stream is not capturing.
    fn bind_params<'t>(
        &mut self,
        stream: &Stream,
        params: impl IntoIterator<Item = impl Into<TensorRef<'t>>>,
        masters: Masters,
    ) -> Result<()> {
        // Checked in full first, because the table must not change unless the call succeeds.
        let params: Vec<TensorRef<'t>> =
            params.into_iter().take(self.params.len() + 1).map(Into::into).collect();
        let whole = self.ranks.as_mut().map_or(&mut self.plan, |ranks| &mut ranks.plan);
        let mut call = whole.call(stream)?;
        call.distrust_borrows();
        let mut operands = Vec::new();
        call.each(&params, |call, &param| {
            check_param(call, &self.params, param).map(|operand| operands.push(operand))
        })?;
        call.check_overlap()?;

        let compact = self.storage.format.compact();
        let mut call = self.plan.call(stream)?;
        call.each(operands, |call, operand| {
            let index = call.index();
            let part = |part| self.storage.operand(index, part);
            let master =
                part(compact.map_or(Part::State(State::MasterWeights), |_| Part::Remainder));
            let (weight, copy) =
                if master.is_present() { (master, operand) } else { (operand, Operand::ABSENT) };
            call.set(Slot::WEIGHT, weight);
            call.set(Slot::COPY, copy);
            for (&state, slot) in A::STATES.iter().zip(Slot::STATE) {
                call.set(slot, part(Part::State(state)));
            }
            if compact == Some(Compact::EightBit) {
                let moments = self.groups[self.params[index].group].settings.used_states().len();
                call.set(Slot::FLOORS, part(Part::Floors(moments)));
            }
            if let Some(ranks) = &self.ranks {
                call.set(Slot::GRAD, ranks.exchange.average(index));
            }
            self.params[index].operand = operand;
            Ok(())
        })?;
        call.finish(|launcher| {
            if masters == Masters::Keep || self.params.iter().all(|param| param.dtype == DType::F32)
            {
                return Ok(());
            }
            if compact.is_some() {
                return self.storage.clear_remainders(stream);
            }
            let args = scale_args(launcher, Slot::COPY, Slot::WEIGHT, Scalar::Host(1.0));
            // SAFETY: both columns were set above. Only master weights, which are ours, are
            // written: a parameter without them has no copy, and is left out.
            unsafe { launcher.over_chunks(&list::scale::apply, args) }
        })?;
        stream.synchronize()
    }
}

/// What a step's kernels need besides the tensors.
struct Launches<A: Algorithm> {
    kernels: Kernels<A::Rule>,
    controls: Controls<A::Rule>,
    /// The scaler's, before this step moves it.
    inv_scale: Scalar,
    scaler: Ptr<Scaler>,
    update_scaler: bool,
    progress: Ptr<Progress>,
    mailbox: Ptr<u64>,
}

impl<A: Algorithm> Launches<A> {
    /// Queues the norm, the decision and the update.
    ///
    /// # Safety
    /// `launcher` is of the optimizer's own plan. The gradients' column is set, without `f64`, and
    /// the parameters are live at their registered addresses and borrowed for writing.
    unsafe fn queue(self, launcher: &Launcher<'_>, sum_norms: Option<SumNorms<'_>>) -> Result<()> {
        let Self { kernels, controls, inv_scale, scaler, update_scaler, progress, mailbox } = self;
        let tensor_norms = controls.running_norms.is_some();
        // SAFETY: the caller's conditions, and `bind_params` set the other columns. Every other
        // address is the optimizer's, and each launch reads what those before wrote.
        unsafe {
            launcher.norm_partials(Slot::GRAD, inv_scale, Flag::default(), tensor_norms)?;
            let (squares, count) = match sum_norms {
                Some(sum_norms) => (sum_norms(launcher)?, 1),
                None => (launcher.partials()[0], launcher.chunk_count()),
            };
            let decide = DecideArgs { squares, count, scaler, update_scaler, progress, mailbox };
            launcher.stream.launch(&list::control::decide, 1, decide)?;
            if tensor_norms {
                let [l2, max] = [NormKind::L2, NormKind::Max].map(|kind| launcher.norm_job(kind));
                launcher.combine(l2, Some(max), 1, Flag::default())?;
            }
            kernels.launch(launcher, controls)
        }
    }
}

/// Checks that the parameters are the registered ones, and sets the gradients' column.
#[inline(always)]
fn check_updates<'c, 't>(
    mut call: Call<'c>,
    registered: &[Param],
    updates: impl IntoIterator<Item = Update<'t>>,
) -> Result<Call<'c>> {
    call.each(updates, |call, Update { param, grad }| {
        check_unmoved(call, registered, param.0)?;
        let grad =
            grad.map(|grad| call.check("grad", grad, Types::UpToF32, Access::Read)).transpose()?;
        call.set(Slot::GRAD, grad.unwrap_or(Operand::ABSENT));
        Ok(())
    })?;
    Ok(call)
}

/// [`check_param`], and its address too.
#[inline(always)]
pub(super) fn check_unmoved(
    call: &mut Call<'_>,
    registered: &[Param],
    param: TensorRef<'_>,
) -> Result<()> {
    if check_param(call, registered, param)? != registered[call.index()].operand
        && !param.is_empty()
    {
        return Err(Error::ParameterMoved { tensor: call.describe("param") });
    }
    Ok(())
}

/// What becomes of the master weights when the parameters are taken again.
#[derive(Clone, Copy, PartialEq)]
enum Masters {
    Keep,
    Restart,
}

/// Checks the call's current parameter against what was registered, except for its address.
#[inline(always)]
fn check_param(call: &mut Call<'_>, registered: &[Param], param: TensorRef<'_>) -> Result<Operand> {
    let operand = call.check("param", param, Types::UpToF32, Access::Write)?;
    if param.dtype() != registered[call.index()].dtype {
        let expected = "the type that it was registered with";
        return Err(Error::WrongType {
            tensor: call.describe("param"),
            found: param.dtype(),
            expected,
        });
    }
    Ok(operand)
}
