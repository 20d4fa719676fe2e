//! One layer's tensors on the device, and the passes over a list of them.

use std::iter::zip;

use fusedstep::Stream;
use fusedstep::weight_norm::{
    Backward, Forward, WeightNorm, WeightNormBackward, WeightNormForward, WeightNormPlan,
};

use super::reference::{Inputs, Outputs, assert_slice};
use super::shapes::Shape;
use crate::support::*;

/// For `v`, `g`, `dw`, `w`, the norms, `dv` and `dg`.
pub type Offsets = [usize; 7];
pub const ALIGNED: Offsets = [0; 7];

impl Inputs {
    /// `v` stays away from 0, or the gradient of a slice of one element could overflow `f16`.
    pub fn random(shape: &Shape, values: &mut Values) -> Self {
        let v = values.signed(shape.len()).iter().map(|x| x + x.signum() / 16.0).collect();
        Self { v, g: values.within(-2.0..2.0, shape.slices()), dw: values.signed(shape.len()) }
    }
}

pub struct Weight {
    pub shape: Shape,
    /// As they were stored.
    pub inputs: Inputs,
    pub v: Guarded,
    pub g: Guarded,
    pub dw: Guarded,
    pub w: Guarded,
    pub norms: Guarded,
    pub dv: Guarded,
    pub dg: Guarded,
}

impl Weight {
    pub fn new(stream: &Stream, shape: &Shape, offsets: Offsets, inputs: &Inputs) -> Self {
        let [v, g, dw, w, norms, dv, dg] =
            offsets.map(|offset| Placement { dtype: shape.dtype, offset });
        let norms = Placement { dtype: state_type(shape.dtype), ..norms };
        let [v, g, dw] = [(v, &inputs.v), (g, &inputs.g), (dw, &inputs.dw)]
            .map(|(at, values)| Guarded::among_nans(stream, at, values));
        let [w, dv] = [w, dv].map(|at| Guarded::output(stream, at, shape.len()));
        let [norms, dg] = [norms, dg].map(|at| Guarded::output(stream, at, shape.slices()));
        let inputs = Inputs { v: v.read(stream), g: g.read(stream), dw: dw.read(stream) };
        Self { shape: shape.clone(), inputs, v, g, dw, w, norms, dv, dg }
    }

    pub fn random(stream: &Stream, shape: &Shape, offsets: Offsets, values: &mut Values) -> Self {
        Self::new(stream, shape, offsets, &Inputs::random(shape, values))
    }

    pub fn forward(&mut self) -> (Forward<'_>, &mut Guarded) {
        let Self { v, g, w, norms, .. } = self;
        (Forward { v: (&*v).into(), g: (&*g).into(), w: w.into() }, norms)
    }

    pub fn backward(&mut self) -> (Backward<'_>, &Guarded) {
        let [dw, v, g] = [&self.dw, &self.v, &self.g].map(Into::into);
        (Backward { dw, v, g, dv: (&mut self.dv).into(), dg: (&mut self.dg).into() }, &self.norms)
    }

    /// Runs both passes on this layer alone.
    pub fn run(mut self, stream: &Stream, epsilon: f64) -> fusedstep::Result<Self> {
        let alone = std::slice::from_mut(&mut self);
        both_passes(stream, &mut plan_of(stream, alone), epsilon, alone)?;
        Ok(self)
    }

    /// Also checks every guard, and that the inputs are unchanged.
    #[track_caller]
    pub fn outputs(&self, stream: &Stream) -> Outputs {
        let Inputs { v, g, dw } = &self.inputs;
        for (name, now, before) in [("v", &self.v, v), ("g", &self.g, g), ("dw", &self.dw, dw)] {
            assert_same_bits(name, &now.read(stream), before);
        }
        let [w, norms, dv, dg] = [&self.w, &self.norms, &self.dv, &self.dg].map(|x| x.read(stream));
        Outputs { w, norms, dv, dg }
    }

    /// Checks the results of both passes against the reference.
    #[track_caller]
    pub fn assert_correct(&self, stream: &Stream, epsilon: f64) {
        let (Self { shape, inputs, .. }, found) = (self, self.outputs(stream));
        for slice in 0..shape.slices() {
            assert_slice(shape, epsilon, (slice, &shape.members(slice)), inputs, &found);
        }
    }

    /// Checks that the results have the bits of this layer's when it is aligned, alone and fresh.
    #[track_caller]
    pub fn assert_repeatable(&self, stream: &Stream, epsilon: f64) {
        let twin = Self::new(stream, &self.shape, ALIGNED, &self.inputs).run(stream, epsilon);
        let [found, expected] = [self, &twin.unwrap()].map(|weight| {
            let Outputs { w, norms, dv, dg } = weight.outputs(stream);
            [("the norms", norms), ("w", w), ("dg", dg), ("dv", dv)]
        });
        for ((name, found), (_, expected)) in zip(found, expected) {
            assert_same_bits(format_args!("{name} of {:?}", self.shape), &found, &expected);
        }
    }

    /// Draws new inputs, at the same addresses.
    pub fn redraw(&mut self, stream: &Stream, values: &mut Values) {
        let (Inputs { v, g, dw }, stored) = (Inputs::random(&self.shape, values), &mut self.inputs);
        for (tensor, stored, drawn) in [
            (&mut self.v, &mut stored.v, v),
            (&mut self.g, &mut stored.g, g),
            (&mut self.dw, &mut stored.dw, dw),
        ] {
            tensor.write(stream, &drawn);
            *stored = tensor.read(stream);
        }
    }
}

/// Aligned layers with random inputs.
pub fn weights_of(stream: &Stream, shapes: &[Shape], values: &mut Values) -> Vec<Weight> {
    shapes.iter().map(|shape| Weight::random(stream, shape, ALIGNED, values)).collect()
}

/// The layers are named `layer0`, `layer1` and so on.
pub fn object_of(stream: &Stream, weights: &[Weight], epsilon: f64) -> WeightNorm {
    let mut builder = WeightNorm::builder(stream).epsilon(epsilon);
    for (index, weight) in weights.iter().enumerate() {
        builder = builder.layer(format!("layer{index}"), weight.shape.layer());
    }
    builder.build().unwrap()
}

pub fn plan_of(stream: &Stream, weights: &[Weight]) -> WeightNormPlan {
    WeightNormPlan::new(stream, weights.iter().map(|weight| weight.shape.layer())).unwrap()
}

pub fn both_passes(
    stream: &Stream,
    plan: &mut WeightNormPlan,
    epsilon: f64,
    weights: &mut [Weight],
) -> Outcome {
    let forward = WeightNormForward::new().epsilon(epsilon);
    forward.run(stream, plan, weights.iter_mut().map(Weight::forward))?;
    WeightNormBackward::new().run(stream, plan, weights.iter_mut().map(Weight::backward))
}
