//! Gradients that are undefined, zeroed, accumulated or ignored.

use anyhow::Result;
use fusedstep_tch::{Adam, LossScale, Muon, Optimizer, Sgd};
use tch::nn::{self, OptimizerConfig};
use tch::{Device, Kind};

use crate::support::*;

on_each_device!(
    unreached_variables_are_left_out_as_in_libtorch,
    zero_grad_zeroes_in_place_and_drop_grad_undefines,
    zero_grad_parts_gradients_that_share_storage,
    micro_batches_add_up,
    frozen_variables_get_no_state,
    a_frozen_variable_ignores_its_old_gradient,
    unfrozen_and_new_variables_join_through_add_group,
);

fn unreached_variables_are_left_out_as_in_libtorch(device: Device) -> Result<()> {
    let [theirs, ours] = [(); 2].map(|()| model(Kind::Float, device));
    let mut stock = nn::AdamW::default().build(&theirs, 0.05)?;
    let mut fused = Optimizer::new(&ours, Adam::adamw(0.05))?;
    for (step, names) in (0..).zip([&["matrix"][..], &["bias", "matrix"], &["kernel"], &["bias"]]) {
        stock.backward_step(&loss_of(&theirs, names, step));
        fused.backward_step(&loss_of(&ours, names, step))?;
    }
    assert_close(&weights(&ours), &weights(&theirs));
    assert_eq!(fused.inner().step_counts(fused.stream())?, [0, 1, 2, 0, 2]);
    Ok(())
}

fn zero_grad_zeroes_in_place_and_drop_grad_undefines(device: Device) -> Result<()> {
    let vars = model(Kind::Float, device);
    let [mut kernel, mut matrix] = ["kernel", "matrix"].map(|name| var(&vars, name));
    kernel.set_data(&channels_last(&kernel));
    matrix.set_data(&matrix.to_kind(Kind::BFloat16));
    let mut optimizer = Optimizer::new(&vars, Sgd::new(0.1))?;
    optimizer.zero_grad()?;
    loss_of(&vars, &["kernel", "matrix", "scalar", "empty"], 0).backward();
    let grads = ["kernel", "matrix", "scalar"].map(|name| var(&vars, name).grad());
    assert!(grads.iter().flat_map(values).any(|grad| grad != 0.0));

    optimizer.zero_grad()?;
    assert!(grads.iter().flat_map(values).all(|grad| grad == 0.0));
    assert!(kernel.grad().defined() && !var(&vars, "bias").grad().defined());
    optimizer.drop_grad()?;
    assert!(NAMES.iter().all(|name| !var(&vars, name).grad().defined()));
    Ok(())
}

fn zero_grad_parts_gradients_that_share_storage(device: Device) -> Result<()> {
    let stores = [(); 2].map(|()| nn::VarStore::new(device));
    let [a, b, other] = [(0, "a"), (0, "b"), (1, "other")]
        .map(|(store, name)| stores[store].root().zeros(name, &[3]));
    let x = pattern(&[1, 3], 0, device);
    let loss = || ((a.unsqueeze(0) + b.unsqueeze(0) + other.unsqueeze(0)) * &x).sum(Kind::Float);
    let addresses = || [&a, &b, &other].map(|var| var.grad().data_ptr());
    let mut optimizers =
        [Optimizer::new(&stores[0], Sgd::new(1.0))?, Optimizer::new(&stores[1], Sgd::new(1.0))?];
    for _ in 0..2 {
        loss().backward();
        assert_eq!(addresses(), [addresses()[0]; 3]);
        let mut step =
            || optimizers.iter_mut().try_for_each(|sgd| sgd.step().and_then(|()| sgd.zero_grad()));
        step()?;
        let parted = addresses();
        loss().backward();
        step()?;
        assert_eq!(addresses(), parted);
        optimizers.iter_mut().try_for_each(Optimizer::drop_grad)?;
    }
    assert_eq!([&a, &b, &other].map(values), [(); 3].map(|()| values(&(&x * -4.0))));
    Ok(())
}

