//! Each gradient's norm, the cause of a skip, and the signs of a run that has diverged.

use fusedstep::{DType, Graph, LossScale, LossScaler, NovoGrad, Sgd};

use crate::distributed::run::{MODES, Run, on_ranks};
use crate::reference::l2;
use crate::support::*;

for_each_algorithm!(each_norm_is_posted_and_no_bit_of_the_run_changes);

fn each_norm_is_posted_and_no_bit_of_the_run_changes<A: Subject>() -> Outcome {
    let (stream, scale) = (stream(), LossScale::fixed(4.0));
    let mut model =
        Model::mixed(&stream, A::typical(), |builder| builder.loss_scale(scale).watch_gradients());
    let mut twin = Model::mixed(&stream, A::typical(), |builder| builder.loss_scale(scale));
    assert!(model.optimizer.grad_norms()?.is_none());
    assert_refused!(twin.optimizer.grad_norms(), NotBuiltWith, "`watch_gradients`");

    let mut grads = model.random_grads(&stream, &mut Values::new(1));
    grads[1] = None;
    model.step(&stream, &grads)?;
    twin.step(&stream, &grads)?;
    model.assert_same(&stream, &mut twin);

    let norms = model.optimizer.grad_norms()?.unwrap();
    let (names, found): (Vec<_>, Vec<_>) =
        norms.iter().map(|(name, norm)| (name, f64::from(norm))).unzip();
    let exact: Vec<_> = grads.iter().flatten().map(|grad| l2(&grad.read(&stream)) / 4.0).collect();
    assert_close_at(0.0, "the norms", DType::F32, &found, &exact);
    assert_eq!(
        (names, norms.get("p1")?, norms.get("p2")?),
        (vec!["p0", "p2", "p3"], None, Some(0.0))
    );
    assert!(norms.overflowed().is_empty() && model.optimizer.last_skipped_norms()?.is_none());
    assert_refused!(norms.get("p4"), UnknownName, "`p4`");
    Ok(())
}

#[test]
fn the_last_skip_names_its_parameters_through_later_replays() -> Outcome {
    let stream = stream();
    let mut model =
        Model::ones(&stream, Sgd::new(0.1), &[1; 3], |builder| builder.watch_gradients());
    let mut grads = model.random_grads(&stream, &mut Values::new(1));
    let graph = Graph::capture(&device(), |stream| model.step(stream, &grads))?;
    let steps: [([f64; 3], u64, u64, &[&str]); 5] = [
        ([1.0, f64::INFINITY, f64::NAN], 1, 1, &["p1", "p2"]),
        ([1e30, 1.0, 1.0], 2, 2, &["p0"]),
        ([1.0, 1.0, 1.0], 0, 2, &["p0"]),
        // Each square is finite, but their sum is not.
        ([1.5e19, 1.0, 1.5e19], 1, 4, &["p0", "p2"]),
        ([1.0, 1.0, 1.0], 0, 4, &["p0", "p2"]),
    ];
    for (values, in_a_row, attempt, culprits) in steps {
        grads
            .iter_mut()
            .flatten()
            .zip(values)
            .for_each(|(grad, value)| grad.write(&stream, &[value]));
        graph.launch(&stream)?;
        let report = model.report(&stream);
        let (latest, skipped) =
            (model.optimizer.grad_norms()?, model.optimizer.last_skipped_norms()?);
        assert_eq!(latest.unwrap().attempt(), report.step + report.skipped_steps);
        let skipped = skipped.unwrap();
        assert_eq!((report.skipped_in_a_row, skipped.attempt()), (in_a_row, attempt));
        assert_eq!(skipped.overflowed(), culprits);
    }
    Ok(())
}

#[test]
fn every_rank_sees_the_norms_of_the_averaged_gradients() {
    fn seen(run: &mut Run<NovoGrad>) -> (String, Vec<String>) {
        run.model.report(&run.stream);
        let optimizer = &run.model.optimizer;
        let culprits = optimizer.last_skipped_norms().unwrap().unwrap().overflowed();
        (
            format!("{:?}", optimizer.grad_norms().unwrap().unwrap()),
            culprits.into_iter().map(Into::into).collect(),
        )
    }
    let mut single = Run::new(|builder| builder.watch_gradients());
    single.train(0..4, 0..2, 2);
    let expected = seen(&mut single);
    assert_eq!(expected.1, ["p0"]);
    for mode in MODES {
        single.assert_matched_by(on_ranks(2, |ranks| {
            let mut run = Run::new(|builder| mode.apply(builder.watch_gradients(), ranks.clone()));
            run.train_as(0..4, &ranks);
            assert_eq!(seen(&mut run), expected, "{mode:?}");
            (run.summary(), run.save())
        }));
    }
}

#[test]
fn an_overflow_is_at_the_floor_whenever_the_scale_cannot_fall() -> Outcome {
    let stream = stream();
    let (dynamic, fixed) = (LossScale::dynamic(), LossScale::fixed(128.0));
    for (scaling, is_stuck) in [
        (None, true),
        (Some(fixed), true),
        (Some(dynamic.backoff_factor(1.0)), true),
        (Some(dynamic), false),
    ] {
        let mut model = Model::ones(&stream, Sgd::new(0.1), &[1], |builder| match scaling {
            Some(scaling) => builder.loss_scale(scaling),
            None => builder,
        });
        let reports = [f64::NAN, 1.0].map(|grad| model.step_with(&stream, grad).overflow_at_floor);
        assert_eq!(reports, [is_stuck, false], "{scaling:?}");
    }
    let mut scaler = LossScaler::new(&stream, fixed)?;
    let mut model =
        Model::ones(&stream, Sgd::new(0.1), &[1], |builder| builder.shared_scaler(&scaler));
    assert!(model.step_with(&stream, f64::NAN).overflow_at_floor);
    scaler.update(&stream)?;
    assert!(scaler.status(&stream)?.overflow_at_floor);
    Ok(())
}
