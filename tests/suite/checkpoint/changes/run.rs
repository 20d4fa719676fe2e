//! A run with any groups, algorithms, types and shapes.

use std::iter::zip;

use fusedstep::{
    Adam, AnyAlgorithm, DType, LoadOptions, LoadReport, Optimizer, Result, State, Stream,
    TensorRef, Update,
};

use crate::checkpoint::file::on_disk;
use crate::support::{Guarded, Options, Outcome, stream};

/// A name, a type and a shape.
pub type Param = (&'static str, DType, &'static [usize]);

pub type Group = (&'static str, AnyAlgorithm, Vec<Param>);

pub fn group(name: &'static str, settings: impl Into<AnyAlgorithm>, params: &[Param]) -> Group {
    (name, settings.into(), params.into())
}

pub fn adam() -> Adam {
    Adam::adamw(0.01).betas((0.8, 0.9))
}

pub struct Run {
    pub stream: Stream,
    pub optimizer: Optimizer<AnyAlgorithm>,
    pub params: Vec<Guarded>,
    names: Vec<&'static str>,
}

impl Run {
    /// Every parameter starts at 1.
    pub fn new(groups: &[Group], options: impl Options<AnyAlgorithm>) -> Self {
        let (stream, all) = (stream(), || groups.iter().flat_map(|group| &group.2));
        let ones = |&(_, dtype, shape): &Param| {
            Guarded::new(&stream, dtype, &vec![1.0; shape.iter().product()])
        };
        let params: Vec<_> = all().map(ones).collect();
        let mut named = zip(all(), &params)
            .map(|(&(name, _, shape), param)| (name, TensorRef::from(param).with_shape(shape)));
        let mut builder = Optimizer::builder(&stream);
        for (name, settings, members) in groups {
            builder = builder.group(*name, settings.clone(), named.by_ref().take(members.len()));
        }
        let optimizer = options(builder).build().unwrap();
        Self { optimizer, names: all().map(|param| param.0).collect(), params, stream }
    }

    /// One parameter, `w`, in the group `all`.
    pub fn single(
        settings: impl Into<AnyAlgorithm>,
        (dtype, shape): (DType, &'static [usize]),
        options: impl Options<AnyAlgorithm>,
    ) -> Self {
        Self::new(&[group("all", settings, &[("w", dtype, shape)])], options)
    }

    /// Gradients that repeat `pattern`, times the loss scale.
    pub fn grads(&self, pattern: &[f64]) -> Vec<Guarded> {
        let scale = f64::from(self.scale());
        let grad = |param: &Guarded| {
            let values = pattern.iter().cycle().take(param.len()).map(|value| value * scale);
            Guarded::f32(&self.stream, &values.collect::<Vec<_>>())
        };
        self.params.iter().map(grad).collect()
    }

    pub fn step(&mut self, pattern: &[f64]) -> Outcome {
        let grads = self.grads(pattern);
        let updates = zip(&mut self.params, &grads).map(|(param, grad)| Update::new(param, grad));
        self.optimizer.step(&self.stream, updates)
    }

    /// Takes this many steps, all on the same gradients.
    pub fn after(mut self, steps: usize) -> Self {
        (0..steps).for_each(|_| self.step(&[0.5, -0.25, 1.0]).unwrap());
        self
    }

    pub fn scale(&self) -> f32 {
        self.optimizer.loss_scale().to_vec(&self.stream).unwrap()[0]
    }

    pub fn values(&self, name: &str) -> Vec<f64> {
        self.params[self.index(name)].read(&self.stream)
    }

    pub fn set(&mut self, name: &str, value: f64) {
        let index = self.index(name);
        let values = vec![value; self.params[index].len()];
        self.params[index].write(&self.stream, &values);
    }

    pub fn master(&self, name: &str) -> Vec<f32> {
        self.optimizer.read_master(&self.stream, name, &self.params[self.index(name)]).unwrap()
    }

    pub fn state(&self, name: &str, state: State) -> Vec<f32> {
        self.optimizer.read_state(&self.stream, name, state).unwrap()
    }

    pub fn counts(&self) -> Vec<u64> {
        self.optimizer.step_counts(&self.stream).unwrap()
    }

    /// What the model's own file would hold.
    pub fn model(&self) -> Vec<(&'static str, Vec<f64>)> {
        self.names.iter().map(|&name| (name, self.values(name))).collect()
    }

    /// Takes those of `model`'s parameters that this run has too, cast to its types.
    pub fn restore(&mut self, model: &[(&str, Vec<f64>)]) {
        for (name, param) in zip(&self.names, &mut self.params) {
            let suits = |saved: &&(&str, Vec<f64>)| (saved.0, saved.1.len()) == (name, param.len());
            if let Some((_, values)) = model.iter().find(suits) {
                param.write(&self.stream, values);
            }
        }
    }

    pub fn save(&mut self) -> Vec<u8> {
        let file = tempfile::NamedTempFile::new().unwrap();
        self.optimizer.save(&self.stream, &file).unwrap();
        std::fs::read(file).unwrap()
    }

    pub fn load(&mut self, bytes: &[u8]) -> Outcome {
        on_disk(bytes, |path| self.optimizer.load(&self.stream, path))
    }

    pub fn load_converting(&mut self, bytes: &[u8]) -> Outcome {
        on_disk(bytes, |path| self.optimizer.load_converting(&self.stream, path, &mut self.params))
    }

    pub fn load_with(&mut self, bytes: &[u8], options: LoadOptions) -> Result<LoadReport> {
        on_disk(bytes, |path| {
            self.optimizer.load_with(&self.stream, path, &mut self.params, options)
        })
    }

    /// Restores `other`'s model, and then its optimizer.
    pub fn resume(&mut self, other: &mut Self, options: LoadOptions) -> Result<LoadReport> {
        self.restore(&other.model());
        self.load_with(&other.save(), options)
    }

    /// Checks that resuming from `other` is refused with these words, and changes no state.
    #[track_caller]
    pub fn assert_refuses(&mut self, other: &mut Self, options: LoadOptions, words: &[&str]) {
        self.restore(&other.model());
        let before = (self.save(), self.model());
        crate::support::refusal(self.load_with(&other.save(), options), words);
        assert!((self.save(), self.model()) == before);
    }

    fn index(&self, name: &str) -> usize {
        self.names.iter().position(|&other| other == name).unwrap()
    }
}
