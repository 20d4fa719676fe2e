//! `cargo xtask bundle`: all that needs a GPU, in one folder for a machine that has no Rust.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};

use crate::artifacts::{self, Executable};
use crate::tools;

const FOLDER: &str = "bundle";
const MAX_BYTES: u64 = 48 << 20;

/// Files and folders of the workspace, and their places in the bundle.
const DATA: &[(&str, &str)] = &[
    ("xtask/run.sh", "run.sh"),
    ("bench/peers.py", "peers.py"),
    ("bench/peer_parts", "peer_parts"),
    ("bench/workloads.txt", "workloads.txt"),
    ("host/examples/from_pytorch", "from_pytorch"),
    ("tests/conformance", "conformance"),
];

pub fn build() -> Result<()> {
    let built = artifacts::executables(
        tools::cargo_with_cuda()?
            .args(["build", "--profile=bundle", "--features=cuda,nccl", "--workspace"])
            .args(["--exclude=xtask", "--exclude=fusedstep-kernels"])
            .args(["--bins", "--tests", "--examples"]),
    )?;
    let folder = Path::new(FOLDER);
    if folder.exists() {
        fs::remove_dir_all(folder)?;
    }
    let mut bytes = 0;
    for executable in &built {
        if let Some(place) = place(executable) {
            bytes += copy(&executable.path, &folder.join(place).join(&executable.name))?;
        }
    }
    for (source, place) in DATA {
        bytes += copy(Path::new(source), &folder.join(place))?;
    }
    ensure!(bytes <= MAX_BYTES, "the bundle takes {bytes} bytes, and the limit is {MAX_BYTES}");
    let mebibytes = bytes as f64 / f64::from(1 << 20);
    println!("{FOLDER}/ holds {mebibytes:.1} MiB: copy it to a GPU machine and run its run.sh");
    Ok(())
}

/// The bundle's folder for a program, unless it has no use on a GPU.
fn place(executable: &Executable) -> Option<&'static str> {
    match (executable.kind.as_str(), executable.is_test) {
        ("test" | "lib", true) => Some("tests"),
        ("bin", false) => Some("bin"),
        ("example", false) => Some("examples"),
        _ => None,
    }
}

/// Copies a file or a folder, and returns its size.
fn copy(source: &Path, target: &Path) -> Result<u64> {
    if !source.is_dir() {
        target.parent().map_or(Ok(()), fs::create_dir_all)?;
        return fs::copy(source, target).with_context(|| format!("copying {}", source.display()));
    }
    let mut bytes = 0;
    for entry in fs::read_dir(source)? {
        let name = entry?.file_name();
        if name != "__pycache__" {
            bytes += copy(&source.join(&name), &target.join(&name))?;
        }
    }
    Ok(bytes)
}
