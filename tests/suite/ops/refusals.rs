//! Bad input to an operation is refused by name, before anything is written.

use std::iter::{self, zip};

use fusedstep::ops::{
    self, Axpby, AxpbyTensors, ClipGradNorm, LambStage2, LambStage2Tensors, Norm, Scale,
    ScaleTensors, Step, StepTensors, UpdateScale,
};
use fusedstep::{
    Adam, DType, Device, Lamb, LossScale, NovoGrad, Plan, Sgd, State, Stream, TensorMut, TensorRef,
    View, ViewMut,
};

use super::step_list::StepList;
use crate::support::*;

/// Doubles a good tensor and then `x`, and checks that a failure leaves the good one alone.
fn scale_after_a_good_one(
    stream: &Stream,
    len: usize,
    x: TensorRef<'_>,
    out: TensorMut<'_>,
) -> Outcome {
    let mut good = Guarded::f32(stream, &[1.0]);
    let list = [ScaleTensors::in_place(&mut good), ScaleTensors::new(x, out)];
    let outcome = Scale::new(2.0).run(stream, &mut Plan::new(stream, [1, len])?, list);
    assert_eq!(good.scalar(stream), if outcome.is_ok() { 2.0 } else { 1.0 });
    outcome
}

#[test]
fn a_tensor_of_the_wrong_length_type_or_device() -> Outcome {
    let (stream, elsewhere) = (stream(), Stream::new(&Device::emulator())?);
    let mut out = Guarded::f32(&stream, &[7.0; 2]);
    let mut scale = |x: Guarded| scale_after_a_good_one(&stream, 2, (&x).into(), (&mut out).into());
    let name = "`x` of tensor 1";
    assert_refused!(
        scale(Guarded::f32(&stream, &[1.0; 3])),
        LengthMismatch,
        name,
        "has 3",
        "with 2"
    );
    assert_refused!(scale(Guarded::new(&stream, DType::F64, &[1.0; 2])), WrongType, name, "is f64");
    assert_refused!(scale(Guarded::f32(&elsewhere, &[1.0; 2])), WrongDevice, name, "emulator");
    assert_eq!(out.read(&stream), [7.0; 2]);

    let foreign_plan = ops::zero(&stream, &mut Plan::new(&elsewhere, [2])?, [&mut out]);
    assert_refused!(foreign_plan, WrongDevice, "the plan");
    assert_eq!(out.read(&stream), [7.0; 2]);
    Ok(())
}

#[test]
fn a_layout_that_is_not_dense_and_row_major() -> Outcome {
    let stream = stream();
    let (x, mut out) = (Guarded::f32(&stream, &[1.0; 200]), Guarded::f32(&stream, &[7.0; 200]));
    let mut scale = |shape: &[usize], strides: &[usize]| {
        let x = TensorRef::from(&x).with_layout(shape, strides);
        scale_after_a_good_one(&stream, 200, x, (&mut out).into())
    };
    let bad: [(&[usize], &[usize]); 5] = [
        (&[100, 2], &[1, 100]),
        (&[2, 100], &[0, 1]),
        (&[2, 50], &[50, 1]),
        (&[200], &[]),
        (&[usize::MAX, 2], &[2, 1]),
    ];
    for (shape, strides) in bad {
        assert_refused!(scale(shape, strides), NotContiguous, "`x` of tensor 1");
    }
    scale(&[2, 1, 100], &[100, 1, 1])?;
    assert_eq!(out.read(&stream), [2.0; 200]);

    let transposed = TensorMut::from(&mut out).with_layout(&[100, 2], &[1, 100]);
    let refused = scale_after_a_good_one(&stream, 200, (&x).into(), transposed);
    assert_refused!(refused, NotContiguous, "`out` of tensor 1");
    Ok(())
}

#[test]
fn raw_views_that_overlap_what_is_written() -> Outcome {
    let stream = stream();
    let memory = Guarded::f32(&stream, &[1.0; 8]);
    let at = |start: u64| memory.view::<f32>().address() + 4 * start;
    // SAFETY: every range below is within `memory`, which outlives the work.
    let read = |start, len| unsafe { View::<f32>::from_raw(stream.device(), at(start), len) };
    // SAFETY: as above, and nothing else uses it meanwhile.
    let write = |start, len| unsafe { ViewMut::<f32>::from_raw(stream.device(), at(start), len) };
    let mut plan = Plan::new(&stream, [4, 4])?;

    for second in [0, 3] {
        let twice = ops::zero(&stream, &mut plan, [write(0, 4)?, write(second, 4)?]);
        assert_refused!(twice, Overlap, "`out` of tensor 0", "`out` of tensor 1");
    }
    let shifted = scale_after_a_good_one(&stream, 4, read(1, 4)?.into(), write(0, 4)?.into());
    assert_refused!(shifted, Overlap, "`x` of tensor 1", "`out` of tensor 1");
    let inside = Norm::l2().total(write(7, 1)?).run(&stream, &mut plan, [read(0, 4)?, read(4, 4)?]);
    assert_refused!(inside, Overlap, "`x` of tensor 1", "`total`");
    assert_eq!(memory.read(&stream), [1.0; 8]);

    // Inputs may overlap, an output may be exactly its input, and neighbours may touch.
    Norm::l2().total(write(7, 1)?).run(&stream, &mut plan, [read(0, 4)?, read(1, 4)?])?;
    let aliased =
        [ScaleTensors::new(read(0, 4)?, write(0, 4)?), ScaleTensors::in_place(write(4, 4)?)];
    Scale::new(2.0).run(&stream, &mut plan, aliased)?;
    let expected = [&[2.0; 7][..], &[2.0 * 8_f64.sqrt()]].concat();
    assert_close("memory", DType::F32, &memory.read(&stream), &expected);
    Ok(())
}

