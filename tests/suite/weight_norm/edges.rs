//! Empty, zero, tiny and non-finite inputs, and those that broke other libraries.

use fusedstep::DType;
use fusedstep::weight_norm::Axis;

use super::reference::{Inputs, Outputs};
use super::shapes::{FLOATS, Shape, every_kind, mixed_kinds};
use super::weight::{ALIGNED, Weight, both_passes, plan_of};
use crate::reference::{all_finite, scaled};
use crate::support::*;

/// The results, once they have been checked against the reference.
#[track_caller]
fn checked(shape: &Shape, epsilon: f64, inputs: &Inputs) -> Outputs {
    let stream = stream();
    let weight = Weight::new(&stream, shape, ALIGNED, inputs).run(&stream, epsilon).unwrap();
    weight.assert_correct(&stream, epsilon);
    weight.outputs(&stream)
}

#[test]
fn a_row_of_zeros_is_nan_unless_there_is_an_epsilon() {
    let shape = Shape::new(&[2, 2], 0, DType::F32);
    let inputs = Inputs { v: vec![0.0, 0.0, 3.0, 4.0], g: vec![1.0, 10.0], dw: vec![1.0; 4] };
    let Outputs { w, dv, dg, .. } = checked(&shape, 1e-12, &inputs);
    assert_eq!(w, [0.0, 0.0, 6.0, 8.0]);
    assert!(all_finite(&[dv, dg]));

    let Outputs { w, norms, .. } = checked(&shape, 0.0, &inputs);
    assert_same_bits("w", &w, &[f64::NAN, f64::NAN, 6.0, 8.0]);
    assert_eq!(norms, [0.0, 5.0]);
}

#[test]
fn norms_are_saved_in_f32_or_f64() {
    let inputs = Inputs { v: vec![1.0; 2], g: vec![1.0], dw: vec![1.0; 2] };
    let norms = |dtype| checked(&Shape::new(&[1, 2], 0, dtype), 0.0, &inputs).norms;
    assert_eq!(norms(DType::Bf16), [f64::from(std::f32::consts::SQRT_2)]);
    assert_eq!(norms(DType::F64), [std::f64::consts::SQRT_2]);
}

#[test]
fn a_last_axis_of_17_stays_within_its_guards() {
    for shape in FLOATS.map(|dtype| Shape::new(&[5, 17], 1, dtype)) {
        checked(&shape, 0.0, &Inputs::random(&shape, &mut Values::new(0)));
    }
}

/// A slice with no elements still has a norm, `√ε`, and a gain with a gradient.
#[test]
fn any_size_may_be_zero_or_one() {
    let (mut values, choices) = (Values::new(0), [0, 1, 3]);
    let axes = [Axis::Keep(0), Axis::Keep(1), Axis::Keep(2), Axis::Whole];
    let mut shapes = vec![Shape::whole(&[], DType::F32)];
    for code in 0..27 {
        let sizes = [code / 9, code / 3 % 3, code % 3].map(|digit| choices[digit]);
        shapes.extend(axes.map(|axis| Shape {
            sizes: sizes.into(),
            axis,
            dtype: FLOATS[code % 4],
        }));
    }
    for shape in shapes {
        checked(&shape, 0.25, &Inputs::random(&shape, &mut values));
    }
}

#[test]
fn a_plan_may_have_no_layers() -> Outcome {
    let stream = stream();
    let mut plan = plan_of(&stream, &[]);
    assert_eq!(plan.launches(), 0);
    both_passes(&stream, &mut plan, 0.0, &mut [])
}

/// The cube of such a norm is beyond `f32`.
#[test]
fn tiny_and_vast_norms_give_finite_gradients() {
    let mut values = Values::new(0);
    for (shape, size) in every_kind(DType::F32).iter().flat_map(|x| [(x, 1e-15), (x, 1e15)]) {
        let mut inputs = Inputs::random(shape, &mut values);
        inputs.v = scaled(&inputs.v, size);
        let Outputs { dv, dg, .. } = checked(shape, 0.0, &inputs);
        assert!(all_finite(&[dv, dg]), "{shape:?}");
    }
}

/// Each of the other slices has such neighbours on both sides, as the inputs have NaN guards.
#[test]
fn slices_that_are_not_finite_leave_the_others_alone() {
    let mut values = Values::new(0);
    for (first, poison) in [f64::NAN, f64::INFINITY].into_iter().enumerate() {
        for shape in mixed_kinds(first) {
            let mut inputs = Inputs::random(&shape, &mut values);
            for slice in (first..shape.slices()).step_by(2) {
                inputs.g[slice] = poison;
                for index in shape.members(slice) {
                    (inputs.v[index], inputs.dw[index]) = (poison, poison);
                }
            }
            checked(&shape, 0.0, &inputs);
        }
    }
}

/// An overflow must not be hidden, or a loss scaler would miss it.
#[test]
fn one_element_that_is_not_finite_spoils_its_own_slice() {
    let mut values = Values::new(0);
    for shape in mixed_kinds(2).iter().filter(|shape| shape.len() > 0) {
        let mut inputs = Inputs::random(shape, &mut values);
        values.poison([&mut inputs.v, &mut inputs.dw].into_iter());
        let dg = checked(shape, 0.0, &inputs).dg;
        assert_eq!(dg.iter().filter(|dg| !dg.is_finite()).count(), 1, "{shape:?}");
    }
}
