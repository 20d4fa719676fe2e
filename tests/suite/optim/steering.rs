//! Changing a run's settings while it goes on.

use fusedstep::WeightDecay::{Decoupled, L2};
use fusedstep::ops::{ClipGradNorm, Step, StepTensors};
use fusedstep::{
    Buffer, DType, Graph, Lamb, LossScale, LossScaler, NormType, NovoGrad, Optimizer, Plan, Sgd,
    State, StateFormat, Stream, Update, schedule,
};

use crate::support::*;

#[test]
fn each_setter_reaches_eager_steps_and_replays() -> Outcome {
    let stream = stream();
    for replays in [false, true] {
        let params = tensors(&stream, DType::F32, &[&[0.0], &[0.0]]);
        let mut model = Model::new(&stream, &[Sgd::new(1.0), Sgd::new(2.0)], params, |builder| {
            builder.clip_global_norm(10.0).loss_scale(LossScale::dynamic().initial(1.0))
        });
        let grads = [30.0, 40.0].map(|grad| Some(Guarded::f32(&stream, &[grad])));
        let graph = Graph::capture(&device(), |stream| model.step(stream, &grads))?;
        let check = |model: &mut Model<Sgd>, expected: [f64; 2]| {
            model.params.iter_mut().for_each(|param| param.write(&stream, &[0.0]));
            if replays { graph.launch(&stream) } else { model.step(&stream, &grads) }.unwrap();
            assert_close("the step", DType::F32, &model.values(&stream), &expected);
        };
        check(&mut model, [-6.0, -16.0]);
        model.optimizer.set_clip_global_norm(&stream, 1.0)?;
        check(&mut model, [-0.6, -1.6]);
        model.optimizer.set_lr_multiplier(&stream, 0.0)?;
        check(&mut model, [0.0, 0.0]);
        model.optimizer.set_lr_multiplier(&stream, 0.5)?;
        model.optimizer.set_clip_global_norm(&stream, None)?;
        check(&mut model, [-15.0, -40.0]);
        model.optimizer.set_loss_scale(&stream, 10.0)?;
        check(&mut model, [-1.5, -4.0]);
        assert_eq!(
            (model.report(&stream).loss_scale, model.optimizer.group_lr("group1")?),
            (10.0, 2.0)
        );
    }
    Ok(())
}

#[test]
fn a_bad_value_is_refused_and_changes_nothing() -> Outcome {
    let stream = stream();
    let scale = LossScale::dynamic().floor(2.0);
    let [mut model, mut twin] = [(); 2].map(|()| {
        Model::ones(&stream, Sgd::new(0.1), &[1], |builder| {
            builder.loss_scale(scale).clip_global_norm(1.0)
        })
    });
    let optimizer = &mut model.optimizer;
    for bad in [-1.0, f64::NAN, f64::NEG_INFINITY, 1e39] {
        assert_refused!(
            optimizer.set_clip_global_norm(&stream, bad),
            InvalidSetting,
            "`clip_global_norm`"
        );
        assert_refused!(
            optimizer.set_lr_multiplier(&stream, bad),
            InvalidSetting,
            "`lr_multiplier`"
        );
        assert_refused!(optimizer.set_loss_scale(&stream, bad), InvalidSetting, "`scale`");
    }
    assert_refused!(optimizer.set_loss_scale(&stream, 1.0), InvalidSetting, "`floor`");
    assert_eq!(model.step_with(&stream, 1e6), twin.step_with(&stream, 1e6));
    model.assert_same(&stream, &mut twin);

    let scaler = LossScaler::new(&stream, scale)?;
    let mut sharing = Optimizer::<Sgd>::builder(&stream).shared_scaler(&scaler).build()?;
    assert_refused!(sharing.set_loss_scale(&stream, 4.0), NotBuiltWith, "`loss_scale`");
    Ok(())
}

