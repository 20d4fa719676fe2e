//! The mean squared error, Huber's loss and the binary cross-entropy.

use fusedstep::ops::{PointwiseLoss, PointwiseLossTensors, Reduction};
use fusedstep::{Buffer, DType, Stream, bf16};
use proptest::prelude::*;
use proptest::sample::select;

use crate::huge::Turn;
use crate::layers::checks::*;
use crate::support::*;

/// An operation, and its loss and slope as textbooks write them.
type Kind = (PointwiseLoss, fn(f64, f64) -> [f64; 2]);

const DELTA: f64 = 0.75;

fn squared_error(z: f64, t: f64) -> [f64; 2] {
    [(z - t).powi(2), 2.0 * (z - t)]
}

fn huber(z: f64, t: f64) -> [f64; 2] {
    match (z - t).abs() {
        distance if distance <= DELTA => [distance * distance / 2.0, z - t],
        distance => [DELTA * (distance - DELTA / 2.0), DELTA * (z - t).signum()],
    }
}

fn binary_cross_entropy(z: f64, t: f64) -> [f64; 2] {
    let sigmoid = |z: f64| 1.0 / (1.0 + (-z).exp());
    [-t * sigmoid(z).ln() - (1.0 - t) * sigmoid(-z).ln(), sigmoid(z) - t]
}

fn kinds() -> Vec<Kind> {
    vec![
        (PointwiseLoss::mean_squared_error(), squared_error),
        (PointwiseLoss::huber(DELTA), huber),
        (PointwiseLoss::binary_cross_entropy_with_logits(), binary_cross_entropy),
    ]
}

fn loss_type(dtype: DType) -> DType {
    if dtype == DType::F64 { dtype } else { DType::F32 }
}

/// The loss and the gradient, which starts `offset` elements past an aligned address.
fn run(
    stream: &Stream,
    operation: PointwiseLoss,
    [predictions, targets]: [&Guarded; 2],
    (scale, offset): (f64, usize),
) -> fusedstep::Result<(f64, Vec<f64>)> {
    let (dtype, len) = (predictions.dtype(), predictions.len());
    let [mut loss, mut alone] = [(); 2].map(|()| Guarded::output(stream, loss_type(dtype), 1));
    let mut grad = Guarded::output(stream, Placement { dtype, offset }, len);
    let mut scratch = Scratch::new(stream, operation.scratch_bytes(len)?);
    let tensors = PointwiseLossTensors::new(predictions, targets, &mut loss, scratch.view_mut());
    operation.run(stream, tensors.grad(&mut grad).loss_scale(scale))?;
    let tensors = PointwiseLossTensors::new(predictions, targets, &mut alone, scratch.view_mut());
    operation.run(stream, tensors)?;
    assert_same_bits("the loss without a gradient", &alone.read(stream), &loss.read(stream));
    scratch.assert_guards_intact(stream);
    Ok((loss.scalar(stream), grad.read(stream)))
}

/// Neumaier's compensated sum, so that the reference is better than an `f64` result.
fn sum(terms: impl Iterator<Item = f64>) -> f64 {
    let (sum, lost) = terms.fold((0.0_f64, 0.0), |(sum, lost), term| {
        let next = sum + term;
        (next, lost + ((sum.max(term) - next) + sum.min(term)))
    });
    sum + lost
}

#[test]
fn the_loss_and_the_gradient_match_the_reference() {
    let len = prop_oneof![0..10_usize, 1023..1026_usize, 2047..2050_usize, 0..7000_usize];
    let mixed = || select(COMPUTED_IN_F32);
    let dtypes = prop_oneof![3 => [mixed(), mixed()], 1 => Just([DType::F64; 2])];
    let offsets = prop_oneof![Just([0; 3]), [0..8_usize, 0..8, 0..8]];
    let reduction = select(&[Reduction::Mean, Reduction::Sum, Reduction::DividedBy(12.0)]);
    let cases = (select(kinds()), len, dtypes, offsets, reduction);
    for_all(120, cases, |((operation, exact), len, dtypes, offsets, reduction), values| {
        let (stream, scale) = (stream(), 3.0);
        let inputs = [(0, -4.0..4.0), (1, 0.0..1.0)].map(|(role, range)| {
            let at = Placement { dtype: dtypes[role], offset: offsets[role] };
            Guarded::new(&stream, at, &values.within(range, len))
        });
        let operation = operation.reduction(reduction);
        let (loss, grad) = run(&stream, operation, inputs.each_ref(), (scale, offsets[2]))?;

        let divisor = match reduction {
            Reduction::Mean => len.max(1) as f64,
            Reduction::DividedBy(divisor) => divisor,
            _ => 1.0,
        };
        let [z, t] = inputs.map(|input| input.read(&stream));
        let terms = || z.iter().zip(&t).map(|(&z, &t)| exact(z, t));
        let total = sum(terms().map(|[loss, _]| loss)) / divisor;
        assert_close_at(1.0 / divisor, "the loss", loss_type(dtypes[0]), &[loss], &[total]);
        let slopes: Vec<_> = terms().map(|[_, slope]| slope * scale / divisor).collect();
        assert_close_at(scale / divisor, "the gradient", dtypes[0], &grad, &slopes);
        Ok(())
    });
}

