//! One optimizer update on tensors that the caller owns.

use fusedstep_kernels::abi::{Clip, Controls, Flag, Groups, Operand, TensorNorms};
use fusedstep_kernels::rules::norm::NormKind;
use fusedstep_kernels::rules::{Group, Prepare};

use super::scalar::FlagUse;
use super::{Scalar, StepNumber};
use crate::algorithm::{KernelSettings, Launch, Pipeline, columns};
use crate::check::Types;
use crate::plan::Call;
use crate::{
    Algorithm, Error, Plan, Result, State, Stream, TensorMut, TensorRef, View, ViewMut, settings,
};

/// One parameter, its gradient and its state, for [`Step`].
#[derive(Debug)]
pub struct StepTensors<'a> {
    param: TensorMut<'a>,
    grad: TensorRef<'a>,
    /// Indexed by `State`.
    states: [Option<TensorMut<'a>>; State::ALL.len()],
}

impl<'a> StepTensors<'a> {
    /// A parameter and its gradient, whose types may differ.
    pub fn new(param: impl Into<TensorMut<'a>>, grad: impl Into<TensorRef<'a>>) -> Self {
        Self { param: param.into(), grad: grad.into(), states: Default::default() }
    }

    /// Adds a state tensor, which is `f32`, or `f64` beside an `f64` parameter.
    ///
    /// With [`State::MasterWeights`], those are updated, and the parameter only receives a copy.
    #[must_use]
    pub fn state(mut self, state: State, tensor: impl Into<TensorMut<'a>>) -> Self {
        self.states[state as usize] = Some(tensor.into());
        self
    }

    fn take(&mut self, state: State) -> Option<TensorRef<'a>> {
        self.states[state as usize].take().map(TensorRef::from)
    }

    /// Checks the tensors, and sets every column that the rule reads.
    fn bind<A: Algorithm>(
        mut self,
        call: &mut Call<'_>,
        states: &[RuleState],
        types: Types,
    ) -> Result<()> {
        call.read(columns::GRAD, "grad", self.grad, types)?;
        match self.take(State::MasterWeights) {
            Some(master) => {
                call.write(columns::COPY, "param", self.param.0, types)?;
                call.write(columns::WEIGHT, State::MasterWeights.name(), master, types.exact())?;
            }
            None => {
                call.set(columns::COPY, Operand::ABSENT);
                call.write(columns::WEIGHT, "param", self.param.0, types)?;
            }
        }
        for (&(state, is_used), slot) in states.iter().zip(columns::STATE) {
            match (self.take(state), is_used) {
                (Some(tensor), true) => call.write(slot, state.name(), tensor, types.exact())?,
                (None, true) => {
                    return Err(Error::MissingTensor { tensor: call.describe(state.name()) });
                }
                (_, false) => call.set(slot, Operand::ABSENT),
            }
        }
        match State::ALL.iter().find(|&&state| self.states[state as usize].is_some()) {
            Some(state) => Err(Error::UnexpectedTensor {
                tensor: call.describe(state.name()),
                operation: A::FACTS.name,
            }),
            None => Ok(()),
        }
    }
}

/// One of a rule's states that has a value for each element, and whether the settings use it.
type RuleState = (State, bool);

