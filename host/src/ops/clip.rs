//! Clipping gradients in place by their global norm.

use fusedstep_kernels::abi::{self, Clip, Flag, NormJob, ScaleArgs};
use fusedstep_kernels::list;
use fusedstep_kernels::rules::norm::CLIP_EPSILON;

use super::Scalar;
use super::scale::scale_args;
use crate::plan::{Slot, Types};
use crate::{MaybeTensorMut, NormType, Plan, Result, Stream, ViewMut, settings};

/// `g ← g·min(max_norm / (G + 10⁻⁶), 1)`, where `G` is the norm of all gradients together.
///
/// This is `clip_grad_norm_`, without its read on the host. An [`Optimizer`](crate::Optimizer)
/// clips inside its step, which saves a pass.
#[derive(Debug)]
#[must_use = "an operation does nothing until it is run"]
pub struct ClipGradNorm<'a> {
    max_norm: Scalar<'a>,
    total: ViewMut<'a, f32>,
    norm_type: NormType,
    overflow: Option<ViewMut<'a, i32>>,
}

impl<'a> ClipGradNorm<'a> {
    /// Clips to `max_norm`, and writes `G` as it was before to the one element of `total`. A
    /// limit of infinity only measures.
    pub fn new(max_norm: impl Into<Scalar<'a>>, total: impl Into<ViewMut<'a, f32>>) -> Self {
        Self {
            max_norm: max_norm.into(),
            total: total.into(),
            norm_type: NormType::L2,
            overflow: None,
        }
    }

    /// The norm to use, by default L2.
    pub fn norm_type(self, norm_type: NormType) -> Self {
        Self { norm_type, ..self }
    }

    /// If `G` is not finite, raises `flag` and leaves the gradients alone. Without this, as in
    /// PyTorch, a NaN `G` makes them all NaN and an infinite one multiplies them by 0.
    pub fn overflow(self, flag: impl Into<ViewMut<'a, i32>>) -> Self {
        Self { overflow: Some(flag.into()), ..self }
    }

    /// Queues the operation. A gradient that is `None` is left out.
    pub fn run<'t>(
        self,
        stream: &Stream,
        plan: &mut Plan,
        grads: impl IntoIterator<Item = impl Into<MaybeTensorMut<'t>>>,
    ) -> Result<()> {
        let mut call = plan.call(stream)?;
        call.each(grads, |call, grad| match grad.into().0 {
            Some(grad) => call.write(Slot::X, "grad", grad.0, Types::UpToF32),
            None => call.leave_out(&[Slot::X]),
        })?;
        let max_norm = self.max_norm.bind(&mut call, "max_norm", settings::limit)?;
        let total = Some(call.output("total", self.total, 1)?);
        let overflow = call.flag(self.overflow)?;

        call.finish(|launcher| {
            let one = abi::Scalar::Host(1.0);
            let job =
                NormJob { total, per_tensor: None, ..launcher.norm_job(self.norm_type.kind()) };
            let args = ScaleArgs {
                clip: Clip { norm: total, max_norm, epsilon: CLIP_EPSILON },
                skip_non_finite_norm: overflow.0.is_some(),
                ..scale_args(launcher, Slot::X, Slot::X, one)
            };
            // SAFETY: the column is set for writing, without `f64`, and the call checked the rest.
            unsafe {
                launcher.norm_partials(
                    Slot::X,
                    one,
                    Flag::default(),
                    self.norm_type == NormType::Max,
                )?;
                launcher.combine(job, None, 1, overflow)?;
                launcher.over_chunks(&list::scale::apply, args)
            }
        })
    }
}
