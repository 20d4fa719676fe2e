//! Bad tensors and names are refused, and the optimizer carries on as if it had not seen them.

use fusedstep::{
    Adam, DType, Device, LossScale, LossScaler, Optimizer, State, Stream, TensorRef, Update, View,
};

use crate::support::*;

/// The outcome of `misuse`, once it is known to have left no trace.
#[track_caller]
fn harmless(
    misuse: impl FnOnce(&Stream, &mut Optimizer<Adam>, &mut [Guarded; 2]) -> Outcome,
) -> Outcome {
    let stream = stream();
    let [mut model, mut twin] = [(); 2].map(|()| {
        let params = tensors(&stream, DType::F16, &[&[1.0; 4], &[2.0; 4]]);
        Model::new(&stream, &[Adam::new(0.1)], params, |builder| builder)
    });
    let outcome =
        misuse(&stream, &mut model.optimizer, (&mut model.params[..]).try_into().unwrap());
    model.assert_same(&stream, &mut twin);
    assert_eq!(model.step_with(&stream, 1.0), twin.step_with(&stream, 1.0));
    model.assert_same(&stream, &mut twin);
    outcome
}

/// A step whose first gradient is good.
fn step_with_second_grad<'a>(second: impl Into<TensorRef<'a>>) -> Outcome {
    harmless(|stream, optimizer, [p0, p1]| {
        let good = Guarded::f32(stream, &[1.0; 4]);
        optimizer.step(stream, [Update::new(p0, &good), Update::new(p1, second.into())])
    })
}

#[test]
fn a_bad_gradient() -> Outcome {
    let (stream, elsewhere, name) = (stream(), Stream::new(&Device::emulator())?, "`grad` of `p1`");
    assert_refused!(step_with_second_grad(&Guarded::f32(&stream, &[1.0; 5])), LengthMismatch, name);
    assert_refused!(
        step_with_second_grad(&Guarded::new(&stream, DType::F64, &[1.0; 4])),
        WrongType,
        name
    );
    assert_refused!(step_with_second_grad(&Guarded::f32(&elsewhere, &[1.0; 4])), WrongDevice, name);
    let square = Guarded::f32(&stream, &[1.0; 4]);
    let transposed = TensorRef::from(&square).with_layout(&[2, 2], &[1, 2]);
    assert_refused!(step_with_second_grad(transposed), NotContiguous, name);
    Ok(())
}

#[test]
fn a_gradient_that_is_also_a_parameter() {
    let outcome = harmless(|stream, optimizer, [p0, p1]| {
        // SAFETY: this is `p0`, which outlives the call.
        let alias = unsafe {
            View::<fusedstep::f16>::from_raw(
                stream.device(),
                p0.view::<fusedstep::f16>().address(),
                4,
            )
        }?;
        optimizer.step(stream, [Update::without_grad(p0), Update::new(p1, alias)])
    });
    assert_refused!(outcome, Overlap, "`param` of `p0`", "`grad` of `p1`");
}

#[test]
fn parameters_that_are_not_the_registered_ones() {
    let step = |arrange: fn(&mut Vec<&mut Guarded>), replacement: Option<DType>| {
        harmless(|stream, optimizer, [p0, p1]| {
            let grad = Guarded::f32(stream, &[1.0; 4]);
            let mut other = replacement.map(|dtype| Guarded::new(stream, dtype, &[2.0; 4]));
            let mut params = vec![p0, other.as_mut().unwrap_or(p1)];
            arrange(&mut params);
            optimizer.step(stream, params.into_iter().map(|param| Update::new(param, &grad)))
        })
    };
    assert_refused!(step(|params| params.reverse(), None), ParameterMoved, "`p0`");
    assert_refused!(step(|params| params.truncate(1), None), CountMismatch, "has 1", "all 2");
    assert_refused!(step(|_| (), Some(DType::F16)), ParameterMoved, "`p1`", "rebind_params");
    assert_refused!(step(|_| (), Some(DType::Bf16)), WrongType, "`p1` is bf16");
}

