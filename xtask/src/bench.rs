//! `cargo xtask bench`: builds the benchmark, and hands over to `bench/compare`.

use std::ffi::OsString;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};

use crate::{artifacts, tools};

/// Paths among the `arguments` are relative to `caller`.
pub fn run(arguments: &[OsString], caller: &Path) -> Result<()> {
    let measures = !arguments.iter().any(|argument| {
        matches!(argument.to_string_lossy().split('=').next(), Some("--report" | "--help" | "-h"))
    });
    let mut cargo = if measures { tools::cargo_with_cuda() } else { tools::cargo() };
    cargo.args(["build", "--package=fusedstep-compare"]);
    if measures {
        cargo.args(["--release", "--package=fusedstep-bench", "--features=fusedstep-bench/cuda"]);
    }
    let built = artifacts::executables(&mut cargo)?;
    let compare = built.iter().find(|executable| executable.name == "compare");
    let mut compare = Command::new(&compare.context("cargo did not build `compare`")?.path);
    compare.arg("--script").arg(tools::root().join("bench/peers.py"));
    tools::run(compare.args(arguments).current_dir(caller))
}
