//! `cargo xtask package`: packs the published crates, and uses them as a new user would.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use tempfile::TempDir;

use crate::{artifacts, tools};

const DRIVER: &str = "libcuda.so.1";
const ADAPTERS: [&str; 2] = ["fusedstep-candle", "fusedstep-tch"];
const PUBLISHED: [&str; 4] = ["fusedstep-kernels", "fusedstep", ADAPTERS[0], ADAPTERS[1]];

/// A stripped release build of a program that only takes an Adam step on a GPU. It stays small
/// because the linker drops the PTX and the emulated code of every kernel that it does not use.
const MAX_PROGRAM_BYTES: u64 = 2_000_000;
/// All the compressed crates together: half of what crates.io allows for one.
const MAX_PACKAGES_BYTES: u64 = 5_000_000;

/// Kept between runs, so that only our own crates are compiled again.
const TARGET: &str = "target/consumer";

const MANIFEST: &str = r#"
[package]
name = "consumer"
edition = "2024"

[workspace]

[features]
cuda = ["fusedstep/cuda"]

[profile.dev]
debug = false
strip = true

[profile.release]
strip = true
"#;

pub fn check() -> Result<()> {
    pack()?;
    let archives = PUBLISHED.iter().map(|name| Ok(fs::metadata(archive(name)?)?.len()));
    check_size("the compressed crates", archives.sum::<Result<_>>()?, MAX_PACKAGES_BYTES)?;
    let consumer = Consumer::new()?;
    consumer.depend_on_packages()?;
    tools::run(consumer.cargo().args(["run", "--quiet"]))?;
    for place in [DriverPlace::Lib64, DriverPlace::LoaderCache] {
        let program = consumer.build_with_only_a_driver(place)?;
        check_start_without_gpu(&program, place)?;
        check_size("the program for a GPU", fs::metadata(program)?.len(), MAX_PROGRAM_BYTES)?;
    }
    consumer.depend_on_git()?;
    tools::run(consumer.cargo().args(["run", "--quiet"]))
}

/// The new user's program, built from the packages for a GPU.
pub fn consumer_for_gpu() -> Result<PathBuf> {
    pack()?;
    let consumer = Consumer::new()?;
    consumer.depend_on_packages()?;
    consumer.build_with_only_a_driver(DriverPlace::Lib64)
}

/// cargo's own check would build candle and tch again. The new program builds the other two archives.
fn pack() -> Result<()> {
    let mut cargo = tools::cargo();
    cargo.args(["package", "--quiet", "--allow-dirty", "--no-verify", "--target-dir=target"]);
    tools::run(cargo.args(PUBLISHED.map(|name| format!("--package={name}"))))
}

fn archive(package: &str) -> Result<String> {
    Ok(format!("target/package/{package}-{}.crate", version(package)?))
}

fn check_size(what: &str, bytes: u64, limit: u64) -> Result<()> {
    ensure!(bytes < limit, "{what}: {bytes} bytes, and the limit is {limit}");
    println!("{what}: {bytes} bytes");
    Ok(())
}

fn version(package: &str) -> Result<String> {
    // The id ends in `#version` or `#name@version`.
    let id = tools::output(tools::cargo().args(["pkgid", package]))?;
    Ok(id.trim().rsplit_once(['#', '@']).context("cargo gave no version")?.1.into())
}

/// Where `host/build.rs` has to find the driver.
#[derive(Clone, Copy)]
enum DriverPlace {
    Lib64,
    /// As on Debian and WSL, whose `/usr/lib64` lacks it.
    LoaderCache,
}

impl DriverPlace {
    fn folder(self) -> PathBuf {
        driver_root().join(match self {
            Self::Lib64 => "lib64",
            Self::LoaderCache => "loader-cache",
        })
    }

    /// Puts the stub here alone, with an `ldconfig` that lists only the loader's folder. The root
    /// is the same for both places, since a new `CUDA_LIBRARY_PATH` would rebuild `cust`.
    fn install(self) -> Result<()> {
        if driver_root().exists() {
            fs::remove_dir_all(driver_root())?;
        }
        for folder in [Self::Lib64.folder(), self.folder(), driver_root().join("bin")] {
            fs::create_dir_all(folder)?;
        }
        fs::copy(tools::driver_stub()?.join("lib64/libcuda.so"), self.folder().join(DRIVER))?;
        let ldconfig = driver_root().join("bin/ldconfig");
        let listed = Self::LoaderCache.folder().join(DRIVER);
        let line = format!("\t{DRIVER} (libc6,x86-64) => {}", listed.display());
        fs::write(&ldconfig, format!("#!/bin/sh\ncat <<'END'\n{line}\nEND\n"))?;
        tools::run(Command::new("chmod").arg("+x").arg(ldconfig))
    }
}

