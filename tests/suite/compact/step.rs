//! Every format makes the step that full state does.

use fusedstep::StateFormat::{self, Bf16Moments, EightBit, Full, Remainder};
use fusedstep::{
    Adagrad, Adam, Algorithm, Buffer, DType, Graph, Lamb, NovoGrad, Optimizer, Sgd, State, Stream,
    bf16,
};

use super::run::*;
use crate::support::*;

#[test]
fn a_remainder_gives_the_bits_of_full_master_weights() {
    fn check<A: Algorithm>(settings: A) {
        let [mut full, mut compact] = [Full, Remainder].map(|format| Run::new(settings, format));
        full.train(0..6);
        compact.train(0..6);
        compact.decoded().assert_rounded_from(&full.decoded(), Remainder, 0.0);
        assert_eq!(compact.model.report(&compact.stream), full.model.report(&full.stream));
        let params = compact.model.values(&compact.stream);
        assert_close_at(0.0, "p", DType::Bf16, &params, &full.decoded().master);
    }
    check(adam());
    check(adam().amsgrad(true).maximize(true));
    check(sgd());
    check(lion());
    check(Sgd::new(0.5));
}

#[test]
fn a_lossy_step_is_a_full_step_from_the_decoded_state_and_then_one_rounding() {
    fn check<A: Algorithm>(settings: A, format: StateFormat) {
        let [mut lossy, mut full] = [format, Full].map(|format| Run::new(settings, format));
        for step in [0, 1, 3] {
            full.resume(&mut lossy, Run::convert).unwrap();
            lossy.train(step..step + 1);
            full.train(step..step + 1);
            lossy.decoded().assert_rounded_from(&full.decoded(), format, 1.0);
        }
    }
    for format in LOSSY {
        check(adam(), format);
        check(sgd(), format);
        check(lion(), format);
        check(Sgd::new(0.5), format);
    }
}

#[test]
fn alignment_and_the_gradients_type_change_no_bit() {
    for format in COMPACT {
        let mut usual = Run::new(adam(), format);
        usual.train(0..2);
        for (offset, dtype, grad_offset) in [
            (0, DType::F32, 0),
            (0, DType::F16, 0),
            (1, DType::Bf16, 0),
            (4, DType::F32, 2),
            (0, DType::Bf16, 7),
        ] {
            let mut run =
                Run::placed(adam(), format, offset, Placement { dtype, offset: grad_offset });
            run.train(0..2);
            run.assert_same(&mut usual);
        }
    }
}

#[test]
fn a_second_moment_near_the_largest_f32_saturates() {
    // Without momentum in `v`, one step takes it to g², which lies above the last finite code.
    let settings = Adam::new(0.01).betas((0.9, 0.0));
    for (format, large) in [(EightBit, 1.84e19), (Bf16Moments, 1.8446e19)] {
        let mut run = Run::ones(settings, format, 0, &[2]);
        for _ in 0..8 {
            run.step_on(&[large, 1.0]);
            let v = &run.decoded().moments[1];
            assert!(v[0] > 3.1e38 && v.iter().all(|v| v.is_finite()), "{format:?}: {v:?}");
        }
    }
}

#[test]
fn a_second_moment_that_creeps_towards_infinity_does_not_freeze_its_block_long() {
    let mut run = Run::ones(Adam::new(0.01).betas((0.9, 0.95)), EightBit, 0, &[2]);
    (0..200).for_each(|_| run.step_on(&[1.8e19, 1.0]));
    let before = run.decoded();
    run.step_on(&[1.8e19, 1.0]);
    assert!(before.moments[1].iter().all(|v| v.is_finite()), "{before:?}");
    assert!(run.decoded().master[0] < before.master[0] - 0.005);
}

#[test]
fn a_skipped_step_changes_nothing() {
    for format in COMPACT {
        let mut run = Run::new(adam(), format);
        run.train(0..2);
        let before = run.decoded();
        run.train(2..3);
        assert!(run.model.report(&run.stream).skipped && run.decoded() == before);
    }
}

#[test]
fn replays_round_as_eager_steps_do() -> Outcome {
    for format in COMPACT {
        let [mut run, mut eager] = [(); 2].map(|()| Run::new(adam(), format));
        let grads = run.grads(0);
        let graph = Graph::capture(&device(), |stream| run.model.step(stream, &grads))?;
        for _ in 0..3 {
            graph.launch(&run.stream)?;
            eager.model.step(&eager.stream, &grads)?;
        }
        run.assert_same(&mut eager);
    }
    Ok(())
}

