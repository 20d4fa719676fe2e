//! Whole runs beside libtorch's own optimizers.

use anyhow::Result;
use fusedstep_tch::{
    Adagrad, Adam, AnyAlgorithm, Lamb, Lion, LossScale, MatrixLayout, Muon, NovoGrad, Optimizer,
    Sgd, WeightDecay,
};
use tch::nn::{self, OptimizerConfig};
use tch::{Device, Kind};

use crate::support::*;

on_each_device!(
    adam_and_sgd_match_libtorch,
    scaling_and_clipping_match_libtorch,
    numbered_groups_take_their_own_rates,
    every_algorithm_lowers_the_loss,
    an_overflow_skips_the_step_and_lowers_the_scale,
    master_weights_keep_updates_too_small_for_their_variable,
    the_average_swaps_in_and_out,
);

fn adam_and_sgd_match_libtorch(device: Device) -> Result<()> {
    fn compare(device: Device, stock: impl OptimizerConfig, fused: AnyAlgorithm) -> Result<()> {
        let [theirs, ours] = [(); 2].map(|()| model(Kind::Float, device));
        let mut stock = stock.build(&theirs, 0.05)?;
        (0..6).for_each(|step| stock.backward_step(&loss(&theirs, step)));
        train(&mut Optimizer::new(&ours, fused)?, &ours, 0..6)?;
        assert_close(&weights(&ours), &weights(&theirs));
        assert_eq!(values(&var(&ours, "buffer")), [1.0; 3]);
        Ok(())
    }
    let (l2, sgd) = (WeightDecay::L2(0.1), Sgd::new(0.05).momentum(0.9));
    let stock_sgd = nn::Sgd { momentum: 0.9, ..Default::default() };
    compare(device, nn::AdamW::default(), Adam::adamw(0.05).into())?;
    compare(device, nn::AdamW::default().amsgrad(true), Adam::adamw(0.05).amsgrad(true).into())?;
    compare(device, nn::Adam::default().wd(0.1), Adam::new(0.05).weight_decay(l2).into())?;
    compare(device, nn::Sgd { dampening: 0.5, ..stock_sgd }, sgd.dampening(0.5).into())?;
    let nesterov = nn::Sgd { nesterov: true, wd: 0.1, ..stock_sgd };
    compare(device, nesterov, sgd.nesterov(true).weight_decay(l2).into())
}

// With SGD, because Adam would hide a wrong scale.
fn scaling_and_clipping_match_libtorch(device: Device) -> Result<()> {
    for limit in [2.0, 1000.0] {
        let [theirs, ours] = [(); 2].map(|()| model(Kind::Float, device));
        let mut stock = nn::Sgd::default().build(&theirs, 0.1)?;
        let scale = LossScale::dynamic().initial(256.0).growth_interval(2);
        let mut fused = Optimizer::builder(&ours)
            .group("all", Sgd::new(0.1), |_| true)
            .build_with(|options| options.loss_scale(scale).clip_global_norm(limit))?;
        (0..5).for_each(|step| stock.backward_step_clip_norm(&loss(&theirs, step), limit));
        train(&mut fused, &ours, 0..5)?;
        assert_close(&weights(&ours), &weights(&theirs));
        let report = fused.wait_report()?;
        assert_eq!((report.step, report.loss_scale), (5, 1024.0));
        assert!((2.0..1000.0).contains(&report.grad_norm), "only one of the limits clips");
    }
    Ok(())
}

fn numbered_groups_take_their_own_rates(device: Device) -> Result<()> {
    let [theirs, ours] = [(); 2].map(|()| model(Kind::Float, device));
    let mut stock = nn::Sgd::default().build(&theirs, 0.1)?;
    stock.set_lr_group(1, 0.3);
    stock.backward_step(&loss(&theirs, 0));
    let mut fused = Optimizer::new(&ours, Sgd::new(0.1))?;
    fused.set_group_lr("1", 0.3)?;
    train(&mut fused, &ours, [0])?;
    assert_close(&weights(&ours), &weights(&theirs));
    let names: Vec<_> = fused.inner().param_names().collect();
    assert_eq!(names, ["empty", "kernel", "matrix", "scalar", "bias"]);
    Ok(())
}

