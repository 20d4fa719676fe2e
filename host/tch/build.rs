//! Keeps libtorch's CUDA part in this package's tests and examples.
//!
//! No symbol of it is named, so the linker would drop it, and libtorch would then find no GPU.
//! Cargo does not pass these arguments on to a program that depends on this crate.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    let is_linux = std::env::var("CARGO_CFG_TARGET_OS").is_ok_and(|os| os == "linux");
    if cfg!(feature = "cuda") && is_linux {
        println!("cargo::rustc-link-arg=-Wl,--no-as-needed,-ltorch");
    }
}
