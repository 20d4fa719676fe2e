//! Times AdamW's step with clipping on GPT-2's tensors, in tch and in fusedstep.
//!
//! Both start from the same weights and gradients, so it also checks that they end alike.

use std::iter::zip;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use fusedstep_tch::{Adam, Optimizer};
use tch::nn::{self, OptimizerConfig};
use tch::{Cuda, Device, Kind, Tensor};

const DEVICE: Device = if cfg!(feature = "cuda") { Device::Cuda(0) } else { Device::Cpu };
/// The emulator is far too slow for the real width, so the CPU only tries the program out.
const WIDTH: i64 = if cfg!(feature = "cuda") { 768 } else { 1 };
const LR: f64 = 3e-4;
const ROUNDS: usize = 7;
const STEPS_A_ROUND: u32 = 10;

fn main() -> Result<()> {
    let [theirs, ours] = [(); 2].map(|()| gpt2_with_gradients());
    let mut stock = nn::AdamW::default().build(&theirs, LR)?;
    let their_times = measure(|limit| {
        stock.clip_grad_norm(limit);
        stock.step();
        Ok(())
    })?;
    let mut fused = Optimizer::new(&ours, Adam::adamw(LR))?;
    let our_times = measure(|limit| {
        fused.set_clip_global_norm(limit)?;
        Ok(fused.step()?)
    })?;
    let zeroing_times = measure(|_| Ok(fused.zero_grad()?))?;

    let [theirs, ours] = [theirs, ours].map(|vars| vars.trainable_variables());
    let elements: usize = ours.iter().map(Tensor::numel).sum();
    println!("AdamW with clipping, f32, {DEVICE:?}: {} tensors, {elements} elements", ours.len());
    println!("{:<20}{:>12}{:>12}", "", "finished", "returned");
    for (name, [finished, returned]) in [
        ("tch's step", their_times),
        ("fusedstep's step", our_times),
        ("its zero_grad", zeroing_times),
    ] {
        println!("{name:<20}{finished:>12.3?}{returned:>12.3?}");
    }
    let differences: Vec<_> = zip(theirs, ours).map(|(a, b)| (a - b).abs().max()).collect();
    let difference = Tensor::stack(&differences, 0).max().double_value(&[]);
    let speed = their_times[0].div_duration_f64(our_times[0]);
    println!("{speed:.2} times tch's speed; the weights differ by at most {difference:.1e}");
    // The steps have moved each weight by about 0.02.
    ensure!(difference < 2e-5, "the two optimizers disagree");
    Ok(())
}

fn gpt2_with_gradients() -> nn::VarStore {
    let norm = [vec![WIDTH], vec![WIDTH]];
    let linear = |inputs, outputs| [vec![outputs * WIDTH, inputs * WIDTH], vec![outputs * WIDTH]];
    let block =
        [norm.clone(), linear(1, 3), linear(1, 1), norm.clone(), linear(1, 4), linear(4, 1)];
    let mut shapes = vec![vec![50_257, WIDTH], vec![1024, WIDTH]];
    shapes.extend((0..12).flat_map(|_| block.concat()).chain(norm));

    tch::manual_seed(0);
    let vars = nn::VarStore::new(DEVICE);
    for (index, shape) in shapes.iter().enumerate() {
        let var = vars.root().uniform(&index.to_string(), shape, -0.1, 0.1);
        (&var * (var.rand_like() - 0.5)).sum(Kind::Float).backward();
    }
    vars
}

/// The median round's time for a step until the device has finished, and for a call to return when
/// the device is idle. `step` takes the clipping limit.
fn measure(mut step: impl FnMut(f64) -> Result<()>) -> Result<[Duration; 2]> {
    // tch clips the gradients in place, so the limit has to fall for it to clip in every step.
    let mut limit = 1.0;
    let mut step = || {
        limit *= 0.999;
        step(limit)
    };
    let synchronize = || {
        if DEVICE.is_cuda() {
            Cuda::synchronize(0);
        }
    };
    step()?;
    synchronize();
    let (mut finished, mut returned) = (Vec::new(), Vec::new());
    for _ in 0..ROUNDS {
        let start = Instant::now();
        step()?;
        returned.push(start.elapsed());
        (1..STEPS_A_ROUND).try_for_each(|_| step())?;
        synchronize();
        finished.push(start.elapsed() / STEPS_A_ROUND);
    }
    Ok([finished, returned].map(|mut times| {
        times.sort();
        times[ROUNDS / 2]
    }))
}
