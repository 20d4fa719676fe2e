//! Trains a half-precision classifier of handwritten digits, with each step one graph. Then it
//! resumes from a checkpoint, and checks that this ends on the same bits.
//!
//! ```sh
//! cargo run --release --example train                   # on the emulator
//! cargo run --release --example train --features cuda   # on a GPU
//! ```

mod digits;
mod model;
mod progress;

use std::f64::consts::PI;
use std::fs;

use anyhow::{Result, ensure};
use fusedstep::{Device, Graph, Stream};
use rand::SeedableRng;
use rand::rngs::Xoshiro256PlusPlus;
use rand::seq::SliceRandom;

use crate::digits::Digit;
use crate::model::{BATCH, FILES, Model};
use crate::progress::Progress;

const EPOCHS: usize = 30;
const CHECKPOINT_EPOCH: usize = 27;
const PEAK_LR: f64 = 0.02;
const WARM_UP_STEPS: usize = 30;

/// A run that ends below this has gone wrong.
const LEAST_ACCURACY: f64 = 0.96;

fn main() -> Result<()> {
    let device = if cfg!(feature = "cuda") { Device::cuda(0)? } else { Device::emulator() };
    let hint = if device.is_emulator() { " (add `--features cuda` for a GPU)" } else { "" };
    println!("Training on {device}{hint}");
    let stream = Stream::new(&device)?;
    let (training, held_out) = digits::load()?;

    let checkpoint = tempfile::tempdir()?;
    let mut model = Model::new(&stream, 1)?;
    progress::heading();
    train(&stream, &mut model, &training, CHECKPOINT_EPOCH)?;
    model.save(&stream, checkpoint.path())?;
    train(&stream, &mut model, &training, EPOCHS)?;

    println!("Resuming from the checkpoint of epoch {CHECKPOINT_EPOCH}");
    // This model has another seed, so the runs agree only if the checkpoint restores everything.
    let mut resumed = Model::new(&stream, 2)?;
    resumed.load(&stream, checkpoint.path())?;
    train(&stream, &mut resumed, &training, EPOCHS)?;
    let agree = saved_bytes(&stream, &mut model)? == saved_bytes(&stream, &mut resumed)?;
    ensure!(agree, "the resumed run differs from the first");
    println!("Both runs end with the same parameters and optimizer state, bit for bit.");

    let accuracy = model.accuracy(&stream, &held_out)?;
    println!("It reads {:.1}% of {} held-out digits correctly.", 100.0 * accuracy, held_out.len());
    ensure!(accuracy >= LEAST_ACCURACY, "training failed to reach an accuracy of {LEAST_ACCURACY}");
    Ok(())
}

/// Trains from wherever the model has got to, until it has had `epochs` in all.
fn train(stream: &Stream, model: &mut Model, digits: &[Digit], epochs: usize) -> Result<()> {
    let graph = Graph::capture(stream.device(), |stream| model.step(stream))?;

    // The order of the data and the learning rate follow from the step, which a checkpoint holds.
    let report = model.optimizer.wait_report(stream)?;
    let steps_done = usize::try_from(report.step + report.skipped_steps)?;
    let steps_per_epoch = digits.len() / BATCH;
    let mut progress = Progress::new(steps_done, EPOCHS * steps_per_epoch)?;
    for epoch in steps_done / steps_per_epoch..epochs {
        let mut order = digits.to_vec();
        order.shuffle(&mut Xoshiro256PlusPlus::seed_from_u64(epoch as u64));
        // The graph is for whole batches, so the few digits that are left over sit this epoch out.
        for (step, batch) in (epoch * steps_per_epoch..).zip(order.chunks_exact(BATCH)) {
            model.feed(stream, batch)?;
            model.optimizer.set_lr(stream, learning_rate(step, EPOCHS * steps_per_epoch))?;
            graph.launch(stream)?;
            progress.step(model.loss.to_vec(stream)?[0], model.optimizer.poll_report());
        }
        progress.epoch(epoch + 1, model.optimizer.wait_report(stream)?);
    }
    Ok(())
}

/// A linear warm-up, and a cosine decay.
fn learning_rate(step: usize, steps: usize) -> f64 {
    let warm_up = ((step + 1) as f64 / WARM_UP_STEPS as f64).min(1.0);
    PEAK_LR * warm_up * 0.5 * (1.0 + (PI * step as f64 / steps as f64).cos())
}

/// All of a model's state, as a checkpoint has it.
fn saved_bytes(stream: &Stream, model: &mut Model) -> Result<Vec<Vec<u8>>> {
    let folder = tempfile::tempdir()?;
    model.save(stream, folder.path())?;
    FILES.iter().map(|name| Ok(fs::read(folder.path().join(name))?)).collect()
}
