//! The tensors of a stateless update, and the options that steer it.

use std::collections::HashMap;

use fusedstep::ops::{Step, StepNumber, StepTensors};
use fusedstep::{DType, Plan, State, Stream};
use proptest::option;
use proptest::prelude::*;

use crate::reference::{clip_factor, scaled};
use crate::support::*;

/// A parameter, its gradient, and up to four states.
pub const ROLES: usize = 6;

pub struct Entry {
    pub param: Guarded,
    pub grad: Guarded,
    pub states: Vec<(State, Guarded)>,
}

pub struct StepList {
    pub entries: Vec<Entry>,
    running_norms: Option<Guarded>,
}

impl StepList {
    /// Random tensors for `states`. With `masters`, every other entry has master weights.
    pub fn random(
        stream: &Stream,
        shapes: &Shapes<ROLES>,
        states: &[State],
        masters: bool,
        values: &mut Values,
    ) -> Self {
        let mut entries = Vec::new();
        for (index, &(len, [param, grad, ref rest @ ..])) in shapes.iter().enumerate() {
            let master = (masters && index % 2 == 0).then_some(State::MasterWeights);
            let kinds = states.iter().copied().filter(|&state| state != State::RunningNorm);
            let states = kinds.chain(master).zip(rest).map(|(state, at)| {
                let signed =
                    matches!(state, State::FirstMoment | State::Momentum | State::MasterWeights);
                let list = values.within(if signed { -1.0..1.0 } else { 0.1..1.0 }, len);
                (
                    state,
                    Guarded::new(
                        stream,
                        Placement { dtype: state_type(param.dtype), ..*at },
                        &list,
                    ),
                )
            });
            let states = states.collect();
            let [param, grad] = [param, grad].map(|at| values.tensor(stream, at, len));
            entries.push(Entry { param, grad, states });
        }
        let running_norms = states.contains(&State::RunningNorm);
        let norms = || Guarded::f32(stream, &values.within(0.5..2.0, shapes.len()));
        Self { entries, running_norms: running_norms.then(norms) }
    }

    /// One aligned parameter, whose state is zeros.
    pub fn fresh(
        stream: &Stream,
        settings: impl Subject,
        dtype: DType,
        p: &[f64],
        g: &[f64],
    ) -> Self {
        let shapes = vec![(p.len(), [dtype.into(); ROLES])];
        let mut list =
            Self::random(stream, &shapes, &settings.states(), false, &mut Values::new(0));
        let Entry { param, grad, states } = &mut list.entries[0];
        param.write(stream, p);
        grad.write(stream, g);
        for state in states.iter_mut().map(|(_, state)| state).chain(&mut list.running_norms) {
            state.write(stream, &vec![0.0; state.len()]);
        }
        list
    }

    pub fn plan(&self, stream: &Stream) -> Plan {
        Plan::new(stream, self.entries.iter().map(|entry| entry.param.len())).unwrap()
    }

    pub fn run<'a, A: Subject>(&'a mut self, stream: &Stream, mut step: Step<'a, A>) -> Outcome {
        let mut plan = self.plan(stream);
        if let Some(norms) = &mut self.running_norms {
            step = step.running_norms(norms);
        }
        let list = self.entries.iter_mut().map(|Entry { param, grad, states }| {
            let tensors = StepTensors::new(param, &*grad);
            states.iter_mut().fold(tensors, |tensors, (kind, state)| tensors.state(*kind, state))
        });
        step.run(stream, &mut plan, list)
    }

    pub fn snapshot(&self, stream: &Stream) -> Vec<Parameter> {
        let norms = self.running_norms.as_ref().map(|norms| norms.read(stream));
        let parameter = |(index, Entry { param, states, .. }): (usize, &Entry)| {
            let mut states: HashMap<_, _> =
                states.iter().map(|(kind, state)| (*kind, state.read(stream))).collect();
            states.extend(norms.as_ref().map(|norms| (State::RunningNorm, vec![norms[index]])));
            Parameter { dtype: param.dtype(), values: param.read(stream), states }
        };
        self.entries.iter().enumerate().map(parameter).collect()
    }

    pub fn grads(&self, stream: &Stream) -> Vec<Vec<f64>> {
        self.entries.iter().map(|entry| entry.grad.read(stream)).collect()
    }
}

