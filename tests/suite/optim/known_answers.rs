//! Inputs that other libraries get wrong, with answers that can be worked out on paper.

use fusedstep::{
    Adam, DType, Lamb, LossScale, NormType, NovoGrad, Sgd, State, Stream, WeightDecay,
};

use crate::support::*;

#[track_caller]
fn assert_values<A: Subject>(stream: &Stream, model: &Model<A>, expected: &[f64]) {
    assert_close("the parameters", DType::F32, &model.values(stream), expected);
}

#[test]
fn empty_tensors_are_valid_anywhere() {
    let stream = stream();
    for lengths in [&[4, 0][..], &[1, 1, 0, 1, 0], &[0], &[]] {
        let mut model = Model::ones(&stream, Adam::new(0.1), lengths, |builder| builder);
        assert_eq!(model.step_with(&stream, 1.0).step, 1);
        assert_values(&stream, &model, &vec![0.9; lengths.iter().sum()]);
    }
}

#[test]
fn more_tensors_than_one_upload_of_addresses_holds_long() {
    let stream = stream();
    // Empty ones cost no blocks, and still take their place in the table.
    let lengths: Vec<_> = (0..9001).map(|index| usize::from(index % 1000 == 0)).collect();
    let mut model = Model::ones(&stream, Adam::new(0.1), &lengths, |builder| builder);
    model.step_with(&stream, 1.0);
    assert_values(&stream, &model, &[0.9; 10]);
}

#[test]
fn momentum_is_not_dampened_after_a_skipped_first_step() {
    let stream = stream();
    let mut model = Model::ones(&stream, Sgd::typical(), &[1], |builder| builder);
    model.step_with(&stream, f64::INFINITY);
    model.step_with(&stream, 1.0);
    assert_eq!(model.snapshot(&stream)[0].states[&State::Momentum], [1.0]);
    assert_values(&stream, &model, &[0.9]);
}

/// Steps two parameters with these gradients, and returns them and their step counts.
fn after_steps<A: Subject>(settings: A, rounds: &[[Option<f64>; 2]]) -> (Vec<Parameter>, Vec<u64>) {
    let stream = stream();
    let mut model = Model::ones(&stream, settings, &[1, 1], |builder| builder);
    for round in rounds {
        model.step(&stream, &round.map(|grad| Some(Guarded::f32(&stream, &[grad?])))).unwrap();
    }
    (model.snapshot(&stream), model.optimizer.step_counts(&stream).unwrap())
}

#[test]
fn a_late_parameter_takes_its_own_first_step() {
    let mut rounds = vec![[Some(1.0), None]; 9];
    assert_eq!(after_steps(Adam::new(0.1), &rounds).0[1].values, [1.0]);
    rounds.push([Some(1.0); 2]);
    for (params, counts) in
        [after_steps(Adam::new(0.1), &rounds), after_steps(Sgd::typical(), &rounds)]
    {
        assert_close("the late parameter", DType::F32, &params[1].values, &[0.9]);
        assert_eq!(counts, [10, 1]);
    }
}

#[test]
fn a_running_norm_stays_with_its_parameter() {
    let (params, _) = after_steps(NovoGrad::new(0.1), &[[Some(3.0), None], [None, Some(7.0)]]);
    assert_eq!([0, 1].map(|index| params[index].states[&State::RunningNorm][0]), [3.0, 7.0]);
}

#[test]
fn novograd_divides_either_norm_by_the_root_of_the_correction() {
    for norm_type in [NormType::L2, NormType::Max] {
        let (params, _) = after_steps(NovoGrad::new(1.0).norm_type(norm_type), &[[Some(2.0); 2]]);
        assert_close("p", DType::F32, &params[0].values, &[1.0 - 0.001_f64.sqrt()]);
    }
}

#[test]
fn decoupled_decay_uses_the_parameter_before_the_update() {
    let adamw = Adam::new(0.1).weight_decay(WeightDecay::Decoupled(0.5));
    assert_close("p", DType::F32, &after_steps(adamw, &[[Some(1.0); 2]]).0[0].values, &[0.85]);
}

#[test]
fn gradients_are_unscaled_and_then_clipped_across_groups() -> Outcome {
    let stream = stream();
    let params = tensors(&stream, DType::F32, &[&[0.0], &[0.0]]);
    let mut model = Model::new(&stream, &[Sgd::new(1.0); 2], params, |builder| {
        builder.loss_scale(LossScale::fixed(1024.0)).clip_global_norm(1.0)
    });
    model
        .step(&stream, &[3072.0, 4096.0].map(|g| Some(Guarded::new(&stream, DType::F16, &[g]))))?;
    assert_eq!(model.report(&stream).grad_norm, 5.0);
    assert_values(&stream, &model, &[-0.6, -0.8]);
    Ok(())
}

#[test]
fn lamb_clips_to_one_unless_told_otherwise() {
    let (stream, lamb) = (stream(), Lamb::new(0.1).betas((0.0, 0.9)));
    let models = [
        (Model::ones(&stream, lamb, &[1], |builder| builder), 1.0),
        (Model::ones(&stream, lamb, &[1], |builder| builder.clip_global_norm(None)), 4.0),
    ];
    for (mut model, expected) in models {
        model.step_with(&stream, 4.0);
        assert_eq!(model.snapshot(&stream)[0].states[&State::FirstMoment], [expected]);
    }
}

/// A `bf16` parameter of 1 after many steps, each too small for `bf16` itself.
fn after_small_steps<A: Subject>(settings: A, grad: f64, steps: u32) -> Vec<f64> {
    let stream = stream();
    let params = tensors(&stream, DType::Bf16, &[&[1.0]]);
    let mut model = Model::new(&stream, &[settings], params, |builder| builder);
    let grads = [Some(Guarded::new(&stream, DType::Bf16, &[grad]))];
    (0..steps).for_each(|_| model.step(&stream, &grads).unwrap());
    model.values(&stream)
}

#[test]
fn master_weights_keep_small_updates_long() {
    assert_close("p", DType::Bf16, &after_small_steps(Sgd::new(1e-4), 1.0, 1000), &[0.9]);
}

#[test]
fn master_weights_keep_small_decay_long() {
    let (adamw, steps) = slow_decay();
    assert_close("p", DType::Bf16, &after_small_steps(adamw, 0.0, steps), &[0.905]);
}
