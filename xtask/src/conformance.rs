//! Runs a folder of recorded cases.

use std::path::{Path, PathBuf};
use std::process;

use anyhow::{Context, Result};

use crate::tools;

#[derive(clap::Args)]
pub struct Options {
    /// The folder with cases.json and tensors.safetensors.
    dir: PathBuf,
    /// Run on the GPU instead of the emulator.
    #[arg(long)]
    cuda: bool,
}

/// Exits as the runner does, so that its count of passes and failures stays the last line.
pub fn run(caller: &Path, options: &Options) -> Result<()> {
    let mut cargo = if options.cuda { tools::cargo_with_cuda() } else { tools::cargo() };
    cargo.args(["run", "--quiet", "--package", "fusedstep-tests", "--bin", "conformance"]);
    cargo.args(options.cuda.then_some("--features=cuda")).arg("--").arg(caller.join(&options.dir));
    process::exit(cargo.status().context("could not start `cargo`")?.code().unwrap_or(1))
}
