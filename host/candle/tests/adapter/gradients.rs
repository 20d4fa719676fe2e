//! Gradients that are missing, strided, shared or accumulated.

use candle_core::{DType, Tensor, Var};
use fusedstep_candle::{Adam, Error, Optimizer};

use crate::support::*;

#[test]
fn a_variable_without_a_gradient_is_left_alone() -> Outcome {
    on_each_device(|device| {
        let (used, unused) = (var(&[1.0], DType::F32, device)?, var(&[2.0], DType::F16, device)?);
        let all = named([&used, &unused]);
        let mut optimizer =
            Optimizer::builder(device).group("all", Adam::adamw(0.5), all).build()?;
        optimizer.backward_step(&used.sum_all()?)?;
        optimizer.accumulate(&used.sum_all()?.backward()?, 1.0)?;
        optimizer.step_accumulated()?;
        assert!(values(&used)?[0] < 0.0);
        assert_eq!(values(&unused)?, [2.0]);
        assert_eq!(optimizer.inner().step_counts(optimizer.stream())?, [2, 0]);
        Ok(())
    })
}

#[test]
fn a_gradient_of_any_layout_and_type_is_read_as_candle_reads_it() -> Outcome {
    on_each_device(|device| {
        for dtype in [DType::F32, DType::F16, DType::BF16] {
            let source = wave((6, 5), 0, dtype, device)?;
            let before = values(&source)?;
            // All share one storage. The last two are contiguous, overlap, and are not aligned.
            let layouts = [
                source.t()?,
                source.narrow(1, 1, 3)?,
                source.get(2)?.broadcast_as((4, 5))?,
                source.narrow(0, 1, 3)?,
                source.get(3)?,
            ];
            let zeros = layouts.iter().map(|grad| Var::zeros(grad.shape(), DType::F32, device));
            let vars = zeros.collect::<Result<Vec<_>, _>>()?;
            subtractor(&Vec::from_iter(&vars))?.step(&grads(vars.iter().zip(layouts.clone())))?;
            for (var, grad) in vars.iter().zip(&layouts) {
                assert_eq!(values(&var.neg()?)?, values(grad)?);
            }
            assert_eq!(values(&source)?, before);
        }
        Ok(())
    })
}

#[test]
fn gradients_may_be_dropped_and_their_memory_reused_at_once() -> Outcome {
    on_each_device(|device| {
        let len = if device.is_cuda() { 1 << 24 } else { 100 };
        let x = Var::zeros(len, DType::F32, device)?;
        let mut optimizer = subtractor(&[&x])?;
        let state = optimizer.stream().device().clone();
        let allocated = state.allocated_bytes();
        for _ in 0..20 {
            optimizer.step(&grads([(&x, x.ones_like()?)]))?;
            drop(x.zeros_like()?);
        }
        assert_eq!([values(&x.min(0)?)?, values(&x.max(0)?)?], [[-20.0]; 2]);
        // Every test shares the emulator, and its count.
        assert!(state.is_emulator() || state.allocated_bytes() == allocated);
        Ok(())
    })
}

#[test]
fn micro_batches_are_summed_in_f32_and_cleared_by_the_step() -> Outcome {
    on_each_device(|device| {
        let (x, y) = (var(&[0.0], DType::F32, device)?, var(&[0.0], DType::F32, device)?);
        let grad = |value: f32| Tensor::new(&[value], device)?.to_dtype(DType::BF16);
        let mut optimizer = subtractor(&[&x, &y])?;
        optimizer.accumulate(&grads([(&x, grad(256.0)?), (&y, grad(2.0)?)]), 0.5)?;
        optimizer.accumulate(&grads([(&x, grad(1.0)?)]), 0.5)?;
        optimizer.step_accumulated()?;
        assert_eq!([values(&x)?, values(&y)?], [[-128.5], [-1.0]]);

        optimizer.accumulate(&grads([(&x, grad(1.0)?)]), 1.0)?;
        optimizer.step_accumulated()?;
        assert_eq!(values(&x)?, [-129.5]);
        assert_eq!(optimizer.inner().step_counts(optimizer.stream())?, [2, 1]);
        Ok(())
    })
}

#[test]
fn a_step_is_refused_while_sums_are_pending() -> Outcome {
    on_each_device(|device| {
        let (x, unused) = (var(&[0.0], DType::F32, device)?, var(&[0.0], DType::F32, device)?);
        let (mut optimizer, one) = (subtractor(&[&x, &unused])?, grads([(&x, x.ones_like()?)]));
        optimizer.accumulate(&one, 4.0)?;
        assert!(matches!(optimizer.step(&one), Err(Error::PendingSums)));
        assert!(matches!(optimizer.backward_step(&x.sum_all()?), Err(Error::PendingSums)));
        assert_eq!(values(&x)?, [0.0]);

        optimizer.step_accumulated()?;
        optimizer.step(&one)?;
        assert_eq!(values(&x)?, [-5.0]);
        Ok(())
    })
}

#[test]
fn an_empty_variable_is_stepped_and_saved_with_the_others() -> Outcome {
    on_each_device(|device| {
        for dtype in [DType::F32, DType::BF16] {
            let (empty, x) = (Var::zeros((0, 3), dtype, device)?, var(&[3.0], dtype, device)?);
            let both = grads([(&empty, empty.zeros_like()?), (&x, x.ones_like()?)]);
            subtractor(&[&empty])?.step(&both)?;

            let (mut optimizer, file) =
                (subtractor(&[&empty, &x])?, tempfile::NamedTempFile::new()?);
            optimizer.step(&both)?;
            optimizer.save(&file)?;
            optimizer.load(&file)?;
            optimizer.accumulate(&both, 1.0)?;
            optimizer.step_accumulated()?;
            assert!(optimizer.read_master("a")?.is_empty());
            assert_eq!(values(&x)?, [1.0]);
        }
        Ok(())
    })
}
