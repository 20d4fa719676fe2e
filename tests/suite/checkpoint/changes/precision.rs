//! Converting between types of parameter, state formats and loss scales.

use fusedstep::DType::{self, Bf16, F16, F32};
use fusedstep::StateFormat::{self, Full, Remainder};
use fusedstep::{LoadOptions, LossScale, NovoGrad, State};

use super::run::*;
use crate::support::*;

/// The forms of state that lose no bits of a master weight.
const FORMS: [(DType, StateFormat); 4] =
    [(F32, Full), (F16, Full), (Bf16, Full), (Bf16, Remainder)];

/// As is usual, only `f16` has a loss scale.
fn start((dtype, format): (DType, StateFormat)) -> Run {
    Run::single(adam(), (dtype, &[5, 7]), |builder| {
        let builder = builder.state_format(format).moving_average(0.5);
        if dtype == F16 { builder.loss_scale(LossScale::dynamic()) } else { builder }
    })
}

#[test]
fn every_precision_converts_to_every_other_and_keeps_the_moments() -> Outcome {
    for (from, to) in FORMS.into_iter().flat_map(|from| FORMS.map(|to| (from, to))) {
        let (mut saved, mut run) = (start(from).after(3), start(to).after(1));
        run.restore(&saved.model());
        let cast: Vec<_> = run.values("w").into_iter().map(|value| value as f32).collect();
        let silent = warnings(|| {
            run.load_converting(&saved.save()).unwrap();
            for state in [State::FirstMoment, State::SecondMoment, State::MovingAverage] {
                assert_eq!(run.state("w", state), saved.state("w", state), "{from:?} to {to:?}");
            }
            // An `f32` parameter is its own master weight, so the cast has lost its low bits.
            let master = if from.0 == F32 { cast } else { saved.master("w") };
            assert_eq!(run.master("w"), master, "{from:?} to {to:?}");
            run.step(&[1.0]).unwrap();
        });
        assert_eq!((silent, run.counts()), (vec![], vec![4]), "{from:?} to {to:?}");

        saved.step(&[1.0])?;
        assert!(from.0 == F32 || run.master("w") == saved.master("w"), "{from:?} to {to:?}");
    }
    Ok(())
}

#[test]
fn a_change_of_precision_needs_the_option_and_is_reported() -> Outcome {
    let (mut saved, mut run) = (start((F16, Full)).after(3), start((F32, Full)));
    run.assert_refuses(&mut saved, LoadOptions::new(), &["it has a loss scale"]);
    run.assert_refuses(&mut saved, LoadOptions::new().keep_settings(), &["master", "`convert`"]);
    let report = run.resume(&mut saved, LoadOptions::new().convert())?;
    assert_eq!([report.restored, report.converted], [["w"]; 2]);
    assert!(report.differing_settings[0].starts_with("loss scale (none in the optimizer, dynamic"));
    Ok(())
}

#[test]
fn converting_refuses_parameters_of_another_step() {
    for (from, to) in
        [(FORMS[1], FORMS[0]), (FORMS[2], FORMS[3]), (FORMS[3], FORMS[0]), (FORMS[3], FORMS[2])]
    {
        let (mut saved, mut run) = (start(from).after(3), start(to));
        let before = run.save();
        refusal(run.load_with(&saved.save(), LoadOptions::new().convert()), &["`w`", "restore"]);
        assert!(run.save() == before && run.values("w") == [1.0; 35]);
    }
}

#[test]
fn a_running_norm_survives_a_change_of_precision() -> Outcome {
    let start = |dtype| Run::single(NovoGrad::new(0.1), (dtype, &[3]), |builder| builder);
    let (mut saved, mut run) = (start(Bf16).after(2), start(F32));
    run.resume(&mut saved, LoadOptions::new().convert())?;
    assert_eq!(run.after(1).master("w"), saved.after(1).master("w"));
    Ok(())
}
