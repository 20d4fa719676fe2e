//! Resuming with changes on several ranks.

use fusedstep::DType::{Bf16, F16, F32};
use fusedstep::distributed::Communicator;
use fusedstep::{AnyAlgorithm, Error, Lion, LoadOptions, LossScale, OptimizerBuilder, StateFormat};

use super::run::*;
use crate::distributed::run::{MODES, on_ranks};
use crate::support::*;

#[test]
fn ranks_make_every_change_at_once_as_one_optimizer_does() {
    let old = [("a", F16, &[9][..]), ("b", F16, &[40]), ("c", F32, &[33]), ("gone", F16, &[1])];
    let saved = Run::new(&[group("all", adam(), &old)], |b| b.loss_scale(LossScale::dynamic()));
    let mut saved = saved.after(3);
    let (model, file) = (saved.model(), saved.save());
    let groups = [
        group("all", adam().lr(0.5), &[("a", F32, &[9])]),
        group("compact", adam(), &[("b", Bf16, &[40]), ("c", Bf16, &[33])]),
        group("new", Lion::new(0.1), &[("d", F16, &[50])]),
    ];
    fn options(builder: OptimizerBuilder<'_, AnyAlgorithm>) -> OptimizerBuilder<'_, AnyAlgorithm> {
        builder.group_state_format("compact", StateFormat::EightBit).moving_average(0.5)
    }
    let resume = |mut run: Run| {
        run.restore(&model);
        let all = LoadOptions::new().keep_settings().allow_added().allow_dropped().convert();
        let report = run.load_with(&file, all).unwrap();
        let mut run = run.after(2);
        (report, run.model(), run.save())
    };
    let (report, model, file) = resume(Run::new(&groups, options));
    assert_eq!(report.converted, ["a", "b", "c"]);
    for mode in MODES {
        let ranks =
            on_ranks(2, |ranks| resume(Run::new(&groups, |b| mode.apply(options(b), ranks))));
        assert!(ranks.iter().all(|rank| (&rank.0, &rank.1) == (&report, &model)), "{mode:?}");
        assert!(ranks[0].2 == file, "{mode:?}");
    }
}

#[test]
fn no_rank_steps_until_all_have_restored_the_model() {
    let groups = [group("all", adam(), &[("a", Bf16, &[40]), ("b", Bf16, &[40])])];
    for format in [StateFormat::Full, StateFormat::Remainder] {
        let mut saved = Run::new(&groups, |builder| builder.state_format(format)).after(3);
        let (model, file) = (saved.model(), saved.save());
        let expected = saved.after(2).model();
        for mode in MODES {
            on_ranks(2, |ranks| {
                let mut run =
                    Run::new(&groups, |b| mode.apply(b.state_format(format), ranks.clone()));
                run.load_with(&file, LoadOptions::new()).unwrap();
                run.restore(if ranks.rank() == 0 { &model } else { &[] });
                match (ranks.rank(), run.step(&[1.0])) {
                    (0, Err(Error::RankFailed { rank: 1, .. }))
                    | (1, Err(Error::StateForOtherWeights { .. })) => {}
                    other => panic!("{other:?}"),
                }
                run.restore(&model);
                assert_eq!(run.after(2).model(), expected);
            });
        }
    }
}

#[test]
fn ranks_must_load_with_the_same_options() {
    let file = Run::single(adam(), (F32, &[2]), |builder| builder).save();
    on_ranks(2, |ranks| {
        let options = [LoadOptions::new(), LoadOptions::new().keep_settings()][ranks.rank()];
        let mut run = Run::single(adam(), (F32, &[2]), |builder| builder.sharded(ranks));
        assert_refused!(run.load_with(&file, options), RanksDiffer, "options");
    });
}
