//! Bad input is refused by name, before anything is written.

use std::iter;

use fusedstep::weight_norm::{
    Axis, Forward, Layer, WeightNorm, WeightNormBackward, WeightNormForward, WeightNormPlan,
};
use fusedstep::{DType, Device, Graph, Stream, TensorRef, ViewMut};

use super::shapes::Shape;
use super::weight::{Weight, both_passes, object_of, plan_of, weights_of};
use crate::support::*;

/// Two 4×2 layers. The second gets the fault, which must stop the first as well.
fn pair(stream: &Stream) -> Vec<Weight> {
    weights_of(stream, &vec![Shape::new(&[4, 2], 0, DType::F16); 2], &mut Values::new(0))
}

#[track_caller]
fn assert_unwritten(stream: &Stream, weights: &[Weight]) {
    for found in weights.iter().map(|weight| weight.outputs(stream)) {
        assert!([found.w, found.norms, found.dv, found.dg].concat().iter().all(|x| x.is_nan()));
    }
}

fn forward(stream: &Stream, plan: &mut WeightNormPlan, weights: &mut [Weight]) -> Outcome {
    WeightNormForward::new().run(stream, plan, weights.iter_mut().map(Weight::forward))
}

fn backward(stream: &Stream, plan: &mut WeightNormPlan, weights: &mut [Weight]) -> Outcome {
    WeightNormBackward::new().run(stream, plan, weights.iter_mut().map(Weight::backward))
}

#[test]
fn a_bad_axis_type_or_size_of_layer() {
    assert_refused!(Layer::new(&[4, 2], Axis::Keep(2), DType::F32), BadAxis, "axis 2", "2 axes");
    assert_refused!(Layer::new(&[], Axis::Keep(0), DType::F32), BadAxis, "axis 0", "0 axes");
    assert_refused!(Layer::new(&[4], Axis::Whole, DType::I32), WrongType, "the layer", "i32");
    // The first product wraps to 0, and the last has no elements but too many gains.
    for sizes in [[1 << 32, 1 << 32], [usize::MAX, 1], [usize::MAX, 0]] {
        assert_refused!(Layer::new(&sizes, Axis::Keep(0), DType::F32), TooLarge, "the weight");
    }
}

#[test]
fn a_layer_too_large_for_any_gpu() -> Outcome {
    // Rows, columns, long rows, and norms alone.
    let mistyped = [([1 << 28, 4096], 0), ([819_200, 819_200], 1), ([16, 1 << 36], 0)];
    for (sizes, kept) in mistyped.into_iter().chain([([1 << 36, 0], 0)]) {
        let layer = Layer::new(&sizes, Axis::Keep(kept), DType::F16);
        assert_refused!(layer, TooLarge, "the weight's size");
    }
    // With its norm, the first takes exactly 128 GiB.
    let whole = |len| Layer::new(&[len], Axis::Whole, DType::F32);
    assert_eq!(whole((1 << 35) - 1)?.elements(), (1 << 35) - 1);
    assert_refused!(whole(1 << 35), TooLarge, "137438953472");
    Ok(())
}

#[test]
fn layers_too_large_for_one_plan() -> Outcome {
    let stream = stream();
    for (sizes, count, what) in [([1 << 17, 1 << 17], 3, "total size"), ([1 << 34, 0], 1, "blocks")]
    {
        let layer = Layer::new(&sizes, Axis::Keep(0), DType::F32)?;
        assert_refused!(WeightNormPlan::new(&stream, vec![layer; count]), TooLarge, what);
        let builder = (0..count)
            .fold(WeightNorm::builder(&stream), |all, name| all.layer(name.to_string(), layer));
        assert_refused!(builder.build(), TooLarge, what);
    }
    Ok(())
}

#[test]
fn a_tensor_of_the_wrong_length_type_or_device() -> Outcome {
    type Pass = fn(&Stream, &mut WeightNormPlan, &mut [Weight]) -> Outcome;
    type Field = fn(&mut Weight) -> &mut Guarded;
    let roles: [(&str, Field, &[Pass]); 7] = [
        ("v", |weight| &mut weight.v, &[forward, backward]),
        ("g", |weight| &mut weight.g, &[forward, backward]),
        ("norms", |weight| &mut weight.norms, &[forward, backward]),
        ("w", |weight| &mut weight.w, &[forward]),
        ("dw", |weight| &mut weight.dw, &[backward]),
        ("dv", |weight| &mut weight.dv, &[backward]),
        ("dg", |weight| &mut weight.dg, &[backward]),
    ];
    let (stream, elsewhere) = (stream(), Stream::new(&Device::emulator())?);
    let mut weights = pair(&stream);
    let mut plan = plan_of(&stream, &weights);
    // A backward pass from NaN norms would write NaNs, which look unwritten.
    weights.iter_mut().for_each(|weight| weight.norms.write(&stream, &[1.0; 4]));
    for (role, field, passes) in roles {
        let (len, dtype) = (field(&mut weights[1]).len(), field(&mut weights[1]).dtype());
        let (name, wanted) = (&format!("`{role}` of tensor 1"), &format!("with {len}"));
        for pass in passes {
            let mut with = |owner: &Stream, dtype: DType, len: usize| {
                let bad = Guarded::new(owner, dtype, &vec![1.0; len]);
                let good = std::mem::replace(field(&mut weights[1]), bad);
                let outcome = pass(&stream, &mut plan, &mut weights);
                *field(&mut weights[1]) = good;
                outcome
            };
            assert_refused!(with(&stream, dtype, 1), LengthMismatch, name, "has 1", wanted);
            assert_refused!(with(&stream, dtype, len + 1), LengthMismatch, name, wanted);
            assert_refused!(with(&stream, DType::Bf16, len), WrongType, name, "is bf16");
            assert_refused!(with(&elsewhere, dtype, len), WrongDevice, name, "emulator");
        }
    }
    for weight in &mut weights {
        assert_eq!(weight.norms.read(&stream), [1.0; 4]);
        weight.norms.write(&stream, &[f64::NAN; 4]);
    }
    assert_unwritten(&stream, &weights);

    // The plan is still good.
    both_passes(&stream, &mut plan, 0.0, &mut weights)?;
    weights.iter().for_each(|weight| weight.assert_correct(&stream, 0.0));
    Ok(())
}

