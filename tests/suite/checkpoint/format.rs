//! The files are what `docs/checkpoints.md` says, to a reader or a writer that is not ours.

use std::collections::BTreeMap;

use fusedstep::State;
use serde_json::json;

use super::file::{File, Tensor, forge};
use super::run::adam;

#[test]
fn the_safetensors_crate_finds_each_state_under_pytorchs_name() {
    let mut run = adam().after(8);
    let file = File::parse(&run.save());
    let mut expected = BTreeMap::new();
    for (param, steps) in [("w", 6), ("embed.0", 6), ("b", 4), ("empty", 6)] {
        expected.insert(format!("state.{param}.step"), Tensor::count(steps));
        for (state, name) in [
            (State::FirstMoment, "exp_avg"),
            (State::SecondMoment, "exp_avg_sq"),
            (State::MaxSecondMoment, "max_exp_avg_sq"),
            (State::MasterWeights, "master"),
        ] {
            let tensor = run.state(param, state).map(|values| Tensor::values(&values));
            expected.extend(tensor.map(|tensor| (format!("state.{param}.{name}"), tensor)));
        }
    }
    assert_eq!((file.tensors.len(), &file.tensors), (16, &expected));
}

#[test]
fn the_metadata_has_the_format_the_record_and_the_checksum() {
    let file = File::parse(&adam().after(8).save());
    let entry = |key: &str| file.metadata[key].as_str();
    assert_eq!((entry("format"), entry("version")), ("fusedstep-optimizer", "1"));
    assert_eq!(entry("checksum"), file.checksum(entry("record")));
    assert_eq!(file.record["groups"][0]["params"], json!(["embed.0", "w"]));
    assert_eq!(file.record["groups"][0]["settings"]["weight_decay"], json!({ "decoupled": 0.1 }));
    assert_eq!([&file.record["applied_steps"], &file.record["skipped_steps"]], [6, 2]);
}

#[test]
fn another_writer_may_choose_shapes_and_add_metadata() {
    let saved = adam().after(8).save();
    let rewritten = forge(&saved, |file| {
        file.tensor("state.w.exp_avg").shape = vec![1, 5, 1];
        file.tensor("state.w.step").shape = vec![1];
        file.metadata.insert("note".into(), "from elsewhere".into());
    });
    let mut run = adam().after(0);
    run.load(&rewritten).unwrap();
    assert_eq!(run.save(), saved);
}
