//! Each matrix of a parameter gets the update that it would get alone.

use fusedstep::{MatrixLayout, Muon};
use ndarray::{Axis, concatenate, s};

use super::reference::*;
use super::run::*;
use crate::support::*;

fn with(layout: MatrixLayout) -> Muon {
    quick().layout("w", layout)
}

#[test]
fn blocks_of_rows_are_parameters_of_their_own() {
    let u = gaussian(&mut Values::new(0), [30, 8]);
    let blocks = [0..20, 20..25, 25..30].map(|rows| u.slice(s![rows, ..]).to_owned());
    let alone = blocks.map(|block| flat(&update_of_matrix(&quick(), &block))).concat();
    let fused = update_of_matrix(&with(MatrixLayout::matrix().blocks([20, 0, 5, 5])), &u);
    assert_same_bits("the update", &flat(&fused), &alone);
}

#[test]
fn a_transposed_weight_is_scaled_and_cut_by_its_last_axis() {
    let u = gaussian(&mut Values::new(0), [8, 37]);
    let settings = with(MatrixLayout::matrix().transposed().blocks([32, 5]));
    let exact_of = |columns| {
        let block = u.slice(s![.., columns]).t().to_owned();
        adjustment(&settings, &block) * exact(&settings, &block).reversed_axes()
    };
    let [first, second] = [0..32, 32..37].map(exact_of);
    let expected = concatenate(Axis(1), &[first.view(), second.view()]).unwrap();
    assert!(distance(&update_of_matrix(&settings, &u), &expected) < 0.003);
}

#[test]
fn a_transposed_convolution_has_its_outputs_last() {
    let u = Values::new(0).signed(3 * 2 * 24);
    let found = update_of(&with(MatrixLayout::convolution().transposed()), &[3, 2, 24], &u);
    let expected = update_of(&with(MatrixLayout::matrix().transposed()), &[6, 24], &u);
    assert_same_bits("the update", &found, &expected);
}

#[test]
fn each_matrix_of_a_stack_can_be_cut_into_blocks() {
    let u = Values::new(0).signed(2 * 8 * 12);
    let layout = |kind: MatrixLayout| with(kind.transposed().blocks([3, 9]));
    let alone = u.chunks(96).flat_map(|u| update_of(&layout(MatrixLayout::matrix()), &[8, 12], u));
    let stacked = update_of(&layout(MatrixLayout::stack()), &[2, 1, 8, 12], &u);
    assert_same_bits("the update", &stacked, &alone.collect::<Vec<_>>());
}

#[test]
fn an_empty_matrix_is_left_alone() -> Outcome {
    let mut run = Run::single(quick(), &[0, 4], &[])?;
    run.step(&[vec![]])?;
    assert_eq!(run.optimizer.wait_report(&run.stream)?.step, 1);
    Ok(())
}