/// A new program, outside the workspace.
struct Consumer(TempDir);

impl Consumer {
    fn new() -> Result<Self> {
        let consumer = Self(tempfile::tempdir()?);
        fs::create_dir(consumer.path("src"))?;
        fs::copy("xtask/consumer/main.rs", consumer.path("src/main.rs"))?;
        make_sysroot()?;
        Ok(consumer)
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    /// Cargo on stable Rust, with no `rust-src` and none of CUDA's variables.
    fn cargo(&self) -> Command {
        let target = tools::root().join(TARGET);
        let mut cargo = tools::cargo();
        cargo.current_dir(&self.0).env("CARGO_TARGET_DIR", &target).env("RUSTC_BOOTSTRAP", "-1");
        cargo.env("CARGO_ENCODED_RUSTFLAGS", format!("--sysroot={}/sysroot", target.display()));
        cargo.env_remove("CUDA_LIBRARY_PATH");
        cargo
    }

    fn depend_on(&self, source: &str) -> Result<()> {
        let manifest = format!("{MANIFEST}\n[dependencies]\nfusedstep = {source}\n");
        Ok(fs::write(self.path("Cargo.toml"), manifest)?)
    }

    /// The archives stand in for the registry.
    fn depend_on_packages(&self) -> Result<()> {
        let mut source = format!("\"{}\"\n\n[patch.crates-io]\n", version("fusedstep")?);
        for name in PUBLISHED {
            let folder = format!("{name}-{}", version(name)?);
            let archive = archive(name)?;
            // With the archive's fixed times, cargo would take an earlier build as fresh.
            tools::run(Command::new("tar").args(["-xzmf", &archive, "-C"]).arg(self.0.path()))?;
            for file in ["LICENSE-APACHE", "LICENSE-MIT"] {
                ensure!(self.path(&folder).join(file).is_file(), "{archive} lacks {file}");
            }
            if !ADAPTERS.contains(&name) {
                source += &format!("{name} = {{ path = \"{folder}\" }}\n");
            }
        }
        self.depend_on(&source)
    }

    /// A repository of the working tree as it is now, committed or not.
    fn depend_on_git(&self) -> Result<()> {
        let repository = self.path("fusedstep.git");
        let git = |arguments: &[&str]| {
            let mut git = Command::new("git");
            git.env("GIT_DIR", &repository).env("GIT_WORK_TREE", tools::root());
            git.env_remove("GIT_INDEX_FILE").env("GIT_CONFIG_GLOBAL", "/dev/null");
            tools::run(git.args(["-c", "user.name=xtask", "-c", "user.email="]).args(arguments))
        };
        git(&["init", "--quiet"])?;
        git(&["add", "--all"])?;
        git(&["commit", "--quiet", "--message=Snapshot"])?;
        self.depend_on(&format!("{{ git = \"file://{}\" }}", repository.display()))
    }

    /// Links against the least that a driver installs: a `libcuda.so.1`, here the stub.
    fn build_with_only_a_driver(&self, place: DriverPlace) -> Result<PathBuf> {
        place.install()?;
        let (root, mut cargo) = (driver_root(), self.cargo());
        let path = [root.join("bin")].into_iter().chain(tools::search_path());
        cargo.env("PATH", env::join_paths(path)?);
        cargo
            .args(["build", "--quiet", "--release", "--features=cuda"])
            .env("CUDA_LIBRARY_PATH", root);
        Ok(artifacts::executables(&mut cargo)?.pop().context("cargo built no program")?.path)
    }
}

fn check_start_without_gpu(program: &Path, place: DriverPlace) -> Result<()> {
    let output = Command::new(program).env("LD_LIBRARY_PATH", place.folder()).output()?;
    let message = String::from_utf8_lossy(&output.stderr);
    ensure!(message.contains("NoGpu"), "with the stub driver, the program said: {message}");
    println!(
        "with `cuda`, it links against and reaches a bare driver in {}",
        place.folder().display()
    );
    Ok(())
}

/// A sysroot with the compiled standard library, but not its source.
fn make_sysroot() -> Result<()> {
    let rustlib = Path::new(TARGET).join("sysroot/lib/rustlib");
    fs::create_dir_all(&rustlib)?;
    let compiled = tools::output(Command::new("rustc").args(["--print", "target-libdir"]))?;
    let platform = Path::new(compiled.trim()).parent().context("rustc has no target folder")?;
    tools::run(Command::new("ln").arg("-sf").arg(platform).arg(rustlib))
}

fn driver_root() -> PathBuf {
    tools::root().join(TARGET).join("driver")
}
