//! Attention.

use candle_core::{D, DType, Result, Tensor, Var};
use fusedstep_candle::layers::{Attention, ops};

use super::compare::*;
use crate::support::*;

/// Of batch × head × position × width, with the keys and values repeated for each head of a group.
pub fn slow_attention([q, k, v]: [&Tensor; 3], scale: f64, causal: bool) -> Result<Tensor> {
    let (heads, queries, keys) = (q.dim(1)?, q.dim(2)?, k.dim(2)?);
    let group = heads / k.dim(1)?;
    let key_head = Tensor::from_iter((0..heads).map(|head| (head / group) as u32), q.device())?;
    let repeated = |x: &Tensor| x.contiguous()?.index_select(&key_head, 1);
    let hidden = |at: usize| causal && at % keys + queries > at / keys + keys;
    let mask = (0..queries * keys).map(|at| if hidden(at) { f32::NEG_INFINITY } else { 0.0 });
    let mask = Tensor::from_iter(mask, q.device())?.reshape((queries, keys))?;
    let scores = (q.contiguous()?.matmul(&repeated(k)?.t()?)? * scale)?.broadcast_add(&mask)?;
    candle_nn::ops::softmax(&scores, D::Minus1)?.matmul(&repeated(v)?)
}

/// In `f32`, attention is candle's operations, which give even a frozen operand a gradient. A copy
/// keeps that from the test's own tensor.
pub fn copied_if_f32(x: &Tensor) -> Result<Tensor> {
    if x.dtype() == DType::F32 { x.copy() } else { Ok(x.clone()) }
}

/// Heads of 32 have a kernel, and heads of 6 have none.
#[test]
fn attention_matches_the_slow_form() -> Outcome {
    for (width, keys, causal) in [(32, 7, true), (6, 3, false)] {
        let shapes: &[&[usize]] = &[&[2, 4, 5, width], &[2, 2, keys, width], &[2, 2, keys, width]];
        let ours = |x: &[Tensor]| ops::attention(&x[0], &x[1], &copied_if_f32(&x[2])?, causal);
        let scale = (width as f64).sqrt().recip();
        assert_matches_within(2.0, shapes, ours, |x| {
            slow_attention([&x[0], &x[1], &x[2]], scale, causal)
        })?;
    }
    Ok(())
}

#[test]
fn the_parts_of_one_projection_are_used_where_they_lie() -> Outcome {
    let parts =
        |x: &Tensor| [(0, 2), (2, 1), (3, 1)].map(|(at, len)| x.narrow(2, at, len).unwrap());
    let swapped = |x: &Tensor| parts(x).map(|part| part.transpose(1, 2).unwrap());
    let theirs =
        |x: &[Tensor]| slow_attention(swapped(&x[0]).each_ref(), 0.3, true)?.transpose(1, 2);
    let attention = Attention::new().causal(true).scale(0.3);
    let positions_first = |x: &[Tensor]| {
        let [q, k, v] = parts(&x[0]);
        attention.clone().heads_first(false).forward(&q, &k, &v)
    };
    let heads_first = |x: &[Tensor]| {
        let [q, k, v] = swapped(&x[0]);
        attention.forward(&q, &k, &v)?.transpose(1, 2)
    };
    assert_matches_within(2.0, &[&[2, 5, 4, 32]], positions_first, theirs)?;
    assert_matches_within(2.0, &[&[2, 5, 4, 32]], heads_first, theirs)
}

