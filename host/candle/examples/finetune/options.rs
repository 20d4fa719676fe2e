//! The command line.

use std::num::{NonZeroU64, NonZeroUsize};
use std::path::PathBuf;

use anyhow::{Result, ensure};
use candle_core::DType;
use clap::{Args, Parser, ValueEnum};
use serde::{Deserialize, Serialize};

/// Fine-tunes a Llama, Mistral or Qwen2 model on a text file.
#[derive(Parser)]
#[command(name = "finetune")]
pub struct Options {
    /// A model's name on the Hugging Face hub, or a folder with its files.
    #[arg(long, default_value = "HuggingFaceTB/SmolLM2-135M-Instruct")]
    pub model: String,
    /// Carry on from this checkpoint, with its model and recipe.
    #[arg(long, value_name = "DIR", conflicts_with_all = ["model", "Recipe"])]
    pub resume: Option<PathBuf>,
    /// The folder that receives checkpoints, as `step-N`, and each step's loss, in `log.jsonl`.
    /// By default it is `finetuned`, or the one that holds the checkpoint to resume.
    #[arg(long, value_name = "DIR")]
    pub out: Option<PathBuf>,
    /// The start of the text that is generated at the end.
    #[arg(long, default_value = "The light of the sun")]
    pub prompt: String,
    /// The tokens to generate.
    #[arg(long, value_name = "TOKENS", default_value_t = 40)]
    pub sample: usize,
    /// Run on the CPU, even if the program was built with the `cuda` feature.
    #[arg(long)]
    pub cpu: bool,
    #[command(flatten)]
    pub recipe: Recipe,
}

/// All that decides the run, besides the model. A checkpoint keeps it.
#[derive(Args, Clone, Deserialize, Serialize)]
#[command(next_help_heading = "Recipe")]
pub struct Recipe {
    /// The text to train on, in UTF-8. Its end is held out.
    #[arg(long, value_name = "FILE", default_value = OPTICKS)]
    pub text: PathBuf,
    /// Optimizer steps.
    #[arg(long, default_value = "100")]
    pub steps: NonZeroU64,
    /// Windows of the text in a batch.
    #[arg(long, default_value = "16")]
    pub batch: NonZeroUsize,
    /// Tokens in a window.
    #[arg(long, default_value = "1024")]
    pub context: NonZeroUsize,
    /// Batches whose gradients are averaged for each step.
    #[arg(long, default_value = "1")]
    pub accumulate: NonZeroU64,
    /// The algorithm.
    #[arg(long, default_value = "adamw")]
    pub optimizer: Algorithm,
    /// The peak learning rate. After the warm-up it falls along a cosine, to a tenth of this.
    #[arg(long, default_value_t = 1e-4)]
    pub lr: f64,
    /// Steps over which the learning rate rises.
    #[arg(long, default_value_t = 10)]
    pub warmup: u64,
    /// Decoupled weight decay, for all but the norms' weights and the biases.
    #[arg(long, default_value_t = 0.1)]
    pub weight_decay: f64,
    /// The limit on the norm of all the gradients together.
    #[arg(long, default_value_t = 1.0)]
    pub clip: f64,
    /// Decides which windows each step takes.
    #[arg(long, default_value_t = 0)]
    pub seed: u64,
    /// The type of the variables and activations.
    #[arg(long, default_value = "bf16")]
    pub dtype: Precision,
    /// Steps between checkpoints. There is always one at the end.
    #[arg(long, value_name = "STEPS")]
    pub save_every: Option<NonZeroU64>,
    /// Steps between measurements of the held-out loss.
    #[arg(long, value_name = "STEPS", default_value = "50")]
    pub evaluate_every: NonZeroU64,
}

impl Recipe {
    /// Refuses what the optimizer would, but before the weights are downloaded.
    pub fn check(&self) -> Result<()> {
        for (name, value) in [("lr", self.lr), ("weight-decay", self.weight_decay)] {
            ensure!(value >= 0.0 && value.is_finite(), "`--{name}` is {value}; pass 0 or more");
        }
        ensure!(self.clip > 0.0, "`--clip` is {}; pass a positive number, or `inf`", self.clip);
        if self.warmup >= self.steps.get() {
            eprintln!("warning: the learning rate never decays; pass a `--warmup` below `--steps`");
        }
        Ok(())
    }
}

const OPTICKS: &str = "host/candle/examples/transformer/data/opticks.txt";

#[derive(Clone, Copy, Deserialize, Serialize, ValueEnum)]
pub enum Algorithm {
    /// For every variable.
    Adamw,
    /// For the layers' matrices, with AdamW for the rest.
    Muon,
}

#[derive(Clone, Copy, Deserialize, Serialize, ValueEnum)]
pub enum Precision {
    /// With master weights and moments in f32.
    Bf16,
    /// Its attention has no fused kernel, so it takes far more time and memory.
    F32,
}

impl From<Precision> for DType {
    fn from(precision: Precision) -> Self {
        match precision {
            Precision::Bf16 => Self::BF16,
            Precision::F32 => Self::F32,
        }
    }
}