/// One update by any [`Algorithm`]. It leaves the gradients unchanged.
///
/// It replaces all of Apex's multi-tensor optimizers, whose capturable and master-weight variants
/// are options here. Unlike an [`Optimizer`](crate::Optimizer), it does not look for overflow in
/// the gradients, count steps or move a loss scale.
///
/// | Algorithm | State for each parameter |
/// | --- | --- |
/// | [`Adam`](crate::Adam) | `FirstMoment`, `SecondMoment`, and `MaxSecondMoment` for AMSGrad |
/// | [`Sgd`](crate::Sgd) | `Momentum`, unless the momentum is 0; step 1 overwrites it |
/// | [`Lion`](crate::Lion) | `FirstMoment` |
/// | [`Adagrad`](crate::Adagrad) | `SumOfSquares` |
/// | [`NovoGrad`](crate::NovoGrad) | `FirstMoment`, and [`running_norms`](Self::running_norms) |
/// | [`Lamb`](crate::Lamb) | `FirstMoment`, `SecondMoment` |
///
/// ```
/// use fusedstep::ops::{Step, StepTensors};
/// use fusedstep::{Adam, Buffer, Device, Plan, State, Stream};
///
/// let stream = Stream::new(&Device::emulator())?;
/// let mut plan = Plan::new(&stream, [1])?;
/// let [mut p, g, mut m, mut v] = [1.0_f32, 1.0, 0.0, 0.0].map(|x| Buffer::from_slice(&stream, &[x]).unwrap());
///
/// let tensors = StepTensors::new(&mut p, &g)
///     .state(State::FirstMoment, &mut m)
///     .state(State::SecondMoment, &mut v);
/// Step::new(Adam::new(0.1), 1).run(&stream, &mut plan, [tensors])?;
/// assert!((p.to_vec(&stream)?[0] - 0.9).abs() < 1e-6);
/// # Ok::<(), fusedstep::Error>(())
/// ```
#[derive(Debug)]
#[must_use = "an operation does nothing until it is run"]
pub struct Step<'a, A: Algorithm> {
    algorithm: A,
    step: StepNumber<'a>,
    lr: Option<View<'a, f32>>,
    decay_rates: Option<View<'a, f32>>,
    inv_scale: Scalar<'a>,
    clip: Option<(View<'a, f32>, Scalar<'a>)>,
    running_norms: Option<ViewMut<'a, f32>>,
    flag: FlagUse<'a>,
}

impl<'a, A: Algorithm> Step<'a, A> {
    /// Step number `step`, counted from 1, with these settings.
    pub fn new(algorithm: A, step: impl Into<StepNumber<'a>>) -> Self {
        Self {
            algorithm: algorithm.keeping_running_norms(),
            step: step.into(),
            lr: None,
            decay_rates: None,
            inv_scale: 1.0.into(),
            clip: None,
            running_norms: None,
            flag: FlagUse::None,
        }
    }

    /// Reads the learning rate from one element on the device, instead of the settings.
    pub fn device_lr(self, lr: impl Into<View<'a, f32>>) -> Self {
        Self { lr: Some(lr.into()), ..self }
    }

    /// Reads a rate of weight decay for each tensor from the device. The settings give its kind.
    pub fn per_tensor_decay(self, rates: impl Into<View<'a, f32>>) -> Self {
        Self { decay_rates: Some(rates.into()), ..self }
    }

    /// Multiplies each gradient by `inv_scale` as it is read.
    pub fn unscale(self, inv_scale: impl Into<Scalar<'a>>) -> Self {
        Self { inv_scale: inv_scale.into(), ..self }
    }

    /// Clips as the gradients are read, given their `global_norm`. The norm and the limit are
    /// compared as given, so both must be scaled or both unscaled.
    /// A norm that is not finite skips the update.
    pub fn clip(
        self,
        global_norm: impl Into<View<'a, f32>>,
        max_norm: impl Into<Scalar<'a>>,
    ) -> Self {
        Self { clip: Some((global_norm.into(), max_norm.into())), ..self }
    }

    /// NovoGrad's running norms, one for each tensor. They are used as they are, even on step 1.
    pub fn running_norms(self, norms: impl Into<ViewMut<'a, f32>>) -> Self {
        Self { running_norms: Some(norms.into()), ..self }
    }

    /// Writes nothing if `flag` is not zero. Of this and [`Self::skip_or_raise`], the last call wins.
    pub fn skip_if(self, flag: impl Into<View<'a, i32>>) -> Self {
        Self { flag: FlagUse::Skip(flag.into()), ..self }
    }

