//! The mixed-precision step.

use std::mem::offset_of;

use fusedstep_kernels::abi::{
    Clip, DecideArgs, Flag, Groups, Operand, Progress, Scalar, StepCount,
};
use fusedstep_kernels::list;
use fusedstep_kernels::rules::norm::NormKind;

use super::{Optimizer, Param, Scaling};
use crate::algorithm::pipeline::Controls;
use crate::ops::scale_args;
use crate::plan::{Access, Call, Slot, Types};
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
        let mut call = self.plan.call(stream)?;
        call.each(updates, |call, Update { param, grad }| {
            if check_param(call, &self.params, param.0)? != self.params[call.index()].operand
                && !param.0.is_empty()
            {
                return Err(Error::ParameterMoved { tensor: call.describe("param") });
            }
            let grad = grad
                .map(|grad| call.check("grad", grad, Types::UpToF32, Access::Read))
                .transpose()?;
            call.set(Slot::GRAD, grad.unwrap_or(Operand::ABSENT));
            Ok(())
        })?;

        self.storage.retain(stream);
        let progress = self.progress.ptr(stream);
        let field = |offset| progress.field::<f32>(offset);
        let controls = Controls {
            groups: Groups::Table {
                groups: self.group_table.ptr(stream),
                group_of: self.group_of.ptr(stream),
            },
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
        call.finish(|launcher| {
            let tensor_norms = controls.running_norms.is_some();
            let inv_scale = Scalar::Device(self.scaler.inv_scale_ptr(stream));
            let decide = DecideArgs {
                squares: launcher.partials()[0],
                count: launcher.chunk_count(),
                scaler: self.scaler.ptr(stream),
                update_scaler: self.scaling != Scaling::Shared,
                progress,
                mailbox: self.mailbox.ptr(stream),
            };
            // SAFETY: the gradients were set above, without `f64`. `bind_params` set the other
            // columns, to our state and to the parameters that were just found at the same
            // addresses. Every other address is ours, and each launch reads what those before wrote.
            unsafe {
                launcher.norm_partials(Slot::GRAD, inv_scale, Flag::default(), tensor_norms)?;
                stream.launch(&list::control::decide, 1, decide)?;
                if tensor_norms {
                    let [l2, max] =
                        [NormKind::L2, NormKind::Max].map(|kind| launcher.norm_job(kind));
                    launcher.combine(l2, Some(max), 1, Flag::default())?;
                }
                A::KERNELS.launch(launcher, controls)
            }
        })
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

    /// Sets every column but the gradients'. The stream is not capturing.
    fn bind_params<'t>(
        &mut self,
        stream: &Stream,
        params: impl IntoIterator<Item = impl Into<TensorRef<'t>>>,
        masters: Masters,
    ) -> Result<()> {
        // Checked in full first, because the table must not change unless the call succeeds.
        let params: Vec<TensorRef<'t>> =
            params.into_iter().take(self.params.len() + 1).map(Into::into).collect();
        let mut call = self.plan.call(stream)?;
        call.distrust_borrows();
        let mut operands = Vec::new();
        call.each(&params, |call, &param| {
            check_param(call, &self.params, param).map(|operand| operands.push(operand))
        })?;
        call.check_overlap()?;

        call.each(operands, |call, operand| {
            let index = call.index();
            let master = self.storage.operand(index, State::MasterWeights);
            let (weight, copy) =
                if master.is_present() { (master, operand) } else { (operand, Operand::ABSENT) };
            call.set(Slot::WEIGHT, weight);
            call.set(Slot::COPY, copy);
            for (&state, slot) in A::STATES.iter().zip(Slot::STATE) {
                call.set(slot, self.storage.operand(index, state));
            }
            self.params[index].operand = operand;
            Ok(())
        })?;
        call.finish(|launcher| {
            if masters == Masters::Keep || self.params.iter().all(|param| param.dtype == DType::F32)
            {
                return Ok(());
            }
            let args = scale_args(launcher, Slot::COPY, Slot::WEIGHT, Scalar::Host(1.0));
            // SAFETY: both columns were set above. Only master weights, which are ours, are
            // written: a parameter without them has no copy, and is left out.
            unsafe { launcher.over_chunks(&list::scale::apply, args) }
        })?;
        stream.synchronize()
    }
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
