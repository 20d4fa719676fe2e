//! The rotary embedding.

use fusedstep::layers::{Rotary, RotaryTensors};
use fusedstep::{DType, bf16};
use proptest::prelude::*;
use proptest::sample::select;

use super::checks::*;
use crate::huge::Turn;
use crate::support::*;

/// Turns `x` by the angles of the tables, whose sines are multiplied by `sign`.
fn reference(layer: Rotary, x: &[f64], cos: &[f64], sin: &[f64], sign: f64) -> Vec<f64> {
    let (half, mut y) = (layer.head_width / 2, x.to_vec());
    for (row, head) in y.chunks_mut(layer.head_width).enumerate() {
        let position = if layer.heads_first { row } else { row / layer.heads } % layer.positions;
        for pair in 0..half {
            let (u, v) =
                if layer.interleaved { (2 * pair, 2 * pair + 1) } else { (pair, pair + half) };
            let (cos, sin) = (cos[position * half + pair], sign * sin[position * half + pair]);
            (head[u], head[v]) = (head[u] * cos - head[v] * sin, head[u] * sin + head[v] * cos);
        }
    }
    y
}

#[test]
fn both_passes_match_the_reference() {
    let widths = select(&[2, 6, 8, 14, 16, 18, 24, 32, 48, 64, 80, 128_usize]);
    let layer = (1..14_usize, 1..6_usize, widths, any::<[bool; 2]>()).prop_map(
        |(positions, heads, width, [interleaved, heads_first])| {
            Rotary::new(positions, heads, width).interleaved(interleaved).heads_first(heads_first)
        },
    );
    let cases = (layer, 0..4_usize, placements::<4>(), any::<[bool; 2]>());
    for_all(200, cases, |(layer, batch, at, [in_place, backward]), values| {
        let (stream, angles) = (stream(), layer.positions * layer.head_width / 2);
        let mut x = values.tensor(&stream, at[0], batch * layer.heads * 2 * angles);
        let mut y = Guarded::output(&stream, at[1], x.len());
        let [cos, sin] = [at[2], at[3]]
            .map(|at| values.tensor(&stream, Placement { dtype: DType::F32, ..at }, angles));
        let inputs = [&x, &cos, &sin].map(|input| input.read(&stream));

        let tensors = match in_place {
            true => RotaryTensors::in_place(&mut x, &cos, &sin),
            false => RotaryTensors::new(&x, &cos, &sin, &mut y),
        };
        if backward { layer.backward(&stream, tensors) } else { layer.forward(&stream, tensors) }?;
        let sign = if backward { -1.0 } else { 1.0 };
        let exact = reference(layer, &inputs[0], &inputs[1], &inputs[2], sign);
        assert_close(
            "the result",
            at[0].dtype,
            &if in_place { x } else { y }.read(&stream),
            &exact,
        );
        Ok(())
    });
}

#[test]
fn the_gradient_matches_finite_differences() -> Outcome {
    let (stream, mut values) = (stream(), Values::new(0));
    let [cos, sin] = [(); 2].map(|()| values.tensor(&stream, DType::F32, 4));
    let (x, dy) = (values.signed(16), values.signed(16));
    for layer in [false, true].map(|interleaved| Rotary::new(2, 2, 4).interleaved(interleaved)) {
        let mut dx = Guarded::f32(&stream, &dy);
        layer.backward(&stream, RotaryTensors::in_place(&mut dx, &cos, &sin))?;
        assert_is_gradient("dx", &dx.read(&stream), (&x, &dy), |x| {
            let mut y = Guarded::f32(&stream, x);
            layer.forward(&stream, RotaryTensors::in_place(&mut y, &cos, &sin))?;
            Ok(y.read(&stream))
        })?;
    }
    Ok(())
}

#[test]
fn bad_settings_and_tensors_are_refused_before_anything_is_written() -> Outcome {
    let stream = stream();
    let (table, mut x) = (Guarded::f32(&stream, &[0.5; 4]), Guarded::f32(&stream, &[7.0; 8]));
    let half = Guarded::new(&stream, DType::Bf16, &[0.5; 4]);
    let mut run =
        |layer: Rotary, sin| layer.forward(&stream, RotaryTensors::in_place(&mut x, &table, sin));
    assert_refused!(run(Rotary::new(2, 1, 3), &table), InvalidSetting, "`head_width` is 3", "even");
    assert_refused!(run(Rotary::new(2, 1, 0), &table), InvalidSetting, "`head_width` is 0");
    assert_refused!(run(Rotary::new(2, 3, 4), &table), NotWholeRows, "`x` has 8", "24");
    assert_refused!(run(Rotary::new(2, 0, 4), &table), NotWholeRows, "`x` has 8");
    assert_refused!(run(Rotary::new(usize::MAX, 2, 4), &table), NotWholeRows, "`x` has 8");
    assert_refused!(run(Rotary::new(1, 2, 4), &table), LengthMismatch, "`cos` has 4", "with 2");
    assert_refused!(run(Rotary::new(2, 1, 4), &half), WrongType, "`sin` is bf16", "f32");
    let tensors = RotaryTensors::new(&table, &table, &table, &mut x);
    assert_refused!(Rotary::new(1, 1, 4).backward(&stream, tensors), LengthMismatch, "`dx` has 8");
    assert_eq!(x.read(&stream), [7.0; 8]);

    let (none, mut empty) = (f32_output(&stream, 0), f32_output(&stream, 0));
    Rotary::new(0, 2, 4).forward(&stream, RotaryTensors::in_place(&mut empty, &none, &none))
}

#[test]
fn a_graph_replays_both_passes() -> Outcome {
    let (stream, mut values, layer) = (private_stream(), Values::new(0), Rotary::new(2, 1, 8));
    let [x, cos, sin] = [16, 8, 8].map(|len| values.tensor(&stream, DType::F32, len));
    assert_replays(&stream, [(); 2].map(|()| f32_output(&stream, 16)), |stream, [y, dx]| {
        layer.forward(stream, RotaryTensors::new(&x, &cos, &sin, &mut *y))?;
        layer.backward(stream, RotaryTensors::new(&*y, &cos, &sin, dx))
    })
}

mod huge {
    use super::*;

    #[test]
    fn the_last_sequence_is_reached() -> Outcome {
        let (turn, mut values) = (Turn::take(), Values::new(0));
        let stream = &turn.stream;
        for layer in [Rotary::new(4, 2, 16).heads_first(true), Rotary::new(4, 2, 2)] {
            let angles = 2 * layer.head_width;
            let last = values.tensor(stream, DType::Bf16, 4 * angles).read(stream);
            let [cos, sin] = [(); 2].map(|()| values.tensor(stream, DType::F32, angles));
            let mut x = ending_with::<bf16>(stream, HUGE_LEN, &last);
            layer.forward(stream, RotaryTensors::in_place(&mut x, &cos, &sin))?;
            let exact = reference(layer, &last, &cos.read(stream), &sin.read(stream), 1.0);
            assert_ends_with(stream, x.view(), &exact);
        }
        Ok(())
    }
}
