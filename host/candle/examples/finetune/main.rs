//! Fine-tunes a Llama-family model on a text file, and saves weights that transformers loads.
//!
//! ```sh
//! cargo run --release -p fusedstep-candle --example finetune --features cuda -- --text notes.txt
//! ```

mod checkpoint;
mod config;
mod model;
mod optimizer;
mod options;
mod source;
#[cfg(test)]
mod tests;
mod text;
mod train;
mod weights;

use anyhow::Result;
use clap::Parser;

fn main() -> Result<()> {
    train::run(options::Options::parse())
}
