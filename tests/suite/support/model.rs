//! An optimizer together with its parameters.

use std::iter::zip;

use fusedstep::{
    DType, Error, GroupSettings, Optimizer, OptimizerBuilder, Report, State, Stream, Update,
};

use super::{Guarded, Outcome, Parameter, Values};

/// The parameters are named `p0`, `p1` and so on, and the groups `group0`, `group1`.
pub struct Model<A: GroupSettings> {
    pub params: Vec<Guarded>,
    pub optimizer: Optimizer<A>,
}

/// Sets a builder's options.
pub trait Options<A: GroupSettings>:
    FnOnce(OptimizerBuilder<'_, A>) -> OptimizerBuilder<'_, A>
{
}

impl<A: GroupSettings, F: FnOnce(OptimizerBuilder<'_, A>) -> OptimizerBuilder<'_, A>> Options<A>
    for F
{
}

/// The group that [`Model::new`] puts a parameter in.
pub fn group_of(index: usize, params: usize, groups: usize) -> usize {
    index * groups / params
}

impl<A: GroupSettings> Model<A> {
    pub fn new(
        stream: &Stream,
        groups: &[A],
        params: Vec<Guarded>,
        options: impl Options<A>,
    ) -> Self {
        let mut builder = Optimizer::builder(stream);
        for (group, settings) in groups.iter().enumerate() {
            let members = (0..params.len())
                .filter(|&index| group_of(index, params.len(), groups.len()) == group)
                .map(|index| (format!("p{index}"), &params[index]));
            builder = builder.group(format!("group{group}"), settings.clone(), members);
        }
        Self { optimizer: options(builder).build().unwrap(), params }
    }

    /// One group of `f32` parameters that are all 1.
    pub fn ones(stream: &Stream, settings: A, lengths: &[usize], options: impl Options<A>) -> Self {
        let params = lengths.iter().map(|&len| Guarded::f32(stream, &vec![1.0; len])).collect();
        Self::new(stream, &[settings], params, options)
    }

    /// A parameter of each type and an empty one. Every call gives the same.
    pub fn mixed(stream: &Stream, settings: A, options: impl Options<A>) -> Self {
        let mut values = Values::new(0);
        let shapes = [(DType::F32, 8195), (DType::F16, 7), (DType::F32, 0), (DType::Bf16, 1025)];
        let params = shapes.map(|(dtype, len)| values.tensor(stream, dtype, len));
        Self::new(stream, &[settings], params.into(), options)
    }

    /// A gradient of each parameter's type.
    pub fn random_grads(&self, stream: &Stream, values: &mut Values) -> Vec<Option<Guarded>> {
        self.params
            .iter()
            .map(|param| Some(values.tensor(stream, param.dtype(), param.len())))
            .collect()
    }

    pub fn step(&mut self, stream: &Stream, grads: &[Option<Guarded>]) -> Outcome {
        let updates = zip(&mut self.params, grads).map(|(param, grad)| match grad {
            Some(grad) => Update::new(param, grad),
            None => Update::without_grad(param),
        });
        self.optimizer.step(stream, updates)
    }

    /// Steps with gradients whose elements are all `value`.
    pub fn step_with(&mut self, stream: &Stream, value: f64) -> Report {
        let grad = |param: &Guarded| Some(Guarded::f32(stream, &vec![value; param.len()]));
        let grads: Vec<_> = self.params.iter().map(grad).collect();
        self.step(stream, &grads).unwrap();
        self.report(stream)
    }

    pub fn report(&mut self, stream: &Stream) -> Report {
        self.optimizer.wait_report(stream).unwrap()
    }

    /// The values of all parameters, end to end.
    pub fn values(&self, stream: &Stream) -> Vec<f64> {
        self.params.iter().flat_map(|param| param.read(stream)).collect()
    }

    /// Every parameter with all its state.
    pub fn snapshot(&self, stream: &Stream) -> Vec<Parameter> {
        let parameter = |(index, param): (usize, &Guarded)| {
            let read = |state| {
                let values = read_state(stream, &self.optimizer, &format!("p{index}"), state)?;
                Some((state, values.into_iter().map(f64::from).collect()))
            };
            let states = EVERY_STATE.into_iter().filter_map(read).collect();
            Parameter { dtype: param.dtype(), values: param.read(stream), states }
        };
        self.params.iter().enumerate().map(parameter).collect()
    }

    /// Checks that everything about the two is the same, bit for bit.
    #[track_caller]
    pub fn assert_same(&mut self, stream: &Stream, twin: &mut Self) {
        // As text, so that a NaN norm equals itself.
        let [ours, theirs] = [&mut *self, twin].map(|model| {
            format!("{:?} {:?}", model.report(stream), model.optimizer.step_counts(stream).unwrap())
        });
        assert_eq!(ours, theirs);
        super::assert_same_parameters(&self.snapshot(stream), &twin.snapshot(stream));
    }
}

/// The values of a parameter's state, if it has that state.
pub fn read_state<A: GroupSettings>(
    stream: &Stream,
    optimizer: &Optimizer<A>,
    param: &str,
    state: State,
) -> Option<Vec<f32>> {
    match optimizer.state(param, state) {
        Err(Error::NoSuchState { .. }) => None,
        view => Some(view.unwrap().to_vec(stream).unwrap()),
    }
}

pub const EVERY_STATE: [State; 8] = [
    State::FirstMoment,
    State::SecondMoment,
    State::MaxSecondMoment,
    State::Momentum,
    State::SumOfSquares,
    State::RunningNorm,
    State::MasterWeights,
    State::MovingAverage,
];