#[test]
fn a_limit_of_infinity_measures_and_does_not_clip() -> Outcome {
    let stream = stream();
    let mut model = Model::ones(&stream, Sgd::new(1.0), &[4], |builder| {
        builder.clip_global_norm(f64::INFINITY)
    });
    assert_eq!(model.step_with(&stream, 100.0).grad_norm, 200.0);
    assert_eq!((model.values(&stream), model.optimizer.clip_global_norm()), (vec![-99.0; 4], None));

    let (mut plan, mut norm) = (Plan::new(&stream, [1])?, Buffer::zeroed(&stream, 1)?);
    for (value, expected) in [(1e30_f32, f32::INFINITY), (3.0, 3.0)] {
        let mut grad = Buffer::from_slice(&stream, &[value])?;
        ClipGradNorm::new(f64::INFINITY, &mut norm).run(&stream, &mut plan, [&mut grad])?;
        assert_eq!((grad.to_vec(&stream)?, norm.to_vec(&stream)?), (vec![value], vec![expected]));
    }
    let (mut param, grad) = (Guarded::f32(&stream, &[0.0]), Guarded::f32(&stream, &[3.0]));
    let step = Step::new(Sgd::new(1.0), 1).clip(&norm, f64::INFINITY);
    step.run(&stream, &mut plan, [StepTensors::new(&mut param, &grad)])?;
    assert_eq!(param.read(&stream), [-3.0]);
    Ok(())
}

fn sgd_from_zero(stream: &Stream, format: StateFormat, momentum: f64) -> Model<Sgd> {
    let params = tensors(stream, DType::Bf16, &[&[0.0]]);
    Model::new(stream, &[Sgd::new(0.1).momentum(momentum)], params, |builder| {
        builder.state_format(format)
    })
}

/// Takes a step with a gradient of 1 at each momentum, and returns the master weight.
fn at_momenta(stream: &Stream, model: &mut Model<Sgd>, momenta: &[f64]) -> f64 {
    for &momentum in momenta {
        model.optimizer.set_settings(stream, "group0", Sgd::new(0.1).momentum(momentum)).unwrap();
        model.step_with(stream, 1.0);
    }
    model.optimizer.read_master(stream, "p0", &model.params[0]).unwrap()[0].into()
}

#[test]
fn sgds_momentum_can_start_from_zero_and_return_to_it_as_in_pytorch() {
    let stream = stream();
    for (format, allowed) in [(StateFormat::Full, 1e-6), (StateFormat::EightBit, 0.1)] {
        for built_with in [0.0, 0.9] {
            let mut model = sgd_from_zero(&stream, format, built_with);
            let weight = at_momenta(&stream, &mut model, &[0.0, 0.3, 0.6, 0.9, 0.9]);
            assert!((weight + 0.9236).abs() < allowed, "{format:?}: {weight}");
            // The buffer, which is 3.196, rests during a step without momentum.
            let weight = at_momenta(&stream, &mut model, &[0.0, 0.5]);
            assert!((weight + 1.2834).abs() < allowed, "{format:?}: {weight}");
        }
    }
}

#[test]
fn a_momentum_schedule_resumes_from_any_step_however_it_was_built() -> Outcome {
    let (stream, momenta) = (stream(), [0.0, 0.5, 0.0, 0.5]);
    let expected =
        at_momenta(&stream, &mut sgd_from_zero(&stream, StateFormat::Full, 0.0), &momenta);
    for (saved_after, built_with) in [(1, 0.9), (2, 0.0), (3, 0.0)] {
        let mut first = sgd_from_zero(&stream, StateFormat::Full, 0.0);
        at_momenta(&stream, &mut first, &momenta[..saved_after]);
        let file = tempfile::NamedTempFile::new().unwrap();
        first.optimizer.save(&stream, file.path())?;

        let mut resumed = sgd_from_zero(&stream, StateFormat::Full, built_with);
        resumed.step_with(&stream, 7.0);
        resumed.params[0].write(&stream, &first.values(&stream));
        resumed.optimizer.load(&stream, file.path())?;
        assert_eq!(at_momenta(&stream, &mut resumed, &momenta[saved_after..]), expected);
    }
    Ok(())
}

#[test]
fn a_graph_from_before_the_momentum_buffer_is_refused() -> Outcome {
    let stream = stream();
    let (mut model, grads) =
        (sgd_from_zero(&stream, StateFormat::Full, 0.0), [Some(Guarded::f32(&stream, &[1.0]))]);
    let graph = Graph::capture(&device(), |stream| model.step(stream, &grads))?;
    model.optimizer.set_settings(&stream, "group0", Sgd::new(0.1).momentum(0.5))?;
    assert_refused!(graph.launch(&stream), GraphOutdated, "capture it again");
    Graph::capture(&device(), |stream| model.step(stream, &grads))?.launch(&stream)?;
    assert_eq!(model.optimizer.read_state(&stream, "p0", State::Momentum)?, [1.0]);
    Ok(())
}

