//! Mixed groups, watching, steering and the moving average, through the adapter.

use candle_core::{DType, Var};
use candle_nn::Optimizer as _;
use fusedstep_candle::{AnyAlgorithm, Lion, LossScale, Optimizer, Sgd, StateFormat};

use crate::support::*;

/// A gradient of `value` for every element of each variable.
fn constant(pairs: &[(&Var, f64)]) -> Outcome<candle_core::backprop::GradStore> {
    let grad = |&(var, value): &(&Var, f64)| var.ones_like()? * value;
    let tensors = pairs.iter().map(grad).collect::<Result<Vec<_>, _>>()?;
    Ok(grads(pairs.iter().map(|pair| pair.0).zip(tensors)))
}

#[test]
fn groups_of_different_algorithms_and_formats_share_one_clip_and_skip() -> Outcome {
    on_each_device(|device| {
        let (a, b) = (var(&[1.0], DType::BF16, device)?, var(&[1.0], DType::F32, device)?);
        let mut optimizer = Optimizer::<AnyAlgorithm>::builder(device)
            .group("matrices", Lion::new(0.25).into(), [("a", a.clone())])
            .group("rest", Sgd::new(1.0).into(), [("b", b.clone())])
            .build_with(|options| {
                let options = options.group_state_format("matrices", StateFormat::EightBit);
                options.clip_global_norm(1.0).watch_gradients()
            })?;
        optimizer.step(&constant(&[(&a, f64::NAN), (&b, 4.0)])?)?;
        optimizer.step(&constant(&[(&a, 3.0), (&b, 4.0)])?)?;
        assert_eq!(values(&a)?, [0.75]);
        assert!((values(&b)?[0] - 0.2).abs() < 1e-6);

        assert_eq!(optimizer.wait_report()?.skipped_steps, 1);
        assert_eq!(
            Vec::from_iter(optimizer.grad_norms()?.unwrap().iter()),
            [("a", 3.0), ("b", 4.0)]
        );
        assert_eq!(optimizer.last_skipped_norms()?.unwrap().overflowed(), ["a"]);
        Ok(())
    })
}

#[test]
fn candles_schedules_drive_different_rates_in_proportion() -> Outcome {
    on_each_device(|device| {
        let (a, b) = (var(&[0.0], DType::F32, device)?, var(&[0.0], DType::F32, device)?);
        let mut optimizer = Optimizer::builder(device)
            .group("frozen", Sgd::new(0.0), named([]))
            .group("head", Sgd::new(2.0), [("a", a.clone())])
            .group("body", Sgd::new(0.5), [("b", b.clone())])
            .build()?;
        let ones = constant(&[(&a, 1.0), (&b, 1.0)])?;
        for (lr, expected) in [(0.0, 0.0), (1.0, -1.0), (4.0, -5.0)] {
            optimizer.set_learning_rate(lr);
            optimizer.step(&ones)?;
            assert_eq!(optimizer.learning_rate(), lr);
            assert_eq!([values(&a)?, values(&b)?], [[expected], [expected / 4.0]]);
        }
        optimizer.set_learning_rate(-1.0);
        assert_says(optimizer.step(&ones), &["`lr_multiplier`"]);
        Ok(())
    })
}

#[test]
fn a_group_joins_candles_schedule_in_proportion_wherever_that_stands() -> Outcome {
    on_each_device(|device| {
        for lowest in [0.0, 1.0 / 1024.0] {
            let (a, b) = (var(&[0.0], DType::F32, device)?, var(&[0.0], DType::F32, device)?);
            let mut optimizer = subtractor(&[&a])?;
            optimizer.set_learning_rate(0.5);
            optimizer.set_learning_rate(lowest);
            optimizer.add_group("body", Sgd::new(0.25), [("b", b.clone())])?;
            assert_eq!(optimizer.learning_rate(), lowest);
            optimizer.set_learning_rate(2.0);
            optimizer.step(&constant(&[(&a, 1.0), (&b, 1.0)])?)?;
            assert_eq!([values(&a)?, values(&b)?], [[-2.0], [-0.5]]);
        }
        Ok(())
    })
}

