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
fn a_stride_of_zero_shares_keys_between_sequences() -> Outcome {
    let (stream, mut values, len) = (stream(), Values::new(0), 5 * 64);
    let (q, shared) = (values.tensor(&stream, DType::F16, 2 * len), values.signed(len));
    let [once, twice] =
        [1, 2].map(|count| Guarded::new(&stream, DType::F16, &shared.repeat(count)));
    let strides = Strides { batch: 0, ..Strides::heads_first(1, 5, 64) };
    let dense = Attention::new(2, 5, 1, 64);
    let broadcast = dense.strides(AttentionTensor::K, strides).strides(AttentionTensor::V, strides);
    let run = |layer: Attention, keys| {
        let mut y = Guarded::output(&stream, DType::F16, 2 * len);
        layer
            .forward(&stream, AttentionForward::new(&q, keys, keys, &mut y))
            .map(|()| y.read(&stream))
    };
    let expected = run(dense.portable(true), &twice)?;
    assert_same_bits("y", &run(broadcast.portable(true), &once)?, &expected);
    let mut errors = run(broadcast, &once)?.into_iter().zip(expected).map(|(a, b)| (a - b).abs());
    assert!(errors.all(|error| error <= 2_f64.powi(-10)), "the two families differ");
    Ok(())
}

/// On a GPU there are several waves of blocks, which finish in another order each time.
#[test]
fn results_repeat_bit_for_bit_long() -> Outcome {
    let (stream, mut values) = (stream(), Values::new(0));
    let (batch, len, runs) = if cfg!(feature = "cuda") { (24, 700, 4) } else { (1, 9, 2) };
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