#[test]
fn a_list_of_the_wrong_length() -> Outcome {
    let stream = stream();
    let mut list = tensors(&stream, DType::F32, &[&[1.0], &[1.0], &[1.0]]);
    let mut plan = plan_for(&stream, &list[..2]);
    assert_refused!(ops::zero(&stream, &mut plan, &mut list[..1]), CountMismatch, "has 1", "all 2");
    assert_refused!(ops::zero(&stream, &mut plan, &mut list), CountMismatch, "has 3", "all 2");
    let (mut total, endless) = (Guarded::f32(&stream, &[7.0]), iter::repeat(list[0].view::<f32>()));
    assert_refused!(
        Norm::l2().total(&mut total).run(&stream, &mut plan, endless),
        CountMismatch,
        "all 2"
    );
    assert_eq!((read_all(&stream, &list).concat(), total.scalar(&stream)), (vec![1.0; 3], 7.0));

    // The plan is still good.
    ops::zero(&stream, &mut plan, &mut list[1..])?;
    assert_eq!(read_all(&stream, &list).concat(), [1.0, 0.0, 0.0]);
    Ok(())
}

#[test]
fn bad_scalars_and_outputs() {
    let stream = &stream();
    let mut x = [Guarded::f32(stream, &[7.0])];
    let (mut one, mut two) = (Guarded::f32(stream, &[7.0]), Guarded::f32(stream, &[7.0; 2]));
    let mut flags = Guarded::new(stream, DType::I32, &[0.0; 2]);
    let plan = &mut plan_for(stream, &x);

    let mut scale =
        |scale: Scale<'_>| scale.run(stream, plan, x.iter_mut().map(ScaleTensors::in_place));
    assert_refused!(scale(Scale::new(f64::NAN)), InvalidSetting, "`factor` is NaN");
    assert_refused!(scale(Scale::new(1e39)), InvalidSetting, "`factor`");
    assert_refused!(scale(Scale::new(two.view::<f32>())), LengthMismatch, "`factor`");
    assert_refused!(scale(Scale::new(2.0).overflow(&mut flags)), LengthMismatch, "`flag`");
    assert_refused!(scale(Scale::new(2.0).total_norm(&mut two)), LengthMismatch, "`total`");

    let mut norm = |norm: Norm<'_>| norm.run(stream, plan, &x);
    assert_refused!(norm(Norm::l2()), MissingTensor, "`total` or `per_tensor`");
    assert_refused!(
        norm(Norm::l2().total(&mut one).per_tensor(&mut two)),
        LengthMismatch,
        "`per_tensor`"
    );
    assert_refused!(
        norm(Norm::l2().total(&mut one).unscale(f64::INFINITY)),
        InvalidSetting,
        "`inv_scale`"
    );

    for limit in [0.0, -1.0, f64::NAN] {
        let clip = ClipGradNorm::new(limit, &mut one).run(stream, plan, &mut x);
        assert_refused!(clip, InvalidSetting, "`max_norm`");
    }
    let sum = Axpby::new(1.0, f64::NAN).run(stream, plan, [AxpbyTensors::over_y(&x[0], &mut one)]);
    assert_refused!(sum, InvalidSetting, "`b`");
    let halves = [LambStage2Tensors { param: (&mut x[0]).into(), direction: (&one).into() }];
    let stage = LambStage2::new(Lamb::new(0.1), &one, &two).run(stream, plan, halves);
    assert_refused!(stage, LengthMismatch, "`direction_norms`");

    assert_eq!([x[0].read(stream), one.read(stream), two.read(stream)].concat(), [7.0; 4]);
}

