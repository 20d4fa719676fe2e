//! State that is loaded beside other weights than it was saved with.

use std::iter::zip;

use fusedstep::DType::{self, Bf16, F16};
use fusedstep::StateFormat::{self, Bf16Moments, EightBit, Full, Remainder};
use fusedstep::{Graph, LoadOptions, TensorRef, Update, View, bf16};

use super::run::*;
use crate::checkpoint::file::{File, forge};
use crate::support::*;

const COMPACT: [StateFormat; 3] = [Remainder, Bf16Moments, EightBit];

fn start(dtype: DType, format: StateFormat) -> Run {
    Run::single(adam(), (dtype, &[70]), |builder| builder.state_format(format))
}

/// Checks that steps are refused until `saved`'s model is restored, and that the run then goes on.
#[track_caller]
fn assert_needs_model(mut run: Run, mut saved: Run) {
    let mut nearly = saved.model();
    nearly[0].1[69] *= 1.0 + 1.0 / 64.0;
    for model in [run.model(), nearly] {
        run.restore(&model);
        let before = run.model();
        assert_refused!(run.step(&[1.0]), StateForOtherWeights, "`w`", "refresh_params");
        assert!(run.model() == before && run.save() == saved.save());
    }
    run.restore(&saved.model());
    assert!(run.after(2).save() == saved.after(2).save());
}

#[test]
fn compact_state_refuses_the_parameters_of_another_step() -> Outcome {
    for format in COMPACT {
        let (mut saved, mut run) = (start(Bf16, format).after(3), start(Bf16, format).after(2));
        run.load(&saved.save())?;
        assert_needs_model(run, saved);
    }
    Ok(())
}

#[test]
fn master_weights_refuse_them_after_load_with_and_warn_after_load() -> Outcome {
    for dtype in [F16, Bf16] {
        let [mut saved, mut strict, mut plain] = [3, 2, 2].map(|n| start(dtype, Full).after(n));
        strict.load_with(&saved.save(), LoadOptions::new())?;
        plain.load(&saved.save())?;
        assert_needs_model(strict, saved);
        assert_warns_once(&["`w`", "load_with"], || {
            assert_eq!(plain.after(2).model(), start(dtype, Full).after(5).model());
        });
    }
    Ok(())
}

#[test]
fn a_replay_is_checked_whether_it_was_captured_before_or_after_the_load() -> Outcome {
    for loads_first in [true, false] {
        let (mut saved, mut run) = (start(Bf16, Remainder).after(3), start(Bf16, Remainder));
        let grads = run.grads(&[0.5, -0.25, 1.0]);
        loads_first.then(|| run.load(&saved.save())).transpose()?;
        let graph = Graph::capture(&device(), |stream| {
            run.optimizer.step(stream, zip(&mut run.params, &grads).map(|(p, g)| Update::new(p, g)))
        })?;
        (!loads_first).then(|| run.load(&saved.save())).transpose()?;
        assert_refused!(graph.launch(&run.stream), StateForOtherWeights, "`w`");
        run.restore(&saved.model());
        (0..2).try_for_each(|_| graph.launch(&run.stream))?;
        assert!(run.after(1).save() == saved.after(3).save());
    }
    Ok(())
}

#[test]
fn refreshing_accepts_weights_that_were_changed_on_purpose() -> Outcome {
    for format in [Full, Remainder] {
        let (mut saved, mut run) = (start(Bf16, format).after(3), start(Bf16, format));
        run.resume(&mut saved, LoadOptions::new())?;
        run.set("w", 2.0);
        assert_warns_once(&["`w`"], || {
            run.optimizer.refresh_params(&run.stream, &run.params).unwrap()
        });
        assert_eq!(run.master("w"), [2.0; 70]);
        assert_eq!(run.after(1).counts(), [4]);
    }
    Ok(())
}

#[test]
fn weights_that_were_changed_before_saving_resume() -> Outcome {
    let (mut saved, mut run) = (start(Bf16, EightBit).after(3), start(Bf16, EightBit));
    saved.set("w", 0.5);
    run.resume(&mut saved, LoadOptions::new())?;
    assert!(run.after(1).save() == saved.after(1).save());
    Ok(())
}

#[test]
fn parameters_that_save_cannot_read_need_save_with_params() -> Outcome {
    let (mut run, file) =
        (start(Bf16, Remainder).after(1), tempfile::NamedTempFile::new().unwrap());
    let expected = run.save();
    let address = run.params[0].view::<bf16>().address();
    // SAFETY: the parameter outlives the view, and nothing writes it meanwhile.
    let raw = TensorRef::from(unsafe { View::<bf16>::from_raw(run.stream.device(), address, 70) }?);
    run.optimizer.rebind_params(&run.stream, [raw])?;
    run.optimizer.save_with_params(&run.stream, &file, [raw])?;
    assert!(std::fs::read(&file).unwrap() == expected);

    run.params.clear();
    assert_warns_once(&["`w`", "save_with_params"], || {
        assert!(!File::parse(&run.save()).metadata.contains_key("notes"));
    });
    Ok(())
}

#[test]
fn the_notes_are_as_documented_and_have_their_own_checksum() {
    let mut run = start(Bf16, Remainder).after(1);
    run.step(&[f64::NAN]).unwrap();
    let bits: Vec<_> = run.values("w").into_iter().map(bf16::from_f64).collect();
    let crc = crc32fast::hash(bytemuck::cast_slice(&bits));
    let notes = format!(r#"{{"skipped_in_a_row":1,"param_checksums":{{"w":{crc}}}}}"#);
    let (saved, notes_checksum) =
        (run.save(), format!("{:08x}", crc32fast::hash(notes.as_bytes())));
    let metadata = File::parse(&saved).metadata;
    let found = ["version", "notes", "notes_checksum"].map(|key| metadata[key].as_str());
    assert_eq!(found, ["1", &notes, &notes_checksum]);

    let altered = forge(&saved, |file| drop(file.metadata.insert("notes".into(), "{}".into())));
    refusal(run.load(&altered), &["damaged", "notes"]);
}
