//! Times a whole training step of the `finetune` example's model, or of the same model in stock candle.
//! `bench/finetune.py` runs it beside PyTorch.

// Only parts of these are needed here.
#[allow(dead_code)]
#[path = "../finetune/config.rs"]
mod config;
#[allow(dead_code)]
#[path = "../finetune/model.rs"]
mod model;
#[path = "../finetune/source.rs"]
mod source;
mod stock;
#[allow(dead_code)]
#[path = "../finetune/weights.rs"]
mod weights;

use std::time::Instant;

use anyhow::Result;
use candle_core::{DType, Device, Tensor};
use candle_nn::AdamW;
use clap::Parser;
use fusedstep_candle::{Adam, Optimizer, open_device, pool};
use rand::rngs::Xoshiro256PlusPlus;
use rand::{RngExt, SeedableRng};
use serde_json::json;

use crate::config::Config;
use crate::model::Llama;
use crate::source::Source;
use crate::stock::StockLlama;
use crate::weights::Weights;

const LEARNING_RATE: f64 = 1e-4;
const WARM_UPS: usize = 2;

/// Prints a step's microseconds by the clock, its peak memory and the first loss, as JSON.
#[derive(Parser)]
struct Options {
    /// A model's name on the Hugging Face hub, or a folder with its files.
    #[arg(long, default_value = "HuggingFaceTB/SmolLM2-135M-Instruct")]
    model: String,
    /// Windows in a batch.
    #[arg(long, default_value_t = 16)]
    batch: usize,
    /// Tokens in a window.
    #[arg(long, default_value_t = 1024)]
    context: usize,
    /// Use only candle's own layers and AdamW.
    #[arg(long)]
    stock: bool,
    /// The time is the median of this many rounds.
    #[arg(long, default_value_t = 7, value_parser = clap::value_parser!(u32).range(1..))]
    rounds: u32,
    /// Steps in a round, which ends when the device has finished them.
    #[arg(long, default_value_t = 5, value_parser = clap::value_parser!(u32).range(1..))]
    steps: u32,
    /// Run on the CPU, in f32, since candle cannot multiply bf16 matrices there.
    #[arg(long)]
    cpu: bool,
}

fn main() -> Result<()> {
    let options = Options::parse();
    let Options { batch, context, .. } = options;
    let device = if options.cpu { Device::Cpu } else { Device::cuda_if_available(0)? };
    pool::keep_freed(&device)?;
    let source = Source::open(&options.model)?;
    let config = Config::parse(&source.json("config.json")?, context)?;
    let dtype = if device.is_cpu() { DType::F32 } else { DType::BF16 };
    let weights = Weights::load(&source, &config, dtype, &device)?;

    let mut rng = Xoshiro256PlusPlus::seed_from_u64(0);
    let mut random_ids = || {
        let ids = (0..batch * context).map(|_| rng.random_range(0..config.vocab_size as u32));
        Tensor::from_vec(ids.collect(), (batch, context), &device)
    };
    let (inputs, targets) = (random_ids()?, random_ids()?);
    if options.stock {
        let model = StockLlama::new(&config, context, weights.trainable())?;
        let optimizer = AdamW::new_lr(weights.vars.into_values().collect(), LEARNING_RATE)?;
        measure(&options, &device, optimizer, || model.loss(&inputs, &targets))
    } else {
        let model = Llama::new(&config, context, weights.trainable())?;
        let optimizer = Optimizer::builder(&device)
            .group("all", Adam::adamw(LEARNING_RATE), weights.vars)
            .strict()
            .build_with(|options| options.clip_global_norm(1.0))?;
        measure(&options, &device, optimizer, || model.loss(&inputs, &targets))
    }
}

fn measure(
    &Options { rounds, steps, .. }: &Options,
    device: &Device,
    mut optimizer: impl candle_nn::Optimizer,
    loss: impl Fn() -> candle_core::Result<Tensor>,
) -> Result<()> {
    let first_loss: f32 = loss()?.to_scalar()?;
    let mut step = || optimizer.backward_step(&loss()?);
    (0..WARM_UPS).try_for_each(|_| step())?;
    pool::reset_peak(device)?;

    let (mut times, mut host_times) = (Vec::new(), Vec::new());
    for _ in 0..rounds {
        let start = Instant::now();
        step()?;
        host_times.push(start.elapsed());
        (1..steps).try_for_each(|_| step())?;
        device.synchronize()?;
        times.push(start.elapsed() / steps);
    }
    let [clock, host] = [times, host_times].map(|mut times| {
        times.sort();
        times[times.len() / 2].as_secs_f64() * 1e6
    });
    let outside_pool = open_device(device)?.allocated_bytes();
    let peak_mib = pool::peak_bytes(device)?.map(|bytes| (bytes + outside_pool) >> 20);
    println!(
        "{}",
        json!({"eager": clock, "host": host, "peak_mib": peak_mib, "first_loss": first_loss})
    );
    Ok(())
}
