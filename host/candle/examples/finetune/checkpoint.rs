//! Checkpoints: folders that transformers loads as a model, with two more files for resuming.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::optimizer::Optimizer;
use crate::options::{Precision, Recipe};
use crate::source::Source;
use crate::weights::Weights;

pub const PROGRESS: &str = "progress.json";
pub const OPTIMIZER: &str = "optimizer.safetensors";

/// Copied from the model, if it has them.
const COMPANIONS: [&str; 5] = [
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "generation_config.json",
];

/// How far a run has come.
#[derive(Deserialize, Serialize)]
pub struct Progress {
    pub step: u64,
    pub recipe: Recipe,
    pub text_fingerprint: u64,
}

pub struct Checkpoints {
    out: PathBuf,
    config: Value,
    companions: Vec<(&'static str, Vec<u8>)>,
}

impl Checkpoints {
    /// Makes `out`, which must have no checkpoint of a step after `first_step`.
    pub fn new(out: &Path, first_step: u64, source: &Source, config: Value) -> Result<Self> {
        fs::create_dir_all(out).with_context(|| format!("cannot create {}", out.display()))?;
        for entry in fs::read_dir(out)? {
            let entry = entry?;
            let step = entry
                .file_name()
                .to_str()
                .and_then(|name| name.strip_prefix("step-")?.parse().ok());
            ensure!(
                step <= Some(first_step),
                "{} is later than step {first_step}; pass it to `--resume`, or choose another `--out`",
                entry.path().display()
            );
        }
        let mut companions = Vec::new();
        for name in COMPANIONS {
            match source.find(name) {
                Ok(path) => {
                    companions.extend(path.map(fs::read).transpose()?.map(|file| (name, file)))
                }
                // The hub is asked about any file that is not cached, and may be out of reach.
                Err(error) => eprintln!("warning: checkpoints will have no {name}: {error}"),
            }
        }
        Ok(Self { out: out.into(), config, companions })
    }

    /// Opens the log for appending, without the lines that a run from `first_step` on will write again.
    pub fn open_log(&self, first_step: u64) -> Result<File> {
        let path = self.out.join("log.jsonl");
        let log = File::options().append(true).create(true).open(&path)?;
        let is_earlier = |line: &&str| {
            let line: Value = serde_json::from_str(line).unwrap_or_default();
            // A run starts by measuring the held-out loss.
            let end = if line.get("held_out_loss").is_some() { first_step } else { first_step + 1 };
            line["step"].as_u64().is_some_and(|step| step < end)
        };
        let text = fs::read_to_string(&path)?;
        log.set_len(
            text.split_inclusive('\n').take_while(is_earlier).map(str::len).sum::<usize>() as u64,
        )?;
        Ok(log)
    }

    /// The folder gets its name last, so an interrupted run leaves no partial checkpoint.
    pub fn save(
        &mut self,
        progress: &Progress,
        weights: &Weights,
        optimizer: &mut Optimizer,
    ) -> Result<PathBuf> {
        let partial = tempfile::Builder::new().prefix("partial-").tempdir_in(&self.out)?;
        let write = |name, bytes: &[u8]| fs::write(partial.path().join(name), bytes);
        // transformers 5 reads the first, and earlier versions the second.
        for key in ["dtype", "torch_dtype"] {
            self.config[key] = match progress.recipe.dtype {
                Precision::Bf16 => "bfloat16".into(),
                Precision::F32 => "float32".into(),
            };
        }
        write("config.json", &serde_json::to_vec_pretty(&self.config)?)?;
        write(PROGRESS, &serde_json::to_vec_pretty(progress)?)?;
        self.companions.iter().try_for_each(|(name, bytes)| write(name, bytes))?;
        weights.save(partial.path())?;
        optimizer.save(partial.path().join(OPTIMIZER))?;

        let folder = self.out.join(format!("step-{}", progress.step));
        fs::rename(partial.keep(), &folder)?;
        Ok(folder)
    }
}
