//! Steps give fusedstep's own results, and those of candle's optimizers.

use candle_core::{DType, Device, Var};
use candle_nn::{Optimizer as _, ParamsAdamW, VarMap};
use fusedstep::{Buffer, Stream, Update};
use fusedstep_candle::*;

use crate::support::*;

/// Against fusedstep on `f32` buffers of its own, which a master weight follows bit for bit.
fn matches_the_library<A: Algorithm>(device: &Device, first: A, second: A) -> Outcome {
    let vars = mixed_vars(device)?;
    let all = named(&vars);
    let mut ours = Optimizer::builder(device)
        .group("first", first, all[..2].to_vec())
        .group("second", second, all[2..].to_vec())
        .build_with(|options| options.loss_scale(LossScale::fixed(4.0)).clip_global_norm(2.0))?;

    let stream = Stream::new(&open_device(device)?)?;
    let buffer = |tensor: &_| -> Outcome<_> { Ok(Buffer::from_slice(&stream, &values(tensor)?)?) };
    let mut params = vars.iter().map(|var| buffer(var)).collect::<Outcome<Vec<_>>>()?;
    let mut library = fusedstep::Optimizer::builder(&stream)
        .group("first", first, ('a'..).zip(&params[..2]))
        .group("second", second, ('c'..).zip(&params[2..]))
        .loss_scale(LossScale::fixed(4.0))
        .clip_global_norm(2.0)
        .build()?;

    for step in 0..3 {
        let grads = wave_grads(&vars, step)?;
        ours.step(&grads)?;
        let copies = vars.iter().map(|var| buffer(grads.get(var).unwrap()));
        let copies = copies.collect::<Outcome<Vec<_>>>()?;
        library.step(&stream, params.iter_mut().zip(&copies).map(|(p, g)| Update::new(p, g)))?;
        assert_eq!(ours.wait_report()?, library.wait_report(&stream)?);
        ours.set_group_lr("second", 0.02)?;
        library.set_group_lr(&stream, "second", 0.02)?;
    }
    for ((var, param), start) in vars.iter().zip(&params).zip(mixed_vars(device)?) {
        let expected = candle_core::Tensor::new(param.to_vec(&stream)?, &Device::Cpu)?;
        assert_eq!(values(var)?, values(&expected.to_dtype(var.dtype())?)?);
        assert_ne!(values(var)?, values(&start)?);
    }
    Ok(())
}

#[test]
fn every_algorithm_matches_the_library_with_groups_scaling_and_clipping() -> Outcome {
    on_each_device(|device| {
        matches_the_library(device, Adam::adamw(0.1), Adam::new(0.05).amsgrad(true))?;
        matches_the_library(device, Sgd::new(0.5).momentum(0.9), Sgd::new(2.0))?;
        matches_the_library(device, Adagrad::new(0.1), Adagrad::new(0.05))?;
        matches_the_library(device, NovoGrad::new(0.5), NovoGrad::new(0.25))?;
        matches_the_library(device, Lamb::new(0.1), Lamb::new(0.05))
    })
}

/// Fits a matrix through candle's trait alone, lowering the rate as it goes.
fn fit<O: candle_nn::Optimizer>(device: &Device, config: O::Config) -> Outcome<Vec<f32>> {
    let weight = Var::from_tensor(&wave((4, 3), 0, DType::F32, device)?)?;
    let counter = Var::zeros(1, DType::U32, device)?;
    let inputs = wave((5, 4), 1, DType::F32, device)?;
    let mut optimizer = O::new(vec![counter, weight.clone()], config)?;
    for _ in 0..10 {
        optimizer.backward_step(&(inputs.matmul(&weight)? - 1.0)?.sqr()?.mean_all()?)?;
        optimizer.set_learning_rate(0.9 * optimizer.learning_rate());
    }
    values(&weight)
}

#[test]
fn it_stands_in_for_candles_adamw_and_sgd() -> Outcome {
    on_each_device(|device| {
        let adamw = ParamsAdamW { lr: 0.1, ..ParamsAdamW::default() };
        let pairs = [
            (
                fit::<Optimizer<_>>(device, Adam::adamw(0.1))?,
                fit::<candle_nn::AdamW>(device, adamw)?,
            ),
            (fit::<Optimizer<_>>(device, Sgd::new(0.1))?, fit::<candle_nn::SGD>(device, 0.1)?),
        ];
        for (ours, theirs) in pairs {
            assert!(
                ours.iter().zip(&theirs).all(|(a, b)| (a - b).abs() < 2e-6),
                "{ours:?} {theirs:?}"
            );
        }
        Ok(())
    })
}

#[test]
fn an_optimizer_may_have_no_variables() -> Outcome {
    let mut optimizer = Optimizer::empty(Sgd::new(0.5))?;
    optimizer.step(&grads([]))?;
    optimizer.step_accumulated()?;
    assert_eq!((optimizer.learning_rate(), optimizer.wait_report()?.step), (0.5, 2));
    Ok(())
}

#[test]
fn the_order_of_a_group_changes_nothing() -> Outcome {
    let map = VarMap::new();
    for name in ["b", "c", "a"] {
        map.get(1, name, candle_nn::Init::Const(0.0), DType::F32, &Device::Cpu)?;
    }
    let mut vars: Vec<_> = named_vars(&map).collect();
    assert!(vars.iter().map(|(name, _)| name).eq(["a", "b", "c"]));

    let only_a = grads([(&vars[0].1, vars[0].1.ones_like()?)]);
    vars.reverse();
    let mut optimizer =
        Optimizer::builder(&Device::Cpu).group("all", Sgd::new(1.0), vars).build()?;
    optimizer.step(&only_a)?;
    assert_eq!(optimizer.inner().step_counts(optimizer.stream())?, [1, 0, 0]);
    Ok(())
}

#[test]
fn values_set_before_the_first_step_or_reloaded_after_it_are_kept() -> Outcome {
    on_each_device(|device| {
        let (half, full) = (var(&[1.0], DType::BF16, device)?, var(&[1.0], DType::F32, device)?);
        let mut optimizer = subtractor(&[&half, &full])?;
        let ones = grads([(&half, half.ones_like()?), (&full, full.ones_like()?)]);
        let set = |x: &Var, value| -> Outcome { Ok(x.set(&(x.ones_like()? * value)?)?) };

        set(&half, 8.0)?;
        optimizer.step(&ones)?;
        set(&full, 16.0)?;
        optimizer.step(&ones)?;
        assert_eq!([values(&half)?, values(&full)?], [[6.0], [15.0]]);

        set(&half, 32.0)?;
        optimizer.reload_vars()?;
        optimizer.step(&ones)?;
        assert_eq!(values(&half)?, [31.0]);
        Ok(())
    })
}

#[test]
fn steps_too_small_for_the_variables_type_add_up() -> Outcome {
    on_each_device(|device| {
        let x = var(&[256.0], DType::BF16, device)?;
        let mut optimizer = subtractor(&[&x])?;
        for _ in 0..8 {
            optimizer.step(&grads([(&x, (x.ones_like()? * 0.25)?)]))?;
        }
        assert_eq!(values(&x)?, [254.0]);
        Ok(())
    })
}
