//! Apex's older LAMB in two calls, between which the caller finds the norms.

use fusedstep_kernels::abi::{Groups, LambStage2Args};
use fusedstep_kernels::list;
use fusedstep_kernels::rules::lamb;

use super::scalar::FlagUse;
use super::{Scalar, Step};
use crate::algorithm::{Definition, Launch, Pipeline, StoredDirection, columns};
use crate::check::Types;
use crate::plan::Slot;
use crate::{
    DType, Lamb, Plan, Result, State, Stream, TensorMut, TensorRef, View, ViewMut, settings,
};

/// One parameter's tensors for [`LambStage1`].
#[derive(Debug)]
pub struct LambStage1Tensors<'a> {
    /// The parameter, which is only read.
    pub param: TensorRef<'a>,
    /// Its gradient.
    pub grad: TensorRef<'a>,
    /// `m`.
    pub first_moment: ViewMut<'a, f32>,
    /// `v`.
    pub second_moment: ViewMut<'a, f32>,
    /// Receives the direction `u`.
    pub direction: TensorMut<'a>,
}

/// The first half of a [`Lamb`] step: updates the moments and stores the direction `u`.
///
/// [`Step`] does both halves, in fewer passes and with no tensor for `u`.
#[derive(Debug)]
#[must_use = "an operation does nothing until it is run"]
pub struct LambStage1<'a>(Step<'a, Lamb>);

impl<'a> LambStage1<'a> {
    /// The first half of `step`, with its settings, scaling, clipping, decay and flag.
    pub fn new(step: Step<'a, Lamb>) -> Self {
        Self(step)
    }

    /// Queues the operation.
    pub fn run<'t>(
        self,
        stream: &Stream,
        plan: &mut Plan,
        tensors: impl IntoIterator<Item = LambStage1Tensors<'t>>,
    ) -> Result<()> {
        let mut call = plan.call(stream)?;
        let (group, controls) = self.0.bind(&mut call)?;
        call.each(tensors, |call, tensors| {
            let [m, v] =
                [tensors.first_moment, tensors.second_moment].map(|view| TensorMut::from(view).0);
            call.read(columns::WEIGHT, "param", tensors.param, Types::UpToF32)?;
            call.read(columns::GRAD, "grad", tensors.grad, Types::UpToF32)?;
            call.write(columns::STATE[0], State::FirstMoment.name(), m, Types::Only(DType::F32))?;
            call.write(columns::STATE[1], State::SecondMoment.name(), v, Types::Only(DType::F32))?;
            call.write(columns::COPY, "direction", tensors.direction.0, Types::UpToF32)
        })?;
        let update = Pipeline { prepare: Lamb::PREPARE, passes: &StoredDirection };
        // SAFETY: the columns are set, without `f64`, and this pass does not write the weights.
        call.finish(|launcher| unsafe {
            update.launch(launcher, Groups::One(group), controls, None)
        })
    }
}

/// One parameter's tensors for [`LambStage2`].
#[derive(Debug)]
pub struct LambStage2Tensors<'a> {
    /// The parameter.
    pub param: TensorMut<'a>,
    /// The direction `u` that [`LambStage1`] stored.
    pub direction: TensorRef<'a>,
}

/// The second half of a [`Lamb`] step: `p ← p − lr·r·u`. It applies no decay: that is in `u`.
#[derive(Debug)]
#[must_use = "an operation does nothing until it is run"]
pub struct LambStage2<'a> {
    lamb: Lamb,
    param_norms: View<'a, f32>,
    direction_norms: View<'a, f32>,
    lr: Scalar<'a>,
    flag: FlagUse<'a>,
}

impl<'a> LambStage2<'a> {
    /// Takes each tensor's `‖p‖` and `‖u‖`. Of `lamb`, only the learning rate matters, and whether
    /// `weight_decay` or `always_adapt` turns the trust ratio on.
    pub fn new(
        lamb: Lamb,
        param_norms: impl Into<View<'a, f32>>,
        direction_norms: impl Into<View<'a, f32>>,
    ) -> Self {
        let (param_norms, direction_norms) = (param_norms.into(), direction_norms.into());
        Self { lamb, param_norms, direction_norms, lr: lamb.lr.into(), flag: FlagUse::None }
    }

    /// See [`Step::device_lr`].
    pub fn device_lr(self, lr: impl Into<View<'a, f32>>) -> Self {
        Self { lr: Scalar::Device(lr.into()), ..self }
    }

    /// Writes nothing if `flag` is not zero.
    pub fn skip_if(self, flag: impl Into<View<'a, i32>>) -> Self {
        Self { flag: FlagUse::Skip(flag.into()), ..self }
    }

    /// Queues the operation.
    pub fn run<'t>(
        self,
        stream: &Stream,
        plan: &mut Plan,
        tensors: impl IntoIterator<Item = LambStage2Tensors<'t>>,
    ) -> Result<()> {
        let group = self.lamb.to_group()?;
        let mut call = plan.call(stream)?;
        call.each(tensors, |call, tensors| {
            call.write(Slot::OUT, "param", tensors.param.0, Types::UpToF32)?;
            call.read(Slot::X, "direction", tensors.direction, Types::UpToF32)
        })?;
        let weight_norms = call.input("param_norms", self.param_norms, call.tensors())?;
        let direction_norms =
            call.input("direction_norms", self.direction_norms, call.tensors())?;
        let lr = self.lr.bind(&mut call, "lr", settings::non_negative)?;
        let (skip, _) = self.flag.bind(&mut call)?;
        let adapt = lamb::adapts(self.lamb.always_adapt, group.decay.rate);

        call.finish(|launcher| {
            let (chunks, weight, direction) =
                (launcher.chunks(), launcher.column(Slot::OUT), launcher.column(Slot::X));
            let args = LambStage2Args {
                chunks,
                weight,
                direction,
                weight_norms,
                direction_norms,
                lr,
                skip,
                adapt,
            };
            // SAFETY: both columns are set, without `f64`, and the call checked the rest.
            unsafe { launcher.over_chunks(&list::lamb_stages::second, args) }
        })
    }
}
