//! A file that is not this optimizer's checkpoint is refused by name, and changes nothing.

use fusedstep::CheckpointProblem::{Damaged, Foreign, Io, Mismatch, Newer};
use fusedstep::{Adam, CheckpointProblem, DType, Error, Graph, LossScale, LossScaler, Sgd};
use safetensors::Dtype;
use serde_json::{Value, json};

use super::file::{self, Tensor, forge, on_disk};
use super::run::{Scaling, Setup, adam};
use super::version_1;
use crate::support::{Outcome, Values, device, for_all, refusal, stream};

/// Differs in every state, count and setting from the run that is asked to load it.
fn good() -> Vec<u8> {
    let mut run = Setup { max_norm: Some(9.0), ..adam() }.after(8);
    for group in ["weights", "biases"] {
        run.optimizer.set_group_lr(&run.stream, group, 0.5).unwrap();
    }
    run.save()
}

#[track_caller]
fn refused(bytes: &[u8], words: &[&str]) -> CheckpointProblem {
    let mut run = adam().after(1);
    let before = (run.snapshot(), run.save());
    let error = refusal(run.load(bytes), &[&[file::NAME], words].concat());
    assert_eq!((run.snapshot(), run.save()), before, "after: {error}");
    problem(error)
}

#[track_caller]
fn problem(error: Error) -> CheckpointProblem {
    let Error::Checkpoint { problem, .. } = error else { panic!("not about a file: {error}") };
    problem
}

#[test]
fn truncated_and_extended_files_are_damaged() {
    let good = good();
    for len in [0, 7, 9, 100, good.len() - 50, good.len() - 1] {
        assert!(matches!(refused(&good[..len], &[&format!("{len} bytes")]), Damaged(_)));
    }
    assert!(matches!(refused(&[&good[..], &[0]].concat(), &["header describes"]), Damaged(_)));
}

#[test]
fn one_wrong_bit_in_the_last_tensor_is_found_before_any_is_restored() {
    let mut bytes = good();
    *bytes.last_mut().unwrap() ^= 1;
    assert!(matches!(refused(&bytes, &["checksum"]), Damaged(_)));
}

#[test]
fn other_kinds_of_file_are_foreign() {
    let model = forge(&good(), |file| drop(file.metadata.insert("format".into(), "pt".into())));
    let zip = b"PK\x03\x04\0\0\x08\x08\0\0archive/data.pkl";
    for bytes in [&model, &zip[..], b"12345678{ text that has a brace }", version_1::SCALER] {
        assert!(matches!(refused(bytes, &["not a fusedstep-optimizer file"]), Foreign(_)));
    }
}

#[test]
fn a_newer_version_is_named_whatever_its_record_holds() {
    let newer = forge(&good(), |file| {
        file.metadata.insert("version".into(), "3".into());
        file.record = json!("something else");
    });
    assert!(matches!(refused(&newer, &["upgrade"]), Newer(3)));
    let none = forge(&good(), |file| drop(file.metadata.remove("version")));
    assert!(matches!(refused(&none, &["version"]), Damaged(_)));
}

#[test]
fn a_missing_file_is_named() {
    let (mut run, folder) = (adam().after(0), tempfile::tempdir().unwrap());
    let error = refusal(run.optimizer.load(&run.stream, folder.path().join("absent")), &["absent"]);
    assert!(matches!(problem(error), Io(error) if error.kind() == std::io::ErrorKind::NotFound));
}

#[test]
fn each_way_of_building_differently_is_a_mismatch() {
    type Change = fn(&mut Setup<Adam>);
    let changes: [(Change, &[&str]); 11] = [
        (|setup| setup.groups[0].2[0].2 = 6, &["state.w.", "6 F32, not 5"]),
        (|setup| setup.groups[0].2[0].1 = DType::F32, &["lacks `state.w.master`"]),
        (|setup| setup.groups[0].2[1].1 = DType::F16, &["extra `state.embed.0.master`"]),
        (|setup| setup.groups[0].2[1].0 = "renamed", &["`embed.0`", "`weights`"]),
        (|setup| setup.groups[0].2.truncate(1), &["`embed.0`"]),
        (|setup| setup.groups[1].2.push(("more", DType::F32, 1)), &["`more`", "`biases`"]),
        (|setup| (setup.groups[0].0, setup.groups[1].0) = ("biases", "weights"), &["`b`"]),
        (|setup| setup.groups.truncate(1), &["lacks the group `biases`"]),
        (|setup| setup.groups.push(("frozen", Adam::new(0.0), vec![])), &["`frozen`"]),
        (|setup| setup.groups[0].1.amsgrad = true, &["`weights`", "MaxSecondMoment"]),
        (|setup| setup.scaling = Scaling::None, &["no loss scale"]),
    ];
    for (change, words) in changes {
        let mut setup = adam();
        change(&mut setup);
        assert!(matches!(refused(&setup.after(4).save(), words), Mismatch(_)), "{words:?}");
    }

    let sgd = Setup::new([Sgd::new(0.1); 2]).after(4).save();
    assert!(matches!(refused(&sgd, &["for SGD, not Adam"]), Mismatch(_)));
    let integers = forge(&good(), |file| file.tensor("state.w.exp_avg").dtype = Dtype::I32);
    assert!(matches!(refused(&integers, &["`state.w.exp_avg`", "I32"]), Mismatch(_)));
    let mut unscaled = Setup { scaling: Scaling::None, ..adam() }.after(0);
    refusal(unscaled.load(&good()), &["it has a loss scale"]);
}

