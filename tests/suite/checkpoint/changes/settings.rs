//! The builder's settings against the file's.

use fusedstep::DType::{Bf16, F32};
use fusedstep::{LoadOptions, LossScale, NovoGrad, Sgd, State, StateFormat, WeightDecay};

use super::run::*;
use crate::support::*;

fn keep() -> LoadOptions {
    LoadOptions::new().keep_settings()
}

#[test]
fn the_builders_limit_is_kept_on_request_and_otherwise_replaced_with_a_warning() -> Outcome {
    let start = |limit| Run::single(Sgd::new(1.0), (F32, &[2]), |b| b.clip_global_norm(limit));
    let assert_moves = |mut run: Run, expected: [f64; 2]| {
        run.set("w", 0.0);
        run.step(&[30.0, 40.0]).unwrap();
        assert_close("the weights", F32, &run.values("w"), &expected);
    };
    for (limit, text, overridden) in
        [(Some(10.0), "10.0 in the file", [-6.0, -8.0]), (None, "none in the file", [-30.0, -40.0])]
    {
        let saved = start(limit).save();
        let [mut plain, mut kept, mut taken] = [(); 3].map(|()| start(Some(1.0)));
        assert_warns_once(&["`clip_global_norm`", "1.0 in the opt", text, "keep_settings"], || {
            plain.load(&saved).unwrap();
            plain.optimizer.set_clip_global_norm(&plain.stream, 1.0).unwrap();
            plain.load(&saved).unwrap();
        });
        let silent = warnings(|| {
            assert_eq!(kept.load_with(&saved, keep()).unwrap().differing_settings.len(), 1);
            taken.load_with(&saved, LoadOptions::new().use_saved_settings()).unwrap();
            start(limit).load(&saved).unwrap();
        });
        assert_eq!(silent, [""; 0]);
        assert_moves(plain, overridden);
        assert_moves(taken, overridden);
        assert_moves(kept, [-0.6, -0.8]);
    }
    Ok(())
}

#[test]
fn every_kind_of_setting_is_named_and_kept() -> Outcome {
    let start = |settings, decay, seed, scale| {
        Run::single(settings, (Bf16, &[3]), |builder| {
            let builder = builder.state_format(StateFormat::EightBit).rounding_seed(seed);
            builder.moving_average(decay).loss_scale(scale)
        })
    };
    let mut saved = start(adam(), 0.5, 1, LossScale::fixed(8.0)).after(2);
    let changed = adam().lr(0.5).epsilon(0.1);
    let [mut plain, mut kept] = [(); 2].map(|()| start(changed, 0.9, 2, LossScale::dynamic()));
    let words = ["`lr` of group `all`", "`epsilon`", "moving average", "seed", "fixed at 8.0"];
    assert_warns_once(&words, || plain.load(&saved.save()).unwrap());
    assert_eq!(plain.save(), saved.save());

    assert_eq!(kept.resume(&mut saved, keep())?.differing_settings.len(), 5);
    assert_eq!(kept.optimizer.settings("all")?.get(), Some(changed));
    assert_eq!((kept.optimizer.average_decay(), kept.scale()), (Some(0.9), 65_536.0));
    assert_eq!(crate::checkpoint::file::File::parse(&kept.save()).record["rounding_seed"], 2);
    for state in [State::FirstMoment, State::MovingAverage] {
        assert_eq!(kept.state("w", state), saved.state("w", state));
    }
    Ok(())
}

#[test]
fn a_dynamic_scale_goes_on_from_its_value_under_the_builders_policy() -> Outcome {
    let start = |scale| Run::single(adam(), (F32, &[1]), |builder| builder.loss_scale(scale));
    let growing = LossScale::dynamic().initial(4.0).growth_interval(3);
    // The scale is 8 now, and two clean steps from 16.
    let mut saved = start(growing).after(4);
    for (scale, expected) in [
        (growing, [8.0, 16.0]),
        (growing.growth_interval(1).growth_factor(4.0), [32.0, 128.0]),
        (growing.initial(64.0).floor(32.0), [32.0, 32.0]),
        (LossScale::fixed(2.0), [2.0, 2.0]),
    ] {
        let mut run = start(scale);
        run.resume(&mut saved, keep())?;
        assert_eq!(expected.map(|_| run.step(&[1.0]).map(|()| run.scale()).unwrap()), expected);
    }
    Ok(())
}

#[test]
fn the_multiplier_is_restored_unless_the_caller_has_set_one() -> Outcome {
    let [mut saved, mut unset, mut set] = [(); 3].map(|()| Run::single(adam(), (F32, &[1]), |b| b));
    saved.optimizer.set_lr_multiplier(&saved.stream, 0.25)?;
    set.optimizer.set_lr_multiplier(&set.stream, 1.0)?;
    assert_eq!(
        unset.resume(&mut saved, keep())?.differing_settings,
        ["learning-rate multiplier (not set in the optimizer, 0.25 in the file)"]
    );
    set.resume(&mut saved, keep())?;
    assert_eq!([unset, set].map(|run| run.optimizer.lr_multiplier()), [0.25, 1.0]);
    Ok(())
}

#[test]
fn a_moving_average_may_be_added_or_dropped() -> Outcome {
    let plain = || Run::single(Sgd::new(0.25), (F32, &[1]), |builder| builder);
    let averaged =
        || Run::single(Sgd::new(0.25), (F32, &[1]), |builder| builder.moving_average(0.5));
    let (mut saved, mut run) = (plain().after(2), averaged().after(1));
    run.assert_refuses(&mut saved, LoadOptions::new(), &["no moving average", "keep_settings"]);
    run.set("w", 9.0);
    run.load_with(&saved.save(), keep())?;
    run.restore(&saved.model());
    run.step(&[1.0])?;
    // Half way from the restored 0.75 to the new 0.5.
    assert_eq!(run.state("w", State::MovingAverage), [0.625]);

    let report = saved.resume(&mut run, keep())?;
    assert_eq!(
        report.differing_settings,
        ["moving average (none in the optimizer, 0.5 in the file)"]
    );
    assert_eq!(saved.counts(), [3]);
    Ok(())
}

#[test]
fn settings_that_would_misread_the_state_are_refused() {
    let start = |settings| Run::single(settings, (F32, &[2]), |builder| builder);
    let decayed = |decay| NovoGrad::new(0.1).weight_decay(decay).into();
    let momentum = Sgd::new(0.1).momentum(0.9);
    let changes: [(fusedstep::AnyAlgorithm, _, _); 3] = [
        (decayed(WeightDecay::Decoupled(0.0)), decayed(WeightDecay::L2(1e-3)), "weight_decay"),
        (adam().into(), adam().amsgrad(true).into(), "keeps"),
        (Sgd::new(0.1).into(), momentum.dampening(0.5).into(), "dampening"),
    ];
    for (before, after, word) in changes {
        let options = keep().allow_added().allow_dropped();
        start(after).assert_refuses(&mut start(before).after(2), options, &[word]);
    }
}

#[test]
fn a_momentum_that_the_file_lacks_starts_from_zero() -> Outcome {
    let mut saved = Run::single(Sgd::new(0.25), (F32, &[1]), |builder| builder).after(2);
    let mut run = Run::single(Sgd::new(0.25).momentum(0.5), (F32, &[1]), |b| b).after(1);
    run.resume(&mut saved, keep())?;
    assert_eq!(run.after(2).values("w"), [0.75 - 0.25 * (0.5 + 0.75)]);
    Ok(())
}
