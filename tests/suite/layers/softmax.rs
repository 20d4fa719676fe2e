//! The scaled softmax.

use fusedstep::layers::{Softmax, SoftmaxBackward, SoftmaxForward};
use fusedstep::{DType, bf16};
use proptest::prelude::*;
use proptest::sample::select;

use super::checks::*;
use crate::huge::Turn;
use crate::support::*;

fn reference(x: &[f64], scale: f64) -> Vec<f64> {
    let sum: f64 = x.iter().map(|x| (scale * x).exp()).sum();
    x.iter().map(|x| (scale * x).exp() / sum).collect()
}

fn reference_backward(y: &[f64], dy: &[f64], scale: f64) -> Vec<f64> {
    let projection: f64 = y.iter().zip(dy).map(|(y, dy)| y * dy).sum();
    y.iter().zip(dy).map(|(y, dy)| scale * y * (dy - projection)).collect()
}

/// `y` and `dx`.
fn run(
    layer: Softmax,
    at: impl Into<Placement>,
    x: &[f64],
    dy: &[f64],
) -> fusedstep::Result<[Vec<f64>; 2]> {
    let (stream, at) = (stream(), at.into());
    let [x, dy] = [x, dy].map(|values| Guarded::among_nans(&stream, at, values));
    let [mut y, mut dx] = [(); 2].map(|()| Guarded::output(&stream, at, x.len()));
    layer.forward(&stream, SoftmaxForward::new(&x, &mut y))?;
    layer.backward(&stream, SoftmaxBackward::new(&y, &dy, &mut dx))?;
    Ok([y.read(&stream), dx.read(&stream)])
}

#[test]
fn both_passes_match_the_reference() {
    let near =
        |edges: Vec<usize>| (select(edges), 0..3_usize).prop_map(|(edge, step)| edge - 1 + step);
    let shape = prop_oneof![
        2 => (prop_oneof![0..4_usize, 63..66_usize], 1..20_usize),
        3 => (1..10_usize, near(vec![64, 128, 512, 1024, 2048])),
        1 => (1..3_usize, near(vec![16_384, 32_768])),
    ];
    let cases = (shape, placements::<4>(), select(vec![1.0, 0.125, 2.0]));
    for_all(50, cases, |((rows, width), at, scale), values| {
        let (stream, layer, len) = (stream(), Softmax::new(width).scale(scale), rows * width);
        let x = Guarded::among_nans(&stream, at[0], &values.within(-3.0..3.0, len));
        let dy = Guarded::among_nans(&stream, at[1], &values.signed(len));
        let [mut y, mut dx] = [2, 3].map(|role| Guarded::output(&stream, at[role], len));
        layer.forward(&stream, SoftmaxForward::new(&x, &mut y))?;
        layer.backward(&stream, SoftmaxBackward::new(&y, &dy, &mut dx))?;

        let [x, y, dy, dx] = [x, y, dy, dx].map(|tensor| tensor.read(&stream));
        for row in (0..rows).map(|row| row * width..(row + 1) * width) {
            let [x, y, dy, dx] = [&x, &y, &dy, &dx].map(|values| &values[row.clone()]);
            let largest = y.iter().copied().fold(0.0, f64::max);
            assert_close_at(0.0, "y", at[0].dtype, y, &reference(x, scale));
            assert_close_at(largest, "dx", at[0].dtype, dx, &reference_backward(y, dy, scale));
        }
        Ok(())
    });
}

#[test]
fn the_gradient_matches_finite_differences() -> Outcome {
    let (mut values, layer) = (Values::new(0), Softmax::new(5).scale(1.5));
    let [x, dy] = [(); 2].map(|()| values.signed(10));
    let [_, dx] = run(layer, DType::F32, &x, &dy)?;
    assert_is_gradient("dx", &dx, (&x, &dy), |x| run(layer, DType::F32, x, &dy).map(|[y, _]| y))
}

