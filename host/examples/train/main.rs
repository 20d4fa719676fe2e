//! Trains a half-precision classifier of handwritten digits with AdamW.
//!
//! ```sh
//! cargo run --release --example train                   # on the emulator
//! cargo run --release --example train --features cuda   # on a GPU
//! ```

mod digits;
mod model;
mod progress;

use std::f64::consts::PI;

use anyhow::{Result, ensure};
use fusedstep::{Adam, Device, LossScale, Optimizer, Stream, Update};
use rand::SeedableRng;
use rand::rngs::Xoshiro256PlusPlus;
use rand::seq::SliceRandom;

use crate::model::Model;
use crate::progress::Progress;

const EPOCHS: usize = 20;
const BATCH: usize = 48;
const PEAK_LR: f64 = 0.02;
const WARM_UP_STEPS: usize = 30;

/// A run that ends below this has gone wrong.
const LEAST_ACCURACY: f32 = 0.88;

fn main() -> Result<()> {
    let device = if cfg!(feature = "cuda") { Device::cuda(0)? } else { Device::emulator() };
    let hint = if device.is_emulator() { " (add `--features cuda` for a GPU)" } else { "" };
    println!("Training on {device}{hint}");
    let stream = Stream::new(&device)?;

    let mut rng = Xoshiro256PlusPlus::seed_from_u64(1);
    let (mut training, held_out) = digits::load()?;
    let mut model = Model::new(&stream, &mut rng)?;

    // The parameters are f16, so the optimizer keeps f32 master weights beside its moments.
    let Model { hidden, output } = &model;
    let weights =
        [("hidden.weight", &hidden.weight.value), ("output.weight", &output.weight.value)];
    let biases = [("hidden.bias", &hidden.bias.value), ("output.bias", &output.bias.value)];
    let mut optimizer = Optimizer::builder(&stream)
        .group("decayed", Adam::adamw(PEAK_LR), weights)
        .group("not decayed", Adam::new(PEAK_LR), biases)
        // Too high on purpose: the first steps overflow and are skipped while the scale falls.
        .loss_scale(LossScale::dynamic().initial(4_194_304.0).growth_interval(100))
        .clip_global_norm(1.0)
        .build()?;

    let steps_per_epoch = training.len().div_ceil(BATCH);
    let steps = EPOCHS * steps_per_epoch;
    let mut progress = Progress::new(steps)?;
    let mut accuracy = 0.0;
    for epoch in 0..EPOCHS {
        training.shuffle(&mut rng);
        for (step, batch) in (epoch * steps_per_epoch..).zip(training.chunks(BATCH)) {
            // A backward pass on the device would read the scale there, without this wait.
            let scale = optimizer.loss_scale().to_vec(&stream)?[0];
            let loss = model.backward(&stream, batch, scale)?;

            // Checks for overflow, unscales, clips, updates and moves the scale, without waiting.
            let Model { hidden, output } = &mut model;
            let params =
                [&mut hidden.weight, &mut output.weight, &mut hidden.bias, &mut output.bias];
            optimizer.set_lr(&stream, learning_rate(step, steps))?;
            optimizer
                .step(&stream, params.map(|param| Update::new(&mut param.value, &param.grad)))?;

            progress.step(loss, optimizer.poll_report());
        }
        accuracy = model.accuracy(&stream, &held_out)?;
        progress.epoch(epoch + 1, optimizer.wait_report(&stream)?, accuracy);
    }
    drop(progress);

    println!("It reads {:.1}% of {} held-out digits correctly.", 100.0 * accuracy, held_out.len());
    ensure!(accuracy >= LEAST_ACCURACY, "training failed to reach an accuracy of {LEAST_ACCURACY}");
    Ok(())
}

/// A linear warm-up, and a cosine decay.
fn learning_rate(step: usize, steps: usize) -> f64 {
    let warm_up = ((step + 1) as f64 / WARM_UP_STEPS as f64).min(1.0);
    PEAK_LR * warm_up * 0.5 * (1.0 + (PI * step as f64 / steps as f64).cos())
}
