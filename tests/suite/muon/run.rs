//! An optimizer with its parameters.

use fusedstep::{
    Adam, AnyAlgorithm, DType, Muon, Optimizer, OptimizerBuilder, Result, State, Stream, TensorRef,
    Update,
};

use super::reference::{Matrix, flat, matrix};
use crate::support::*;

/// A parameter's name, shape, and type and alignment.
pub type Spec<'a> = (&'a str, &'a [usize], Placement);

pub const F32: Placement = Placement { dtype: DType::F32, offset: 0 };

pub type Builder<'a> = OptimizerBuilder<'a, AnyAlgorithm>;

pub struct Run {
    pub stream: Stream,
    pub params: Vec<Guarded>,
    pub optimizer: Optimizer<AnyAlgorithm>,
}

impl Run {
    /// Muon on one `f32` parameter `w` with these values.
    pub fn single(settings: Muon, shape: &[usize], values: &[f64]) -> Result<Self> {
        let stream = stream();
        let params = vec![Guarded::f32(&stream, values)];
        let named = [("w", TensorRef::from(&params[0]).with_shape(shape))];
        let optimizer =
            Optimizer::builder(&stream).group("muon", settings.into(), named).build()?;
        Ok(Self { stream, params, optimizer })
    }

    /// The usual split of random parameters, of which Muon's are listed first. The output layer,
    /// which must be there, is `head`.
    pub fn split(
        stream: Stream,
        settings: Muon,
        specs: &[Spec<'_>],
        options: impl FnOnce(Builder<'_>) -> Builder<'_>,
    ) -> Result<Self> {
        let mut values = Values::new(7);
        let draw = |&(_, shape, at): &Spec<'_>| values.tensor(&stream, at, shape.iter().product());
        let params: Vec<_> = specs.iter().map(draw).collect();
        let named = specs.iter().zip(&params);
        let named =
            named.map(|(&(name, shape, _), p)| (name, TensorRef::from(p).with_shape(shape)));
        let builder = options(Optimizer::builder(&stream));
        let optimizer = builder.muon_with_adamw(settings, adamw(), named, &["head"]).build()?;
        Ok(Self { stream, params, optimizer })
    }

    /// A step with these gradients in `f32`. An empty one is missing.
    pub fn step(&mut self, grads: &[Vec<f64>]) -> Outcome {
        let upload = |grad: &Vec<f64>| Guarded::among_nans(&self.stream, F32, grad);
        let grads: Vec<_> = grads.iter().map(upload).collect();
        self.optimizer.step(&self.stream, updates(&mut self.params, &grads))?;
        self.stream.synchronize()
    }

    /// Gradients for every parameter, from −1 to 1.
    pub fn grads(&self, seed: u64) -> Vec<Vec<f64>> {
        let mut values = Values::new(seed);
        let mut draw = |len| values.signed(len).into_iter().map(|x| f64::from(x as f32)).collect();
        self.params.iter().map(|param| draw(param.len())).collect()
    }

    /// Every parameter's values, end to end.
    pub fn weights(&self) -> Vec<f64> {
        self.params.iter().flat_map(|param| param.read(&self.stream)).collect()
    }

    pub fn state(&self, name: &str, state: State) -> Vec<f64> {
        let values = self.optimizer.read_state(&self.stream, name, state).unwrap();
        values.into_iter().map(f64::from).collect()
    }
}

pub fn adamw() -> Adam {
    Adam::adamw(0.01)
}

pub fn updates<'a>(
    params: &'a mut [Guarded],
    grads: &'a [Guarded],
) -> impl Iterator<Item = Update<'a>> {
    let pairs = params.iter_mut().zip(grads);
    pairs.map(|(param, grad)| Update::maybe(param, Some(grad).filter(|grad| grad.len() != 0)))
}

/// Two rounds are enough for most tests, and take the emulator less than half as long.
pub fn quick() -> Muon {
    Muon::new(0.1).ns_steps(2)
}

/// `s·O` for a `U` of this shape: minus a first step from zeros, without momentum and at a rate of 1.
pub fn update_of(settings: &Muon, shape: &[usize], u: &[f64]) -> Vec<f64> {
    let settings = settings.clone().lr(1.0).momentum(0.0);
    let mut run = Run::single(settings, shape, &vec![0.0; u.len()]).unwrap();
    run.step(&[u.into()]).unwrap();
    run.weights().into_iter().map(|weight| -weight).collect()
}

/// Likewise for a matrix.
pub fn update_of_matrix(settings: &Muon, u: &Matrix) -> Matrix {
    let shape = [u.nrows(), u.ncols()];
    matrix(shape, &update_of(settings, &shape, &flat(u)))
}
