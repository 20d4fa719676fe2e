//! Both passes against the reference, and against each other.

use fusedstep::DType;
use fusedstep::weight_norm::Axis;
use proptest::prelude::*;
use proptest::sample::select;

use super::reference::{Inputs, dot};
use super::shapes::{FLOATS, Shape, cut_along, every_kind, lanes};
use super::weight::{ALIGNED, Offsets, Weight};
use crate::support::*;

/// Enough for rows that no block can hold.
const PACKS: usize = 10_000;

fn check(shape: &Shape, offsets: Offsets, epsilon: f64, values: &mut Values) -> Outcome {
    let stream = stream();
    let weight = Weight::random(&stream, shape, offsets, values);
    weight.run(&stream, epsilon)?.assert_correct(&stream, epsilon);
    Ok(())
}

fn check_any(cases: u32, shapes: impl Strategy<Value = Shape>) {
    let offsets = prop_oneof![Just(ALIGNED), proptest::array::uniform(0..8_usize)];
    for_all(cases, (shapes, offsets, select(&[0.0, 0.25])), |(shape, offsets, epsilon), values| {
        check(&shape, offsets, epsilon, values)
    });
}

fn check_each(shapes: impl IntoIterator<Item = Shape>) -> Outcome {
    shapes.into_iter().try_for_each(|shape| check(&shape, ALIGNED, 0.0, &mut Values::new(0)))
}

#[test]
fn the_first_axis() {
    check_any(60, cut_along(Axis::Keep(0), 2, PACKS));
}

#[test]
fn the_last_axis() {
    check_any(60, cut_along(Axis::Keep(1), 2, PACKS));
}

#[test]
#[cfg_attr(not(feature = "cuda"), ignore = "slow")]
fn a_middle_axis() {
    check_any(60, cut_along(Axis::Keep(1), 3, PACKS));
}

#[test]
fn the_whole_tensor() {
    check_any(16, cut_along(Axis::Whole, 2, PACKS));
}

#[test]
fn any_axis_of_any_rank() {
    let rank_and_axis = (1..6_usize).prop_flat_map(|rank| (Just(rank), 0..rank));
    let shapes = rank_and_axis.prop_flat_map(|(rank, kept)| cut_along(Axis::Keep(kept), rank, 200));
    check_any(40, shapes);
}

#[test]
fn every_kind_of_layer_in_every_type() -> Outcome {
    check_each(FLOATS.into_iter().flat_map(every_kind))
}

/// The two smallest types have the same packs, so one of them will do.
#[test]
fn rows_and_columns_on_both_sides_of_each_power_of_two() -> Outcome {
    for dtype in [DType::F64, DType::F32, DType::Bf16] {
        let pack = lanes(dtype);
        let around = |power: usize| [power - 1, power, power + 1, power + pack];
        let up_to =
            |packs: usize| (1..=(packs * pack).ilog2()).flat_map(|power| around(1 << power));
        check_each(up_to(4096).map(|len| Shape::new(&[2, len], 0, dtype)))?;
        check_each(up_to(256).map(|columns| Shape::new(&[3, columns], 1, dtype)))?;
    }
    Ok(())
}

// The next two need megabytes, which are the fewest elements in `f64`.

/// There are also enough blocks for summing and applying ones to take turns.
#[test]
fn several_panels_of_which_the_last_is_partial() -> Outcome {
    check_each([Shape::new(&[260, 4002], 1, DType::F64), Shape::new(&[150, 8201], 0, DType::F64)])
}

#[test]
fn so_many_rows_that_a_block_sums_several_rounds() -> Outcome {
    check_each([Shape::new(&[8300, 255], 1, DType::F64)])
}

/// Tall, ragged layers are laid several rows side by side, and the last such row may be short.
#[test]
#[cfg_attr(not(feature = "cuda"), ignore = "slow")]
fn ragged_columns_too_tall_for_the_cache_long() -> Outcome {
    check_each([
        Shape::new(&[18_501, 257], 1, DType::F16),
        Shape::new(&[40_003, 129], 1, DType::Bf16),
        Shape::new(&[20_001, 87, 3], 1, DType::F32),
    ])
}

#[test]
fn ragged_columns_whose_backward_pass_is_too_tall_for_the_cache() -> Outcome {
    check_each([Shape::new(&[9301, 257], 1, DType::F64)])
}

/// `Σ dw·w` is a loss whose gradient with respect to `w` is `dw`.
#[test]
fn the_gradients_are_the_slopes_of_the_forward_pass() -> Outcome {
    type Field = fn(&mut Inputs) -> &mut Vec<f64>;
    const STEP: f64 = 1e-5;
    let (stream, mut values) = (stream(), Values::new(0));
    let axes = [Axis::Keep(0), Axis::Keep(1), Axis::Keep(2), Axis::Whole];
    for (axis, epsilon) in axes.into_iter().flat_map(|axis| [(axis, 0.0), (axis, 0.25)]) {
        let shape = Shape { sizes: vec![2, 3, 2], axis, dtype: DType::F64 };
        let run = |inputs: &Inputs| {
            let weight = Weight::new(&stream, &shape, ALIGNED, inputs);
            weight.run(&stream, epsilon).unwrap().outputs(&stream)
        };
        let mut inputs = Inputs::random(&shape, &mut values);
        let found = run(&inputs);
        let gradients: [(_, Field); 2] =
            [(found.dv, |inputs| &mut inputs.v), (found.dg, |inputs| &mut inputs.g)];
        for (gradient, input) in gradients {
            for (index, found) in gradient.into_iter().enumerate() {
                let centre = input(&mut inputs)[index];
                let [above, below] = [centre + STEP, centre - STEP].map(|value| {
                    input(&mut inputs)[index] = value;
                    dot(&run(&inputs).w, &inputs.dw)
                });
                input(&mut inputs)[index] = centre;
                let slope = (above - below) / (2.0 * STEP);
                assert!((found - slope).abs() < 1e-8, "{axis:?}, {index}: {found}, not {slope}");
            }
        }
    }
    Ok(())
}
