//! Master weights keep their bits when the parameters are taken again.

use fusedstep::StateFormat::{self, EightBit, Full, Remainder};
use fusedstep::{DType, Sgd, Stream};

use crate::support::*;

fn ones(stream: &Stream, dtype: DType, format: StateFormat, len: usize) -> Model<Sgd> {
    let params = tensors(stream, dtype, &[&vec![1.0; len]]);
    Model::new(stream, &[Sgd::new(1.0)], params, |builder| builder.state_format(format))
}

fn master(stream: &Stream, model: &Model<Sgd>) -> Vec<f32> {
    model.optimizer.read_master(stream, "p0", &model.params[0]).unwrap()
}

#[test]
fn swapping_the_parameters_out_and_back_loses_no_small_steps() -> Outcome {
    let stream = stream();
    for (dtype, format) in
        [(DType::Bf16, Full), (DType::F16, Full), (DType::Bf16, Remainder), (DType::Bf16, EightBit)]
    {
        let mut model = ones(&stream, dtype, format, 1);
        for _ in 0..10 {
            model.step_with(&stream, 2e-4);
            let values = model.values(&stream);
            model.params[0].write(&stream, &[5.0]);
            model.params[0].write(&stream, &values);
            match format {
                Full => model.optimizer.reload_params(&stream, &model.params)?,
                _ => model.optimizer.refresh_params(&stream, &model.params)?,
            }
        }
        let found = master(&stream, &model)[0];
        assert!((found - 0.998).abs() < 1e-4, "{dtype} in {format:?}: {found}");
    }
    Ok(())
}

#[test]
fn only_the_elements_that_changed_start_again() -> Outcome {
    let stream = stream();
    let mut model = ones(&stream, DType::Bf16, Full, 5);
    // The second is exactly half way between two `bf16`s, and is given the odd one.
    let (small, tie) = (2_f64.powi(-12), 2_f64.powi(-8));
    model.step(&stream, &[Some(Guarded::f32(&stream, &[small, -tie, small, small, small]))])?;
    let edited = [1.0, 1.0 + 2.0 * tie, 1.0 - tie, 0.0, f64::NEG_INFINITY];
    model.params[0].write(&stream, &edited);
    model.optimizer.reload_params(&stream, &model.params)?;
    let expected = [1.0 - small, 1.0 + tie, 1.0 - tie, 0.0, f64::NEG_INFINITY];
    assert_eq!(master(&stream, &model), expected.map(|weight| weight as f32));
    Ok(())
}

#[test]
fn reloading_after_a_load_keeps_what_was_restored() -> Outcome {
    let stream = stream();
    for format in [Full, Remainder, EightBit] {
        let [mut saved, mut resumed] = [(); 2].map(|()| ones(&stream, DType::Bf16, format, 3));
        saved.step_with(&stream, 0.3);
        let file = tempfile::NamedTempFile::new().unwrap();
        saved.optimizer.save(&stream, file.path())?;

        resumed.optimizer.load(&stream, file.path())?;
        resumed.params[0].write(&stream, &saved.values(&stream));
        resumed.optimizer.reload_params(&stream, &resumed.params)?;
        assert_eq!(master(&stream, &resumed), master(&stream, &saved), "{format:?}");
    }
    Ok(())
}

#[test]
fn reloading_warns_when_it_drops_the_remainders_of_a_compact_format() {
    let stream = stream();
    let mut model = ones(&stream, DType::Bf16, Remainder, 1);
    assert_warns_once(&["`refresh_params`"], || {
        for _ in 0..2 {
            model.step_with(&stream, 2e-4);
            model.optimizer.reload_params(&stream, &model.params).unwrap();
        }
    });
    assert_eq!(master(&stream, &model), [1.0]);
}
