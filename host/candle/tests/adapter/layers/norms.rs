//! Layer norm, RMS norm, softmax and weight norm.

use candle_core::{D, DType, Module, Result, Tensor};
use candle_nn::ops::{layer_norm_slow, rms_norm_slow, softmax};
use fusedstep_candle::layers::{LayerNorm, RmsNorm, Softmax, ops};

use super::compare::*;
use crate::support::*;

const ROWS: &[usize] = &[2, 3, 24];
const COLUMNS: &[usize] = &[24];

#[test]
fn layer_norm_matches_candles_slow_one() -> Outcome {
    assert_matches(
        &[ROWS, COLUMNS, COLUMNS],
        |x| LayerNorm::new(x[1].clone(), x[2].clone(), 0.01).forward(&x[0]),
        |x| layer_norm_slow(&x[0], &x[1], &x[2], 0.01),
    )?;
    let ones = Tensor::ones(COLUMNS, DType::F32, &candle_core::Device::Cpu)?;
    let theirs = |x: &[Tensor]| layer_norm_slow(&x[0], &ones, &ones.zeros_like()?, 1e-5);
    assert_matches(&[ROWS], |x| ops::layer_norm(&x[0], None, None, 1e-5), theirs)
}

#[test]
fn rms_norm_matches_candles_slow_one_with_an_offset_or_f32_weights() -> Outcome {
    assert_matches(
        &[ROWS, COLUMNS],
        |x| ops::rms_norm(&x[0], &x[1].to_dtype(DType::F32)?, 0.01),
        |x| rms_norm_slow(&x[0], &x[1], 0.01),
    )?;
    assert_matches(
        &[ROWS, COLUMNS],
        |x| RmsNorm::new(x[1].clone(), 1e-6).weight_offset(1.0).forward(&x[0]),
        |x| rms_norm_slow(&x[0], &(&x[1] + 1.0)?, 1e-6),
    )
}

#[test]
fn the_residual_gets_the_gradients_of_whichever_outputs_are_used() -> Outcome {
    type Use = fn((Tensor, Tensor)) -> Result<Tensor>;
    let uses: [Use; 2] = [|(y, sum)| Tensor::cat(&[y, sum], 0), |(y, _)| Ok(y)];
    for used in uses {
        let ours = |x: &[Tensor]| {
            used(
                LayerNorm::new(x[2].clone(), x[3].clone(), 1e-5)
                    .forward_with_residual(&x[0], &x[1])?,
            )
        };
        assert_matches_within(2.0, &[ROWS, ROWS, COLUMNS, COLUMNS], ours, |x| {
            let sum = (&x[0] + &x[1])?;
            used((layer_norm_slow(&sum, &x[2], &x[3], 1e-5)?, sum))
        })?;
    }
    let only_the_sum = |x: &[Tensor]| {
        let weight = Tensor::ones(COLUMNS, x[0].dtype(), x[0].device())?;
        Ok(RmsNorm::new(weight, 1e-5).forward_with_residual(&x[0], &x[1])?.1)
    };
    assert_matches(&[ROWS, ROWS], only_the_sum, |x| &x[0] + &x[1])
}

#[test]
fn softmax_matches_candles_slow_one() -> Outcome {
    let theirs = |x: &[Tensor]| softmax(&(&x[0] * 2.5)?, D::Minus1);
    assert_matches(&[ROWS], |x| Softmax::new(2.5).forward(&x[0]), theirs)
}

#[test]
fn a_wholly_masked_row_gives_zeros() -> Outcome {
    on_each_path(|device, _| {
        let x = var(
            &[0.0, f32::NEG_INFINITY, f32::NEG_INFINITY, f32::NEG_INFINITY],
            DType::F32,
            device,
        )?;
        let y = ops::softmax_last_dim(&x.reshape((2, 2))?)?;
        assert_eq!(values(&y)?, [1.0, 0.0, 0.0, 0.0]);
        assert_eq!(values(y.sqr()?.sum_all()?.backward()?.get(&x).unwrap())?, [0.0; 4]);
        Ok(())
    })
}

#[test]
fn weight_norm_matches_its_formula_on_each_axis() -> Outcome {
    let kinds: [(_, &[usize], &[usize]); 3] =
        [(Some(0), &[3, 1, 1], &[1, 2]), (Some(2), &[1, 1, 5], &[0, 1]), (None, &[], &[0, 1, 2])];
    kinds.into_iter().try_for_each(|(dim, gains, summed)| {
        assert_matches(
            &[&[3, 4, 5], gains],
            |x| ops::weight_norm(&x[0], &x[1], dim),
            |x| x[0].broadcast_div(&x[0].sqr()?.sum_keepdim(summed)?.sqrt()?)?.broadcast_mul(&x[1]),
        )
    })
}