#[test]
fn the_gradients_match_finite_differences() -> Outcome {
    let stream = stream();
    let (z, t) = ([-2.0, -0.3, 0.0, 0.6, 1.9], Guarded::f32(&stream, &[0.0, 0.1, 0.5, 1.0, 0.8]));
    for (operation, _) in kinds() {
        let at = |z: &[f64]| run(&stream, operation, [&Guarded::f32(&stream, z), &t], (1.0, 0));
        assert_is_gradient("the gradient", &at(&z)?.1, (&z, &[1.0]), |z| Ok(vec![at(z)?.0]))?;
    }
    Ok(())
}

#[test]
fn the_bits_do_not_depend_on_alignment() -> Outcome {
    let stream = stream();
    for (operation, _) in kinds() {
        staggered::<3>(&[DType::F16, DType::F32, DType::F64], |shapes, values| {
            let (len, at) = shapes[0];
            let inputs = [0, 1].map(|role| values.tensor(&stream, at[role], len));
            let (loss, grad) = run(&stream, operation, inputs.each_ref(), (1.0, at[2].offset))?;
            Ok([vec![loss], grad].concat())
        })?;
    }
    Ok(())
}

#[test]
fn confident_logits_neither_overflow_nor_lose_their_small_losses() -> Outcome {
    let (stream, operation) = (stream(), PointwiseLoss::binary_cross_entropy_with_logits());
    let small = (-40.0_f64).exp();
    for dtype in [DType::F32, DType::F64] {
        for [z, t, loss, slope] in [
            [40.0, 1.0, small, -small],
            [-40.0, 0.0, small, small],
            [1e30, 0.0, 1e30, 1.0],
            [-1e30, 1.0, 1e30, -1.0],
            [1e30, 1.0, 0.0, 0.0],
        ] {
            let inputs = [z, t].map(|value| Guarded::new(&stream, dtype, &[value]));
            let (found, grad) = run(&stream, operation, inputs.each_ref(), (1.0, 0))?;
            assert_close_at(0.0, format!("at {z}"), dtype, &[found, grad[0]], &[loss, slope]);
        }
    }
    Ok(())
}

#[test]
fn a_nan_spoils_the_loss_and_only_its_own_gradient() -> Outcome {
    let stream = stream();
    let [clean, spoiled] = [[0.5, 0.5], [0.5, f64::NAN]].map(|pair| Guarded::f32(&stream, &pair));
    for (operation, _) in kinds() {
        for inputs in [[&clean, &spoiled], [&spoiled, &clean]] {
            let (loss, grad) = run(&stream, operation, inputs, (1.0, 0))?;
            assert!(loss.is_nan() && grad[0].is_finite() && grad[1].is_nan(), "{operation:?}");
        }
    }
    Ok(())
}

/// The first gradient would be 0 in `f16` without the scale, and the second must not saturate.
#[test]
fn the_scale_is_applied_before_the_gradient_is_rounded() -> Outcome {
    let (stream, tiny) = (stream(), 2_f64.powi(-30));
    let predictions = Guarded::new(&stream, DType::F16, &[0.0, 1.0]);
    let inputs = [&predictions, &Guarded::f32(&stream, &[tiny, 0.0])];
    let (loss, grad) = run(&stream, PointwiseLoss::mean_squared_error(), inputs, (65_536.0, 0))?;
    assert_eq!((loss, grad), (0.5, vec![-65_536.0 * tiny, f64::INFINITY]));
    Ok(())
}

