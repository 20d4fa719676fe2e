//! Variables in other layouts, and ones that are replaced or written between steps.

use anyhow::Result;
use fusedstep_tch::{Adam, Optimizer, Sgd};
use tch::nn::{self, OptimizerConfig};
use tch::{Device, Kind, Tensor};

use crate::support::*;

on_each_device!(
    channels_last_matches_libtorch,
    replaced_storage_is_followed_and_the_old_is_left_alone,
    writes_to_half_variables_reach_their_master_weights,
    a_half_variable_that_is_replaced_twice_is_followed,
    variables_may_move_while_the_average_is_swapped_in,
    variables_may_be_unaligned_parts_of_one_storage,
);

fn channels_last_matches_libtorch(device: Device) -> Result<()> {
    let [theirs, ours] = [(); 2].map(|()| model(Kind::Float, device));
    let mut kernel = var(&ours, "kernel");
    kernel.set_data(&channels_last(&kernel));
    let mut stock = nn::AdamW::default().build(&theirs, 0.05)?;
    (0..4).for_each(|step| stock.backward_step(&loss(&theirs, step)));
    train(&mut Optimizer::new(&ours, Adam::adamw(0.05))?, &ours, 0..4)?;
    assert_eq!(kernel.stride(), [24, 1, 8, 4]);
    assert_close(&weights(&ours), &weights(&theirs));
    Ok(())
}

#[test]
fn a_channels_last_convolution_matches_libtorch() -> Result<()> {
    let [theirs, ours] = [(); 2].map(|()| model(Kind::Float, Device::Cpu));
    let mut kernel = var(&ours, "kernel");
    kernel.set_data(&channels_last(&kernel));
    let images = channels_last(&pattern(&[2, 4, 6, 6], 9, Device::Cpu));
    let loss = |vars| {
        let output = images.conv2d(&var(vars, "kernel"), None::<Tensor>, [1], [0], [1], 1);
        output.square().mean(Kind::Float)
    };
    let mut stock = nn::Sgd::default().build(&theirs, 0.01)?;
    let mut fused = Optimizer::new(&ours, Sgd::new(0.01))?;
    for _ in 0..2 {
        stock.backward_step(&loss(&theirs));
        fused.backward_step(&loss(&ours))?;
    }
    assert_close(&weights(&ours), &weights(&theirs));
    Ok(())
}

fn replaced_storage_is_followed_and_the_old_is_left_alone(device: Device) -> Result<()> {
    for kind in [Kind::Float, Kind::Half] {
        let [still, moved] = [(); 2].map(|()| model(kind, device));
        train(&mut Optimizer::new(&still, Adam::adamw(0.05))?, &still, 0..4)?;
        let mut optimizer = Optimizer::new(&moved, Adam::adamw(0.05))?;
        train(&mut optimizer, &moved, 0..2)?;

        let mut matrix = var(&moved, "matrix");
        let (old, old_values) = (matrix.data(), values(&matrix));
        matrix.set_data(&old.copy());
        train(&mut optimizer, &moved, 2..4)?;
        assert_eq!(values(&old), old_values);
        assert_eq!(weights(&moved), weights(&still));
    }
    Ok(())
}

fn writes_to_half_variables_reach_their_master_weights(device: Device) -> Result<()> {
    let vars = nn::VarStore::new(device);
    let mut x = vars.root().add("x", Tensor::ones([2], (Kind::BFloat16, device)), true);
    let mut sgd = Optimizer::new(&vars, Sgd::new(0.5))?;
    let step = |sgd: &mut Optimizer<Sgd>, x: &Tensor| {
        sgd.backward_step(&x.sum(Kind::Float)).map(|()| values(x))
    };
    assert_eq!(step(&mut sgd, &x)?, [0.5; 2]);
    let _ = tch::no_grad(|| x.fill_(4.0));
    assert_eq!(step(&mut sgd, &x)?, [3.5; 2]);
    x.set_data(&x.full_like(8.0));
    assert_eq!(step(&mut sgd, &x)?, [7.5; 2]);
    // autograd does not count this write.
    let _ = x.data().fill_(2.0);
    sgd.reload_vars()?;
    assert_eq!(step(&mut sgd, &x)?, [1.5; 2]);
    Ok(())
}

fn a_half_variable_that_is_replaced_twice_is_followed(device: Device) -> Result<()> {
    let vars = nn::VarStore::new(device);
    let mut x = vars.root().add("x", Tensor::ones([4096], (Kind::BFloat16, device)), true);
    let mut sgd = Optimizer::new(&vars, Sgd::new(0.5))?;
    // An allocator is only likely to hand out the address that it has just got back.
    for value in 2..22_u8 {
        x.set_data(&x.zeros_like());
        x.set_data(&x.full_like(f64::from(value)));
        sgd.backward_step(&x.sum(Kind::Float))?;
        assert_eq!(values(&x)[0], f32::from(value) - 0.5);
    }
    Ok(())
}

fn variables_may_move_while_the_average_is_swapped_in(device: Device) -> Result<()> {
    let mut vars = model(Kind::Float, device);
    let builder = Optimizer::builder(&vars).group("all", Sgd::new(0.1), |_| true);
    let mut optimizer = builder.build_with(|options| options.moving_average(0.75))?;
    train(&mut optimizer, &vars, 0..2)?;
    let trained = weights(&vars);

    optimizer.swap_in_average()?;
    vars.half();
    vars.float();
    assert_ne!(weights(&vars), trained);
    assert_refused!(optimizer.step(), Fusedstep, "swap_out_average");
    assert_refused!(optimizer.reload_vars(), Fusedstep, "swap_out_average");
    optimizer.swap_out_average()?;
    assert_eq!(weights(&vars), trained);
    train(&mut optimizer, &vars, [2])
}

fn variables_may_be_unaligned_parts_of_one_storage(device: Device) -> Result<()> {
    let (vars, flat) = (nn::VarStore::new(device), Tensor::ones([9], (Kind::Float, device)));
    let part = |name, start| vars.root().add(name, flat.narrow(0, start, 3).data(), true);
    let loss = (part("a", 1) + part("b", 5) * 2.0).sum(Kind::Float);
    Optimizer::new(&vars, Sgd::new(0.25))?.backward_step(&loss)?;
    assert_eq!(values(&flat), [1.0, 0.75, 0.75, 0.75, 1.0, 0.5, 0.5, 0.5, 1.0]);
    Ok(())
}
