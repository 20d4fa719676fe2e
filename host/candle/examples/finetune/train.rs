//! The run: loading, training, evaluating and sampling.

use std::fs::File;
use std::io::Write;
use std::num::NonZeroU64;
use std::path;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use candle_core::{DType, Device, Tensor};
use fusedstep_candle::{layers, pool, schedule};
use indicatif::{ProgressBar, ProgressStyle};
use serde_json::json;

use crate::checkpoint::{self, Checkpoints, Progress};
use crate::config::Config;
use crate::model::Llama;
use crate::optimizer::{self, Optimizer};
use crate::options::{Options, Recipe};
use crate::source::Source;
use crate::text::{Batch, Text, Tokenizer};
use crate::weights::Weights;

/// The last step's share of the peak learning rate.
const FINAL_RATE: f64 = 0.1;

pub fn run(options: Options) -> Result<()> {
    let device = if options.cpu { Device::Cpu } else { Device::cuda_if_available(0)? };
    pool::keep_freed(&device)?;
    let source = match &options.resume {
        Some(folder) => Source::Folder(folder.clone()),
        None => Source::open(&options.model)?,
    };
    let resumed: Option<Progress> =
        options.resume.as_ref().map(|_| source.json(checkpoint::PROGRESS)).transpose()?;
    let mut recipe = resumed.as_ref().map_or(&options.recipe, |run| &run.recipe).clone();
    recipe.text = path::absolute(&recipe.text)?;
    recipe.check()?;
    let (context, steps) = (recipe.context.get(), recipe.steps.get());

    // All that can be refused cheaply comes before the weights, which may be a long download.
    let config_json = source.json("config.json")?;
    let config = Config::parse(&config_json, context).context("cannot use config.json")?;
    let tokenizer = Tokenizer::load(&source.get("tokenizer.json")?, config.vocab_size)?;
    let text = Text::load(&recipe.text, &tokenizer, context, &device)?;
    let prompt = tokenizer.encode(&options.prompt)?;
    ensure!(!prompt.is_empty(), "`--prompt` is empty; pass some text to continue");
    let text_fingerprint = text.fingerprint();
    let mut progress = resumed.unwrap_or(Progress { step: 0, recipe, text_fingerprint });
    ensure!(
        progress.text_fingerprint == text_fingerprint,
        "{} has changed since the checkpoint; pass the checkpoint as `--model` to start a new run",
        progress.recipe.text.display()
    );
    warn_of_kept_scores(&config, &progress.recipe, &device);
    let beside_resumed = options.resume.as_ref().map(|folder| folder.join(".."));
    let out = options.out.or(beside_resumed).unwrap_or("finetuned".into());
    let mut checkpoints = Checkpoints::new(&out, progress.step, &source, config_json)?;

    let weights = Weights::load(&source, &config, progress.recipe.dtype.into(), &device)?;
    let model = Llama::new(&config, context, weights.trainable())?;
    let evaluator = Llama::new(&config, context, weights.detached())?;
    let mut optimizer = optimizer::build(&progress.recipe, &weights, &device)?;
    if options.resume.is_some() {
        optimizer.load(source.get(checkpoint::OPTIMIZER)?)?;
    }
    let parameters: usize = weights.vars.values().map(|var| var.elem_count()).sum();
    let (variables, tokens) = (weights.vars.len(), text.tokens.len());
    println!(
        "{parameters} parameters in {variables} variables, on {device:?}; {tokens} tokens of text"
    );

    let held_out = text.held_out_batches(progress.recipe.batch.get())?;
    let mut log = checkpoints.open_log(progress.step)?;
    let style = ProgressStyle::with_template("{bar:30} {pos}/{len} {msg}, {eta} left")?;
    let bar = ProgressBar::new(steps).with_style(style).with_position(progress.step);
    let evaluate = |step: u64, log: &mut File| {
        let loss = mean_loss(&evaluator, &held_out)?;
        bar.suspend(|| println!("step {step}: held-out loss {loss:.4}"));
        writeln!(log, "{}", json!({"step": step, "held_out_loss": loss}))
            .context("cannot write the log")
    };
    evaluate(progress.step, &mut log)?;
    while progress.step < steps {
        let (start, recipe) = (Instant::now(), &progress.recipe);
        let loss = take_step(&model, &mut optimizer, &text, recipe, progress.step)?;
        let tokens = (recipe.batch.get() * context) as f64 * recipe.accumulate.get() as f64;
        let (speed, step) = (tokens / start.elapsed().as_secs_f64(), progress.step + 1);
        progress.step = step;

        writeln!(log, "{}", json!({"step": step, "loss": loss, "tokens_per_second": speed}))?;
        bar.set_message(format!("loss {loss:.4}, {speed:.0} tokens/s"));
        bar.inc(1);
        if optimizer.wait_report()?.skipped {
            bar.suspend(|| eprintln!("warning: step {step} was skipped: a gradient is not finite"));
        }
        let is_due =
            |every: Option<NonZeroU64>| step == steps || every.is_some_and(|n| step % n == 0);
        if is_due(Some(progress.recipe.evaluate_every)) {
            evaluate(step, &mut log)?;
        }
        if is_due(progress.recipe.save_every) {
            let saved = checkpoints.save(&progress, &weights, &mut optimizer);
            let folder = saved.with_context(|| format!("cannot save in {}", out.display()))?;
            bar.suspend(|| println!("saved {}", folder.display()));
        }
    }
    bar.finish();
    let sample = generate(&evaluator, prompt, options.sample, context, &device)?;
    println!("\n{}", tokenizer.decode(&sample)?);
    Ok(())
}

