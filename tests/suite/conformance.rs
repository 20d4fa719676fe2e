//! The cases recorded from Apex and PyTorch, and the runner itself.

use fusedstep::{DType, bf16, f16};
use fusedstep_tests::Number;
use fusedstep_tests::conformance::{Folder, Summary};
use safetensors::Dtype;
use safetensors::tensor::TensorView;
use serde_json::{Value, json};

use crate::support::stream;

fn recorded() -> Folder<'static> {
    let tensors = include_bytes!("../conformance/tensors.safetensors");
    Folder::parse(include_bytes!("../conformance/cases.json"), tensors).unwrap()
}

#[test]
fn the_recorded_cases_pass() {
    assert_eq!(recorded().run(&stream()).to_string(), "88 passed, 0 failed");
}

#[test]
fn the_recorded_muon_steps_pass() {
    let tensors = include_bytes!("../conformance/muon/tensors.safetensors");
    let folder = Folder::parse(include_bytes!("../conformance/muon/cases.json"), tensors).unwrap();
    assert_eq!(folder.run(&stream()).to_string(), "2 passed, 0 failed");
}

#[test]
fn the_recorded_layers_pass() {
    let tensors = include_bytes!("../conformance/layers/tensors.safetensors");
    let folder =
        Folder::parse(include_bytes!("../conformance/layers/cases.json"), tensors).unwrap();
    assert_eq!(folder.run(&stream()).to_string(), "33 passed, 0 failed");
}

#[test]
fn the_recorded_attention_passes_on_both_families_of_kernels() {
    let tensors = include_bytes!("../conformance/attention/tensors.safetensors");
    let mut folder =
        Folder::parse(include_bytes!("../conformance/attention/cases.json"), tensors).unwrap();
    for portable in [false, true] {
        folder.cases.iter_mut().for_each(|case| case["args"]["portable"] = portable.into());
        assert_eq!(folder.run(&stream()).to_string(), "4 passed, 0 failed");
    }
}

#[test]
fn a_changed_or_malformed_case_fails_alone() {
    let changes = [
        ("adam.0", "/args/lr", json!(0.149), "`p` differs"),
        ("train.0", "/args/interval", json!(4), "differs"),
        ("axpby.3", "/args/check", json!("x"), "`flag` differs"),
        ("scale.0", "/op", json!("shuffle"), "unknown operation `shuffle`"),
        ("scale.0", "/op", json!(7), "malformed"),
        ("scale.0", "/name", json!("absent"), "no tensor `x`"),
        ("scale.0", "/args", json!({}), "`scale` is missing"),
        ("scale.0", "/args/scale", json!("half"), "argument `scale`"),
        ("scale.0", "/lengths", json!([1, 7]), "cover 8 of"),
        ("scale.0", "/lengths", json!([u64::MAX, 7]), "not within"),
        ("scale.0", "/lengths", Value::Null, "`lengths` is missing"),
        ("adam.0", "/args/mode", json!(2), "`mode` is 2"),
        ("adam.0", "/args/step", json!(0), "`step` is 0"),
        ("train.0", "/lengths", json!([171]), "`has_grad`"),
        ("weight_norm.0", "/args/dim", json!(-1), "`g` of"),
        ("weight_norm.0", "/args/dim", json!(9), "axis 9"),
        ("weight_norm.0", "/args/dim", json!(-9), "`dim` is -9"),
        ("mlp.2", "/args/activation", json!("sigmoid"), "differs"),
        ("mlp.2", "/args/activation", json!("swish"), "`activation` is swish"),
        ("mlp.2", "/args/bias", json!(false), "no tensor `db0`"),
        ("mlp.3", "/args/bias", json!(true), "no tensor `b0`"),
        ("mlp.2", "/args/sizes", json!([12]), "`widths`"),
        ("mlp.2", "/args/sizes", json!([12, 24, 1 << 30, 4]), "`w1` has 216 elements"),
    ];
    let (mut folder, stream) = (recorded(), stream());
    let originals = folder.cases.clone();
    for (name, pointer, value, words) in changes {
        let mut case = originals.iter().find(|case| case["name"] == name).unwrap().clone();
        *case.pointer_mut(pointer).unwrap() = value;
        folder.cases = vec![case, originals[0].clone()];
        let summary = folder.run(&stream).to_string();
        assert!(summary.contains(words) && summary.ends_with("\n1 passed, 1 failed"), "{summary}");
    }
}

#[test]
fn damaged_files_are_errors() {
    let error = |cases: &[u8]| Folder::parse(cases, b"short").err().unwrap().to_string();
    assert!(error(b"{").contains("cases.json") && error(b"[]").contains("no cases"));
    assert!(error(b"[{}]").contains("tensors.safetensors"));
}

