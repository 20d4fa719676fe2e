//! A small training run in which every part of a checkpoint matters.
//!
//! The files in `tests/data` came from it, so its inputs must not change.

use std::collections::BTreeMap;
use std::fs;
use std::ops::Range;

use fusedstep::{
    Adam, Algorithm, DType, LossScale, LossScaler, Optimizer, Result, State, Stream, Update,
    WeightDecay,
};

use crate::support::{self, Guarded};

/// A name, a type and a length.
pub type Param = (&'static str, DType, usize);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Scaling {
    None,
    Own,
    Shared,
}

#[derive(Clone)]
pub struct Setup<A> {
    pub groups: Vec<(&'static str, A, Vec<Param>)>,
    pub scaling: Scaling,
    pub loss_scale: LossScale,
    pub max_norm: Option<f64>,
}

impl<A: Algorithm> Setup<A> {
    /// Two groups with these settings, of mixed types, with clipping and a scale that soon moves.
    pub fn new([weights, biases]: [A; 2]) -> Self {
        Self {
            groups: vec![
                ("weights", weights, vec![("w", DType::F16, 5), ("embed.0", DType::F32, 7)]),
                ("biases", biases, vec![("b", DType::Bf16, 3), ("empty", DType::F32, 0)]),
            ],
            scaling: Scaling::Own,
            loss_scale: LossScale::dynamic().initial(256.0).growth_interval(3).hysteresis(2),
            max_norm: Some(1.5),
        }
    }

    /// The same parameters, and nothing else that a checkpoint restores.
    pub fn with_other_settings(&self, settings: A) -> Self {
        let groups = self.groups.iter().map(|(name, _, params)| (*name, settings, params.clone()));
        Self {
            groups: groups.collect(),
            scaling: self.scaling,
            loss_scale: LossScale::fixed(2.0),
            max_norm: None,
        }
    }

    /// The run after this many steps.
    pub fn after(&self, steps: usize) -> Run<A> {
        let mut run = self.start_on(support::stream());
        run.train(0..steps);
        run
    }

    pub fn start_on(&self, stream: Stream) -> Run<A> {
        let tensor = |&(name, dtype, len): &Param| {
            let [value, grad] =
                [(); 2].map(|()| Guarded::new(&stream, dtype, &noise(name, 0, len)));
            Tensor { name, value, grad }
        };
        let tensors: Vec<_> = self.groups.iter().flat_map(|group| &group.2).map(tensor).collect();
        let scaler = (self.scaling == Scaling::Shared)
            .then(|| LossScaler::new(&stream, self.loss_scale).unwrap());
        let mut builder = Optimizer::builder(&stream).clip_global_norm(self.max_norm);
        let mut named = tensors.iter().map(|tensor| (tensor.name, &tensor.value));
        for (name, settings, params) in &self.groups {
            builder = builder.group(*name, *settings, named.by_ref().take(params.len()));
        }
        let builder = match (&scaler, self.scaling) {
            (Some(scaler), _) => builder.shared_scaler(scaler),
            (None, Scaling::Own) => builder.loss_scale(self.loss_scale),
            (None, _) => builder,
        };
        let optimizer = builder.build().unwrap();
        let groups = self.groups.iter().map(|group| group.0).collect();
        Run { stream, optimizer, scaler, tensors, groups }
    }
}

pub fn adam() -> Setup<Adam> {
    let decayed = Adam::adamw(0.05).betas((0.8, 0.9)).weight_decay(WeightDecay::Decoupled(0.1));
    Setup::new([decayed, Adam::new(0.02).epsilon(1e-3).amsgrad(true)])
}

/// Multiples of 1/64 from −1 to 1, which are exact in every type.
fn noise(name: &str, seed: usize, len: usize) -> Vec<f64> {
    let seed = seed * 53 + name.bytes().map(usize::from).sum::<usize>();
    (0..len).map(|index| ((seed * seed + index * 37) % 129) as f64 / 64.0 - 1.0).collect()
}

pub struct Tensor {
    pub name: &'static str,
    pub value: Guarded,
    grad: Guarded,
}

pub struct Run<A: Algorithm> {
    pub stream: Stream,
    pub optimizer: Optimizer<A>,
    pub scaler: Option<LossScaler>,
    pub tensors: Vec<Tensor>,
    groups: Vec<&'static str>,
}

impl<A: Algorithm> Run<A> {
    /// `b` has no gradient in steps 1 and 5, so the step counts differ.
    pub fn train(&mut self, steps: Range<usize>) {
        for step in steps {
            self.set_grads(step);
            let updates = self.tensors.iter_mut().map(|tensor| match (tensor.name, step) {
                ("b", 1 | 5) => Update::without_grad(&mut tensor.value),
                _ => Update::new(&mut tensor.value, &tensor.grad),
            });
            self.optimizer.step(&self.stream, updates).unwrap();
            if let Some(scaler) = &mut self.scaler {
                scaler.update(&self.stream).unwrap();
            }
        }
    }

