//! Norms of a list of tensors.

use fusedstep_kernels::abi::{NormJob, Ptr};

use super::Scalar;
use super::scalar::FlagUse;
use crate::plan::{Call, Slot, Types};
use crate::{Error, MaybeTensor, NormType, Plan, Result, Stream, ViewMut, settings};

/// Where norms go.
#[derive(Debug, Default)]
pub(super) struct NormOutputs<'a> {
    pub total: Option<ViewMut<'a, f32>>,
    pub per_tensor: Option<ViewMut<'a, f32>>,
}

type Output = Option<Ptr<f32>>;

impl NormOutputs<'_> {
    pub fn bind(self, call: &mut Call<'_>) -> Result<(Output, Output)> {
        let tensors = call.tensors();
        let total = self.total.map(|out| call.output("total", out, 1)).transpose()?;
        Ok((total, self.per_tensor.map(|out| call.output("per_tensor", out, tensors)).transpose()?))
    }
}

/// The norm of all tensors together, of each, or both. An empty tensor or list has norm 0.
///
/// The order of summation is fixed, so the same values give the same bits at any address. This is
/// Apex's `l2norm`, `l2norm_mp` and `unscale_l2norm`.
#[derive(Debug)]
#[must_use = "an operation does nothing until it is run"]
pub struct Norm<'a> {
    norm_type: NormType,
    outputs: NormOutputs<'a>,
    inv_scale: Scalar<'a>,
    flag: FlagUse<'a>,
}

impl<'a> Norm<'a> {
    /// A norm of this type. Give it at least one output.
    pub fn new(norm_type: NormType) -> Self {
        Self {
            norm_type,
            outputs: NormOutputs::default(),
            inv_scale: 1.0.into(),
            flag: FlagUse::None,
        }
    }

    /// The Euclidean norm.
    pub fn l2() -> Self {
        Self::new(NormType::L2)
    }

    /// Writes the norm of all tensors together to one element.
    pub fn total(mut self, out: impl Into<ViewMut<'a, f32>>) -> Self {
        self.outputs.total = Some(out.into());
        self
    }

    /// Writes one norm for each tensor.
    pub fn per_tensor(mut self, out: impl Into<ViewMut<'a, f32>>) -> Self {
        self.outputs.per_tensor = Some(out.into());
        self
    }

    /// Measures `x·inv_scale`, leaving `x` unchanged.
    pub fn unscale(self, inv_scale: impl Into<Scalar<'a>>) -> Self {
        Self { inv_scale: inv_scale.into(), ..self }
    }

    /// Raises `flag` if a norm that is written is not finite. Of this and
    /// [`Self::skip_or_raise`], the last call wins.
    pub fn overflow(self, flag: impl Into<ViewMut<'a, i32>>) -> Self {
        Self { flag: FlagUse::Raise(flag.into()), ..self }
    }

    /// Like [`Self::overflow`], but if `flag` is already raised, writes norms of 0 without reading.
    pub fn skip_or_raise(self, flag: impl Into<ViewMut<'a, i32>>) -> Self {
        Self { flag: FlagUse::SkipOrRaise(flag.into()), ..self }
    }

    /// Queues the operation. A tensor that is `None` counts as zeros.
    pub fn run<'t>(
        self,
        stream: &Stream,
        plan: &mut Plan,
        tensors: impl IntoIterator<Item = impl Into<MaybeTensor<'t>>>,
    ) -> Result<()> {
        let mut call = plan.call(stream)?;
        call.each(tensors, |call, x| match x.into().0 {
            Some(x) => call.read(Slot::X, "x", x, Types::UpToF32),
            None => call.leave_out(&[Slot::X]),
        })?;
        let (total, per_tensor) = self.outputs.bind(&mut call)?;
        if total.is_none() && per_tensor.is_none() {
            return Err(Error::MissingTensor { tensor: "`total` or `per_tensor`".into() });
        }
        let inv_scale = self.inv_scale.bind(&mut call, "inv_scale", settings::finite)?;
        let (skip, overflow) = self.flag.bind(&mut call)?;

        call.finish(|launcher| {
            let job = NormJob { total, per_tensor, ..launcher.norm_job(self.norm_type.kind()) };
            // SAFETY: the column is set, without `f64`, and the call checked the other addresses.
            unsafe {
                launcher.norm_partials(
                    Slot::X,
                    inv_scale,
                    skip,
                    self.norm_type == NormType::Max,
                )?;
                launcher.combine(job, None, 1, overflow)
            }
        })
    }
}
