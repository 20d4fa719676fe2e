//! Times the two optimizers alone, on the tensors of a real model.

use std::fs;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use candle_core::backprop::GradStore;
use candle_core::{Device, Tensor, Var};
use candle_nn::Optimizer;
use fusedstep_candle::pool;

use crate::{adamw, memory};

const ROUNDS: usize = 7;
const STEPS_A_ROUND: u32 = 10;

#[derive(clap::Args)]
pub struct Options {
    /// A file whose lines are each a model's name and the lengths of its tensors.
    #[arg(long, default_value = "bench/workloads.txt")]
    workloads: PathBuf,
    /// The model.
    #[arg(long, default_value = "gpt2")]
    model: String,
}

struct Timing {
    /// Making the optimizer and taking its first step, which compile or load its kernels.
    startup: Duration,
    /// The median round's time for a step, until the device has finished.
    step: Duration,
    /// How long a step's call takes to return, with the device idle.
    host: Duration,
    candle_peak_bytes: Option<usize>,
}

pub fn run(device: &Device, options: &Options) -> Result<()> {
    let lengths = read_lengths(options)?;
    let (theirs, _) = measure(device, &lengths, adamw::from_candle)?;
    let (ours, optimizer) = measure(device, &lengths, |vars| adamw::from_fusedstep(device, vars))?;

    let (tensors, elements) = (lengths.len(), lengths.iter().sum::<usize>());
    println!("AdamW in f32 on {}: {tensors} tensors, {elements} elements", options.model);
    println!("{:<10}{:>12}{:>12}{:>12}{:>14}", "", "step", "host", "startup", "peak memory");
    for (name, timing, state_bytes) in
        [("candle", &theirs, 0), ("fusedstep", &ours, adamw::state_bytes(&optimizer))]
    {
        let Timing { step, host, startup, candle_peak_bytes } = timing;
        let peak = memory::describe(*candle_peak_bytes, state_bytes);
        println!("{name:<10}{step:>12.3?}{host:>12.3?}{startup:>12.1?}{peak:>14}");
    }
    println!(
        "fusedstep runs at {:.1} times candle's speed",
        theirs.step.div_duration_f64(ours.step)
    );
    Ok(())
}

fn read_lengths(Options { workloads, model }: &Options) -> Result<Vec<usize>> {
    let path = workloads.display();
    let text = fs::read_to_string(workloads).with_context(|| format!("reading {path}"))?;
    let line = text.lines().find_map(|line| line.strip_prefix(model)?.strip_prefix(' '));
    let line = line.with_context(|| format!("{path} has no model named `{model}`"))?;
    let lengths = line.split_whitespace().map(str::parse).collect::<Result<_, _>>();
    lengths.with_context(|| format!("reading the lengths of `{model}` in {path}"))
}

fn measure<O: Optimizer>(
    device: &Device,
    lengths: &[usize],
    make_optimizer: impl FnOnce(Vec<(String, Var)>) -> Result<O>,
) -> Result<(Timing, O)> {
    // Two sets of gradients take turns, since each backward pass brings new addresses.
    let (mut vars, mut grads) = (Vec::new(), [GradStore::default(), GradStore::default()]);
    for (index, &len) in lengths.iter().enumerate() {
        let var = Var::rand(-0.1_f32, 0.1, len, device)?;
        for grads in &mut grads {
            grads.insert(&var, Tensor::rand(-0.01_f32, 0.01, len, device)?);
        }
        vars.push((index.to_string(), var));
    }
    let mut grads = grads.iter().cycle();
    let mut step = |optimizer: &mut O| optimizer.step(grads.next().expect("it cycles"));

    device.synchronize()?;
    let start = Instant::now();
    let mut optimizer = make_optimizer(vars)?;
    step(&mut optimizer)?;
    device.synchronize()?;
    let startup = start.elapsed();

    pool::reset_peak(device)?;
    let (mut steps, mut hosts) = (Vec::new(), Vec::new());
    for _ in 0..ROUNDS {
        let start = Instant::now();
        step(&mut optimizer)?;
        hosts.push(start.elapsed());
        (1..STEPS_A_ROUND).try_for_each(|_| step(&mut optimizer))?;
        device.synchronize()?;
        steps.push(start.elapsed() / STEPS_A_ROUND);
    }
    let candle_peak_bytes = pool::peak_bytes(device)?;
    Ok((Timing { startup, step: median(steps), host: median(hosts), candle_peak_bytes }, optimizer))
}

fn median(mut times: Vec<Duration>) -> Duration {
    times.sort();
    times[times.len() / 2]
}
