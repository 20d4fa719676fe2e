//! Finds and runs outside programs. `.ci/install` puts the ones that are missing in `.tools`.

use std::env;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, bail, ensure};

/// The workspace's folder.
pub fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().expect("xtask is inside the workspace")
}

pub fn cargo() -> Command {
    Command::new(env::var_os("CARGO").unwrap_or_else(|| "cargo".into()))
}

/// Cargo, able to link with the `cuda` feature even where there is no driver, if `.ci/install` has
/// put the driver's stub in `.tools`.
pub fn cargo_with_cuda() -> Command {
    let mut cargo = cargo();
    // `.cargo/config.toml` gives the variable a value when the user has not.
    let chosen = env::var_os("CUDA_LIBRARY_PATH")
        .filter(|path| !Path::new(path).ends_with(".cargo/cuda-root"));
    if let (None, Ok(stub)) = (chosen, driver_stub()) {
        cargo.env("CUDA_LIBRARY_PATH", stub);
    }
    cargo
}

/// A folder whose `lib64/libcuda.so` programs can link against, but find no GPU with.
pub fn driver_stub() -> Result<PathBuf> {
    let stub = root().join(".tools/driver-stub");
    ensure!(stub.is_dir(), "the driver's stub is missing: run `.ci/install`");
    Ok(stub)
}

/// Cargo, able to build candle for a GPU: with the nvcc on `PATH`, or else the one in `.tools`.
pub fn cargo_with_nvcc() -> Result<Command> {
    let mut cargo = cargo_with_cuda();
    if !search_path().iter().any(|folder| folder.join("nvcc").is_file()) {
        let toolkit = root().join(".tools/cuda-toolkit");
        ensure!(
            toolkit.is_dir(),
            "candle needs nvcc: put it on PATH, or run `.ci/install toolkit`"
        );
        let path = [toolkit.join("bin")].into_iter().chain(search_path());
        cargo.env("PATH", env::join_paths(path)?).env("CUDA_HOME", toolkit);
    }
    Ok(cargo)
}

/// Cargo, able to build tch for a GPU: with the libtorch that the user chose, or else the one in `.tools`.
pub fn cargo_with_libtorch() -> Result<Command> {
    let mut cargo = cargo_with_cuda();
    if ["LIBTORCH", "LIBTORCH_USE_PYTORCH"].iter().all(|name| env::var_os(name).is_none()) {
        let libtorch = root().join(".tools/libtorch/torch");
        ensure!(libtorch.is_dir(), "tch needs libtorch: set `LIBTORCH`, or run `.ci/install`");
        cargo.env("LIBTORCH", libtorch);
    }
    Ok(cargo)
}

/// Cargo, able to type-check candle for a GPU without compiling candle's kernels, as `.ci/run` does.
pub fn cargo_with_empty_nvcc() -> Command {
    let mut cargo = cargo_with_cuda();
    cargo.env("NVCC", root().join(".ci/empty-nvcc"));
    cargo.envs([("CUDA_COMPUTE_CAP", "80"), ("CUDARC_CUDA_VERSION", "13000")]);
    // A profile of their own keeps the empty kernels apart from those of any real build.
    cargo.args(["--config", "profile.dev.package.candle-kernels.opt-level=1"]);
    cargo
}

pub fn search_path() -> Vec<PathBuf> {
    env::split_paths(&env::var_os("PATH").unwrap_or_default()).collect()
}

/// Runs a command to its end, and fails if it does.
pub fn run(command: &mut Command) -> Result<()> {
    output(command.stdout(Stdio::inherit())).map(drop)
}

/// Runs a command and returns what it wrote to standard output.
pub fn output(command: &mut Command) -> Result<String> {
    let program = command.get_program().display().to_string();
    let result = command.stderr(Stdio::inherit()).output();
    let result = result.with_context(|| format!("could not start `{program}`"))?;
    ensure!(result.status.success(), "`{program}` failed ({})", result.status);
    Ok(String::from_utf8(result.stdout)?)
}

/// `program` from `.tools`, or else from `PATH`.
pub fn cuda_program(program: &str) -> Option<PathBuf> {
    let folders = [root().join(".tools/cuda/bin")].into_iter().chain(search_path());
    folders.map(|folder| folder.join(program)).find(|candidate| candidate.is_file())
}

/// The standard library's source, where rustup or `.ci/install` put it.
pub fn rust_source() -> Result<PathBuf> {
    let sysroot = output(Command::new("rustc").args(["--print", "sysroot"]))?;
    for prefix in [PathBuf::from(sysroot.trim()), root().join(".tools/rust-src")] {
        let library = prefix.join("lib/rustlib/src/rust/library");
        if library.join("core").is_dir() {
            return Ok(library);
        }
    }
    bail!(
        "the standard library's source is missing: run `rustup component add rust-src` or `.ci/install`"
    )
}
