//! What the test suite and the `conformance` program share.

mod any_buffer;
pub mod conformance;

use anyhow::Result;
use fusedstep::Device;

pub use any_buffer::{AnyBuffer, Number, round};

/// The device under test: with the `cuda` feature the GPU that `FUSEDSTEP_GPU` numbers, by default
/// 0, and otherwise a new emulator. A missing GPU is an error.
pub fn open_device() -> Result<Device> {
    if !cfg!(feature = "cuda") {
        return Ok(Device::emulator());
    }
    Ok(Device::cuda(gpu_ordinal()?)?)
}

/// The GPU that `FUSEDSTEP_GPU` numbers.
pub fn gpu_ordinal() -> Result<u32> {
    let Some(text) = std::env::var_os("FUSEDSTEP_GPU") else { return Ok(0) };
    let ordinal = text.to_str().and_then(|text| text.parse().ok());
    ordinal.ok_or_else(|| anyhow::anyhow!("FUSEDSTEP_GPU is {text:?}; set it to a GPU's number"))
}

// The examples of the README and the manual, which `build.rs` makes into doc tests.
#[cfg(doctest)]
include!(concat!(env!("OUT_DIR"), "/manual.rs"));