#[test]
fn masks_and_large_inputs_are_stable_and_a_nan_spoils_only_its_row() -> Outcome {
    let (masked, nan) = (f64::NEG_INFINITY, f64::NAN);
    for (&dtype, width) in COMPUTED_IN_F32.iter().zip([2, 9, 40_001]) {
        let rows = [[masked, 60_000.0], [masked, masked], [nan, 0.0], [masked, -60_000.0]];
        let ends = |[rest, last]: [f64; 2]| [vec![rest; width - 1], vec![last]].concat();
        let [y, dx] =
            run(Softmax::new(width), dtype, &rows.map(ends).concat(), &vec![1.0; 4 * width])?;
        assert_same_bits("y", &y, &[[0.0, 1.0], [0.0; 2], [nan; 2], [0.0, 1.0]].map(ends).concat());
        assert_close(
            "dx",
            dtype,
            &dx,
            &[[0.0; 2], [0.0; 2], [nan; 2], [0.0; 2]].map(ends).concat(),
        );
    }
    Ok(())
}

#[test]
fn the_bits_do_not_depend_on_the_address() -> Outcome {
    let [x, dy] = [0, 1].map(|seed| Values::new(seed).signed(3 * 301));
    let at = |offset| run(Softmax::new(301), Placement { dtype: DType::F16, offset }, &x, &dy);
    assert_same_bits("y and dx", &at(5)?.concat(), &at(0)?.concat());
    Ok(())
}

#[test]
fn both_passes_replay_from_a_graph() -> Outcome {
    let (stream, layer) = (private_stream(), Softmax::new(12));
    let x = Values::new(0).tensor(&stream, DType::Bf16, 60);
    let outputs = [(); 2].map(|()| Guarded::output(&stream, DType::Bf16, 60));
    assert_replays(&stream, outputs, |stream, [y, dx]| {
        layer.forward(stream, SoftmaxForward::new(&x, &mut *y))?;
        layer.backward(stream, SoftmaxBackward::new(&*y, &x, dx))
    })
}

#[test]
fn bad_arguments_are_refused_before_anything_is_written() {
    let (stream, layer) = (stream(), Softmax::new(3));
    let tensor = |dtype, len| Guarded::new(&stream, dtype, &vec![1.0; len]);
    let (x, mut y) = (tensor(DType::F16, 6), tensor(DType::F16, 6));
    let mut forward =
        |layer: Softmax, x: &Guarded| layer.forward(&stream, SoftmaxForward::new(x, &mut y));
    assert_refused!(forward(Softmax::new(0), &x), InvalidSetting, "`width`");
    assert_refused!(forward(Softmax::new(4), &x), NotWholeRows, "`x`");
    assert_refused!(forward(layer.scale(0.0), &x), InvalidSetting, "`scale`");
    assert_refused!(forward(layer, &tensor(DType::F32, 6)), WrongType, "`y`");
    let result = layer.backward(&stream, SoftmaxBackward::new(&x, &tensor(DType::F16, 3), &mut y));
    assert_refused!(result, LengthMismatch, "`dy`");
    assert_eq!(y.read(&stream), [1.0; 6]);
}

mod huge {
    use super::*;

    #[test]
    fn the_last_row_is_reached() -> Outcome {
        let (turn, layer) = (Turn::take(), Softmax::new(1024));
        let (stream, last) =
            (&turn.stream, (0..1024).map(|j| f64::from(j % 5)).collect::<Vec<_>>());
        let (x, mut out) = (
            ending_with::<bf16>(stream, HUGE_LEN, &last),
            ending_with::<bf16>(stream, HUGE_LEN, &[]),
        );
        layer.forward(stream, SoftmaxForward::new(&x, &mut out))?;
        let y = out.view().slice(HUGE_LEN - 1024..)?.to_vec(stream)?;
        let y: Vec<_> = y.into_iter().map(f64::from).collect();
        assert_close_at(0.0, "y", DType::Bf16, &y, &reference(&last, 1.0));
        layer.backward(stream, SoftmaxBackward::new(&x, &x, &mut out))?;
        assert_ends_with(stream, out.view(), &reference_backward(&last, &last, 1.0));
        Ok(())
    }
}