#[test]
fn reloading_clears_the_remainders() -> Outcome {
    for format in COMPACT {
        let mut run = Run::new(adam(), format);
        run.train(0..1);
        assert_ne!(run.decoded().master, run.model.values(&run.stream));
        run.model.optimizer.reload_params(&run.stream, &run.model.params)?;
        assert_eq!(run.decoded().master, run.model.values(&run.stream));
    }
    Ok(())
}

#[test]
fn a_parameter_that_is_pruned_or_masked_without_reloading_does_not_become_nan() {
    for format in COMPACT {
        let mut run = Run::ones(Sgd::new(1e-3), format, 0, &[3]);
        run.step_on(&[1.0, 1.0, -1.0]);
        let edited = [0.0, -0.0, f64::NEG_INFINITY];
        run.model.params[0].write(&run.stream, &edited);
        run.step_on(&[0.0; 3]);
        assert_eq!(run.model.values(&run.stream), edited);
    }
}

#[test]
fn a_nan_parameter_stays_nan_and_spares_its_block() {
    for format in COMPACT {
        let mut run = Run::ones(Adam::adamw(0.25), format, 0, &[2]);
        run.model.params[0].write(&run.stream, &[f64::NAN, 1.0]);
        run.step_on(&[1.0; 2]);
        assert_close("p", DType::Bf16, &run.model.values(&run.stream), &[f64::NAN, 0.7475]);
    }
}

#[test]
fn each_format_allocates_what_it_says() -> Outcome {
    const LEN: usize = 1 << 20;
    for (format, expected) in FORMATS.into_iter().zip([16.0, 14.0, 10.0, 7.125]) {
        let stream = Stream::new(&private_device())?;
        let [param, _grad] = [(); 2].map(|()| Buffer::<bf16>::zeroed(&stream, LEN).unwrap());
        let builder = Optimizer::builder(&stream).group("all", adam(), [("p", &param)]);
        let _optimizer = builder.state_format(format).build()?;
        let each = stream.device().allocated_bytes() as f64 / LEN as f64;
        assert!((expected..expected + 0.01).contains(&each), "{format:?} takes {each} bytes");
    }
    Ok(())
}

#[test]
fn unsupported_combinations_are_refused_when_built() {
    fn build<A: Algorithm>(settings: A, dtype: DType, format: StateFormat) -> Outcome {
        let stream = stream();
        let params = [DType::Bf16, dtype].map(|dtype| Guarded::new(&stream, dtype, &[1.0]));
        let builder =
            Optimizer::builder(&stream).group("all", settings, ["a", "b"].into_iter().zip(&params));
        builder.state_format(format).build().map(drop)
    }
    for format in COMPACT {
        assert_refused!(build(Lamb::new(0.1), DType::Bf16, format), InvalidSetting, "LAMB");
        assert_refused!(build(Adagrad::new(0.1), DType::Bf16, format), InvalidSetting, "Adagrad");
        assert_refused!(build(NovoGrad::new(0.1), DType::Bf16, format), InvalidSetting, "NovoGrad");
        assert_refused!(build(adam(), DType::F16, format), InvalidSetting, "`b`", "f16");
        assert_refused!(build(sgd(), DType::F32, format), InvalidSetting, "`b`", "f32");
    }
    for format in LOSSY {
        assert_refused!(
            build(adam().amsgrad(true), DType::Bf16, format),
            InvalidSetting,
            "AMSGrad"
        );
    }
}

#[test]
fn state_is_viewed_only_as_the_type_that_it_has() -> Outcome {
    let [half, byte] = [Bf16Moments, EightBit].map(|format| Run::ones(adam(), format, 0, &[3, 3]));
    let [half_state, byte_state] = [&half, &byte].map(|run| &run.model.optimizer);
    assert_eq!(half_state.state::<bf16>("p0", State::FirstMoment)?.len(), 3);
    assert_refused!(half_state.state::<f32>("p0", State::FirstMoment), WrongType, "bf16");
    assert_refused!(byte_state.state::<f32>("p0", State::FirstMoment), WrongType, "read_state");
    assert_refused!(
        byte_state.read_state(&byte.stream, "p0", State::MasterWeights),
        NoSuchState,
        "`p0`"
    );
    assert_refused!(
        byte_state.read_master(&byte.stream, "p0", &byte.model.params[1]),
        ParameterMoved,
        "`p0`"
    );
    Ok(())
}