#[test]
fn a_bad_reload() {
    let reload = |dtype, len, count| {
        harmless(|stream, optimizer, _| {
            let (good, second) =
                (Guarded::new(stream, DType::F16, &[9.0; 4]), Guarded::output(stream, dtype, len));
            optimizer.reload_params(stream, [&good, &second, &second].into_iter().take(count))
        })
    };
    assert_refused!(reload(DType::F16, 3, 2), LengthMismatch, "`p1`");
    assert_refused!(reload(DType::F32, 4, 2), WrongType, "`p1` is f32");
    assert_refused!(reload(DType::F16, 4, 3), CountMismatch, "has 3");
    let tied = harmless(|stream, optimizer, [_, p1]| optimizer.reload_params(stream, [&*p1; 2]));
    assert_refused!(tied, Overlap, "`p0`", "`p1`");
}

#[test]
fn a_stream_of_another_device() -> Outcome {
    let elsewhere = Stream::new(&Device::emulator())?;
    let outcomes = [
        harmless(|_, optimizer, params| {
            optimizer.step(&elsewhere, params.iter_mut().map(Update::without_grad))
        }),
        harmless(|_, optimizer, params| optimizer.reload_params(&elsewhere, &*params)),
        harmless(|_, optimizer, _| optimizer.set_lr(&elsewhere, 0.5)),
        harmless(|_, optimizer, _| optimizer.wait_report(&elsewhere).map(drop)),
    ];
    for outcome in outcomes {
        assert_refused!(outcome, WrongDevice, "the optimizer");
    }
    let scaler = LossScaler::new(&elsewhere, LossScale::dynamic())?;
    let built = Optimizer::<Adam>::builder(&stream()).shared_scaler(&scaler).build();
    assert_refused!(built, WrongDevice, "the loss scaler");
    Ok(())
}

#[test]
fn an_unknown_name() {
    let outcome = harmless(|stream, optimizer, _| {
        assert_refused!(
            optimizer.state::<f32>("p2", State::FirstMoment),
            UnknownName,
            "parameter named `p2`"
        );
        assert_refused!(optimizer.set_group_lr(stream, "head", 0.5), UnknownName, "`head`");
        assert_refused!(optimizer.settings("head"), UnknownName, "group named `head`");
        optimizer.set_settings(stream, "head", Adam::new(0.5))
    });
    assert_refused!(outcome, UnknownName, "group named `head`");
}

#[test]
fn a_state_that_is_not_kept_or_not_of_that_type() {
    let adam = Model::ones(&stream(), Adam::new(0.1), &[1], |builder| builder).optimizer;
    assert_refused!(adam.state::<f32>("p0", State::Momentum), NoSuchState, "`p0`", "Momentum");
    assert_refused!(
        adam.state::<f64>("p0", State::FirstMoment),
        WrongType,
        "`p0` is f64",
        "pass f32"
    );
}

#[test]
fn tied_repeated_or_unsupported_parameters_at_build() -> Outcome {
    let (stream, elsewhere) = (stream(), Stream::new(&Device::emulator())?);
    let memory = Guarded::f32(&stream, &[1.0; 8]);
    let part =
        |range: std::ops::Range<usize>| TensorRef::from(memory.view::<f32>().slice(range).unwrap());
    let build = |group: &str, name: &str, second: TensorRef<'_>| {
        let builder =
            Optimizer::builder(&stream).group("body", Adam::new(0.1), [("embed", part(0..4))]);
        builder.group(group, Adam::new(0.1), [(name, second)]).build()
    };
    assert_refused!(build("head", "out", part(0..4)), Overlap, "`embed`", "`out`");
    assert_refused!(build("head", "out", part(3..8)), Overlap, "`embed`", "`out`");
    assert_refused!(build("head", "embed", part(4..8)), DuplicateName, "parameters named `embed`");
    assert_refused!(build("body", "out", part(4..8)), DuplicateName, "groups named `body`");
    let (wide, foreign) =
        (Guarded::new(&stream, DType::F64, &[1.0]), Guarded::f32(&elsewhere, &[1.0]));
    assert_refused!(build("head", "out", (&wide).into()), WrongType, "`out` is f64");
    assert_refused!(build("head", "out", (&foreign).into()), WrongDevice, "`out`");
    assert_refused!(
        build("head", "out", part(4..8).with_layout(&[2, 2], &[1, 2])),
        NotContiguous,
        "`out`"
    );
    build("head", "out", part(4..8)).map(drop)
}