#[test]
fn impossible_contents_are_damaged_even_with_a_right_checksum() {
    let good = good();
    let repeated = file::File::parse(&good).record["groups"].clone();
    let changes: [(&str, Value, &str); 8] = [
        ("/groups/1/settings/lr", json!(-1.0), "`lr` of group `biases`"),
        ("/groups/1/settings/betas", json!([0.9, 1.0]), "`betas`"),
        ("/groups/0/settings/weight_decay", json!({ "l1": 0.1 }), "l1"),
        ("/groups", json!([repeated[0], repeated[1], repeated[1]]), "`biases`"),
        ("/max_grad_norm", json!(0.0), "clip_global_norm"),
        ("/applied_steps", json!(-1), "-1"),
        ("/scaler/scale", json!(1e39), "1e39"),
        ("/scaler/growth_tracker", json!(-1), "growth_tracker"),
    ];
    for (pointer, value, word) in changes {
        let bytes = forge(&good, |file| *file.record.pointer_mut(pointer).unwrap() = value);
        assert!(matches!(refused(&bytes, &[word]), Damaged(_)), "{pointer}");
    }
    let unknown = forge(&good, |file| file.record["ema"] = json!(0.5));
    assert!(matches!(refused(&unknown, &["ema"]), Damaged(_)));
    let negative = forge(&good, |file| *file.tensor("state.b.step") = Tensor::count(-1));
    assert!(matches!(refused(&negative, &["`state.b.step`"]), Damaged(_)));
}

#[test]
fn a_scaler_refuses_bad_files_too() -> Outcome {
    let stream = stream();
    let mut scaler = LossScaler::new(&stream, LossScale::dynamic())?;
    let before = scaler.status(&stream)?;
    let saved = version_1::SCALER;
    for (bytes, word) in [
        (good(), "not a fusedstep-loss-scaler file"),
        (saved[..saved.len() - 1].to_vec(), "damaged"),
        (forge(saved, |file| file.record["backoff_factor"] = json!(2)), "backoff_factor"),
        (forge(saved, |file| drop(file.tensors.insert("x".into(), Tensor::count(1)))), "`x`"),
    ] {
        refusal(on_disk(&bytes, |path| scaler.load(&stream, path)), &[file::NAME, word]);
        assert_eq!(scaler.status(&stream)?, before);
    }
    Ok(())
}

#[test]
fn a_graph_cannot_hold_a_save_or_a_load() {
    let mut run = adam().after(1);
    on_disk(&good(), |path| {
        refusal(Graph::capture(&device(), |stream| run.optimizer.load(stream, path)), &["loading"]);
        refusal(Graph::capture(&device(), |stream| run.optimizer.save(stream, path)), &["saving"]);
    });
}

/// One of the accidents that befall files. Changing a digit keeps the header's JSON valid.
fn mutate(bytes: &mut Vec<u8>, values: &mut Values) {
    let at = values.index(bytes.len());
    let end = bytes.len().min(at + 1 + values.index(16));
    match values.index(7) {
        0 => bytes[at] ^= 1 << values.index(8),
        1 => bytes[at..end].fill(0),
        2 => bytes[at..end].reverse(),
        3 => drop(bytes.drain(at..end)),
        4 => bytes.insert(at, values.index(256) as u8),
        5 => bytes[values.index(8)] = values.index(256) as u8,
        _ => {
            if let Some(digit) = bytes[at..].iter_mut().find(|byte| byte.is_ascii_digit()) {
                *digit = b'0' + values.index(10) as u8;
            }
        }
    }
}

#[test]
fn a_mutated_file_is_refused_or_loads_the_same_state() {
    let good = good();
    for_all(20, 1..3, |mutations, values| {
        let mut run = adam().after(1);
        let (own, before) = (run.save(), run.snapshot());
        for _ in 0..50 {
            let mut bytes = good.clone();
            (0..mutations).for_each(|_| mutate(&mut bytes, values));
            match run.load(&bytes) {
                Ok(()) => {
                    assert_eq!(run.save(), good, "from {}", String::from_utf8_lossy(&bytes));
                    run.load(&own)?;
                }
                refused => drop(problem(refusal(refused, &[file::NAME]))),
            }
            assert_eq!(run.snapshot(), before);
        }
        assert_eq!(run.save(), own);
        Ok(())
    });
}
