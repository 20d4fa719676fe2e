//! What steps report, and how they move the optimizer's own loss scale.

use fusedstep::{Adam, DType, LossScale, Report};

use crate::support::*;

const BAD: f64 = f64::INFINITY;

fn reports(scaling: LossScale, grads: &[f64]) -> Vec<Report> {
    let stream = stream();
    let mut model =
        Model::ones(&stream, Adam::new(0.1), &[1], |builder| builder.loss_scale(scaling));
    grads.iter().map(|&grad| model.step_with(&stream, grad)).collect()
}

fn scales(scaling: LossScale, grads: &[f64]) -> Vec<f32> {
    reports(scaling, grads).iter().map(|report| report.loss_scale).collect()
}

#[test]
fn skips_are_counted_apart_from_steps() {
    let stream = stream();
    let mut model = Model::ones(&stream, Adam::new(0.1), &[1], |builder| {
        builder.loss_scale(LossScale::dynamic())
    });
    let reports = [BAD, BAD, BAD, 8192.0].map(|grad| model.step_with(&stream, grad));
    let counts = reports.map(|report| (report.skipped, report.skipped_steps, report.step));
    assert_eq!(counts, [(true, 1, 0), (true, 2, 0), (true, 3, 0), (false, 3, 1)]);
    assert_eq!(reports[3].grad_norm, 1.0);
    assert_close("p", DType::F32, &model.values(&stream), &[0.9]);
}

#[test]
fn hysteresis_needs_overflows_in_a_row() {
    let scaling = LossScale::dynamic().initial(1024.0).hysteresis(2);
    assert_eq!(scales(scaling, &[BAD, 1.0, BAD, BAD, BAD]), [1024.0, 1024.0, 1024.0, 512.0, 256.0]);
}

#[test]
fn the_scale_does_not_grow_to_infinity() {
    let top = 2_f32.powi(127);
    let scaling = LossScale::dynamic().initial(top.into()).growth_interval(1);
    let report = reports(scaling, &[top.into(); 2])[1];
    assert_eq!((report.loss_scale, report.grad_norm), (top, 1.0));
}

#[test]
fn the_scale_stops_at_its_floor_and_the_report_says_so_long() {
    let dynamic = LossScale::dynamic();
    for (scaling, floor, halvings) in
        [(dynamic, f32::MIN_POSITIVE, 142), (dynamic.floor(3.0), 3.0, 15)]
    {
        let reports = reports(scaling, &[&[BAD; 200][..], &[0.0]].concat());
        for (index, report) in reports.iter().enumerate() {
            assert_eq!(report.loss_scale == floor, index + 1 >= halvings, "step {index}");
            assert_eq!(report.overflow_at_floor, (halvings..200).contains(&index), "step {index}");
        }
        assert_eq!(reports[200].step, 1);
    }
}

#[test]
fn polling_gives_the_latest_report_once() -> Outcome {
    let stream = stream();
    let mut model = Model::ones(&stream, Adam::new(0.1), &[1], |builder| {
        builder.loss_scale(LossScale::fixed(2.0))
    });
    assert_eq!(model.optimizer.poll_report(), None);
    let before = model.report(&stream);
    assert_eq!((before.step, before.skipped_steps, before.loss_scale), (0, 0, 2.0));

    for (grad, expected) in [(6.0, (2, 0, 3.0)), (BAD, (2, 2, f32::INFINITY))] {
        let grads = [Some(Guarded::f32(&stream, &[grad]))];
        model.step(&stream, &grads)?;
        model.step(&stream, &grads)?;
        stream.synchronize()?;
        let polled = model.optimizer.poll_report().unwrap();
        assert_eq!((polled.step, polled.skipped_steps, polled.grad_norm), expected);
        assert_eq!(model.optimizer.poll_report(), None);
        assert_eq!(model.report(&stream), polled);
    }
    Ok(())
}
