//! Empty and extreme inputs, repeatability and graphs.

use fusedstep::layers::{Attention, AttentionBackward, AttentionForward, AttentionTensor, Strides};
use fusedstep::{Buffer, DType, bf16};
use ndarray::s;

use super::case::{Case, Layout};
use crate::layers::checks::*;
use crate::support::*;

fn check(case: Case) -> Outcome {
    case.check(&case.draw(&mut Values::new(0)))
}

#[test]
fn a_query_with_no_key_gives_zeros() -> Outcome {
    // Under a causal mask, a whole tile and part of another come before the first key.
    let case = Case::new([150, 3], 32);
    let inputs = case.draw(&mut Values::new(0));
    for portable in [false, true] {
        let found = case.run(&stream(), &inputs, portable)?;
        for tensor in [&found.y, found.grads[0].as_ref().unwrap()] {
            assert!(tensor.slice(s![.., ..147, .., ..]).iter().all(|&x| x == 0.0));
        }
    }
    case.check(&inputs)
}

#[test]
fn empty_inputs_give_zeros_or_nothing() -> Outcome {
    check(Case::new([0, 5], 32))?;
    check(Case::new([5, 0], 32))?;
    check(Case { layout: Layout::Packed, ..Case::new([0, 0], 32) })?;
    check(Case { batch: 0, lengths: Some(Vec::new()), ..Case::new([5, 5], 32) })?;
    check(Case { batch: 2, lengths: Some(vec![0, -7]), ..Case::new([5, 5], 32) })
}

#[test]
fn scores_far_from_zero_neither_overflow_nor_vanish() -> Outcome {
    for (dtype, sign) in [(DType::F16, 1.0), (DType::F16, -1.0), (DType::Bf16, -1.0)] {
        // One element adds ±360 to every score, past where `exp` of it is an `f32`.
        let case = Case { dtype, ..Case::new([20, 70], 32) };
        let mut inputs = case.draw(&mut Values::new(0));
        inputs[0].slice_mut(s![.., .., .., 0]).fill(32.0);
        inputs[1].slice_mut(s![.., .., .., 0]).fill(64.0 * sign);
        case.check(&inputs)?;
    }
    Ok(())
}

#[test]
fn a_nan_that_is_not_padding_shows() -> Outcome {
    let case = Case { causal: false, ..Case::new([3, 5], 32) };
    let mut inputs = case.draw(&mut Values::new(0));
    inputs[0][[0, 1, 0, 7]] = f64::NAN;
    for portable in [false, true] {
        let found = case.run(&stream(), &inputs, portable)?;
        assert!(found.y.indexed_iter().all(|(at, y)| y.is_nan() == (at.1 == 1)));
        assert!(found.log_sum_exp[[0, 0, 1]].is_nan());
        assert!(found.grads[2].as_ref().unwrap().iter().all(|dv| dv.is_nan()));
    }
    Ok(())
}

#[test]
fn padding_gets_zeros_even_beside_an_infinite_gradient() -> Outcome {
    let case = Case { lengths: Some(vec![3]), causal: false, ..Case::new([5; 2], 32) };
    let mut inputs = case.draw(&mut Values::new(0));
    inputs[1][[0, 0, 0, 0]] = f64::INFINITY;
    inputs[3][[0, 1, 0, 7]] = f64::INFINITY;
    for portable in [false, true] {
        for grad in case.run(&stream(), &inputs, portable)?.grads.into_iter().flatten() {
            assert!(grad.slice(s![.., 3.., .., ..]).iter().all(|&x| x == 0.0));
        }
    }
    Ok(())
}

#[test]
fn inputs_that_are_broadcast_or_overlap_give_the_bits_of_dense_ones() -> Outcome {
    use AttentionTensor::{Dy, K, Q, V};
    let (stream, shape @ [batch, positions, heads, width]) = (stream(), [2, 5, 2, 64]);
    let len = shape.iter().product();
    let values = Values::new(0).signed(len);
    let run = |layer: Attention, values: &[f64]| -> fusedstep::Result<_> {
        let x = Guarded::new(&stream, DType::F16, values);
        let [mut y, mut dq, mut dk, mut dv] =
            [(); 4].map(|()| Guarded::output(&stream, DType::F16, len));
        let mut logs = f32_output(&stream, len / width);
        let mut scratch = Scratch::new(&stream, layer.scratch_bytes()?);
        layer.forward(&stream, AttentionForward::new(&x, &x, &x, &mut y).log_sum_exp(&mut logs))?;
        let tensors = AttentionBackward::new(&x, &x, &x, &y, &logs, &x, scratch.view_mut());
        layer.backward(&stream, tensors.dq(&mut dq).dk(&mut dk).dv(&mut dv))?;
        Ok([y, dq, dk, dv].map(|result| result.read(&stream)).concat())
    };
    for [b, p, h] in [[0, 128, 64], [128, 0, 64], [320, 64, 0], [0, 0, 0], [16, 8, 24]] {
        let place = |(i, j, k, l)| values[i * b + j * p + k * h + l];
        let dense: Vec<_> =
            ndarray::indices((batch, positions, heads, width)).into_iter().map(place).collect();
        for portable in [false, true] {
            let layer = Attention::new(batch, positions, heads, width).portable(portable);
            let strides = Strides { batch: b, position: p, head: h };
            let strided = [Q, K, V, Dy].into_iter().fold(layer, |l, role| l.strides(role, strides));
            assert_same_bits(format!("{strides:?}"), &run(strided, &values)?, &run(layer, &dense)?);
        }
    }
    Ok(())
}

