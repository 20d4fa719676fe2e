//! Bad settings and tensors.

use fusedstep::layers::AttentionTensor::{Dk, K, Y};
use fusedstep::layers::{Attention, AttentionBackward, AttentionForward, Strides};
use fusedstep::{DType, ViewMut, f16};

use crate::layers::checks::*;
use crate::support::*;

/// Two positions of two heads.
fn layer() -> Attention {
    Attention::new(1, 2, 2, 32)
}

const LEN: usize = 128;

#[test]
fn bad_settings_are_refused() {
    let sized =
        |sizes: [usize; 4]| Attention::new(sizes[0], sizes[1], sizes[2], sizes[3]).scratch_bytes();
    assert_refused!(sized([1, 2, 2, 48]), InvalidSetting, "`head_width` is 48", "32, 64 or 128");
    assert_refused!(sized([1, 2, 0, 32]), InvalidSetting, "`heads` is 0");
    assert_refused!(sized([1, usize::MAX, 1, 32]), TooLarge, "queries");
    assert_refused!(sized([usize::MAX, 0, 2, 32]), TooLarge, "batch × heads");
    assert_refused!(sized([0, 2, usize::MAX, 32]), TooLarge, "batch × heads");
    assert_refused!(layer().keys((1 << 28) + 1).scratch_bytes(), TooLarge, "keys");
    for key_heads in [0, 3, 4] {
        assert_refused!(
            layer().key_heads(key_heads).scratch_bytes(),
            InvalidSetting,
            "`key_heads`"
        );
    }
    for scale in [0.0, -1.0, f32::NAN, f32::INFINITY] {
        assert_refused!(layer().scale(scale).scratch_bytes(), InvalidSetting, "`scale`");
    }
}

#[test]
fn the_scratch_is_linear_in_the_context() -> Outcome {
    let bytes = |positions| Attention::new(2, positions, 8, 128).scratch_bytes();
    assert!(bytes(1 << 20)? <= 1024 * bytes(1 << 10)?);
    Ok(())
}

#[test]
fn bad_tensors_are_refused_before_anything_is_written() {
    let stream = stream();
    let filled = |dtype, len| Guarded::new(&stream, dtype, &vec![7.0; len]);
    let [good, mut y, short, qkv] = [LEN, LEN, LEN - 1, 3 * LEN].map(|len| filled(DType::F16, len));
    let [single, other] = [DType::F32, DType::Bf16].map(|dtype| filled(dtype, LEN));
    let mut forward =
        |layer: Attention, q, k| layer.forward(&stream, AttentionForward::new(q, k, k, &mut y));
    assert_refused!(forward(layer(), &single, &single), WrongType, "`q` is f32", "f16 or bf16");
    assert_refused!(forward(layer(), &good, &other), WrongType, "`k` is bf16", "pass f16");
    assert_refused!(forward(layer(), &good, &short), LengthMismatch, "`k` has 127", "128");
    assert_refused!(forward(layer(), &qkv, &good), LengthMismatch, "`q` has 384");

    let strides = |position, head| Strides { batch: 0, position, head };
    for reach in [strides(65, 32), strides(usize::MAX, usize::MAX)] {
        assert_refused!(forward(layer().strides(K, reach), &good, &good), LengthMismatch, "`k`");
    }
    for overlapping in [strides(0, 32), strides(64, 31), strides(32, 32), strides(63, 32)] {
        let refused = forward(layer().strides(Y, overlapping), &good, &good);
        assert_refused!(refused, InvalidSetting, "`strides` of `y`", "overlap");
    }

    let mut packed =
        |layer: Attention, qkv| layer.forward(&stream, AttentionForward::packed(qkv, &mut y));
    assert_refused!(packed(layer(), &good), LengthMismatch, "`qkv` has 128", "384");
    assert_refused!(packed(layer().keys(3), &qkv), InvalidSetting, "`keys` is 3", "packed");
    assert_refused!(
        packed(layer().strides(K, strides(64, 32)), &qkv),
        InvalidSetting,
        "`k`",
        "packed"
    );

    let (lengths, mut logs) = (filled(DType::I32, 2), filled(DType::F32, 3));
    let tensors = AttentionForward::packed(&qkv, &mut y).key_lengths(&lengths);
    assert_refused!(layer().forward(&stream, tensors), LengthMismatch, "`key_lengths` has 2");
    let (length, keys) = (filled(DType::I32, 1), filled(DType::F16, 2 * LEN));
    let tensors = AttentionForward::new(&good, &keys, &keys, &mut y).lengths(&length);
    assert_refused!(layer().keys(4).forward(&stream, tensors), MissingTensor, "`key_lengths`");
    let tensors = AttentionForward::packed(&qkv, &mut y).log_sum_exp(&mut logs);
    assert_refused!(layer().forward(&stream, tensors), LengthMismatch, "`log_sum_exp` has 3");

    let (device, address) = (device(), qkv.view::<f16>().address());
    // SAFETY: these are elements of `qkv`, and the call is refused.
    let inside = unsafe { ViewMut::<f16>::from_raw(&device, address + 2, LEN) }.unwrap();
    let refused = layer().forward(&stream, AttentionForward::packed(&qkv, inside));
    assert_refused!(refused, Overlap, "`qkv`", "`y`");
    assert_eq!(y.read(&stream), [7.0; LEN]);
}

#[test]
fn bad_gradients_are_refused_before_anything_is_written() -> Outcome {
    let stream = stream();
    let filled = |len| Guarded::new(&stream, DType::F16, &vec![7.0; len]);
    let [x, mut dk, mut dqkv] = [LEN, LEN, 3 * LEN].map(filled);
    let (logs, bytes) = (Guarded::f32(&stream, &[0.0; 4]), layer().scratch_bytes()?);
    let mut backward = |layer: Attention, bytes, [with_dk, with_dqkv]: [bool; 2]| {
        let mut scratch = Scratch::new(&stream, bytes);
        let tensors = AttentionBackward::new(&x, &x, &x, &x, &logs, &x, scratch.view_mut());
        layer.backward(
            &stream,
            tensors.dk(with_dk.then_some(&mut dk)).dqkv(with_dqkv.then_some(&mut dqkv)),
        )
    };
    assert_refused!(backward(layer(), bytes - 1, [true, false]), LengthMismatch, "`scratch`");
    assert_refused!(backward(layer(), bytes, [true, true]), UnexpectedTensor, "`dk`", "`dqkv`");
    let shared = layer().strides(Dk, Strides { batch: 0, position: 32, head: 0 });
    assert_refused!(backward(shared, bytes, [true, false]), InvalidSetting, "`dk`", "overlap");
    assert_refused!(backward(shared, bytes, [false, true]), InvalidSetting, "`dk`", "packed");
    assert!([dk, dqkv].iter().flat_map(|grad| grad.read(&stream)).all(|value| value == 7.0));
    Ok(())
}