fn every_algorithm_lowers_the_loss(device: Device) -> Result<()> {
    let check = |vars: &nn::VarStore, mut optimizer: Optimizer<AnyAlgorithm>| {
        let losses = || ["matrix", "bias", "kernel"].map(|name| values(&loss_of(vars, &[name], 0)));
        let before = losses();
        train(&mut optimizer, vars, [0; 3])?;
        assert!(losses().iter().zip(&before).all(|(now, before)| now < before), "{optimizer:?}");
        anyhow::Ok(())
    };
    let lr = 0.02;
    let algorithms: [AnyAlgorithm; 4] = [
        Adagrad::new(lr).into(),
        Lamb::new(lr).into(),
        Lion::new(lr).into(),
        NovoGrad::new(lr).into(),
    ];
    for settings in algorithms {
        let vars = model(Kind::Float, device);
        check(&vars, Optimizer::new(&vars, settings)?)?;
    }
    let vars = model(Kind::Float, device);
    let muon = Muon::new(lr).layout("kernel", MatrixLayout::convolution());
    let optimizer = Optimizer::builder(&vars).muon_with_adamw(muon, Adam::new(lr), &[]).build()?;
    assert!(optimizer.inner().param_names().take(2).eq(["kernel", "matrix"]));
    check(&vars, optimizer)
}

fn an_overflow_skips_the_step_and_lowers_the_scale(device: Device) -> Result<()> {
    let vars = model(Kind::Half, device);
    let mut optimizer = Optimizer::builder(&vars)
        .group("all", Adam::adamw(0.1), |_| true)
        .build_with(|options| options.loss_scale(LossScale::dynamic()).watch_gradients())?;
    let before = weights(&vars);
    // A gradient of 1.5, which fits `f16` at half the first scale.
    let loss = || var(&vars, "bias").sum(Kind::Float) * 1.5;
    optimizer.backward_step(&loss())?;
    let report = optimizer.wait_report()?;
    assert_eq!((report.skipped, report.step, report.loss_scale), (true, 0, 32_768.0));
    assert_eq!(optimizer.grad_norms()?.expect("a step has finished").overflowed(), ["bias"]);
    assert_eq!(weights(&vars), before);

    optimizer.backward_step(&loss())?;
    assert_close(&[optimizer.wait_report()?.grad_norm], &[1.5 * 7.0_f32.sqrt()]);
    assert_ne!(weights(&vars), before);
    Ok(())
}

fn master_weights_keep_updates_too_small_for_their_variable(device: Device) -> Result<()> {
    for kind in [Kind::Half, Kind::BFloat16] {
        let vars = nn::VarStore::new(device);
        let x = vars.root().add("x", tch::Tensor::ones([3], (kind, device)), true);
        let mut optimizer = Optimizer::new(&vars, Sgd::new(1e-4))?;
        (0..40).try_for_each(|_| optimizer.backward_step(&x.sum(Kind::Float)))?;
        let master = optimizer.read_master("x")?;
        assert_close(&master, &[0.996; 3]);
        assert_eq!(values(&x), values(&tch::Tensor::from_slice(&master).to_kind(kind)));
    }
    Ok(())
}

fn the_average_swaps_in_and_out(device: Device) -> Result<()> {
    let vars = nn::VarStore::new(device);
    let mut x = vars.root().zeros("x", &[1]);
    let builder = Optimizer::builder(&vars).group("all", Sgd::new(1.0), |_| true);
    let mut optimizer = builder.build_with(|options| options.moving_average(0.75))?;
    // The average starts from the value at the first step.
    let _ = tch::no_grad(|| x.fill_(1.0));
    optimizer.backward_step(&x.sum(Kind::Float))?;
    optimizer.swap_in_average()?;
    assert_eq!(values(&x), [0.75]);
    optimizer.swap_out_average()?;
    assert_eq!(values(&x), [0.0]);
    Ok(())
}
