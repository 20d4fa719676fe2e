//! A case's tensors on the device, and the passes over them.

use fusedstep::mlp::{Backward, Forward, Linear, MlpBackward, MlpForward};
use fusedstep::{Stream, TensorMut, TensorRef};

use super::case::{ByRole, Case, Role};
use crate::support::*;

pub type Views<'a> = ByRole<TensorMut<'a>>;

pub fn views<'a, B>(buffers: &'a mut ByRole<B>) -> Views<'a>
where
    &'a mut B: Into<TensorMut<'a>>,
{
    buffers.iter_mut().map(|(&role, buffer)| (role, buffer.into())).collect()
}

/// Takes each layer's tensors for as long as there are any, so a test can pass a wrong list.
fn take_layers<'a, Tensor: From<TensorMut<'a>>>(
    views: &mut Views<'a>,
    weight: fn(usize) -> Role,
    bias: fn(usize) -> Role,
) -> Vec<Linear<Tensor>> {
    let take = |layer| {
        let linear = Linear::new(views.remove(&weight(layer))?);
        Some(views.remove(&bias(layer)).into_iter().fold(linear, Linear::bias))
    };
    (0..).map_while(take).collect()
}

pub fn forward(stream: &Stream, case: &Case, mut views: Views<'_>) -> Outcome {
    let [x, y, reserved] = [Role::X, Role::Y, Role::Reserved].map(|r| views.remove(&r).unwrap());
    let layers = take_layers(&mut views, Role::Weight, Role::Bias);
    let tensors = Forward { x: x.into(), y, reserved };
    MlpForward::new(&case.network(), case.batch).run(stream, tensors, layers)
}

pub fn backward(stream: &Stream, case: &Case, mut views: Views<'_>) -> Outcome {
    let mut take = |role| views.remove(&role).unwrap();
    let [x, y, reserved, dy] = [Role::X, Role::Y, Role::Reserved, Role::Dy].map(|r| take(r).into());
    let tensors = Backward { x, y, reserved, dy, workspace: take(Role::Workspace) };
    let parameters = take_layers::<TensorRef<'_>>(&mut views, Role::Weight, Role::Bias);
    let grads = take_layers(&mut views, Role::WeightGrad, Role::BiasGrad);
    let layers = parameters.iter().map(|linear| linear.weight).zip(grads);
    let network = case.network();
    let operation = MlpBackward::new(&network, case.batch);
    let operation = views.remove(&Role::Dx).into_iter().fold(operation, MlpBackward::input_grad);
    operation.run(stream, tensors, layers)
}

pub fn both_passes<B>(stream: &Stream, case: &Case, buffers: &mut ByRole<B>) -> Outcome
where
    for<'a> &'a mut B: Into<TensorMut<'a>>,
{
    forward(stream, case, views(buffers))?;
    backward(stream, case, views(buffers))
}

/// Guarded tensors. All but the inputs start as NaN.
pub struct Tensors {
    pub case: Case,
    pub inputs: ByRole<Vec<f64>>,
    pub buffers: ByRole<Guarded>,
}

impl Tensors {
    pub fn new(stream: &Stream, case: &Case, inputs: &ByRole<Vec<f64>>) -> Self {
        Self::at_offsets(stream, case, inputs, |_| 0)
    }

    pub fn at_offsets(
        stream: &Stream,
        case: &Case,
        inputs: &ByRole<Vec<f64>>,
        mut offset: impl FnMut(Role) -> usize,
    ) -> Self {
        let buffers = case.by_role(|role| {
            let at = Placement { dtype: case.dtype(), offset: offset(role) };
            match role.is_input() {
                true => Guarded::among_nans(stream, at, &inputs[&role]),
                false => Guarded::output(stream, at, case.len(role)),
            }
        });
        Self { case: case.clone(), inputs: inputs.clone(), buffers }
    }

    /// Runs both passes, and returns the [`outputs`](Self::outputs).
    pub fn run(&mut self, stream: &Stream) -> fusedstep::Result<ByRole<Vec<f64>>> {
        both_passes(stream, &self.case, &mut self.buffers)?;
        Ok(self.outputs(stream))
    }

    /// Also checks every guard, and that the inputs are unchanged.
    pub fn outputs(&self, stream: &Stream) -> ByRole<Vec<f64>> {
        let mut all: ByRole<_> =
            self.buffers.iter().map(|(&role, buffer)| (role, buffer.read(stream))).collect();
        assert_same(&self.case, &all, &self.inputs);
        all.retain(|role, _| role.is_output());
        all
    }

    /// Replaces the inputs, at the same addresses.
    pub fn write(&mut self, stream: &Stream, inputs: ByRole<Vec<f64>>) {
        for (role, values) in &inputs {
            self.buffers.get_mut(role).unwrap().write(stream, values);
        }
        self.inputs = inputs;
    }
}

/// The outputs of both passes, on new and aligned tensors.
pub fn run(case: &Case, inputs: &ByRole<Vec<f64>>) -> ByRole<Vec<f64>> {
    let stream = stream();
    Tensors::new(&stream, case, inputs).run(&stream).unwrap()
}

/// `y` alone, on new and aligned tensors, with no backward pass.
pub fn forward_only(case: &Case, inputs: &ByRole<Vec<f64>>) -> Vec<f64> {
    let stream = stream();
    let mut tensors = Tensors::new(&stream, case, inputs);
    forward(&stream, case, views(&mut tensors.buffers)).unwrap();
    tensors.buffers[&Role::Y].read(&stream)
}

/// Checks the bits of each tensor that is `expected`.
#[track_caller]
pub fn assert_same(case: &Case, found: &ByRole<Vec<f64>>, expected: &ByRole<Vec<f64>>) {
    for (role, expected) in expected {
        assert_same_bits(format_args!("{role} of {case:?}"), &found[role], expected);
    }
}
