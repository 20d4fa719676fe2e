//! `cargo xtask bundle`: all that needs a GPU, in one folder for a machine that has no Rust.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use crate::artifacts::{self, Executable};
use crate::{package, tools};

/// Files and folders of the workspace, and their places in a bundle.
const COMMON_DATA: &[(&str, &str)] = &[
    ("xtask/run.sh", "run.sh"),
    ("bench/workloads.txt", "workloads.txt"),
    ("bench/peer_parts", "peer_parts"),
];
const LIBRARY_DATA: &[(&str, &str)] = &[
    ("bench/peers.py", "peers.py"),
    ("bench/muon_accuracy.py", "muon_accuracy.py"),
    ("host/examples/from_pytorch", "from_pytorch"),
    ("tests/conformance", "conformance"),
];
const CANDLE_DATA: &[(&str, &str)] =
    &[("bench/finetune.py", "finetune.py"), ("host/candle/examples/transformer/data", "data")];

/// What to copy, and its place in the bundle.
type Item = (PathBuf, PathBuf);

pub fn library() -> Result<()> {
    let mut cargo = tools::cargo_with_cuda();
    cargo.args(["build", "--all-features", "--workspace", "--bins"]);
    cargo.args(["--exclude=xtask", "--exclude=fusedstep-kernels"]);
    cargo.args(["--exclude=fusedstep-candle*", "--exclude=fusedstep-tch*"]);
    let mut items = programs(&mut cargo)?;
    items.push((package::consumer_for_gpu()?, "bin/consumer".into()));
    pack("bundle", items.into_iter().chain(data(LIBRARY_DATA)))
}

pub fn candle() -> Result<()> {
    let mut cargo = tools::cargo_with_nvcc()?;
    cargo.args(["build", "--features=cuda", "--package=fusedstep-candle"]);
    pack("bundle-candle", programs(&mut cargo)?.into_iter().chain(data(CANDLE_DATA)))
}

pub fn tch() -> Result<()> {
    let mut cargo = tools::cargo_with_libtorch()?;
    cargo.args(["build", "--features=cuda", "--package=fusedstep-tch"]);
    pack("bundle-tch", programs(&mut cargo)?.into_iter())
}

fn programs(cargo: &mut Command) -> Result<Vec<Item>> {
    let built = artifacts::executables(cargo.args(["--profile=bundle", "--tests", "--examples"]))?;
    let placed = |program: Executable| {
        Some((program.path.clone(), Path::new(place(&program)?).join(program.name)))
    };
    Ok(built.into_iter().filter_map(placed).collect())
}

fn data(list: &[(&str, &str)]) -> impl Iterator<Item = Item> {
    list.iter().map(|(source, place)| (source.into(), place.into()))
}

fn pack(name: &str, items: impl Iterator<Item = Item>) -> Result<()> {
    let folder = Path::new(name);
    if folder.exists() {
        fs::remove_dir_all(folder)?;
    }
    for (source, place) in items.chain(data(COMMON_DATA)) {
        copy(&source, &folder.join(place))?;
    }
    let archive = format!("{name}.tar.gz");
    tools::run(Command::new("tar").args(["-czf", &archive, name]))?;
    let mebibytes = fs::metadata(&archive)?.len() as f64 / f64::from(1 << 20);
    println!("copy {name}/ or {archive} ({mebibytes:.1} MiB) to a GPU machine, and run its run.sh");
    Ok(())
}

/// The bundle's folder for a program, unless it has no use on a GPU.
fn place(executable: &Executable) -> Option<&'static str> {
    match (executable.kind.as_str(), executable.is_test) {
        ("test" | "lib" | "example", true) => Some("tests"),
        ("bin", false) => Some("bin"),
        ("example", false) => Some("examples"),
        _ => None,
    }
}

/// Copies a file or a folder.
fn copy(source: &Path, target: &Path) -> Result<()> {
    if !source.is_dir() {
        target.parent().map_or(Ok(()), fs::create_dir_all)?;
        fs::copy(source, target).with_context(|| format!("copying {}", source.display()))?;
        return Ok(());
    }
    for entry in fs::read_dir(source)? {
        let name = entry?.file_name();
        if name != "__pycache__" {
            copy(&source.join(&name), &target.join(&name))?;
        }
    }
    Ok(())
}
