//! The cross-entropy, alone and with the output layer.

use candle_core::{DType, Device, Result, Tensor};
use candle_nn::ops::log_softmax;
use fusedstep_candle::layers::{CrossEntropy, Reduction, ops};

use super::compare::*;
use crate::support::*;

/// With every option, for the labels of [`labels`].
fn with_options() -> CrossEntropy {
    CrossEntropy::new()
        .label_smoothing(0.25)
        .z_loss(0.5)
        .soft_cap(0.75)
        .reduction(Reduction::DividedBy(7.0))
}

fn labels(device: &Device) -> Result<Tensor> {
    Tensor::new(&[[9_i64, 0], [3, -100]], device)
}

/// What [`with_options`] should give for 2 × 2 × 10 logits.
fn slow_with_options(logits: &Tensor) -> Result<Tensor> {
    let z = ((logits.reshape((4, 10))?.narrow(0, 0, 3)? / 0.75)?.tanh()? * 0.75)?;
    let labelled = candle_nn::loss::cross_entropy(&z, &Tensor::new(&[9_u32, 0, 3], &Device::Cpu)?)?;
    let (uniform, squares) = (log_softmax(&z, 1)?.mean_all()?.neg()?, z.log_sum_exp(1)?.sqr()?);
    (((labelled * 0.75)? + uniform * 0.25)? + squares.mean_all()? * 0.5)? * (3.0 / 7.0)
}

#[test]
fn the_loss_matches_candles() -> Outcome {
    let labels = |x: &Tensor| Tensor::new(&[2_u32, 0, 16], x.device());
    assert_matches(
        &[&[3, 17]],
        |x| ops::cross_entropy(&x[0], &labels(&x[0])?),
        |x| candle_nn::loss::cross_entropy(&x[0], &labels(&x[0])?),
    )
}

#[test]
fn every_option_matches_its_formula() -> Outcome {
    let ours = |x: &[Tensor]| with_options().loss(&x[0], &labels(x[0].device())?);
    assert_matches(&[&[2, 2, 10]], ours, |x| slow_with_options(&x[0]))
}

#[test]
fn a_padded_vocabulary_counts_only_its_classes() -> Outcome {
    let loss = CrossEntropy::new().classes(10).reduction(Reduction::Sum);
    let labels = |x: &Tensor| Tensor::new(&[9_u32, 0], x.device());
    let theirs = |logits: &Tensor| {
        candle_nn::loss::cross_entropy(&logits.narrow(1, 0, 10)?, &labels(logits)?)? * 2.0
    };
    assert_matches(&[&[2, 16]], |x| loss.loss(&x[0], &labels(&x[0])?), |x| theirs(&x[0]))?;
    assert_matches_within(
        3.0,
        &[&[2, 8], &[16, 8]],
        |x| loss.linear_loss(&x[0], &x[1], &labels(&x[0])?),
        |x| theirs(&x[0].matmul(&x[1].t()?)?),
    )
}

#[test]
fn ignored_rows_give_zeros_even_if_they_hold_nan() -> Outcome {
    on_each_path(|device, _| {
        let logits = var(&[f32::NAN, f32::NAN, 0.0, 0.0], DType::F32, device)?;
        for (labels, loss, grad) in
            [([u32::MAX, 1], 2_f32.ln(), [0.0, 0.0, 0.5, -0.5]), ([u32::MAX; 2], 0.0, [0.0; 4])]
        {
            let (matrix, labels) = (logits.reshape((2, 2))?, Tensor::new(&labels, device)?);
            let found = CrossEntropy::new().ignored_label(-1).loss(&matrix, &labels)?;
            assert_close(&found, &Tensor::new(loss, device)?, 1e-6)?;
            assert_close(
                found.backward()?.get(&logits).unwrap(),
                &Tensor::new(&grad, device)?,
                1e-6,
            )?;
        }
        Ok(())
    })
}

#[test]
fn a_loss_scale_keeps_small_f16_gradients() -> Outcome {
    on_each_path(|device, _| {
        let (logits, label) = (var(&[0.0; 2], DType::F16, device)?, Tensor::new(1_u32, device)?);
        let loss = CrossEntropy::new()
            .reduction(Reduction::DividedBy(2_f64.powi(30)))
            .loss(&logits, &label)?;
        let grads = (loss * 2_f64.powi(30))?.backward()?;
        assert_eq!(values(grads.get(&logits).unwrap())?, [0.5, -0.5]);
        Ok(())
    })
}

#[test]
fn the_fused_output_layer_matches_a_product_and_a_loss() -> Outcome {
    let ours = |x: &[Tensor]| with_options().linear_loss(&x[0], &x[1], &labels(x[0].device())?);
    let theirs = |x: &[Tensor]| slow_with_options(&x[0].broadcast_matmul(&x[1].t()?)?);
    assert_matches_within(3.0, &[&[2, 2, 8], &[10, 8]], ours, theirs)
}

#[test]
fn each_backward_pass_of_the_fused_output_layer_has_its_own_scale() -> Outcome {
    on_each_path(|device, _| {
        for dtype in [DType::F16, DType::BF16] {
            let (x, weight) = (var(&[4.0], dtype, device)?, var(&[3.0, 3.0], dtype, device)?);
            let (loss, label) = (
                CrossEntropy::new().reduction(Reduction::DividedBy(2_f64.powi(30))),
                Tensor::new(1_u32, device)?,
            );
            let loss = loss.linear_loss(&x, &weight.unsqueeze(1)?, &label)?;
            for scale in [2.0, -3.0] {
                let grads = (&loss * (f64::from(scale) * 2_f64.powi(30)))?.backward()?;
                assert_eq!(values(grads.get(&weight).unwrap())?, [2.0 * scale, -2.0 * scale]);
            }
        }
        Ok(())
    })
}
