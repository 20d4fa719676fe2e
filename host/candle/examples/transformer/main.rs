//! Trains a small candle transformer on Newton's *Opticks*, with candle's AdamW and with ours.
//!
//! ```sh
//! cargo run --release -p fusedstep-candle --example transformer -- compare                 # CPU
//! cargo run --release -p fusedstep-candle --example transformer --features cuda -- compare # GPU
//! ```

mod adamw;
mod compare;
mod curve;
mod formats;
mod memory;
mod model;
mod text;
mod time;
mod train;

use anyhow::Result;
use candle_core::Device;
use clap::Parser;

use crate::train::Recipe;

/// Trains a small candle transformer: on GPU 0 with the `cuda` feature, unless FUSEDSTEP_CPU is
/// set, and otherwise on the CPU.
#[derive(Parser)]
enum Task {
    /// Train in f32 with candle's AdamW and with fusedstep's, and compare loss, time and memory.
    Compare(Recipe),
    /// Train bf16 parameters with fusedstep's AdamW, and print the held-out loss as CSV.
    Curve {
        #[command(flatten)]
        recipe: Recipe,
        /// How the optimizer's state is stored.
        #[arg(long, default_value = "full")]
        format: curve::Format,
    },
    /// Run `curve` for every format and several seeds at once, and compare the final losses.
    Formats(formats::Options),
    /// Time the two optimizers alone, on a real model's tensors.
    Time(time::Options),
}

fn main() -> Result<()> {
    match Task::parse() {
        Task::Compare(recipe) => compare::run(&open_device()?, &recipe),
        Task::Curve { recipe, format } => curve::run(&open_device()?, &recipe, format),
        Task::Formats(options) => formats::run(&options),
        Task::Time(options) => time::run(&open_device()?, &options),
    }
}

fn open_device() -> Result<Device> {
    let gpu = cfg!(feature = "cuda") && std::env::var_os("FUSEDSTEP_CPU").is_none();
    let device = if gpu { Device::new_cuda(0)? } else { Device::Cpu };
    fusedstep_candle::pool::keep_freed(&device)?;
    Ok(device)
}
