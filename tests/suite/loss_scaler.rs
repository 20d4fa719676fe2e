//! A loss scaler, alone and shared.

use fusedstep::{Adam, DType, Device, Graph, LossScale, LossScaler, Sgd, Stream};

use crate::reference::{Scaler, all_finite, scaled};
use crate::support::*;

#[test]
fn alone_it_matches_the_reference() {
    let stream = stream();
    for_all(30, (shapes_or_f64::<1>(true), lively_scale()), |(shapes, settings), values| {
        let (mut scaler, mut exact) = (LossScaler::new(&stream, settings)?, Scaler::new(settings));
        for _ in 0..5 {
            let poisoned = values.chance(0.4);
            let mut grads = values.list(&stream, &shapes, 0, poisoned);
            let before = read_all(&stream, &grads);
            scaler.unscale(&stream, &mut plan_for(&stream, &grads), &mut grads)?;
            // As in PyTorch, the inverse is an `f32` even for `f64` gradients.
            let inverse = f64::from((1.0 / exact.scale) as f32);
            assert_eq!(scaler.inv_scale().to_vec(&stream)?, [inverse as f32]);
            assert_list_close(&stream, &grads, |index| scaled(&before[index], inverse));
            assert_eq!(scaler.overflow().to_vec(&stream)?, [i32::from(!all_finite(&before))]);

            scaler.update(&stream)?;
            exact.update(!all_finite(&before));
            let status = scaler.status(&stream)?;
            assert_eq!(
                (status.scale.into(), status.growth_tracker),
                (exact.scale, exact.clean_steps)
            );
            assert_eq!(scaler.scale().to_vec(&stream)?, [status.scale]);
            assert_eq!(scaler.overflow().to_vec(&stream)?, [0]);
        }
        Ok(())
    });
}

#[test]
fn an_overflow_that_unscaling_makes_is_found() -> Outcome {
    let stream = stream();
    let mut scaler = LossScaler::new(&stream, LossScale::dynamic().initial(0.5).floor(0.5))?;
    let mut grads = tensors(&stream, DType::F16, &[&[60_000.0], &[1.0]]);
    scaler.unscale(&stream, &mut plan_for(&stream, &grads), &mut grads)?;
    assert_eq!(scaler.overflow().to_vec(&stream)?, [1]);
    scaler.update(&stream)?;
    assert!(scaler.status(&stream)?.overflow_at_floor);
    Ok(())
}

#[test]
fn setting_the_scale_keeps_the_count_of_clean_steps() -> Outcome {
    let stream = stream();
    let mut scaler = LossScaler::new(&stream, LossScale::dynamic())?;
    scaler.update(&stream)?;
    scaler.set_scale(&stream, 4.0)?;
    assert_refused!(scaler.set_scale(&stream, f64::NAN), InvalidSetting, "`scale` is NaN");
    assert_refused!(
        scaler.update(&Stream::new(&Device::emulator())?),
        WrongDevice,
        "the loss scaler"
    );

    let mut grads = [Guarded::f32(&stream, &[8.0])];
    scaler.unscale(&stream, &mut plan_for(&stream, &grads), &mut grads)?;
    let status = scaler.status(&stream)?;
    assert_eq!((status.scale, status.growth_tracker, grads[0].scalar(&stream)), (4.0, 1, 2.0));
    Ok(())
}

#[test]
fn shared_each_optimizer_skips_alone_and_the_scale_moves_once() -> Outcome {
    let stream = stream();
    let mut scaler =
        LossScaler::new(&stream, LossScale::dynamic().initial(8.0).growth_interval(1))?;
    let mut sgd =
        Model::ones(&stream, Sgd::new(0.25), &[1], |builder| builder.shared_scaler(&scaler));
    let mut adam =
        Model::ones(&stream, Adam::new(0.1), &[1], |builder| builder.shared_scaler(&scaler));

    let mut scale = 8.0;
    for (overflows, next) in
        [([false; 2], 16.0), ([true, false], 8.0), ([false, true], 4.0), ([true; 2], 2.0)]
    {
        let grads = overflows.map(|overflow| if overflow { f64::NAN } else { f64::from(scale) });
        let reports = [sgd.step_with(&stream, grads[0]), adam.step_with(&stream, grads[1])];
        assert_eq!(
            reports.map(|report| (report.skipped, report.loss_scale)),
            overflows.map(|skip| (skip, scale))
        );
        scaler.update(&stream)?;
        scale = next;
        assert_eq!(sgd.optimizer.loss_scale().to_vec(&stream)?, [scale]);
    }
    assert_close(
        "p",
        DType::F32,
        &[sgd.values(&stream), adam.values(&stream)].concat(),
        &[0.5, 0.8],
    );
    Ok(())
}

#[test]
fn gradients_cannot_be_unscaled_twice() -> Outcome {
    let stream = stream();
    let mut scaler = LossScaler::new(&stream, LossScale::fixed(8.0))?;
    let model = Model::ones(&stream, Sgd::new(0.1), &[1], |builder| builder.shared_scaler(&scaler));
    let mut grads = [Guarded::f32(&stream, &[8.0])];
    let mut plan = plan_for(&stream, &grads);
    assert_refused!(scaler.unscale(&stream, &mut plan, &mut grads), UnscaledTwice, "`unscale`");
    assert_eq!(grads[0].scalar(&stream), 8.0);

    drop(model);
    scaler.unscale(&stream, &mut plan, &mut grads)?;
    assert_eq!(grads[0].scalar(&stream), 1.0);
    Ok(())
}

#[test]
fn each_update_or_load_allows_one_unscaling() -> Outcome {
    let (stream, folder) = (stream(), tempfile::tempdir().unwrap());
    let mut scaler = LossScaler::new(&stream, LossScale::fixed(2.0))?;
    let mut grads = [Guarded::f32(&stream, &[8.0])];
    let (mut plan, path) = (plan_for(&stream, &grads), folder.path().join("scaler"));
    scaler.save(&stream, &path)?;
    assert_refused!(scaler.unscale(&stream, &mut plan, &mut grads[..0]), CountMismatch, "has 0");
    scaler.unscale(&stream, &mut plan, &mut grads)?;
    assert_refused!(scaler.unscale(&stream, &mut plan, &mut grads), UnscaledTwice, "`update`");
    assert_eq!(grads[0].scalar(&stream), 4.0);

    scaler.update(&stream)?;
    scaler.unscale(&stream, &mut plan, &mut grads)?;
    scaler.load(&stream, &path)?;
    scaler.unscale(&stream, &mut plan, &mut grads)?;
    assert_eq!(grads[0].scalar(&stream), 1.0);
    Ok(())
}

#[test]
fn neither_a_failed_capture_nor_a_replayed_update_blocks_unscaling() -> Outcome {
    let stream = stream();
    let mut scaler = LossScaler::new(&stream, LossScale::fixed(2.0))?;
    let mut grads = [Guarded::f32(&stream, &[8.0])];
    let mut plan = plan_for(&stream, &grads);
    let twice = Graph::capture(stream.device(), |stream| {
        (0..2).try_for_each(|_| scaler.unscale(stream, &mut plan, &mut grads))
    });
    assert_refused!(twice, UnscaledTwice, "`update`");
    scaler.unscale(&stream, &mut plan, &mut grads)?;

    let update = Graph::capture(stream.device(), |stream| scaler.update(stream))?;
    for _ in 0..2 {
        update.launch(&stream)?;
        scaler.unscale(&stream, &mut plan, &mut grads)?;
    }
    assert_eq!(grads[0].scalar(&stream), 1.0);
    Ok(())
}