/// A tensor of a made-up case, named by its side and role.
type Entry = (&'static str, Dtype, Vec<u8>);

fn entry<T: Number>(name: &'static str, values: &[f64]) -> Entry {
    let dtype = match T::DTYPE {
        DType::F64 => Dtype::F64,
        DType::F32 => Dtype::F32,
        DType::F16 => Dtype::F16,
        DType::Bf16 => Dtype::BF16,
        _ => Dtype::I32,
    };
    let values: Vec<T> = values.iter().copied().map(T::narrow).collect();
    (name, dtype, bytemuck::cast_slice(&values).to_vec())
}

fn run_made_up(mut case: Value, entries: &[Entry]) -> Summary {
    let views = entries.iter().map(|(name, dtype, bytes)| {
        let shape = vec![bytes.len() * 8 / dtype.bitsize()];
        (format!("made-up/{name}"), TensorView::new(*dtype, shape, bytes).unwrap())
    });
    let file = safetensors::serialize(views, None).unwrap();
    case["name"] = json!("made-up");
    Folder::parse(json!([case]).to_string().as_bytes(), &file).unwrap().run(&stream())
}

/// Whether a copy of `ours` passes for `expected`.
fn passes<T: Number>(ours: &[f64], expected: &[f64], tolerance: Option<f64>) -> bool {
    let case = json!({"op": "scale", "args": {"scale": 1}, "lengths": [ours.len()], "tolerance": tolerance});
    let entries = [
        entry::<T>("in/x", ours),
        entry::<T>("in/out", ours),
        entry::<i32>("in/flag", &[0.0]),
        entry::<T>("out/out", expected),
    ];
    run_made_up(case, &entries).passed == 1
}

#[test]
fn the_comparison_allows_the_stated_tolerance_and_no_more() {
    fn check<T: Number>(tolerance: f64, given: Option<f64>) {
        // The rms of the finite elements is 1.
        let expected = [0.0, 0.0, 0.0, 2.0, f64::INFINITY];
        let off_by = |share: f64| [share * tolerance, 0.0, 0.0, 2.0, f64::NAN];
        assert!(passes::<T>(&off_by(0.95), &expected, given), "{}", T::DTYPE);
        assert!(!passes::<T>(&off_by(1.05), &expected, given), "{}", T::DTYPE);
    }
    check::<f64>(1e-12, None);
    check::<f32>(3e-5, None);
    check::<f16>(2e-3, None);
    check::<bf16>(1.6e-2, None);
    check::<f32>(0.1, Some(0.1));

    assert!(!passes::<f32>(&[1.0], &[f64::NAN], None) && !passes::<f32>(&[f64::NAN], &[1.0], None));
    assert!(!passes::<f32>(&[1.0], &[1.0, 1.0], None));
    assert!(!passes::<f64>(&[1e300], &[2e300], None));
}

#[test]
fn a_case_with_nothing_to_compare_fails() {
    let case = json!({"op": "l2norm", "lengths": [1]});
    let summary =
        run_made_up(case, &[entry::<f32>("in/x", &[1.0]), entry::<i32>("in/flag", &[0.0])]);
    assert_eq!(summary.failures, ["made-up: it has no outputs to compare"]);
}

/// None of the recorded cases has these types, or a raised flag that must not skip.
#[test]
fn narrow_state_is_widened_and_a_flag_that_the_reference_ignores_is_ignored() {
    fn check<Param: Number, Moment: Number>(op: &str) {
        let args = json!({
            "lr": 0.5, "beta1": 0.5, "beta2": 0.75, "eps": 1, "step": 1, "mode": 1,
            "bias_correction": 1, "weight_decay": 0, "grad_averaging": true,
            "global_grad_norm": 1, "max_grad_norm": 1,
        });
        let entries = [
            entry::<Param>("in/p", &[1.0]),
            entry::<Param>("in/g", &[1.0]),
            entry::<Moment>("in/m", &[0.0]),
            entry::<Moment>("in/v", &[0.0]),
            entry::<i32>("in/flag", &[1.0]),
            entry::<Param>("out/p", &[0.75]),
            entry::<Moment>("out/v", &[0.25]),
            entry::<i32>("out/flag", &[1.0]),
        ];
        let summary = run_made_up(json!({"op": op, "args": args, "lengths": [1]}), &entries);
        assert_eq!(summary.to_string(), "1 passed, 0 failed");
    }
    check::<f64, f32>("adam");
    check::<f16, f16>("lamb");
}

/// None of the recorded cases has this `dim`.
#[test]
fn weight_norm_takes_minus_one_as_the_whole_tensor() {
    let entries = [
        entry::<bf16>("in/v", &[3.0, 4.0]),
        entry::<bf16>("in/g", &[10.0]),
        entry::<bf16>("in/dw", &[5.0, 0.0]),
        entry::<bf16>("out/w", &[6.0, 8.0]),
        entry::<bf16>("out/dv", &[6.4, -4.8]),
        entry::<bf16>("out/dg", &[3.0]),
    ];
    let summary = run_made_up(json!({"op": "weight_norm", "args": {"dim": -1}}), &entries);
    assert_eq!(summary.to_string(), "1 passed, 0 failed");
}