fn frozen_variables_get_no_state(device: Device) -> Result<()> {
    let vars = model(Kind::Float, device);
    let mut scalar = var(&vars, "scalar").set_requires_grad(false);
    scalar.set_data(&scalar.to_kind(Kind::Double));
    let kernel = var(&vars, "kernel").set_requires_grad(false);
    let adam = Adam::new(0.1);
    let plain = Optimizer::new(&vars, adam)?;
    assert_eq!(Vec::from_iter(plain.inner().param_names()), ["empty", "matrix", "bias"]);

    // A frozen layer may still be named as an outer one.
    let builder = Optimizer::builder(&vars).muon_with_adamw(Muon::new(0.1), adam, &["kernel"]);
    let mut split = builder.build()?;
    assert_eq!(Vec::from_iter(split.inner().param_names()), ["matrix", "bias", "empty"]);
    train(&mut split, &vars, [0])?;
    let _ = kernel.set_requires_grad(true);
    assert_refused!(split.step(), Ungrouped, "`kernel`");

    // Freezing may leave one of the two groups empty.
    let _ = var(&vars, "matrix").set_requires_grad(false);
    let builder = Optimizer::builder(&vars).muon_with_adamw(Muon::new(0.1), adam, &["kernel"]);
    train(&mut builder.build()?, &vars, [1])
}

fn micro_batches_add_up(device: Device) -> Result<()> {
    let [theirs, ours] = [(); 2].map(|()| model(Kind::Float, device));
    let mut stock = nn::Sgd::default().build(&theirs, 0.1)?;
    let builder = Optimizer::builder(&ours).group("all", Sgd::new(0.1), |_| true);
    let mut fused = builder.build_with(|options| options.loss_scale(LossScale::dynamic()))?;
    for step in [0, 2, 4] {
        stock.backward_step(&(loss(&theirs, step) + loss(&theirs, step + 1)));
        fused.zero_grad()?;
        fused.scale(&loss(&ours, step))?.backward();
        fused.scale(&loss(&ours, step + 1))?.backward();
        fused.step()?;
    }
    assert_close(&weights(&ours), &weights(&theirs));
    Ok(())
}

fn a_frozen_variable_ignores_its_old_gradient(device: Device) -> Result<()> {
    let vars = model(Kind::Float, device);
    let mut optimizer = Optimizer::new(&vars, Adam::adamw(0.1))?;
    loss(&vars, 0).backward();
    let [matrix, bias] = [var(&vars, "matrix").set_requires_grad(false), var(&vars, "bias")];
    let before = [&matrix, &bias].map(values);
    optimizer.step()?;
    assert_eq!(values(&matrix), before[0]);
    assert_ne!(values(&bias), before[1]);
    Ok(())
}

fn unfrozen_and_new_variables_join_through_add_group(device: Device) -> Result<()> {
    let vars = nn::VarStore::new(device);
    let [head, body] = ["head", "body"].map(|name| vars.root().ones(name, &[2]));
    let _ = body.set_requires_grad(false);
    let builder = Optimizer::builder(&vars);
    let mut sgd =
        builder.group("first", Sgd::new(0.5), |var| var.tensor.requires_grad()).build()?;
    sgd.backward_step(&head.sum(Kind::Float))?;

    let _ = body.set_requires_grad(true);
    assert_refused!(sgd.step(), Ungrouped, "`body`");
    sgd.add_group("second", Sgd::new(0.25), |_| true)?;
    let late = vars.root().ones("late", &[2]);
    let loss = (&head + &body + &late).sum(Kind::Float);
    assert_refused!(sgd.backward_step(&loss), Ungrouped, "`late`");
    sgd.add_group("third", Sgd::new(0.125), |_| true)?;
    sgd.backward_step(&loss)?;
    assert_eq!([&head, &body, &late].map(values), [[0.0; 2], [0.75; 2], [0.875; 2]]);
    sgd.zero_grad()?;
    assert_eq!(values(&late.grad()), [0.0; 2]);
    Ok(())
}