    /// Like [`Self::skip_if`], and raises `flag` if a norm is not finite: the one given to
    /// [`Self::clip`], NovoGrad's of a gradient, or LAMB's of a parameter or direction. Only the
    /// norm given to `clip` also skips this update.
    pub fn skip_or_raise(self, flag: impl Into<ViewMut<'a, i32>>) -> Self {
        Self { flag: FlagUse::SkipOrRaise(flag.into()), ..self }
    }

    /// Queues the operation.
    pub fn run<'t>(
        self,
        stream: &Stream,
        plan: &mut Plan,
        tensors: impl IntoIterator<Item = StepTensors<'t>>,
    ) -> Result<()> {
        let mut call = plan.call(stream)?;
        let used = self.algorithm.used_states().len();
        let (group, mut controls) = self.bind(&mut call)?;
        let mut states = [(State::FirstMoment, false); columns::STATE.len()];
        for (index, &spec) in A::Rule::STATES[..A::Rule::LAYOUT.per_element].iter().enumerate() {
            states[index] = (State::of(spec), index < used);
        }
        let mut types = A::F64.is_none().then_some(Types::UpToF32);
        call.each(tensors, |call, tensors| {
            let types = *types.get_or_insert(Types::following(tensors.param.0.dtype()));
            tensors.bind::<A>(call, &states[..A::Rule::LAYOUT.per_element], types)
        })?;
        let in_f32 = Pipeline { prepare: A::PREPARE, passes: A::PASSES };
        let update: &dyn Launch<_> = match A::F64 {
            Some(in_f64) if types == Some(Types::F64) => in_f64,
            _ => &in_f32,
        };

        // SAFETY: every column that the rule uses is set, to `f64` only for the `f64` kernels. The
        // call checked the controls, and the norms come first where there are running norms.
        call.finish(|launcher| unsafe {
            if let Some(kind) = A::Rule::tensor_norm(&group.rule) {
                let maxima = kind == NormKind::Max;
                launcher.norm_partials(columns::GRAD, controls.inv_scale, controls.skip, maxima)?;
                launcher.combine(launcher.norm_job(kind), None, 1, Flag::default())?;
                [controls.tensor_norms.l2, controls.tensor_norms.max] = launcher.norms();
            }
            update.launch(launcher, Groups::One(group), controls, None)
        })
    }

    /// Checks everything but the list of tensors.
    pub(super) fn bind(self, call: &mut Call<'_>) -> Result<(Group<KernelSettings<A>>, Controls)> {
        let group = self.algorithm.to_group()?;
        let tensors = call.tensors();
        let tensor = || "`running_norms`".to_owned();
        let running = match (self.running_norms, A::Rule::tensor_norm(&group.rule)) {
            (Some(norms), Some(_)) => Some(call.output("running_norms", norms, tensors)?),
            (None, None) => None,
            (None, Some(_)) => return Err(Error::MissingTensor { tensor: tensor() }),
            (Some(_), None) => {
                return Err(Error::UnexpectedTensor { tensor: tensor(), operation: A::FACTS.name });
            }
        };
        let clip = match self.clip {
            None => Clip::NONE,
            Some((norm, max_norm)) => Clip {
                norm: Some(call.input("global_norm", norm, 1)?),
                max_norm: max_norm.bind(call, "max_norm", settings::limit)?,
                epsilon: A::FACTS.clip_epsilon,
            },
        };
        let (skip, overflow) = self.flag.bind(call)?;
        let controls = Controls {
            votes: None,
            count: self.step.bind(call)?,
            lr: self.lr.map(|lr| call.input("lr", lr, 1)).transpose()?,
            lr_multiplier: None,
            decay_rates: self
                .decay_rates
                .map(|rates| call.input("per_tensor_decay", rates, tensors))
                .transpose()?,
            inv_scale: self.inv_scale.bind(call, "inv_scale", settings::finite)?,
            clip,
            tensor_norms: TensorNorms { running, ..TensorNorms::none() },
            skip,
            overflow,
        };
        Ok((group, controls))
    }
}
