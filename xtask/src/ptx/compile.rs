//! Compiles the kernels with rustc's own NVPTX back end. No other file knows how.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};

use crate::tools;

const RUSTFLAGS: &[&str] = &[
    "-Ctarget-cpu=sm_80",
    "--cfg=gpu",
    // A `match` must not become a table in global memory: modules are cut out without data.
    "-Cjump-tables=no",
];

/// Only for the kernels' own crate, since `core` would take minutes to compile with them.
const LLVM_FLAGS: &[&str] = &[
    // An array stays in registers only if every loop over it unrolls and every call inlines.
    "-Cllvm-args=-unroll-threshold=20000",
    "-Cllvm-args=-inline-threshold=100000",
    // Unrolling loops of unknown length only makes the driver's compilation slower.
    "-Cllvm-args=-unroll-runtime=false",
    "-Cllvm-args=-unroll-allow-partial=false",
    "-Cllvm-args=-unroll-allow-peeling=false",
];

fn cargo_for_gpu(subcommand: &str) -> Result<Command> {
    let mut cargo = tools::cargo();
    cargo
        .args([
            subcommand,
            "--package=fusedstep-kernels",
            "--features=layers,muon",
            "--profile=ptx",
            "--target-dir=target/gpu",
        ])
        .args(["--target=nvptx64-nvidia-cuda", "-Zbuild-std=core"])
        // Unstable features, for this child process only.
        .env("RUSTC_BOOTSTRAP", "1")
        .env("CARGO_ENCODED_RUSTFLAGS", RUSTFLAGS.join("\x1f"))
        .env("__CARGO_TESTS_ONLY_SRC_ROOT", tools::rust_source()?);
    Ok(cargo)
}

/// The PTX of the kernels in `some_modules`, or of every kernel if there are none, as one text.
pub fn assembly(some_modules: &BTreeSet<&str>) -> Result<String> {
    let mut cargo = cargo_for_gpu("rustc")?;
    cargo.args(["--crate-type=staticlib", "--message-format=json-render-diagnostics"]);
    cargo.args(["--", "--emit=asm"]).args(LLVM_FLAGS);
    if !some_modules.is_empty() {
        // The `kernels!` macro reads these flags. What only the other modules use is then unused.
        cargo.args(["-Aunused", "--cfg=some_modules"]);
        cargo.args(some_modules.iter().map(|module| format!("--cfg={module}")));
    }
    let messages = tools::output(&mut cargo)?;
    let library = messages
        .lines()
        .filter_map(|line| serde_json::from_str::<serde_json::Value>(line).ok())
        .find(|message| {
            message["target"]["name"] == "fusedstep_kernels" && message["filenames"].is_array()
        })
        .and_then(|message| message["filenames"][0].as_str().map(String::from))
        .context("cargo did not report the kernels' library")?;
    beside(Path::new(&library))
}

/// Cargo does not report assembly files, and old builds leave theirs behind. The right one has
/// the hash of the archive in `deps` that equals `library`.
fn beside(library: &Path) -> Result<String> {
    let archive = fs::read(library)?;
    for file in fs::read_dir(library.with_file_name("deps"))? {
        let path = file?.path();
        let name = path.file_name().and_then(|name| name.to_str()).unwrap_or_default();
        let stem = name.strip_prefix("lib").and_then(|name| name.strip_suffix(".a"));
        if let Some(stem) = stem
            && fs::read(&path)? == archive
        {
            return Ok(fs::read_to_string(path.with_file_name(format!("{stem}.s")))?);
        }
    }
    anyhow::bail!("rustc wrote no assembly: delete target/gpu and try again")
}

pub fn clippy() -> Result<()> {
    tools::run(cargo_for_gpu("clippy")?.args(["--", "-Dwarnings"]))
}
