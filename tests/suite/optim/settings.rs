//! Defaults, settings that are refused, and parameters that move.

use fusedstep::WeightDecay::{Decoupled, L2};
use fusedstep::{
    Adagrad, Adam, DType, Lamb, LossScale, LossScaler, NormType, NovoGrad, Optimizer, Sgd, State,
};

use crate::support::*;

for_each_algorithm!(a_bad_rate_is_refused);

#[test]
fn defaults_are_those_of_pytorch_and_apex() {
    let (adam, lamb, novograd) = (Adam::new(0.1), Lamb::new(0.1), NovoGrad::new(0.1));
    assert_eq!([adam.betas, lamb.betas, novograd.betas], [(0.9, 0.999); 3]);
    let epsilons = [adam.epsilon, lamb.epsilon, novograd.epsilon, Adagrad::new(0.1).epsilon];
    assert_eq!(epsilons, [1e-8, 1e-6, 1e-8, 1e-10]);
    let decays = [
        adam.weight_decay,
        Adam::adamw(0.1).weight_decay,
        lamb.weight_decay,
        novograd.weight_decay,
    ];
    assert_eq!(decays, [L2(0.0), Decoupled(0.01), Decoupled(0.01), Decoupled(0.0)]);
    assert_eq!(
        (novograd.norm_type, novograd.init_zero, lamb.always_adapt),
        (NormType::L2, false, false)
    );
    let scale = LossScale::dynamic();
    let scale = (scale.initial, scale.growth_factor, scale.backoff_factor, scale.growth_interval);
    assert_eq!(scale, (65_536.0, 2.0, 0.5, 2000));
}

/// Checks that neither a new optimizer nor a running one takes `bad`.
#[track_caller]
fn assert_invalid<A: Subject>(bad: A, setting: &str) {
    let (stream, name) = (stream(), format!("`{setting}` of group `group0`"));
    let [mut model, mut twin] =
        [(); 2].map(|()| Model::ones(&stream, A::typical(), &[1], |builder| builder));
    let builder = Optimizer::builder(&stream).group("group0", bad, [("p", &model.params[0])]);
    assert_refused!(builder.build(), InvalidSetting, &name);
    assert_refused!(model.optimizer.set_settings(&stream, "group0", bad), InvalidSetting, &name);

    assert_eq!(model.optimizer.settings("group0").unwrap(), A::typical());
    assert_eq!(model.step_with(&stream, 1.0), twin.step_with(&stream, 1.0));
    model.assert_same(&stream, &mut twin);
}

fn a_bad_rate_is_refused<A: Subject>() {
    let stream = stream();
    let mut model = Model::ones(&stream, A::typical(), &[1], |builder| builder);
    for rate in [-0.1, f64::NAN, f64::INFINITY, 1e39] {
        assert_invalid(A::typical().at_lr(rate), "lr");
        assert_invalid(A::typical().at_decay_rate(rate), "weight_decay");
        assert_refused!(model.optimizer.set_lr(&stream, rate), InvalidSetting, "`lr`");
    }
}

#[test]
fn each_algorithms_own_settings_are_checked() {
    for betas in [(1.0, 0.9), (0.9, 1.0), (-0.1, 0.9), (0.9, f64::NAN)] {
        assert_invalid(Adam::typical().betas(betas), "betas");
        assert_invalid(Lamb::typical().betas(betas), "betas");
        assert_invalid(NovoGrad::typical().betas(betas), "betas");
    }
    for epsilon in [-1e-8, 0.0, 1e-50, f64::NAN] {
        assert_invalid(Adam::typical().epsilon(epsilon), "epsilon");
        assert_invalid(Lamb::typical().epsilon(epsilon), "epsilon");
        assert_invalid(NovoGrad::typical().epsilon(epsilon), "epsilon");
        assert_invalid(Adagrad::typical().epsilon(epsilon), "epsilon");
    }
    assert_invalid(Sgd::typical().momentum(-0.5), "momentum");
    assert_invalid(Sgd::typical().dampening(1.5), "dampening");
    assert_invalid(Sgd::typical().nesterov(true), "nesterov");
    assert_invalid(Sgd::new(0.1).nesterov(true), "nesterov");
}