/// Without its kernel, attention keeps about four `f32` tensors of scores in each layer.
fn warn_of_kept_scores(config: &Config, recipe: &Recipe, device: &Device) {
    let has_kernel = device.is_cuda()
        && DType::from(recipe.dtype) != DType::F32
        && fusedstep::layers::Attention::HEAD_WIDTHS.contains(&config.head_width());
    let (batch, context) = (recipe.batch.get(), recipe.context.get());
    let scores = [config.num_hidden_layers, config.num_attention_heads, batch, context, context];
    let gibibytes = 16.0 * scores.map(|n| n as f64).iter().product::<f64>() / f64::from(1 << 30);
    if !has_kernel && gibibytes > 4.0 {
        eprintln!(
            "warning: attention will keep about {gibibytes:.0} GiB of scores; lower `--batch` or \
             `--context`, or use bf16, the `cuda` feature and heads of 32, 64 or 128"
        );
    }
}

/// Takes step number `step`, counted from 0, and returns the mean loss of its batches.
fn take_step(
    model: &Llama,
    optimizer: &mut Optimizer,
    text: &Text,
    recipe: &Recipe,
    step: u64,
) -> Result<f32> {
    let (batches, steps) = (recipe.accumulate.get(), recipe.steps.get());
    optimizer.set_lr_multiplier(schedule::cosine(step + 1, recipe.warmup, steps, FINAL_RATE))?;
    let mut losses = Vec::new();
    for index in step * batches..(step + 1) * batches {
        let batch = text.training_batch(recipe.seed, index, recipe.batch.get())?;
        let loss = model.loss(&batch.inputs, &batch.targets)?;
        match batches {
            1 => optimizer.backward_step(&loss)?,
            _ => optimizer.accumulate(&layers::backward(&loss)?, 1.0 / batches as f64)?,
        }
        // Detached, so that the batch's activations are freed.
        losses.push(loss.detach());
    }
    if batches > 1 {
        optimizer.step_accumulated()?;
    }
    Ok(Tensor::stack(&losses, 0)?.mean_all()?.to_scalar()?)
}

fn mean_loss(model: &Llama, batches: &[Batch]) -> Result<f64> {
    let (mut sum, mut tokens) = (0.0, 0.0);
    for Batch { inputs, targets } in batches {
        let count = targets.elem_count() as f64;
        sum += count * f64::from(model.loss(inputs, targets)?.to_scalar::<f32>()?);
        tokens += count;
    }
    Ok(sum / tokens)
}

/// Continues `tokens` with the likeliest token, `count` times. A short sample needs no cache of keys.
fn generate(
    model: &Llama,
    mut tokens: Vec<u32>,
    count: usize,
    context: usize,
    device: &Device,
) -> Result<Vec<u32>> {
    for _ in 0..count {
        let window = Tensor::new(&tokens[tokens.len().saturating_sub(context)..], device)?;
        let logits = model.next_logits(&window.unsqueeze(0)?)?.to_dtype(DType::F32)?;
        tokens.push(logits.squeeze(0)?.argmax(0)?.to_scalar()?);
    }
    Ok(tokens)
}