/// On a GPU there are several waves of blocks, which finish in another order each time, and at the
/// largest width several sections of heads.
#[test]
fn results_repeat_bit_for_bit_long() -> Outcome {
    let (stream, mut values) = (stream(), Values::new(0));
    let (batch, len, runs) = if cfg!(feature = "cuda") { (100, 700, 3) } else { (1, 9, 2) };
    for &width in Attention::HEAD_WIDTHS {
        // Every sequence is the same, and so must its results be.
        let one = Case { group: 3, layout: Layout::Packed, ..Case::new([len; 2], width) };
        let mut tensor = |heads: usize| {
            let drawn: Vec<_> =
                values.signed(len * heads * width).into_iter().map(bf16::from_f64).collect();
            Buffer::from_slice(&stream, &drawn.repeat(batch))
        };
        let (qkv, dy, mut y, mut dqkv) = (tensor(5)?, tensor(3)?, tensor(3)?, tensor(5)?);
        for portable in [false, true] {
            let layer = Case { batch, ..one.clone() }.layer(portable);
            let mut logs = Buffer::zeroed(&stream, batch * 3 * len)?;
            let (mut scratch, mut first) = (Scratch::new(&stream, layer.scratch_bytes()?), None);
            for _ in 0..runs {
                layer.forward(
                    &stream,
                    AttentionForward::packed(&qkv, &mut y).log_sum_exp(&mut logs),
                )?;
                let tensors = AttentionBackward::packed(&qkv, &y, &logs, &dy, scratch.view_mut());
                layer.backward(&stream, tensors.dqkv(&mut dqkv))?;
                let (y, dqkv) = (y.to_vec(&stream)?, dqkv.to_vec(&stream)?);
                for (y, dqkv) in y.chunks(y.len() / batch).zip(dqkv.chunks(dqkv.len() / batch)) {
                    let bits: Vec<u8> = [y, dqkv].map(bytemuck::cast_slice).concat();
                    assert!(*first.get_or_insert_with(|| bits.clone()) == bits, "{layer:?} varies");
                }
            }
        }
    }
    Ok(())
}

#[test]
fn the_layout_changes_no_bit() -> Outcome {
    let case = Case { batch: 2, group: 2, lengths: Some(vec![9, 4]), ..Case::new([9; 2], 64) };
    let (inputs, packed) =
        (case.draw(&mut Values::new(0)), Case { layout: Layout::Packed, ..case.clone() });
    for portable in [false, true] {
        let [dense, packed] = [&case, &packed].map(|case| case.run(&stream(), &inputs, portable));
        assert_same_bits("the results", &packed?.flat(), &dense?.flat());
    }
    Ok(())
}

#[test]
fn a_graph_replays_both_passes() -> Outcome {
    let (stream, len) = (private_stream(), 5 * 64);
    let qkv = Values::new(0).tensor(&stream, DType::Bf16, 3 * len);
    let lengths = Guarded::i32(&stream, 5);
    for portable in [false, true] {
        let layer = Attention::new(1, 5, 1, 64).causal(true).portable(portable);
        let mut scratch = Scratch::new(&stream, layer.scratch_bytes()?);
        let [y, dqkv] = [len, 3 * len].map(|len| Guarded::output(&stream, DType::Bf16, len));
        assert_replays(&stream, [y, f32_output(&stream, 5), dqkv], |stream, [y, logs, dqkv]| {
            let tensors = AttentionForward::packed(&qkv, &mut *y).log_sum_exp(&mut *logs);
            layer.forward(stream, tensors.lengths(&lengths))?;
            let tensors = AttentionBackward::packed(&qkv, &*y, &*logs, &*y, scratch.view_mut());
            layer.backward(stream, tensors.lengths(&lengths).dqkv(dqkv))
        })?;
    }
    Ok(())
}