#[test]
fn a_change_to_what_the_state_means_is_refused_once_there_is_state() -> Outcome {
    fn check<A: Subject>(old: A, new: A, word: &str) -> Outcome {
        let stream = stream();
        let mut model = Model::ones(&stream, new, &[1], |builder| builder);
        model.optimizer.set_settings(&stream, "group0", old)?;
        model.step_with(&stream, 100.0);
        let changed = model.optimizer.set_settings(&stream, "group0", new);
        assert_refused!(changed, InvalidSetting, word, "`group0`");
        assert_eq!(model.optimizer.settings("group0")?, old);
        model.optimizer.set_settings(&stream, "group0", old.at_decay_rate(0.5))
    }
    let (novograd, lamb) = (NovoGrad::new(0.1).weight_decay(Decoupled(0.0)), Lamb::new(0.1));
    check(novograd, novograd.weight_decay(L2(1e-3)), "`weight_decay`")?;
    check(novograd.weight_decay(L2(0.0)), novograd, "`weight_decay`")?;
    check(novograd, novograd.norm_type(NormType::Max), "`norm_type`")?;
    check(novograd, novograd.grad_averaging(false), "`grad_averaging`")?;
    check(lamb, lamb.grad_averaging(false), "`grad_averaging`")
}

#[test]
fn each_of_a_thousand_groups_takes_its_own_rate() -> Outcome {
    let stream = stream();
    let mut flat = Buffer::<f32>::zeroed(&stream, 1000)?;
    let grad = Buffer::from_slice(&stream, &[1.0_f32])?;
    let params = flat.view().split([1; 1000])?.into_iter().enumerate();
    let builder = params.fold(Optimizer::builder(&stream), |builder, (index, param)| {
        builder.group(index.to_string(), Sgd::new(0.0), [(index.to_string(), param)])
    });
    let mut sgd = builder.build()?;
    (0..1000).try_for_each(|index| sgd.set_group_lr(&stream, &index.to_string(), index.into()))?;
    // Only the last few have gradients, because the emulator takes long over a thousand tensors.
    let params = flat.view_mut().split([1; 1000])?.into_iter().enumerate();
    sgd.step(
        &stream,
        params.map(|(index, param)| Update::maybe(param, (index >= 997).then_some(&grad))),
    )?;
    assert_eq!(flat.to_vec(&stream)?[996..], [0.0, -997.0, -998.0, -999.0]);
    Ok(())
}

/// With a search through all names for each, this would take many minutes.
#[test]
fn each_of_a_hundred_thousand_states_is_found_by_name() -> Outcome {
    let stream = stream();
    let (flat, len) = (Buffer::<f32>::zeroed(&stream, 200_000)?, |index: usize| index % 3);
    let params = flat.view().split((0..100_000).map(len))?;
    let named = params.into_iter().enumerate().map(|(index, param)| (index.to_string(), param));
    let sgd = Optimizer::builder(&stream).group("all", Sgd::typical(), named).build()?;
    for index in 0..100_000 {
        assert_eq!(sgd.state::<f32>(&index.to_string(), State::Momentum)?.len(), len(index));
    }
    Ok(())
}

#[test]
fn schedules_have_their_published_shapes() {
    let steps = [0, 5, 10, 35, 60, 85, 110, u64::MAX];
    let (high, low) = (0.1 + 0.45 * (1.0 + 0.5_f64.sqrt()), 0.1 + 0.45 * (1.0 - 0.5_f64.sqrt()));
    type Schedule = fn(u64) -> f64;
    let cases: [(Schedule, [f64; 8]); 6] = [
        (|step| schedule::warmup(step, 10), [0.0, 0.5, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0]),
        (|step| schedule::warmup(step, 0), [1.0; 8]),
        (|step| schedule::linear(step, 10, 110, 0.0), [0.0, 0.5, 1.0, 0.75, 0.5, 0.25, 0.0, 0.0]),
        (|step| schedule::cosine(step, 10, 110, 0.1), [0.0, 0.5, 1.0, high, 0.55, low, 0.1, 0.1]),
        (
            |step| schedule::warmup_stable_decay(step, 10, 60, 110, 0.2),
            [0.0, 0.5, 1.0, 1.0, 1.0, 0.6, 0.2, 0.2],
        ),
        // A run that ends within its warm-up divides by nothing.
        (|step| schedule::cosine(step, 10, 10, 0.1), [0.0, 0.5, 0.1, 0.1, 0.1, 0.1, 0.1, 0.1]),
    ];
    for (index, (schedule, expected)) in cases.into_iter().enumerate() {
        assert_close(format!("schedule {index}"), DType::F64, &steps.map(schedule), &expected);
    }
}
