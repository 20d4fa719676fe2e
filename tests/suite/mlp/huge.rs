//! Matrices of more than 2³¹ elements, in each role.
//!
//! Each is zeros apart from its four corners, which together are a small case's. Without biases, zeros
//! stay zeros, so the reference needs only that case. The emulator runs these tests on small matrices,
//! which checks the tests.

use fusedstep::ops::Norm;
use fusedstep::{Buffer, Float, NormType, Plan, bf16, f16};
use fusedstep_tests::Number;

use super::case::{Case, Precision};
use super::inputs::Data;
use super::passes::both_passes;
use super::reference::Bounds;
use crate::huge::Turn;
use crate::support::*;

const LEN: usize = if cfg!(feature = "cuda") { 1 << 31 } else { 1 << 14 };
/// The small case's batch and widths.
const SIDE: usize = 16;

/// Where a row or column of the small case is, among `size`.
fn spread(index: usize, size: usize) -> usize {
    if index < SIDE / 2 { index } else { size - SIDE + index }
}

/// The rows of the large matrix that are not zero, and where each starts.
fn rows(small: &[f64], [rows, columns]: [usize; 2]) -> impl Iterator<Item = (usize, Vec<f64>)> {
    small.chunks(SIDE).enumerate().map(move |(index, values)| {
        let mut row = vec![0.0; columns];
        values.iter().enumerate().for_each(|(index, &value)| row[spread(index, columns)] = value);
        (spread(index, rows) * columns, row)
    })
}

fn check<T: Number + Float>(widths: &[usize], batch: usize, precision: Precision) -> Outcome {
    let turn = Turn::take();
    let (stream, large) =
        (&turn.stream, Case { bias: false, ..Case::new(widths, batch, precision) });
    let small = Case { widths: vec![SIDE; widths.len()], batch: SIDE, ..large.clone() };
    let inputs = Data::Integers.draw(&small, &mut Values::new(0));
    let expected = Bounds::new(&small, &inputs).exact();
    for case in large.on_every_kernel() {
        let mut buffers = case.by_role(|role| Buffer::<T>::zeroed(stream, case.len(role)).unwrap());
        for (role, values) in &inputs {
            for (start, row) in rows(values, case.shape(*role)) {
                let (all, row) = (buffers.get_mut(role).unwrap(), row.into_iter().map(T::narrow));
                let mut view = all.view_mut().slice(start..start + row.len())?;
                view.copy_from(stream, &row.collect::<Vec<_>>())?;
            }
        }
        both_passes(stream, &case, &mut buffers)?;
        for (role, values) in &expected {
            let (all, shape) = (buffers[role].view(), case.shape(*role));
            for (start, row) in rows(values, shape) {
                let found = all.slice(start..start + row.len())?.to_vec(stream)?;
                assert!(found.into_iter().map(T::widen).eq(row), "{role} from {start} in {case:?}");
            }
            let between = all.slice(SIDE / 2 * shape[1]..all.len() - SIDE / 2 * shape[1])?;
            let mut largest = Buffer::<f32>::zeroed(stream, 1)?;
            let mut plan = Plan::new(stream, [between.len()])?;
            Norm::new(NormType::Max).total(&mut largest).run(stream, &mut plan, [between])?;
            assert_eq!(largest.to_vec(stream)?, [0.0], "the middle of {role} in {case:?}");
        }
    }
    Ok(())
}

/// The last rows lie on both sides of element 2³¹.
fn batch_for(width: usize) -> usize {
    LEN / width + SIDE / 4
}

#[test]
fn an_input_and_its_gradient() -> Outcome {
    check::<f16>(&[256, SIDE], batch_for(256), Precision::F16)?;
    check::<f32>(&[256, SIDE], batch_for(256), Precision::F32)
}

#[test]
fn a_hidden_layer_or_an_output() -> Outcome {
    check::<bf16>(&[SIDE, 256, SIDE], batch_for(256), Precision::Bf16)?;
    check::<f32>(&[SIDE, 256], batch_for(256), Precision::Tf32)
}

#[test]
fn layers_that_run_as_one_kernel() -> Outcome {
    check::<f16>(&[128, 128, 128], batch_for(128), Precision::F16)
}

#[test]
fn a_weight_and_its_gradient() -> Outcome {
    let side = LEN.isqrt().next_multiple_of(SIDE) + SIDE;
    check::<f16>(&[side, side], SIDE, Precision::F16)
}