/// Every option of [`Step`].
#[derive(Clone, Debug)]
pub struct Controls<A> {
    settings: A,
    pub t: u64,
    t_on_device: bool,
    device_lr: Option<f32>,
    per_tensor_decay: bool,
    unscale: Option<Argument>,
    /// The global norm, and its limit.
    pub clip: Option<(f32, Argument)>,
    /// Whether the flag may be raised, and its value.
    flag: Option<(bool, i32)>,
}

impl<A: Subject> Controls<A> {
    pub fn arbitrary() -> impl Strategy<Value = Self> {
        let t = prop_oneof![Just(1), 2..10_u64, 10..100_000_u64];
        let scaling = (
            option::of(Argument::within(0.1..1.5)),
            option::of((0.1..4.0_f32, Argument::within(0.5..2.0))),
        );
        let flag = option::of((any::<bool>(), flag_value()));
        (A::arbitrary(), t, any::<[bool; 2]>(), option::of(0.02..0.2_f32), scaling, flag).prop_map(
            |(settings, t, [t_on_device, per_tensor_decay], device_lr, (unscale, clip), flag)| {
                Self { settings, t, t_on_device, device_lr, per_tensor_decay, unscale, clip, flag }
            },
        )
    }

    pub fn states(&self) -> Vec<State> {
        self.settings.states()
    }

    pub fn skips(&self) -> bool {
        self.flag.is_some_and(|(_, value)| value != 0)
    }

    /// The settings that tensor `index` should be updated with.
    pub fn settings_of(&self, index: usize) -> A {
        let settings = self.settings.stateless();
        let settings = self.device_lr.map_or(settings, |lr| settings.at_lr(lr.into()));
        if self.per_tensor_decay { settings.at_decay_rate(decay_rate(index)) } else { settings }
    }

    /// The gradient that the rule should see.
    pub fn gradient(&self, stored: &[f64]) -> Vec<f64> {
        let clip = |(norm, limit): (f32, Argument)| {
            clip_factor(norm.into(), limit.value, A::ADDED_TO_NORM)
        };
        scaled(
            stored,
            self.unscale.map_or(1.0, |factor| factor.value) * self.clip.map_or(1.0, clip),
        )
    }

    /// Calls `run` with the step for this many finite tensors, which must not change the flag.
    pub fn run(
        &self,
        stream: &Stream,
        tensors: usize,
        run: impl FnOnce(Step<'_, A>) -> Outcome,
    ) -> Outcome {
        let t = Guarded::i32(stream, self.t as i32);
        let t = if self.t_on_device { StepNumber::Device(t.view()) } else { self.t.into() };
        let lr = self.device_lr.map(|lr| Guarded::f32(stream, &[lr.into()]));
        let rates = Guarded::f32(stream, &(0..tensors).map(decay_rate).collect::<Vec<_>>());
        let unscale = self.unscale.map(|factor| factor.place(stream));
        let clip = self
            .clip
            .map(|(norm, limit)| (Guarded::f32(stream, &[norm.into()]), limit.place(stream)));
        let old_flag = self.flag.map_or(0, |(_, value)| value);
        let mut flag = Guarded::i32(stream, old_flag);

        let mut step = Step::new(self.settings, t);
        if let Some(lr) = &lr {
            step = step.device_lr(lr);
        }
        if self.per_tensor_decay {
            step = step.per_tensor_decay(&rates);
        }
        if let Some(factor) = &unscale {
            step = step.unscale(factor);
        }
        if let Some((norm, limit)) = &clip {
            step = step.clip(norm, limit);
        }
        run(match self.flag {
            None => step,
            Some((false, _)) => step.skip_if(&flag),
            Some((true, _)) => step.skip_or_raise(&mut flag),
        })?;
        assert_flag(stream, &flag, old_flag, false);
        Ok(())
    }
}

/// Exact in `f32`, and sometimes 0, which turns LAMB's trust ratio off.
fn decay_rate(index: usize) -> f64 {
    ((index + 1) % 3) as f64 / 8.0
}