/// The second sequence has 2 of 4 queries and 3 of 5 keys, and the third has none.
#[test]
fn padding_may_hold_nan() -> Outcome {
    let valid = [[4, 2, 0], [5, 3, 0], [5, 3, 0]];
    let inputs = [0, 1, 2].map(|i| noise(&[3, 1, valid[i][0], 32], i, DType::F16).unwrap());
    // Each sequence cut to its length, and then filled up again.
    let padded = |x: &Tensor, lengths: [usize; 3], filler: f64| {
        let sequence = |b: usize| {
            let rest =
                (x.narrow(2, lengths[b], lengths[0] - lengths[b])?.get(b)?.zeros_like()? + filler)?;
            Tensor::cat(&[x.get(b)?.narrow(1, 0, lengths[b])?, rest], 1)
        };
        Tensor::stack(&[sequence(0)?, sequence(1)?, sequence(2)?], 0)
    };
    let results = |y: Tensor, vars: &[Var; 3]| -> Result<Vec<Tensor>> {
        let grads = y.to_dtype(DType::F32)?.sqr()?.sum_all()?.backward()?;
        Ok([y].into_iter().chain(vars.iter().map(|var| grads.get(var).unwrap().clone())).collect())
    };

    let vars =
        inputs.each_ref().map(|x| Var::from_tensor(&x.to_dtype(DType::F32).unwrap()).unwrap());
    let alone = |b: usize| {
        let cut = [0, 1, 2]
            .map(|i| vars[i].narrow(0, b, 1)?.narrow(2, 0, valid[i][b]))
            .map(Result::unwrap);
        slow_attention(cut.each_ref(), 0.5, true)?.pad_with_zeros(2, 0, 4 - valid[0][b])
    };
    let expected =
        results(Tensor::cat(&[alone(0)?, alone(1)?], 0)?.pad_with_zeros(0, 0, 1)?, &vars)?;

    on_each_path(|device, _| {
        let var = |i: usize| {
            Var::from_tensor(&padded(&inputs[i], valid[i], f64::NAN)?.to_device(device)?)
        };
        let vars = [var(0)?, var(1)?, var(2)?];
        let lengths = |i: usize| Tensor::new(&valid[i].map(|len| len as i64), device);
        let attention = Attention::new()
            .causal(true)
            .scale(0.5)
            .lengths(&lengths(0)?)
            .key_lengths(&lengths(1)?);
        let found = results(attention.forward(&vars[0], &vars[1], &vars[2])?, &vars)?;
        found
            .iter()
            .zip(&expected)
            .try_for_each(|(found, expected)| assert_close(found, expected, 1e-2))
    })
}

#[test]
fn bad_arguments_are_named_and_no_keys_give_zeros() -> Outcome {
    on_each_path(|device, _| {
        let ones = |shape: &[usize]| Tensor::ones(shape, DType::F16, device).unwrap();
        let (q, attention) = (ones(&[1, 4, 2, 32]), Attention::new());
        assert_says(
            attention.forward(&ones(&[4, 2, 32]), &q, &q),
            &["`q` of `attention`", "four axes"],
        );
        assert_says(attention.forward(&q, &ones(&[1, 3, 2, 32]), &q), &["`k`", "divides 4"]);
        assert_says(attention.forward(&q, &q, &ones(&[1, 4, 3, 32])), &["`v`", "[1, 4, 2, 32]"]);
        assert_says(attention.forward(&q, &q, &q.to_dtype(DType::F32)?), &["`v`", "pass f16"]);
        assert_says(attention.clone().scale(0.0).forward(&q, &q, &q), &["`scale` is 0"]);
        let lengths = Tensor::new(&[3_u32], device)?;
        let two = Tensor::new(&[1_u32, 1], device)?;
        assert_says(attention.clone().lengths(&two).forward(&q, &q, &q), &["`lengths`", "[1]"]);
        let (padded, longer) = (attention.clone().lengths(&lengths), ones(&[1, 4, 3, 32]));
        assert_eq!(values(&padded.forward(&q, &q, &q)?)?, [1.0; 256]);
        assert_says(padded.forward(&q, &longer, &longer), &["`key_lengths`"]);
        let none = Tensor::zeros((1, 4, 0, 32), DType::F16, device)?;
        assert_eq!(values(&attention.forward(&q, &none, &none)?)?, [0.0; 256]);
        Ok(())
    })
}
