//! The bits depend on a layer's shape, type and values, and on nothing else.

use fusedstep::weight_norm::{PartialBackward, WeightNormBackward};
use fusedstep::{DType, Graph};

use super::shapes::{FLOATS, Shape, every_kind, mixed_kinds};
use super::weight::{ALIGNED, Offsets, Weight, both_passes, plan_of, weights_of};
use crate::support::*;

/// A different offset for each tensor, or one unaligned tensor among aligned ones.
fn offsets(turn: usize) -> Offsets {
    let mut offsets = ALIGNED;
    match offsets.get_mut(turn % 11) {
        Some(only) => *only = 1,
        None => offsets = std::array::from_fn(|role| (turn + role) % 8),
    }
    offsets
}

#[test]
fn unaligned_layers_in_a_mixed_batch_have_the_bits_of_aligned_ones_alone() -> Outcome {
    let (stream, mut values) = (stream(), Values::new(0));
    let shapes = (0..FLOATS.len()).flat_map(mixed_kinds).enumerate();
    // Each round skips some turns, so that a kind meets four different sets of offsets.
    let kinds = mixed_kinds(0).len();
    let place = |(index, shape): (usize, Shape)| {
        Weight::random(&stream, &shape, offsets(index + 3 * (index / kinds)), &mut values)
    };
    let mut weights: Vec<_> = shapes.map(place).collect();
    both_passes(&stream, &mut plan_of(&stream, &weights), 0.25, &mut weights)?;
    weights.iter().for_each(|weight| weight.assert_repeatable(&stream, 0.25));
    Ok(())
}

#[test]
fn a_lone_layer_has_the_same_bits_unaligned() -> Outcome {
    let (stream, mut values) = (stream(), Values::new(0));
    for (turn, shape) in mixed_kinds(3).iter().enumerate() {
        let weight = Weight::random(&stream, shape, offsets(7 + turn % 4), &mut values);
        weight.run(&stream, 0.0)?.assert_repeatable(&stream, 0.0);
    }
    Ok(())
}

#[test]
fn either_gradient_has_the_same_bits_without_the_other() -> Outcome {
    let (stream, mut values) = (stream(), Values::new(0));
    for shape in mixed_kinds(2) {
        let weight = Weight::random(&stream, &shape, ALIGNED, &mut values).run(&stream, 0.0)?;
        let mut plan = plan_of(&stream, std::slice::from_ref(&weight));
        let [mut dv, mut dg] =
            [shape.len(), shape.slices()].map(|len| Guarded::output(&stream, shape.dtype, len));
        let inputs = || PartialBackward::new(&weight.dw, &weight.v, &weight.g);
        for tensors in [inputs().dv(&mut dv), inputs(), inputs().dg(&mut dg)] {
            WeightNormBackward::new().run_partial(
                &stream,
                &mut plan,
                [(tensors, &weight.norms)],
            )?;
        }
        for (found, expected) in [(dv, weight.dv), (dg, weight.dg)] {
            assert_same_bits(
                format_args!("{shape:?}"),
                &found.read(&stream),
                &expected.read(&stream),
            );
        }
    }
    Ok(())
}

/// The inputs change, or sums left over from the call before would pass for new ones.
#[test]
fn a_plan_keeps_nothing_from_earlier_calls() -> Outcome {
    let (stream, mut values) = (stream(), Values::new(0));
    let shapes = every_kind(DType::F32);
    let mut sets = [(); 2].map(|()| weights_of(&stream, &shapes, &mut values));
    let mut plan = plan_of(&stream, &sets[0]);
    for set in [0, 1, 0] {
        both_passes(&stream, &mut plan, 0.0, &mut sets[set])?;
    }
    sets.iter().flatten().for_each(|weight| weight.assert_repeatable(&stream, 0.0));
    Ok(())
}

#[test]
fn replays_have_the_bits_of_eager_passes() -> Outcome {
    let (stream, mut values) = (stream(), Values::new(0));
    let mut weights = weights_of(&stream, &mixed_kinds(1), &mut values);
    let mut plan = plan_of(&stream, &weights);
    let graph = Graph::capture(stream.device(), |stream| {
        both_passes(stream, &mut plan, 0.25, &mut weights)
    })?;
    // The graph must keep the tables and scratch alive.
    drop(plan);
    graph.launch(&stream)?;
    weights.iter_mut().for_each(|weight| weight.redraw(&stream, &mut values));
    graph.launch(&stream)?;
    weights.iter().for_each(|weight| weight.assert_repeatable(&stream, 0.25));
    Ok(())
}

#[test]
fn a_hundred_small_layers_take_a_few_launches() -> Outcome {
    let (stream, mut values) = (stream(), Values::new(0));
    // A vocoder's convolutions: output channels, input channels and taps.
    let convolution = |index: usize| {
        let sizes = [1 + index % 7, 1 << (index % 9), [1, 3, 7, 11][index % 4]];
        Shape::new(&sizes, usize::from(index.is_multiple_of(10)), DType::Bf16)
    };
    let shapes: Vec<_> = (0..100).map(convolution).collect();
    let mut weights = weights_of(&stream, &shapes, &mut values);
    let mut plan = plan_of(&stream, &weights);
    assert!((1..=4).contains(&plan.launches()), "{} launches", plan.launches());
    both_passes(&stream, &mut plan, 0.0, &mut weights)?;
    weights.iter().for_each(|weight| weight.assert_correct(&stream, 0.0));
    Ok(())
}
