//! Scaling, unscaling and converting.

use fusedstep_kernels::abi::{self, Clip, Flag, NormJob, ScaleArgs, ScaleNormArgs};
use fusedstep_kernels::list;
use fusedstep_kernels::rules::norm::NormKind;

use super::Scalar;
use super::norm::NormOutputs;
use crate::plan::{Launcher, Slot, Types};
use crate::{Plan, Result, Stream, TensorMut, TensorRef, ViewMut, settings};

/// One input of [`Scale`] and its output.
#[derive(Debug)]
pub struct ScaleTensors<'a> {
    /// The input and the output. If this is `None`, the operation skips this entry.
    pair: Option<(TensorRef<'a>, TensorMut<'a>)>,
}

impl<'a> ScaleTensors<'a> {
    /// Scales `x` into `out`, which may have another type.
    pub fn new(x: impl Into<TensorRef<'a>>, out: impl Into<TensorMut<'a>>) -> Self {
        Self { pair: Some((x.into(), out.into())) }
    }

    /// Scales `x` where it is.
    pub fn in_place(x: impl Into<TensorMut<'a>>) -> Self {
        Self::in_place_if(Some(x.into()))
    }

    /// Scales `x` where it is, if there is one.
    pub(crate) fn in_place_if(x: Option<TensorMut<'a>>) -> Self {
        Self { pair: x.map(|out| (out.0, out)) }
    }
}

/// `out = x·factor`, for every element.
///
/// This is Apex's `scale`, `scale_check_overflow` and `l2norm_scale`, and PyTorch's
/// `non_finite_check_and_unscale`.
#[derive(Debug)]
#[must_use = "an operation does nothing until it is run"]
pub struct Scale<'a> {
    factor: Scalar<'a>,
    overflow: Option<ViewMut<'a, i32>>,
    keep_non_finite: bool,
    norms: NormOutputs<'a>,
}

impl<'a> Scale<'a> {
    /// Multiplies by `factor`.
    pub fn new(factor: impl Into<Scalar<'a>>) -> Self {
        Self {
            factor: factor.into(),
            overflow: None,
            keep_non_finite: false,
            norms: NormOutputs::default(),
        }
    }

    /// Raises `flag` if an input, a stored result or a norm is not finite.
    pub fn overflow(self, flag: impl Into<ViewMut<'a, i32>>) -> Self {
        Self { overflow: Some(flag.into()), ..self }
    }

    /// Copies non-finite elements as they are, instead of multiplying them.
    pub fn keep_non_finite(self) -> Self {
        Self { keep_non_finite: true, ..self }
    }

    /// Also writes the L2 norm of all inputs together, before scaling. Not for `f64`.
    pub fn total_norm(mut self, out: impl Into<ViewMut<'a, f32>>) -> Self {
        self.norms.total = Some(out.into());
        self
    }

    /// Also writes the L2 norm of each input, before scaling. Not for `f64`.
    pub fn per_tensor_norms(mut self, out: impl Into<ViewMut<'a, f32>>) -> Self {
        self.norms.per_tensor = Some(out.into());
        self
    }

    /// Queues the operation.
    pub fn run<'t>(
        self,
        stream: &Stream,
        plan: &mut Plan,
        tensors: impl IntoIterator<Item = ScaleTensors<'t>>,
    ) -> Result<()> {
        let mut call = plan.call(stream)?;
        let (total, per_tensor) = self.norms.bind(&mut call)?;
        let measures = total.is_some() || per_tensor.is_some();
        let mut types = measures.then_some(Types::UpToF32);
        call.each(tensors, |call, ScaleTensors { pair }| {
            let Some((x, out)) = pair else { return call.leave_out(&[Slot::X, Slot::OUT]) };
            let types = *types.get_or_insert(Types::following(x.dtype()));
            call.read_or_alias(Slot::X, "x", (x, out.0), types)?;
            call.write(Slot::OUT, "out", out.0, types)
        })?;
        let factor = self.factor.bind(&mut call, "factor", settings::finite)?;
        let overflow = call.flag(self.overflow)?;

        call.finish(|launcher| {
            let scale = ScaleArgs {
                overflow,
                keep_non_finite: self.keep_non_finite,
                ..scale_args(launcher, Slot::X, Slot::OUT, factor)
            };
            let (fused, [squares, _]) = (&list::scale_and_norm::apply, launcher.partials());
            // SAFETY: both columns are set, to `f64` only for the `f64` kernel, and the call
            // checked the other addresses. The fused kernel writes the partials that are combined:
            // only `LossScaler` leaves tensors out, and it asks for no norms.
            unsafe {
                if measures {
                    launcher.over_chunks(fused, ScaleNormArgs { scale, squares })?;
                    let job = NormJob { kind: NormKind::L2, partials: squares, total, per_tensor };
                    launcher.combine(job, None, fused.entry.bounds.blocks_per_chunk, overflow)
                } else if types == Some(Types::F64) {
                    launcher.over_chunks(&list::scale_f64::apply, scale)
                } else {
                    launcher.over_chunks(&list::scale::apply, scale)
                }
            }
        })
    }
}

/// `out = x·factor`, with no options.
pub(crate) fn scale_args(
    launcher: &Launcher<'_>,
    x: Slot,
    out: Slot,
    factor: abi::Scalar,
) -> ScaleArgs {
    ScaleArgs {
        chunks: launcher.chunks(),
        x: launcher.column(x),
        out: launcher.column(out),
        factor,
        clip: Clip::NONE,
        skip_non_finite_norm: false,
        overflow: Flag::default(),
        keep_non_finite: false,
    }
}