#[test]
fn a_wrong_list_plan_or_layout() -> Outcome {
    let (stream, elsewhere) = (stream(), Stream::new(&Device::emulator())?);
    let mut weights = pair(&stream);
    let (mut plan, mut short) = (plan_of(&stream, &weights), plan_of(&stream, &weights[..1]));
    assert_refused!(forward(&stream, &mut plan, &mut weights[..1]), CountMismatch, "all 2");
    assert_refused!(forward(&stream, &mut short, &mut weights), CountMismatch, "has 2", "all 1");
    let mut foreign = plan_of(&elsewhere, &weights);
    assert_refused!(forward(&stream, &mut foreign, &mut weights), WrongDevice, "the plan");

    let mut list: Vec<_> = weights.iter_mut().map(Weight::forward).collect();
    list[1].0.v = list[1].0.v.with_layout(&[4, 2], &[1, 4]);
    let transposed = WeightNormForward::new().run(&stream, &mut plan, list);
    assert_refused!(transposed, NotContiguous, "`v` of tensor 1");
    assert_unwritten(&stream, &weights);
    Ok(())
}

#[test]
fn an_output_that_overlaps_another_tensor() -> Outcome {
    let stream = stream();
    let mut weights = pair(&stream);
    let mut norm = object_of(&stream, &weights, 0.0);
    let address = |tensor: &Guarded| tensor.view::<fusedstep::f16>().address();
    let targets = [
        (address(&weights[1].v), "`v` of `layer1`"),
        (address(&weights[1].v) + 2, "`v` of `layer1`"),
        (address(&weights[0].g), "`g` of `layer0`"),
        (address(&weights[0].w), "`w` of `layer0`"),
    ];
    for (address, name) in targets {
        // SAFETY: eight elements from each address are within a tensor and its guards, which
        // outlive the call and which nothing else uses meanwhile.
        let w = unsafe { ViewMut::<fusedstep::f16>::from_raw(stream.device(), address, 8) }?;
        let mut list: Vec<_> = weights.iter_mut().map(|weight| weight.forward().0).collect();
        list[1].w = w.into();
        assert_refused!(norm.forward(&stream, list), Overlap, name, "`w` of `layer1`");
    }
    assert_unwritten(&stream, &weights);

    // Inputs may be shared.
    let [first, second] = &mut weights[..] else { unreachable!() };
    let [v, g] = [&first.v, &first.g].map(TensorRef::from);
    norm.forward(&stream, [&mut first.w, &mut second.w].map(|w| Forward { v, g, w: w.into() }))?;
    assert_eq!(first.w.read(&stream), second.w.read(&stream));
    Ok(())
}

#[test]
fn an_epsilon_that_is_negative_not_finite_or_lost_in_f32() -> Outcome {
    let stream = stream();
    let mut weights = pair(&stream);
    let (mut plan, layer) = (plan_of(&stream, &weights), weights[0].shape.layer());
    let build =
        |layer, epsilon| WeightNorm::builder(&stream).layer("a", layer).epsilon(epsilon).build();
    for epsilon in [-1.0, f64::NAN, f64::INFINITY, 1e-60] {
        let refused = both_passes(&stream, &mut plan, epsilon, &mut weights);
        assert_refused!(refused, InvalidSetting, "`epsilon`");
        assert_refused!(build(layer, epsilon), InvalidSetting, "`epsilon`");
    }
    assert_unwritten(&stream, &weights);
    build(Shape::new(&[4, 2], 0, DType::F64).layer(), 1e-60).map(drop)
}

#[test]
fn misuse_of_the_object() -> Outcome {
    let stream = stream();
    let mut weights = pair(&stream);
    let (mut norm, layer) = (object_of(&stream, &weights, 0.0), weights[0].shape.layer());
    let twice = WeightNorm::builder(&stream).layer("a", layer).layer("a", layer).build();
    assert_refused!(twice, DuplicateName, "layer", "`a`");
    assert_refused!(norm.norms::<f32>("absent"), UnknownName, "layer", "`absent`");
    assert_refused!(norm.norms::<f64>("layer1"), WrongType, "`layer1`", "f64");
    let captured = Graph::capture(stream.device(), |stream| {
        WeightNorm::builder(stream).layer("a", layer).build().map(drop)
    });
    assert_refused!(captured, Capturing, "allocating");

    let mut one_gain = Guarded::new(&stream, DType::F16, &[1.0]);
    let [first, second] = &mut weights[..] else { unreachable!() };
    let gains = norm.init_gains(&stream, [(&first.v, &mut first.g), (&second.v, &mut one_gain)]);
    assert_refused!(gains, LengthMismatch, "`g` of `layer1`", "has 1", "with 4");

    // A forward pass that was refused does not count.
    assert_refused!(norm.forward(&stream, iter::empty()), CountMismatch, "has 0");
    let early = norm.backward(&stream, weights.iter_mut().map(|weight| weight.backward().0));
    assert_refused!(early, BackwardBeforeForward, "call `forward`");
    assert_unwritten(&stream, &weights);
    Ok(())
}
