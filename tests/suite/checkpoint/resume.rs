//! A resumed run equals an unbroken one, bit for bit.

use fusedstep::{
    Adagrad, Adam, Algorithm, DType, Graph, Lamb, LossScale, LossScaler, NormType, NovoGrad, Sgd,
    WeightDecay,
};

use super::file::{Tensor, forge};
use super::run::{Scaling, Setup, adam};
use crate::support::{Outcome, stream};

const STEPS: usize = 16;

/// The resumed optimizer starts with `other` settings, and has taken steps of its own.
fn resumes<A: Algorithm>(settings: [A; 2], other: A) {
    // Before any step; part way to growing the scale; between two overflows.
    for (scaling, cut) in
        [(Scaling::None, 8), (Scaling::Own, 0), (Scaling::Own, 5), (Scaling::Shared, 8)]
    {
        let mut setup = Setup { scaling, ..Setup::new(settings) };
        setup.groups[0].2.push(("several chunks", DType::F16, 2051));
        let mut unbroken = setup.after(cut);
        let mut resumed = setup.with_other_settings(other).after(1);
        resumed.resume(&mut unbroken);
        assert_eq!(resumed.snapshot(), unbroken.snapshot(), "{scaling:?}, at step {cut}");

        let [resumed, unbroken] = [resumed, unbroken].map(|mut run| {
            run.train(cut..STEPS);
            (run.optimizer.wait_report(&run.stream).unwrap(), run.snapshot(), run.save())
        });
        assert_eq!((resumed.0.step, resumed.0.skipped_steps), (13, 3));
        assert_eq!(resumed, unbroken, "{scaling:?}, from step {cut}");
    }
}

#[test]
fn adam_resumes() {
    let amsgrad = Adam::new(0.01).amsgrad(true);
    resumes([amsgrad.weight_decay(WeightDecay::Decoupled(0.1)), amsgrad.maximize(true)], amsgrad);
    resumes([Adam::adamw(0.1 / 3.0), Adam::new(0.02).betas((0.7, 0.8))], Adam::new(1.0));
}

#[test]
fn sgd_resumes() {
    let momentum = Sgd::new(0.1).momentum(0.9);
    resumes([momentum.dampening(0.5), momentum.nesterov(true)], Sgd::new(1.0).momentum(0.1));
    resumes([Sgd::new(0.1), Sgd::new(0.2).weight_decay(WeightDecay::L2(0.1))], Sgd::new(1.0));
}

#[test]
fn adagrad_resumes() {
    resumes([Adagrad::new(0.1), Adagrad::new(0.2).epsilon(0.01)], Adagrad::new(1.0));
}

#[test]
fn novograd_resumes() {
    let by_max = NovoGrad::new(0.2).norm_type(NormType::Max).init_zero(true);
    resumes([NovoGrad::new(0.1), by_max], NovoGrad::new(1.0));
}

#[test]
fn lamb_resumes() {
    let adapting = Lamb::new(0.02).weight_decay(WeightDecay::L2(0.0)).always_adapt(true);
    resumes([Lamb::new(0.01), adapting], Lamb::new(1.0));
}

#[test]
fn settings_are_saved_as_they_were_last_set() -> Outcome {
    let mut run = adam().after(1);
    let changed = Adam::adamw(1.0).betas((0.1 + 0.2, 1.0 - f64::EPSILON)).bias_correction(false);
    run.optimizer.set_settings(&run.stream, "weights", changed)?;
    run.optimizer.set_group_lr(&run.stream, "biases", 1e-3 / 7.0)?;
    let mut resumed = adam().after(0);
    resumed.resume(&mut run);
    assert_eq!(resumed.optimizer.settings("weights")?, changed);
    assert_eq!(resumed.optimizer.settings("biases")?, adam().groups[1].1.lr(1e-3 / 7.0));
    Ok(())
}

#[test]
fn counts_go_on_past_where_f32_and_u32_stop() -> Outcome {
    for (steps, next) in [(1 << 24, 16_777_217), ((1 << 32) - 1, 4_294_967_296)] {
        let mut run = adam().after(0);
        let late = forge(&run.save(), |file| {
            file.record["applied_steps"] = steps.into();
            *file.tensor("state.w.step") = Tensor::count(steps);
        });
        run.load(&late)?;
        run.train(0..1);
        assert_eq!(run.optimizer.step_counts(&run.stream)?, [next, 1, 1, 1]);
        assert_eq!(run.optimizer.wait_report(&run.stream)?.step, next);
    }
    Ok(())
}

#[test]
fn groups_and_parameters_may_come_in_another_order() {
    // The order of summing may move the norm's last bit, so nothing here depends on the norm.
    let setup = Setup { max_norm: None, ..adam() };
    let mut reversed = setup.clone();
    reversed.groups.reverse();
    reversed.groups.iter_mut().for_each(|group| group.2.reverse());

    let (mut unbroken, mut resumed) = (setup.after(8), reversed.after(0));
    resumed.resume(&mut unbroken);
    unbroken.train(8..STEPS);
    resumed.train(8..STEPS);
    assert_eq!(resumed.snapshot(), unbroken.snapshot());
}

#[test]
fn a_graph_captured_before_a_load_replays_what_was_loaded() -> Outcome {
    let setup = Setup::new([Adam::adamw(0.05), Adam::new(0.02)]);
    let mut unbroken = setup.after(8);
    let mut resumed = setup.with_other_settings(Adam::new(1.0)).after(0);
    let graph = Graph::capture(&crate::support::device(), |stream| resumed.step_on(stream))?;
    resumed.resume(&mut unbroken);
    for step in 8..STEPS {
        resumed.set_grads(step);
        graph.launch(&resumed.stream)?;
    }
    unbroken.train(8..STEPS);
    assert_eq!(resumed.snapshot(), unbroken.snapshot());
    Ok(())
}

#[test]
fn polling_reports_the_first_step_after_a_load_and_not_the_load() -> Outcome {
    let mut run = adam().after(1);
    run.resume(&mut adam().after(9));
    assert_eq!(run.optimizer.poll_report(), None);
    run.train(9..10);
    run.stream.synchronize()?;
    assert_eq!(run.optimizer.poll_report().map(|report| report.step), Some(7));
    Ok(())
}

#[test]
fn a_scaler_keeps_an_overflow_that_it_has_yet_to_act_on() -> Outcome {
    let mut run = Setup { scaling: Scaling::Shared, ..adam() }.after(8);
    let (stream, folder) = (stream(), tempfile::tempdir().unwrap());
    run.set_grads(8);
    run.step_on(&stream)?;
    let path = folder.path().join("scaler");
    run.scaler.as_ref().unwrap().save(&stream, &path)?;

    let mut scaler = LossScaler::new(&stream, LossScale::fixed(1.0))?;
    scaler.load(&stream, path)?;
    let mut scales = vec![scaler.status(&stream)?.scale];
    for _ in 0..4 {
        scaler.update(&stream)?;
        scales.push(scaler.status(&stream)?.scale);
    }
    assert_eq!(scales, [512.0, 256.0, 256.0, 256.0, 512.0]);
    Ok(())
}