#[test]
fn an_added_variable_can_be_restored_until_its_first_step() -> Outcome {
    on_each_device(|device| {
        let file = tempfile::NamedTempFile::new()?;
        for (steps, loads) in [(false, false), (true, false), (true, true)] {
            let (a, b) = (var(&[0.0], DType::F32, device)?, var(&[3.0], DType::BF16, device)?);
            let mut optimizer = subtractor(&[&a])?;
            if steps {
                optimizer.step(&constant(&[(&a, 1.0)])?)?;
            }
            if loads {
                optimizer.save(&file)?;
                optimizer.load(&file)?;
            }
            optimizer.add_group("body", Sgd::new(1.0), [("b", b.clone())])?;
            b.set(&(b.as_tensor() + 5.0)?)?;
            optimizer.step(&constant(&[(&a, 1.0), (&b, 1.0)])?)?;
            assert_eq!(values(&b)?, [7.0]);
        }
        Ok(())
    })
}

#[test]
fn a_run_is_steered_and_gains_a_group_between_accumulated_steps() -> Outcome {
    on_each_device(|device| {
        let (a, b) = (var(&[0.0], DType::F32, device)?, var(&[0.0], DType::F16, device)?);
        let mut optimizer = Optimizer::builder(device)
            .group("head", Sgd::new(1.0), [("z", a.clone())])
            .build_with(|options| options.loss_scale(LossScale::dynamic()))?;
        let both = constant(&[(&a, 8.0), (&b, 16.0)])?;
        optimizer.set_loss_scale(2.0)?;
        assert_eq!(optimizer.read_accumulated("z")?, None);
        optimizer.accumulate(&both, 0.5)?;
        assert_eq!(optimizer.read_accumulated("z")?, Some(vec![4.0]));
        assert_says(optimizer.add_group("body", Sgd::new(1.0), [("b", b.clone())]), &["pending"]);
        assert_says(optimizer.set_loss_scale(4.0), &["pending"]);
        optimizer.step_accumulated()?;

        optimizer.add_group("body", Sgd::new(1.0), [("b", b.clone())])?;
        optimizer.set_lr_multiplier(0.25)?;
        optimizer.set_clip_global_norm(f64::INFINITY)?;
        optimizer.accumulate(&both, 1.0)?;
        optimizer.step_accumulated()?;
        assert_eq!([values(&a)?, optimizer.read_master("b")?], [[-3.0], [-2.0]]);
        assert_says(optimizer.read_accumulated("c"), &["`c`"]);
        Ok(())
    })
}

#[test]
fn the_average_starts_from_the_values_at_the_first_step_and_swaps() -> Outcome {
    on_each_device(|device| {
        let x = var(&[100.0], DType::F32, device)?;
        let builder = Optimizer::builder(device).group("all", Sgd::new(1.0), named([&x]));
        let mut optimizer = builder.build_with(|options| options.moving_average(0.75))?;
        x.set(&(x.ones_like()? * 8.0)?)?;
        let four = constant(&[(&x, 4.0)])?;
        optimizer.step(&four)?;

        optimizer.swap_in_average()?;
        assert_eq!(values(&x)?, [7.0]);
        assert_says(optimizer.step(&four), &["swap_out_average"]);
        optimizer.swap_out_average()?;
        assert_eq!(values(&x)?, [4.0]);
        Ok(())
    })
}

#[test]
fn reloading_unchanged_variables_loses_no_small_steps() -> Outcome {
    on_each_device(|device| {
        for format in [StateFormat::Full, StateFormat::Remainder] {
            let x = var(&[1.0], DType::BF16, device)?;
            let builder = Optimizer::builder(device).group("all", Sgd::new(1e-4), named([&x]));
            let mut optimizer = builder.build_with(|options| options.state_format(format))?;
            for step in 1..=100 {
                optimizer.step(&constant(&[(&x, 1.0)])?)?;
                if step % 10 == 0 {
                    let kept = x.copy()?;
                    x.set(&x.zeros_like()?)?;
                    x.set(&kept)?;
                    optimizer.reload_vars()?;
                }
            }
            assert!((optimizer.read_master("a")?[0] - 0.99).abs() < 1e-5, "{format:?}");
        }
        Ok(())
    })
}
