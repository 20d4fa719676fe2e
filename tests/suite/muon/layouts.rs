//! Each matrix of a parameter gets the update that it would get alone.

use fusedstep::{MatrixLayout, Muon};
use ndarray::{Array3, Axis, concatenate, s};
use proptest::collection::vec;
use proptest::prelude::any;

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

#[test]
fn any_stack_of_blocks_is_near_f64() {
    let (cases, most) = if cfg!(feature = "cuda") { (24, 200_usize) } else { (6, 20) };
    let layouts = (1..3_usize, vec(1..most, 1..4), 1..most, any::<[bool; 2]>());
    for_all(cases, layouts, |(count, blocks, inputs, [is_transposed, is_portable]), values| {
        let outputs = blocks.iter().sum();
        let u = flat(&gaussian(values, [count * outputs, inputs]));
        let u = Array3::from_shape_vec((count, outputs, inputs), u).unwrap();
        let (mut expected, mut first) = (u.clone(), 0);
        for block in &blocks {
            for index in 0..count {
                let mut part = expected.slice_mut(s![index, first..first + block, ..]);
                let own = part.to_owned();
                part.assign(&(adjustment(&quick(), &own) * exact(&quick(), &own)));
            }
            first += block;
        }

        let layout = MatrixLayout::stack().blocks(blocks);
        let (layout, axes) =
            if is_transposed { (layout.transposed(), [0, 2, 1]) } else { (layout, [0, 1, 2]) };
        let [u, expected] = [u, expected].map(|tensor| tensor.permuted_axes(axes));
        let [stored, expected] =
            [&u, &expected].map(|tensor| Vec::from_iter(tensor.iter().copied()));
        let found = update_of(&with(layout).portable(is_portable), u.shape(), &stored);
        let [found, expected] = [found, expected].map(|values| matrix([1, u.len()], &values));
        assert!(distance(&found, &expected) < 0.006);
        Ok(())
    });
}

#[test]
fn the_default_layout_is_for_parameters_without_their_own() {
    let (u, transposed) = (Values::new(0).signed(24), MatrixLayout::matrix().transposed());
    let update = |settings: Muon| update_of(&settings, &[3, 8], &u);
    let by_default = quick().default_layout(transposed.clone());
    assert_same_bits("O", &update(by_default.clone()), &update(quick().layout("w", transposed)));
    assert_same_bits(
        "O",
        &update(by_default.layout("w", MatrixLayout::matrix())),
        &update(quick()),
    );
}