#[test]
fn f64_where_it_is_not_offered_or_beside_other_types() {
    let stream = &stream();
    let [mut wide, grad, mut narrow] =
        [DType::F64, DType::F64, DType::F32].map(|dtype| Guarded::new(stream, dtype, &[7.0]));
    let plan = &mut Plan::new(stream, [1]).unwrap();

    let results = [
        Norm::l2().total(&mut narrow).run(stream, plan, [&wide]),
        ClipGradNorm::new(1.0, &mut narrow).run(stream, plan, [&mut wide]),
        Axpby::new(1.0, 1.0).run(stream, plan, [AxpbyTensors::over_y(&grad, &mut narrow)]),
        Scale::new(2.0).total_norm(&mut narrow).run(
            stream,
            plan,
            [ScaleTensors::in_place(&mut wide)],
        ),
        Step::new(Sgd::new(0.1), 1).run(stream, plan, [StepTensors::new(&mut wide, &grad)]),
    ];
    for result in results {
        assert_refused!(result, WrongType, "of tensor 0 is f64", "f32, f16 or bf16");
    }
    let mixed = Scale::new(2.0).run(stream, plan, [ScaleTensors::new(&wide, &mut narrow)]);
    assert_refused!(mixed, WrongType, "`out` of tensor 0 is f32", "pass f64");
    assert_eq!((wide.scalar(stream), narrow.scalar(stream)), (7.0, 7.0));
}

/// The error of `step` on tensors made for `settings`, after `spoil` has changed them.
fn refused_step<A: Subject>(
    stream: &Stream,
    settings: impl Subject,
    step: Step<'_, A>,
    spoil: impl FnOnce(&mut Vec<(State, Guarded)>),
) -> Outcome {
    let mut list = StepList::fresh(stream, settings, DType::F16, &[1.0], &[1.0]);
    spoil(&mut list.entries[0].states);
    let before = list.snapshot(stream);
    let outcome = list.run(stream, step);
    assert_same_parameters(&list.snapshot(stream), &before);
    outcome
}

#[test]
fn a_step_with_missing_extra_or_half_precision_state() {
    let (stream, adam, novograd) = (&stream(), Adam::new(0.1), NovoGrad::new(0.1));
    let amsgrad = refused_step(stream, adam, Step::new(adam.amsgrad(true), 1), |_| ());
    assert_refused!(amsgrad, MissingTensor, "`max_exp_avg_sq` of tensor 0");
    let extra = refused_step(stream, adam, Step::new(adam, 1), |states| {
        states.push((State::Momentum, Guarded::f32(stream, &[0.0])));
    });
    assert_refused!(extra, UnexpectedTensor, "`momentum_buffer` of tensor 0", "Adam");
    let half = refused_step(stream, novograd, Step::new(novograd, 1), |states| {
        states[0].1 = Guarded::new(stream, DType::Bf16, &[0.0]);
    });
    assert_refused!(half, WrongType, "`exp_avg` of tensor 0 is bf16");

    let without = refused_step(stream, adam, Step::new(novograd, 1), |states| states.truncate(1));
    assert_refused!(without, MissingTensor, "`running_norms`");
    let with = refused_step(stream, novograd, Step::new(adam, 1), |_| ());
    assert_refused!(with, UnexpectedTensor, "`running_norms`", "Adam");
}

#[test]
fn a_step_with_bad_controls() {
    let (stream, lamb) = (&stream(), Lamb::new(0.1));
    let (one, two) = (Guarded::f32(stream, &[1.0]), Guarded::f32(stream, &[1.0; 2]));
    let run = |step| refused_step(stream, lamb, step, |_| ());
    assert_refused!(run(Step::new(lamb, 0)), InvalidSetting, "`step` is 0");
    assert_refused!(run(Step::new(lamb.betas((1.0, 0.9)), 1)), InvalidSetting, "`betas`");
    assert_refused!(run(Step::new(lamb, 1).unscale(f64::NAN)), InvalidSetting, "`inv_scale`");
    for limit in [0.0, -1.0] {
        assert_refused!(run(Step::new(lamb, 1).clip(&one, limit)), InvalidSetting, "`max_norm`");
    }
    let steps = [
        Step::new(lamb, 1).device_lr(&two),
        Step::new(lamb, 1).per_tensor_decay(&two),
        Step::new(lamb, 1).clip(&two, 1.0),
    ];
    for (step, name) in zip(steps, ["`lr`", "`per_tensor_decay`", "`global_norm`"]) {
        assert_refused!(run(step), LengthMismatch, name);
    }
}

#[test]
fn a_scale_update_with_bad_settings_or_cells() {
    let (stream, dynamic) = (&stream(), LossScale::dynamic());
    let (mut scale, mut tracker) = (Guarded::f32(stream, &[8.0]), Guarded::i32(stream, 3));
    let (flag, no_flag) = (Guarded::i32(stream, 1), Guarded::new(stream, DType::I32, &[]));
    let mut update =
        |policy, flag| UpdateScale::new(policy, &mut scale, &mut tracker).run(stream, flag);
    assert_refused!(update(dynamic.hysteresis(2), &flag), MissingTensor, "`hysteresis_tracker`");
    assert_refused!(update(dynamic.growth_interval(0), &flag), InvalidSetting, "`growth_interval`");
    assert_refused!(update(dynamic, &no_flag), LengthMismatch, "`found_inf`");
    assert_eq!((scale.scalar(stream), tracker.scalar(stream)), (8.0, 3.0));
}

#[test]
fn a_plan_beyond_what_a_launch_can_address() {
    assert_refused!(Plan::new(&stream(), [usize::MAX; 3]), TooLarge, "number of elements");
}
