//! Lets the `cuda` feature link on a machine that has only NVIDIA's driver.
//!
//! `cust` asks the linker for `libcuda.so`. Some drivers install only `libcuda.so.1`, and WSL keeps
//! both where the linker does not look. So this gives the linker a `libcuda.so` that names the
//! driver, wherever that is.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs, io};

const DRIVER: &str = "libcuda.so.1";

fn main() -> io::Result<()> {
    println!("cargo::rerun-if-changed=build.rs");
    let native = env::var_os("TARGET") == env::var_os("HOST");
    if !(cfg!(feature = "cuda") && cfg!(target_os = "linux") && native) {
        return Ok(());
    }
    println!("cargo::rerun-if-env-changed=CUDA_LIBRARY_PATH");
    if let Some(driver) = driver_in_named_roots().or_else(driver_known_to_loader) {
        let folder = PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets it"));
        fs::write(folder.join("libcuda.so"), format!("INPUT(\"{}\")\n", driver.display()))?;
        println!("cargo::rustc-link-search=native={}", folder.display());
        println!("cargo::rerun-if-changed={}", driver.display());
    }
    Ok(())
}

fn driver_in_named_roots() -> Option<PathBuf> {
    let roots = env::var_os("CUDA_LIBRARY_PATH")?;
    let mut candidates = env::split_paths(&roots).map(|root| root.join("lib64").join(DRIVER));
    candidates.find(|path| path.is_absolute() && path.is_file())
}

/// Reads lines such as `libcuda.so.1 (libc6,x86-64) => /usr/lib/wsl/lib/libcuda.so.1`.
fn driver_known_to_loader() -> Option<PathBuf> {
    let list = |program| Command::new(program).arg("-p").output().ok();
    let cache = list("ldconfig").or_else(|| list("/sbin/ldconfig"))?.stdout;
    String::from_utf8_lossy(&cache).lines().find_map(|line| {
        let (kind, path) = line.trim().strip_prefix(DRIVER)?.split_once(" => ")?;
        (kind.contains("64") && Path::new(path).is_file()).then(|| path.into())
    })
}
