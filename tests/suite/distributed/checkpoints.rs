//! Any number of ranks can load what any number saved. `step` checks that all save the same file.

use std::fs;

use fusedstep::distributed::Communicator;
use fusedstep::{Adam, DType, Error, NovoGrad, Sgd};

use super::run::{MODES, Run, SHAPES, on_ranks};
use crate::support::*;

fn resumes_on_other_ranks<A: Subject>() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("saved");
    let params = on_ranks(4, |ranks| {
        let mut run = Run::<A>::new(|builder| builder.sharded(ranks.clone()));
        run.train_as(0..4, &ranks);
        run.model.optimizer.save(&run.stream, &path).unwrap();
        run.params()
    });
    let mut unbroken = Run::<A>::new(|builder| builder);
    unbroken.train(0..4, 0..4, 4);
    unbroken.train(4..6, 0..2, 2);

    let mut plain = Run::<A>::new(|builder| builder);
    plain.resume(&params[0], &path);
    // The ranks below load a plain optimizer's file.
    plain.model.optimizer.save(&plain.stream, &path).unwrap();
    plain.train(4..6, 0..2, 2);
    unbroken.assert_matched_by(vec![(plain.summary(), plain.save())]);

    for mode in MODES {
        unbroken.assert_matched_by(on_ranks(2, |ranks| {
            let mut run = Run::<A>::new(|builder| mode.apply(builder, ranks.clone()));
            run.resume(&params[0], &path);
            run.train_as(4..6, &ranks);
            (run.summary(), run.save())
        }));
    }
}

#[test]
fn four_ranks_resume_on_two_and_on_a_plain_optimizer() {
    resumes_on_other_ranks::<Adam>();
    resumes_on_other_ranks::<NovoGrad>();
}

#[test]
fn a_shard_of_many_megabytes_arrives_whole_long() {
    let shapes = [(DType::F32, 1), (DType::F16, (1 << 20) + 77)];
    let mut single = Run::with(Sgd::new(0.1), &shapes, |builder| builder);
    single.assert_matched_by(on_ranks(2, |ranks| {
        let mut run = Run::with(Sgd::new(0.1), &shapes, |builder| builder.sharded(ranks));
        (run.summary(), run.save())
    }));
}

#[test]
fn a_failed_save_fails_on_every_rank_and_training_goes_on() {
    let folder = tempfile::tempdir().unwrap();
    for mode in MODES {
        on_ranks(2, |ranks| {
            let mut run = Run::<Adam>::new(|builder| mode.apply(builder, ranks.clone()));
            match (
                ranks.rank(),
                run.model.optimizer.save(&run.stream, folder.path().join("no/where")),
            ) {
                (0, Err(Error::Checkpoint { .. }))
                | (1, Err(Error::RankFailed { rank: 0, .. })) => {}
                other => panic!("{other:?}"),
            }
            run.train_as(0..1, &ranks);
        });
    }
}

#[test]
fn ranks_whose_settings_have_drifted_apart_do_not_replace_a_good_file() {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(file.path(), "good").unwrap();
    for mode in MODES {
        on_ranks(2, |ranks| {
            let Run { stream, model: Model { mut optimizer, .. } } =
                Run::with(Sgd::new(0.03), &SHAPES, |builder| mode.apply(builder, ranks.clone()));
            optimizer.set_lr(&stream, [0.01, 0.03][ranks.rank()]).unwrap();
            assert_refused!(optimizer.save(&stream, &file), RanksDiffer, "rank 1", "settings");
        });
    }
    assert_eq!(fs::read(file.path()).unwrap(), b"good");
}

#[test]
fn no_rank_loads_unless_all_have_the_same_good_file() {
    let folder = tempfile::tempdir().unwrap();
    let mut single = Run::<Adam>::new(|builder| builder);
    for (name, step) in [("early", 0), ("late", 2)] {
        single.train(step..step + 1, 0..1, 1);
        fs::write(folder.path().join(name), single.save().unwrap()).unwrap();
    }
    on_ranks(2, |ranks| {
        let mut run = Run::<Adam>::new(|builder| builder.sharded(ranks.clone()));
        let before = run.save();
        let mut load = |names: [&str; 2]| {
            run.model.optimizer.load(&run.stream, folder.path().join(names[ranks.rank()]))
        };
        assert_refused!(load(["early", "late"]), RanksDiffer, "rank 1", "checkpoint");
        refusal(load(["early", "absent"]), &[["rank 1 failed", "absent"][ranks.rank()]]);
        assert!(run.save() == before);
    });
}
