//! Resuming is exact in every format, and any format loads into any other.

use fusedstep::StateFormat::{Bf16Moments, EightBit, Full, Remainder};
use fusedstep::{Adam, Algorithm, DType, Sgd, StateFormat};
use safetensors::Dtype;
use serde_json::json;

use super::run::*;
use crate::checkpoint::file::{File, Tensor, forge, on_disk};
use crate::support::*;

#[test]
fn a_resumed_run_has_the_bits_of_an_unbroken_one() {
    fn check<A: Algorithm>(settings: A, format: StateFormat) {
        let [mut unbroken, mut resumed] = [(); 2].map(|()| Run::new(settings, format));
        unbroken.train(0..8);
        // A load replaces state that is already there.
        resumed.train(20..21);
        resumed.resume(&mut unbroken, Run::load).unwrap();
        unbroken.train(8..16);
        resumed.train(8..16);
        resumed.assert_same(&mut unbroken);
    }
    COMPACT.into_iter().for_each(|format| check(adam(), format));
    check(sgd(), EightBit);
}

#[test]
fn the_files_seed_replaces_the_builders() -> Outcome {
    let [mut saved, mut resumed] = [1, 2].map(|seed| Run::ones(adam(), EightBit, seed, &[100]));
    resumed.resume(&mut saved, Run::load)?;
    for run in [&mut saved, &mut resumed] {
        run.step_on(&[0.3; 100]);
    }
    resumed.assert_same(&mut saved);
    Ok(())
}

#[test]
fn every_format_converts_to_every_other_by_rounding_to_nearest() {
    fn check<A: Algorithm>(settings: A, from: StateFormat) {
        let mut saved = Run::new(settings, from);
        saved.train(0..4);
        for to in FORMATS {
            let mut run = Run::new(settings, to);
            run.resume(&mut saved, Run::convert).unwrap();
            run.decoded().assert_rounded_from(&saved.decoded(), to, 0.5);
            let [ours, theirs] =
                [&run, &saved].map(|run| run.model.optimizer.step_counts(&run.stream).unwrap());
            assert_eq!((ours, run.model.report(&run.stream).step), (theirs, 3));
        }
    }
    for from in FORMATS {
        check(adam(), from);
        check(sgd(), from);
    }
    check(Sgd::new(0.5), Full);
}

#[test]
fn a_tensor_of_several_pieces_converts_whole() -> Outcome {
    const LEN: usize = (1 << 18) + 45;
    let [mut full, mut bytes, mut back] =
        [Full, EightBit, Full].map(|format| Run::ones(adam(), format, 0, &[LEN]));
    full.step_on(&(0..LEN).map(|index| (index % 1000) as f64 + 1.0).collect::<Vec<_>>());
    bytes.resume(&mut full, Run::convert)?;
    back.resume(&mut bytes, Run::convert)?;
    back.decoded().assert_rounded_from(&full.decoded(), EightBit, 0.5);
    Ok(())
}

#[test]
fn every_remainder_survives_a_step_that_does_not_move() -> Outcome {
    // Even and odd, negative, subnormal, and rounding to infinity.
    let bits = [0x3f80, 0x3f81, 0xbf80, 0, 0x7f7f]
        .into_iter()
        .flat_map(|high| (0..1 << 16).map(move |low| high << 16 | low));
    let masters: Vec<_> = bits.map(f32::from_bits).collect();
    let [mut full, mut run] = [Full, Remainder]
        .map(|format| Run::ones(Sgd::new(0.0).momentum(0.5), format, 0, &[masters.len()]));
    let saved =
        forge(&full.save(), |file| *file.tensor("state.p0.master") = Tensor::values(&masters));
    on_disk(&saved, |path| run.convert(path))?;
    run.placement = DType::Bf16.into();
    run.step_on(&vec![1.0; masters.len()]);
    let exact: Vec<_> = masters.into_iter().map(f64::from).collect();
    assert_same_bits("the master weights", &run.decoded().master, &exact);
    Ok(())
}

#[test]
fn eight_bit_files_mean_what_the_docs_say() -> Outcome {
    let mut run = Run::ones(adam(), EightBit, 5, &[3]);
    let file = File::parse(&run.save());
    assert_eq!(
        [&file.record["state_format"], &file.record["rounding_seed"]],
        [&json!("eight_bit"), &json!(5)]
    );
    let written = forge(&run.save(), |file| {
        let tensor =
            |dtype, len, bytes: &[u8]| Tensor { dtype, shape: vec![len], bytes: bytes.into() };
        *file.tensor("state.p0.remainder") = tensor(Dtype::I8, 3, &[0, 1, 0xff]);
        *file.tensor("state.p0.exp_avg") = tensor(Dtype::U8, 3, &[0, 9, 0x80 + 16]);
        *file.tensor("state.p0.exp_avg_sq") = tensor(Dtype::U8, 3, &[0, 4, 0xff]);
        // Floors of 1 and 0.5.
        *file.tensor("state.p0.floors") = tensor(Dtype::BF16, 2, &[0x80, 0x3f, 0, 0x3f]);
    });
    on_disk(&written, |path| run.load(path))?;
    let master = vec![1.0, 1.0 + 2_f64.powi(-15), 1.0 - 2_f64.powi(-16)];
    let moments = vec![vec![0.0, 1.25, -3.0], vec![0.5, 0.75, 1.875 * 2_f64.powi(30)]];
    assert_eq!(run.decoded(), Decoded { master, moments });
    Ok(())
}

/// These files must load for ever. Never regenerate them. Each is from one step on these gradients.
#[test]
fn files_of_version_1_load() -> Outcome {
    let mut full = Run::ones(adam(), Full, 0, &[40]);
    full.step_on(&(1..=40).map(f64::from).collect::<Vec<_>>());
    let files: [&[u8]; 3] = [
        include_bytes!("../../data/adam-remainder-v1.safetensors"),
        include_bytes!("../../data/adam-bf16-moments-v1.safetensors"),
        include_bytes!("../../data/adam-8bit-v1.safetensors"),
    ];
    for (format, bytes) in COMPACT.into_iter().zip(files) {
        let mut run = Run::ones(adam(), format, 0, &[40]);
        run.model.params[0].write(&run.stream, &full.model.values(&full.stream));
        on_disk(bytes, |path| run.load(path))?;
        run.decoded().assert_rounded_from(&full.decoded(), format, 1.0);
        assert!(run.save() == bytes, "a change in what is written needs a new version");
    }
    Ok(())
}

#[test]
fn a_load_that_cannot_convert_is_refused_and_changes_nothing() {
    let [mut saved, mut run] =
        [Bf16Moments, Full].map(|format| Run::ones(adam(), format, 0, &[2, 2]));
    saved.model.step_with(&saved.stream, 1.0);
    let before = run.save();
    on_disk(&saved.save(), |path| {
        assert_refused!(run.load(path), Checkpoint, "load_converting", "Bf16Moments", "Full");
        run.model.params.reverse();
        assert_refused!(run.convert(path), ParameterMoved, "`p0`");
        run.model.params.clear();
        assert_refused!(run.convert(path), CountMismatch, "0 tensors");

        let Model { mut params, mut optimizer } =
            Model::<Adam>::ones(&run.stream, adam(), &[2, 2], |builder| builder);
        assert_refused!(
            optimizer.load_converting(&run.stream, path, &mut params),
            Checkpoint,
            "suit `p0`"
        );
    });
    assert!(run.save() == before);
}
