//! Loss scaling and clipping, through candle's own backward pass.

use candle_core::{DType, Tensor};
use fusedstep::{LossScaler, Stream};
use fusedstep_candle::{LossScale, Optimizer, Sgd, open_device};

use crate::support::*;

#[test]
fn an_overflow_skips_every_group_until_the_scale_fits() -> Outcome {
    on_each_device(|device| {
        let (half, full) = (var(&[4.0], DType::F16, device)?, var(&[4.0], DType::F32, device)?);
        let mut optimizer = Optimizer::builder(device)
            .group("half", Sgd::new(1.0), [("half", half.clone())])
            .group("full", Sgd::new(0.5), [("full", full.clone())])
            .build_with(|options| options.loss_scale(LossScale::dynamic().initial(131_072.0)))?;
        // The gradient in `f16` is the scale, which must fall below 65,504.
        for (skipped, scale, after) in [
            (true, 65_536.0, [[4.0], [4.0]]),
            (true, 32_768.0, [[4.0], [4.0]]),
            (false, 32_768.0, [[3.0], [3.5]]),
        ] {
            let loss = (half.to_dtype(DType::F32)? + full.as_tensor())?.sum_all()?;
            candle_nn::Optimizer::backward_step(&mut optimizer, &loss)?;
            let report = optimizer.wait_report()?;
            assert_eq!((report.skipped, report.loss_scale), (skipped, scale));
            assert_eq!([values(&half)?, values(&full)?], after);
            assert_eq!(optimizer.poll_report(), None);
        }
        Ok(())
    })
}

#[test]
fn clipping_follows_unscaling_and_spans_the_groups() -> Outcome {
    on_each_device(|device| {
        let (x, y) = (var(&[0.0], DType::F32, device)?, var(&[0.0], DType::F32, device)?);
        let mut optimizer = Optimizer::builder(device)
            .group("x", Sgd::new(1.0), [("x", x.clone())])
            .group("y", Sgd::new(1.0), [("y", y.clone())])
            .build_with(|options| {
                options.loss_scale(LossScale::fixed(64.0)).clip_global_norm(1.0)
            })?;
        optimizer.backward_step(&(x.affine(3.0, 0.0)? + y.affine(4.0, 0.0)?)?)?;
        assert_eq!(optimizer.wait_report()?.grad_norm, 5.0);
        let (x, y) = (values(&x)?[0], values(&y)?[0]);
        assert!((x + 0.6).abs() < 1e-6 && (y + 0.8).abs() < 1e-6, "{x} {y}");
        Ok(())
    })
}

#[test]
fn a_scaled_loss_is_wide_enough_for_the_product() -> Outcome {
    on_each_device(|device| {
        let mut optimizer = Optimizer::<Sgd>::builder(device)
            .build_with(|options| options.loss_scale(LossScale::fixed(65_536.0)))?;
        for (dtype, wide) in [(DType::F16, DType::F32), (DType::F64, DType::F64)] {
            let scaled = optimizer.scale(&Tensor::new(3.0_f32, device)?.to_dtype(dtype)?)?;
            assert_eq!((scaled.dtype(), values(&scaled)?), (wide, vec![196_608.0]));
        }
        Ok(())
    })
}

#[test]
fn optimizers_can_share_a_scaler() -> Outcome {
    on_each_device(|device| {
        let stream = Stream::new(&open_device(device)?)?;
        let mut scaler = LossScaler::new(&stream, LossScale::dynamic().initial(65_536.0))?;
        let (half, full) = (var(&[4.0], DType::F16, device)?, var(&[4.0], DType::F32, device)?);
        let [first, second] = [&half, &full].map(|var| {
            let builder = Optimizer::builder(device).group("all", Sgd::new(1.0), named([var]));
            builder.build_with(|options| options.shared_scaler(&scaler))
        });
        let (mut first, mut second) = (first?, second?);

        let loss = (half.to_dtype(DType::F32)? + full.as_tensor())?;
        let grads = first.scale(&loss)?.backward()?;
        first.step(&grads)?;
        second.step(&grads)?;
        scaler.update(second.stream())?;
        assert_eq!([values(&half)?, values(&full)?], [[4.0], [3.0]]);
        assert_eq!(values(&second.scale(&loss.ones_like()?)?)?, [32_768.0]);
        Ok(())
    })
}
