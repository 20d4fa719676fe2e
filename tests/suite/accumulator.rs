//! Gradient accumulation.

use std::iter::zip;

use fusedstep::{DType, GradAccumulator, Graph, Sgd, Stream, Update, WeightDecay};

use crate::reference::axpby;
use crate::support::*;

fn sums(stream: &Stream, accumulator: &GradAccumulator) -> Vec<f64> {
    accumulator.grads().flat_map(|sum| sum.to_vec(stream).unwrap()).map(f64::from).collect()
}

#[test]
fn matches_the_reference() {
    let stream = stream();
    for_all(
        40,
        (shapes::<3>(COMPUTED_IN_F32), Argument::within(0.1..1.0)),
        |(shapes, weight), values| {
            let mut accumulator =
                GradAccumulator::new(&stream, shapes.iter().map(|(len, _)| *len))?;
            let mut exact: Vec<_> = shapes.iter().map(|(len, _)| vec![0.0; *len]).collect();
            let zeros = exact.concat();
            for batch in 0..3 {
                let grads = values.list(&stream, &shapes, batch, false);
                let grads: Vec<_> =
                    grads.iter().map(|grad| values.chance(0.8).then_some(grad)).collect();
                accumulator.add(&stream, &weight.place(&stream), grads.iter().copied())?;
                for (sum, grad) in zip(&mut exact, grads) {
                    if let Some(grad) = grad {
                        *sum = axpby(weight.value, &grad.read(&stream), 1.0, sum);
                    }
                }
            }
            assert_close("the sums", DType::F32, &sums(&stream, &accumulator), &exact.concat());
            accumulator.zero(&stream)?;
            assert_same_bits("the sums", &sums(&stream, &accumulator), &zeros);
            Ok(())
        },
    );
}

#[test]
fn an_overflow_in_any_batch_skips_the_step_and_zeroing_clears_it() -> Outcome {
    let stream = stream();
    let mut model = Model::ones(&stream, Sgd::new(0.125), &[1], |builder| builder);
    let mut accumulator = GradAccumulator::new(&stream, [1])?;
    for (batches, expected) in [([f64::INFINITY, 1.0], 1.0), ([3.0, 1.0], 0.75)] {
        for value in batches {
            accumulator.add(&stream, 0.5, [Some(&Guarded::new(&stream, DType::F16, &[value]))])?;
        }
        let updates = zip(&mut model.params, accumulator.grads()).map(|(p, g)| Update::new(p, g));
        model.optimizer.step(&stream, updates)?;
        accumulator.zero(&stream)?;
        assert_eq!(model.values(&stream), [expected]);
    }
    Ok(())
}

#[test]
fn a_list_that_does_not_fit_adds_nothing() -> Outcome {
    let stream = stream();
    let (mut accumulator, grad) =
        (GradAccumulator::new(&stream, [1, 2])?, Guarded::f32(&stream, &[1.0]));
    let mut add = |grads: &[Option<&Guarded>]| accumulator.add(&stream, 1.0, grads.iter().copied());
    assert_refused!(add(&[Some(&grad)]), CountMismatch, "has 1");
    assert_refused!(add(&[Some(&grad), None, Some(&grad)]), CountMismatch, "has 3");
    assert_refused!(add(&[Some(&grad); 2]), LengthMismatch, "tensor 1");
    assert_eq!(sums(&stream, &accumulator), [0.0; 3]);
    Ok(())
}

#[test]
fn the_sums_can_be_changed_in_place() -> Outcome {
    let stream = stream();
    let mut accumulator = GradAccumulator::new(&stream, [1, 1])?;
    for (mut sum, value) in zip(accumulator.grads_mut(), [2.0, 3.0]) {
        sum.copy_from(&stream, &[value])?;
    }
    assert_eq!(sums(&stream, &accumulator), [2.0, 3.0]);
    Ok(())
}

#[test]
fn a_parameter_that_received_nothing_is_left_out_and_does_not_decay() -> Outcome {
    let stream = stream();
    let sgd = Sgd::new(0.5).weight_decay(WeightDecay::Decoupled(0.5));
    let mut model = Model::ones(&stream, sgd, &[1, 1], |builder| builder);
    let (mut accumulator, grad) =
        (GradAccumulator::new(&stream, [1, 1])?, Guarded::f32(&stream, &[1.0]));
    let received =
        |sums: &GradAccumulator| Vec::from_iter(sums.received().map(|sum| sum.is_some()));
    accumulator.add(&stream, 1.0, [Some(&grad), None])?;
    accumulator.add(&stream, 1.0, [None::<&Guarded>; 2])?;
    assert_refused!(accumulator.add(&stream, 1.0, [Some(&grad); 3]), CountMismatch, "has 3");

    let updates = zip(&mut model.params, accumulator.received()).map(|(p, g)| Update::maybe(p, g));
    model.optimizer.step(&stream, updates)?;
    assert_eq!(model.values(&stream), [0.25, 1.0]);
    accumulator.zero(&stream)?;
    assert_eq!(received(&accumulator), [false; 2]);

    // The host sees no replays, so a sum that a graph adds to stays received.
    let graph =
        Graph::capture(&device(), |stream| accumulator.add(stream, 1.0, [None, Some(&grad)]))?;
    accumulator.zero(&stream)?;
    graph.launch(&stream)?;
    assert_eq!(received(&accumulator), [false, true]);
    assert_eq!(accumulator.get(1).unwrap().to_vec(&stream)?, [1.0]);
    Ok(())
}

#[test]
fn zeros_that_stand_for_a_missing_gradient_come_with_a_warning() -> Outcome {
    let stream = stream();
    let (mut accumulator, grad) =
        (GradAccumulator::new(&stream, [1, 1])?, Guarded::f32(&stream, &[1.0]));
    accumulator.add(&stream, 1.0, [Some(&grad), None])?;
    assert_warns_once(&["sum 1", "`received`"], || {
        (0..2).for_each(|_| assert_eq!(sums(&stream, &accumulator), [1.0, 0.0]));
    });
    Ok(())
}