#[test]
fn bad_scaling_and_clipping_are_refused() {
    let (stream, dynamic) = (stream(), LossScale::dynamic());
    let cases = [
        (LossScale::fixed(0.0), "`initial`"),
        (dynamic.initial(f64::INFINITY), "`initial`"),
        (dynamic.floor(1e6), "`floor`"),
        (dynamic.floor(0.0), "`floor`"),
        (dynamic.growth_factor(0.5), "`growth_factor`"),
        (dynamic.growth_factor(f64::NAN), "`growth_factor`"),
        (dynamic.backoff_factor(0.0), "`backoff_factor`"),
        (dynamic.backoff_factor(2.0), "`backoff_factor`"),
        (dynamic.growth_interval(0), "`growth_interval`"),
        (dynamic.growth_interval(u32::MAX), "`growth_interval`"),
        (dynamic.hysteresis(0), "`hysteresis`"),
    ];
    let builder = || Optimizer::<Lamb>::builder(&stream);
    for (scaling, name) in cases {
        assert_refused!(builder().loss_scale(scaling).build(), InvalidSetting, name);
        assert_refused!(LossScaler::new(&stream, scaling), InvalidSetting, name);
    }
    for limit in [0.0, -1.0, f64::NAN] {
        assert_refused!(
            builder().clip_global_norm(limit).build(),
            InvalidSetting,
            "`clip_global_norm`"
        );
    }
}

#[test]
fn a_change_that_needs_other_state_is_refused() {
    let stream = stream();
    let mut adam = Model::ones(&stream, Adam::new(0.1), &[1], |builder| builder).optimizer;
    assert_refused!(
        adam.set_settings(&stream, "group0", Adam::typical()),
        InvalidSetting,
        "`group0`"
    );
    let mut sgd = Model::ones(&stream, Sgd::new(0.1), &[1], |builder| builder).optimizer;
    assert_refused!(
        sgd.set_settings(&stream, "group0", Sgd::typical()),
        InvalidSetting,
        "`group0`"
    );
}

#[test]
fn reloading_restarts_master_weights_and_keeps_other_state() -> Outcome {
    let stream = stream();
    let params = |value| {
        Vec::from([DType::Bf16, DType::F32].map(|dtype| Guarded::new(&stream, dtype, &[value])))
    };
    let mut model =
        Model::new(&stream, &[Sgd::new(0.5).momentum(0.5)], params(1.0), |builder| builder);
    model.step_with(&stream, 1.0);

    let old = std::mem::replace(&mut model.params, params(4.0));
    model.optimizer.reload_params(&stream, &model.params)?;
    assert_eq!(model.snapshot(&stream)[0].states[&State::MasterWeights], [4.0]);
    assert_eq!(model.step_with(&stream, 1.0).step, 2);
    assert_eq!(model.values(&stream), [3.25; 2]);
    assert_eq!(read_all(&stream, &old).concat(), [0.5; 2]);
    Ok(())
}

#[test]
fn rebinding_keeps_master_weights() -> Outcome {
    let stream = stream();
    let params = || tensors(&stream, DType::Bf16, &[&[1.0]]);
    let [mut model, mut twin] =
        [(); 2].map(|()| Model::new(&stream, &[Sgd::new(1e-3)], params(), |builder| builder));
    // Too small a step for a `bf16`, so only the master weight has it.
    assert_eq!(model.step_with(&stream, 1.0), twin.step_with(&stream, 1.0));
    assert_eq!(model.values(&stream), [1.0]);

    let old = std::mem::replace(&mut model.params, params());
    model.optimizer.rebind_params(&stream, &model.params)?;
    assert_eq!(model.step_with(&stream, 8.0), twin.step_with(&stream, 8.0));
    model.assert_same(&stream, &mut twin);
    assert_eq!(read_all(&stream, &old).concat(), [1.0]);
    Ok(())
}

#[test]
fn groups_with_different_rates_are_set_one_by_one() -> Outcome {
    let stream = stream();
    let params = tensors(&stream, DType::F32, &[&[1.0], &[1.0]]);
    let mut model = Model::new(&stream, &[Sgd::new(0.5); 2], params, |builder| builder);
    model.optimizer.set_group_lr(&stream, "group1", 0.25)?;
    assert_eq!(model.optimizer.group_lr("group1")?, 0.25);
    assert_refused!(
        model.optimizer.set_lr(&stream, 1.0),
        InvalidSetting,
        "0.25 in `group1`",
        "`set_group_lr`"
    );
    assert_refused!(
        model.optimizer.set_group_lr(&stream, "group0", -1.0),
        InvalidSetting,
        "`lr` of group `group0`"
    );
    model.step_with(&stream, 1.0);
    assert_eq!(model.values(&stream), [0.5, 0.75]);

    model.optimizer.set_group_lr(&stream, "group0", 0.25)?;
    model.optimizer.set_lr(&stream, 0.125)?;
    model.step_with(&stream, 1.0);
    assert_eq!(model.values(&stream), [0.375, 0.625]);
    Ok(())
}