    /// Steps 2, 7 and 8 overflow. The scale falls only if the count of overflows survives step 7.
    pub fn set_grads(&mut self, step: usize) {
        let scale = f64::from(self.scale());
        for Tensor { name, grad, .. } in &mut self.tensors {
            let mut values = noise(name, step + 1, grad.len());
            values.iter_mut().for_each(|value| *value *= scale);
            if let ("w", 2 | 7 | 8) = (*name, step) {
                values[1] = f64::INFINITY;
            }
            grad.write(&self.stream, &values);
        }
    }

    /// Queues a step with the gradients as they are.
    pub fn step_on(&mut self, stream: &Stream) -> Result<()> {
        let tensors = self.tensors.iter_mut();
        self.optimizer.step(stream, tensors.map(|each| Update::new(&mut each.value, &each.grad)))
    }

    pub fn scale(&self) -> f32 {
        self.optimizer.loss_scale().to_vec(&self.stream).unwrap()[0]
    }

    pub fn state(&self, name: &str, state: State) -> Option<Vec<f32>> {
        support::read_state(&self.stream, &self.optimizer, name, state)
    }

    pub fn save(&mut self) -> Vec<u8> {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("saved");
        self.optimizer.save(&self.stream, &path).unwrap();
        fs::read(path).unwrap()
    }

    pub fn load(&mut self, bytes: &[u8]) -> Result<()> {
        super::file::on_disk(bytes, |path| self.optimizer.load(&self.stream, path))
    }

    /// Takes over from `other`, as a program would from its model's and optimizer's files.
    pub fn resume(&mut self, other: &mut Self) {
        for Tensor { name, value, .. } in &mut self.tensors {
            let saved = other.tensors.iter().find(|tensor| tensor.name == *name).unwrap();
            value.write(&self.stream, &saved.value.read(&other.stream));
        }
        self.load(&other.save()).unwrap();
    }

    /// All that can be seen of the run without saving it. A float's text gives its exact bits.
    pub fn snapshot(&mut self) -> BTreeMap<String, String> {
        use State::*;
        let report = self.optimizer.wait_report(&self.stream).unwrap();
        let totals = (report.step, report.skipped_steps, self.scale());
        let mut all = BTreeMap::from([("steps, skips and scale".into(), format!("{totals:?}"))]);
        for group in &self.groups {
            all.insert(format!("group {group}"), format!("{:?}", self.optimizer.settings(group)));
        }
        let counts = self.optimizer.step_counts(&self.stream).unwrap();
        for (Tensor { name, value, .. }, count) in self.tensors.iter().zip(counts) {
            all.insert(name.to_string(), format!("{count} steps, {:?}", value.read(&self.stream)));
            let moments = [FirstMoment, SecondMoment, MaxSecondMoment, Momentum, SumOfSquares];
            for state in moments.into_iter().chain([RunningNorm, MasterWeights]) {
                if let Some(values) = self.state(name, state) {
                    all.insert(format!("{state:?} of {name}"), format!("{values:?}"));
                }
            }
        }
        all
    }
}
