//! Shapes and settings that Muon cannot take.

use fusedstep::{DType, MatrixLayout, Muon, StateFormat};

use super::run::*;
use crate::support::*;

fn build(settings: Muon, shape: &[usize]) -> Outcome {
    Run::single(settings, shape, &[0.0; 24]).map(drop)
}

#[test]
fn a_parameter_that_holds_no_matrices_is_named_with_the_remedy() {
    assert_refused!(build(quick(), &[24]), NoMatrix, "`w`", "[24]", "AdamW");
    assert_refused!(build(quick(), &[2, 3, 4]), NoMatrix, "`w`", "convolution or a stack");
    for blocks in [&[2, 3][..], &[], &[usize::MAX, 7]] {
        let settings = quick().layout("w", MatrixLayout::matrix().blocks(blocks));
        assert_refused!(build(settings, &[6, 4]), NoMatrix, "`w`", "6 outputs", "add up");
    }
    let misnamed = quick().layout("v", MatrixLayout::stack());
    assert_refused!(build(misnamed, &[6, 4]), NoMatrix, "`v`", "no such parameter");
    let stack = quick().layout("w", MatrixLayout::stack());
    assert_refused!(build(stack, &[1 << 31, 1 << 31, 6, 4]), NotContiguous, "`w`");
}

#[test]
fn settings_out_of_range_are_refused() {
    // These are stable in exact arithmetic, but rounding makes them diverge.
    let unscale = |&[a, b, c]: &[f64; 3]| [a * 1.05, b * 1.05_f64.powi(3), c * 1.05_f64.powi(5)];
    let without_margin: Vec<_> = Muon::POLAR_EXPRESS.iter().map(unscale).collect();
    let cases = [
        (quick().lr(-1.0), "`lr`"),
        (quick().weight_decay(f64::NAN), "`weight_decay`"),
        (quick().momentum(1.0), "`momentum`"),
        (quick().epsilon(0.0), "`epsilon`"),
        (quick().ns_steps(100), "`ns_steps`"),
        (quick().ns_coefficients([]), "at least one"),
        (quick().ns_coefficients(Muon::POLAR_EXPRESS), "no more than `ns_steps`"),
        (quick().ns_coefficients([[3.4445, 4.775, 2.0315]]), "under 4"),
        (quick().ns_steps(5).ns_coefficients(without_margin), "safety factor"),
        (quick().ns_steps(0).ns_coefficients([[f64::NAN; 3]]), "`ns_coefficients`"),
    ];
    for (settings, word) in cases {
        assert_refused!(build(settings, &[6, 4]), InvalidSetting, "group `muon`", word);
    }
}

#[test]
fn compact_state_and_an_unknown_outer_layer_are_refused() {
    let specs: [Spec<'_>; 2] = [("w", &[2, 2], DType::Bf16.into()), ("head", &[2], F32)];
    let compact = Run::split(stream(), quick(), &specs, |b| b.state_format(StateFormat::EightBit));
    assert_refused!(compact.map(drop), InvalidSetting, "Muon", "Full for its group");
    let headless = Run::split(stream(), quick(), &[("header.w", &[2, 2], F32)], |b| b);
    assert_refused!(headless.map(drop), UnknownName, "layer named `head`");
}

#[test]
fn the_iteration_cannot_change_in_mid_run() -> Outcome {
    let Run { stream, mut optimizer, .. } = Run::single(quick(), &[2, 2], &[0.0; 4])?;
    let changed = optimizer.set_settings(&stream, "muon", quick().ns_steps(3).into());
    assert_refused!(changed, InvalidSetting, "`ns_steps` of group `muon`");
    assert_eq!(optimizer.settings("muon")?.get(), Some(quick()));
    Ok(())
}
