//! What the test suite and the `conformance` program share.
//!
//! # Misuse that does not compile
//!
//! A view cannot outlive its buffer:
//!
//! ```compile_fail,E0597
//! # use fusedstep::*;
//! # let stream = Stream::new(&Device::emulator()).unwrap();
//! let view = {
//!     let brief = Buffer::<f32>::zeroed(&stream, 1).unwrap();
//!     brief.view()
//! };
//! view.len();
//! ```
//!
//! One buffer cannot be written twice in a list:
//!
//! ```compile_fail,E0499
//! # use fusedstep::{ops::*, *};
//! # let stream = Stream::new(&Device::emulator()).unwrap();
//! # let mut plan = Plan::new(&stream, [1]).unwrap();
//! # let mut buffer = Buffer::<f32>::zeroed(&stream, 1).unwrap();
//! ops::zero(&stream, &mut plan, [buffer.view_mut(), buffer.view_mut()]);
//! ```
//!
//! A result cannot be written over an input:
//!
//! ```compile_fail,E0502
//! # use fusedstep::{ops::*, *};
//! # let stream = Stream::new(&Device::emulator()).unwrap();
//! # let mut plan = Plan::new(&stream, [1]).unwrap();
//! # let mut buffer = Buffer::<f32>::zeroed(&stream, 1).unwrap();
//! Norm::l2().total(&mut buffer).run(&stream, &mut plan, [&buffer]);
//! ```
//!
//! A view for reading cannot be written:
//!
//! ```compile_fail,E0277
//! # use fusedstep::{ops::*, *};
//! # let stream = Stream::new(&Device::emulator()).unwrap();
//! # let mut buffer = Buffer::<f32>::zeroed(&stream, 1).unwrap();
//! ScaleTensors::in_place(buffer.view());
//! ```
//!
//! Slicing uses up a view for writing, so two slices cannot overlap:
//!
//! ```compile_fail,E0382
//! # use fusedstep::*;
//! # let stream = Stream::new(&Device::emulator()).unwrap();
//! # let mut buffer = Buffer::<f32>::zeroed(&stream, 1).unwrap();
//! let view = buffer.view_mut();
//! let parts = [view.slice(..1), view.slice(..1)];
//! ```
//!
//! A flag is not a tensor:
//!
//! ```compile_fail,E0277
//! # use fusedstep::*;
//! # let stream = Stream::new(&Device::emulator()).unwrap();
//! Update::without_grad(&mut Buffer::<i32>::zeroed(&stream, 1).unwrap());
//! ```
//!
//! Nor is a tensor a flag:
//!
//! ```compile_fail,E0277
//! # use fusedstep::{ops::*, *};
//! # let stream = Stream::new(&Device::emulator()).unwrap();
//! # let mut buffer = Buffer::<f32>::zeroed(&stream, 1).unwrap();
//! Scale::new(2.0).overflow(&mut buffer);
//! ```
//!
//! Safe code cannot make a view from an address:
//!
//! ```compile_fail,E0133
//! # use fusedstep::*;
//! # let stream = Stream::new(&Device::emulator()).unwrap();
//! View::<f32>::from_raw(stream.device(), 256, 1);
//! ```
//!
//! An optimizer's state cannot outlive it:
//!
//! ```compile_fail,E0505
//! # use fusedstep::*;
//! # let stream = Stream::new(&Device::emulator()).unwrap();
//! let optimizer = Optimizer::<Adam>::builder(&stream).build().unwrap();
//! let scale = optimizer.loss_scale();
//! drop(optimizer);
//! scale.len();
//! ```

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

/// The README's example runs as a test.
#[cfg(doctest)]
#[doc = include_str!("../../README.md")]
struct Readme;