#[test]
fn a_graph_replays_it_with_a_scale_on_the_device() -> Outcome {
    let (stream, mut values, len) = (private_stream(), Values::new(0), 5000);
    let [z, t] = [(); 2].map(|()| values.tensor(&stream, DType::F32, len));
    let scale = Buffer::from_slice(&stream, &[4.0_f32])?;
    for (operation, _) in kinds() {
        let mut scratch = Scratch::new(&stream, operation.scratch_bytes(len)?);
        let mut work = |stream: &Stream, [loss, grad]: &mut [Guarded; 2]| {
            let tensors = PointwiseLossTensors::new(&z, &t, loss, scratch.view_mut());
            operation.run(stream, tensors.grad(grad).loss_scale(&scale))
        };
        let mut outputs = [1, len].map(|len| f32_output(&stream, len));
        work(&stream, &mut outputs)?;
        let (_, grad) = run(&stream, operation, [&z, &t], (4.0, 0))?;
        assert_same_bits("the gradient", &outputs[1].read(&stream), &grad);
        assert_replays(&stream, outputs, work)?;
    }
    Ok(())
}

#[test]
fn bad_settings_and_tensors_are_refused_before_anything_is_written() -> Outcome {
    let (stream, mse) = (stream(), PointwiseLoss::mean_squared_error());
    let [good, half, double] =
        [DType::F32, DType::F16, DType::F64].map(|dtype| Guarded::new(&stream, dtype, &[1.0; 2]));
    let short = Guarded::f32(&stream, &[1.0]);
    let [mut loss, mut grad] = [1, 2].map(|len| Guarded::f32(&stream, &vec![7.0; len]));
    let enough = mse.scratch_bytes(2)?;
    let mut call = |operation: PointwiseLoss, [z, t]: [&Guarded; 2], scale: f64, bytes| {
        let mut scratch = Scratch::new(&stream, bytes);
        let tensors = PointwiseLossTensors::new(z, t, &mut loss, scratch.view_mut());
        operation.run(&stream, tensors.grad(&mut grad).loss_scale(scale))
    };
    for bad in [0.0, -1.0, f64::NAN, f64::INFINITY] {
        let [huber, divided] =
            [PointwiseLoss::huber(bad), mse.reduction(Reduction::DividedBy(bad))];
        assert_refused!(call(huber, [&good; 2], 1.0, enough), InvalidSetting, "`delta`");
        assert_refused!(call(divided, [&good; 2], 1.0, enough), InvalidSetting, "`reduction`");
        assert_refused!(call(mse, [&good; 2], bad, enough), InvalidSetting, "`loss_scale`");
    }
    assert_refused!(call(mse, [&good, &short], 1.0, enough), LengthMismatch, "`targets` has 1");
    assert_refused!(call(mse, [&short; 2], 1.0, enough), LengthMismatch, "`grad` has 2");
    assert_refused!(call(mse, [&good; 2], 1.0, enough - 1), LengthMismatch, "`scratch`");
    assert_refused!(call(mse, [&good, &double], 1.0, enough), WrongType, "`targets` is f64");
    assert_refused!(call(mse, [&double, &good], 1.0, enough), WrongType, "`targets` is f32");
    assert_refused!(call(mse, [&half, &good], 1.0, enough), WrongType, "`grad` is f32");
    let mut scratch = Scratch::new(&stream, enough);
    let tensors = PointwiseLossTensors::new(&double, &double, &mut loss, scratch.view_mut());
    assert_refused!(mse.run(&stream, tensors), WrongType, "`loss` is f32");
    assert_refused!(mse.scratch_bytes(usize::MAX), TooLarge, "predictions");
    assert_eq!((loss.read(&stream), grad.read(&stream)), (vec![7.0], vec![7.0; 2]));
    Ok(())
}

mod huge {
    use super::*;

    #[test]
    fn the_last_elements_are_reached() -> Outcome {
        let (turn, len) = (Turn::take(), HUGE_LEN + 3);
        let (stream, last) = (&turn.stream, [0.5, -1.0, 0.25, 2.0, -0.75]);
        let [z, t, mut grad] =
            [&last[..], &[], &[]].map(|end| ending_with::<bf16>(stream, len, end));
        let operation = PointwiseLoss::mean_squared_error().reduction(Reduction::Sum);
        let mut loss = f32_output(stream, 1);
        let mut scratch = Scratch::new(stream, operation.scratch_bytes(len)?);
        let tensors = PointwiseLossTensors::new(&z, &t, &mut loss, scratch.view_mut());
        operation.run(stream, tensors.grad(&mut grad))?;
        assert_ends_with(stream, grad.view(), &last.map(|z| 2.0 * z));
        assert_eq!(loss.scalar(stream), last.iter().map(|z| z * z).sum::<f64>());
        Ok(())
    }
}
