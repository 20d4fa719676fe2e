//! What only a GPU has: autocast, a queue of unfinished work, and memory that is reused in its order.

use anyhow::Result;
use fusedstep_tch::{LossScale, Optimizer, Sgd};
use tch::nn::{self, OptimizerConfig};
use tch::{Device, Kind, Tensor};

use crate::support::*;

const GPU: Device = Device::Cuda(0);

#[test]
fn loss_scaling_rescues_gradients_that_autocast_would_lose() -> Result<()> {
    // The gradient of each output is far below the least `f16`.
    let tiny = 2.0_f64.powi(-30);
    for (scale, expected) in [(1.0, 1.0), (65_536.0, -1.0)] {
        let vars = nn::VarStore::new(GPU);
        // With an odd width cuBLAS cannot store by TMA, which compute-sanitizer's initcheck would miss.
        let weight = vars.root().ones("weight", &[7, 7]);
        let mut sgd = Optimizer::builder(&vars)
            .group("all", Sgd::new(1.0 / tiny), |_| true)
            .build_with(|options| options.loss_scale(LossScale::fixed(scale)))?;
        let input = Tensor::ones([2, 7], (Kind::Float, GPU));
        let output = tch::autocast(true, || input.matmul(&weight));
        assert_eq!(output.kind(), Kind::Half);
        sgd.backward_step(&(output.to_kind(Kind::Float).sum(Kind::Float) * tiny))?;
        assert_eq!(values(&weight), [expected; 49]);
    }
    Ok(())
}

#[test]
fn steps_keep_their_place_in_a_busy_queue_long() -> Result<()> {
    let [theirs, ours] = [(); 2].map(|()| nn::VarStore::new(GPU));
    let [their_x, our_x] = [&theirs, &ours].map(|vars| vars.root().zeros("x", &[1 << 24]));
    // Nothing here waits, so the host runs ahead, and frees each gradient before it has been read.
    let loss = |x: &Tensor, step: i32| {
        let target = (0..20).fold(x.full_like(f64::from(step)), |target, _| target.cos());
        (x - target * f64::from(step % 3 - 1)).square().sum(Kind::Float)
    };
    let mut fused = Optimizer::new(&ours, Sgd::new(0.125))?;
    for step in 0..30 {
        fused.backward_step(&loss(&our_x, step))?;
        if step % 2 == 0 { fused.zero_grad() } else { fused.drop_grad() }?;
    }
    drop(fused);
    let mut stock = nn::Sgd::default().build(&theirs, 0.125)?;
    (0..30).for_each(|step| stock.backward_step(&loss(&their_x, step)));
    assert_close(&values(&(our_x - their_x).abs().max()), &[0.0]);
    Ok(())
}

#[test]
fn a_store_that_left_the_gpu_is_refused_until_it_returns() -> Result<()> {
    let mut vars = model(Kind::Float, GPU);
    let mut optimizer = Optimizer::new(&vars, Sgd::new(0.1))?;
    vars.set_device(Device::Cpu);
    assert_refused!(optimizer.step(), WrongDevice, "is on Cpu");
    vars.set_device(GPU);
    train(&mut optimizer, &vars, 0..2)?;

    let still = model(Kind::Float, GPU);
    train(&mut Optimizer::new(&still, Sgd::new(0.1))?, &still, 0..2)?;
    assert_eq!(weights(&vars), weights(&still));
    Ok(())
}
