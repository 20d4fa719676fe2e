//! Fused training kernels for NVIDIA GPUs, written in Rust.
//!
//! There are two levels:
//!
//! - An [`Optimizer`] owns its state. Its [`step`](Optimizer::step) checks the gradients for
//!   overflow, unscales and clips them, updates every parameter and moves the loss scale, without
//!   waiting for the device.
//! - The operations in [`ops`] are stateless, and the caller owns every buffer.
//!
//! [`mlp`] and [`weight_norm`] have layers with their backward passes, and [`distributed`] spreads a
//! step over several GPUs.
//!
//! All run on a [`Device`]: a GPU, with the `cuda` feature, or an emulator of the same kernels.
//!
//! ```
//! use fusedstep::{Adam, Buffer, Device, LossScale, Optimizer, Stream, Update, f16};
//!
//! let stream = Stream::new(&Device::emulator())?;
//! let mut weight = Buffer::from_slice(&stream, &[f16::ONE; 4])?;
//! let mut optimizer = Optimizer::builder(&stream)
//!     .group("all", Adam::adamw(0.25), [("weight", &weight)])
//!     .loss_scale(LossScale::dynamic().initial(1024.0))
//!     .clip_global_norm(1.0)
//!     .build()?;
//!
//! // The gradient of the loss times `optimizer.loss_scale()`.
//! let grad = Buffer::from_slice(&stream, &[f16::from_f32(1024.0); 4])?;
//! optimizer.step(&stream, [Update::new(&mut weight, &grad)])?;
//!
//! let report = optimizer.wait_report(&stream)?;
//! assert_eq!((report.step, report.grad_norm, report.skipped), (1, 2.0, false));
//! # Ok::<(), fusedstep::Error>(())
//! ```

mod accumulator;
mod algorithm;
mod backend;
mod check;
mod checkpoint;
#[cfg(feature = "cudarc")]
mod cudarc_stream;
mod dense;
mod device;
pub mod distributed;
mod error;
mod gemm;
mod graph;
pub mod interop;
#[cfg(feature = "layers")]
pub mod layers;
mod loss;
mod loss_scale;
mod loss_scaler;
mod memory;
pub mod mlp;
pub mod ops;
mod optim;
mod plan;
mod rows;
pub mod schedule;
mod settings;
mod stream;
pub mod weight_norm;

pub use accumulator::GradAccumulator;
pub use algorithm::{
    Adagrad, Adam, Algorithm, AnyAlgorithm, GroupSettings, Lamb, Lion, NormType, NovoGrad, Sgd,
    State, WeightDecay,
};
#[cfg(feature = "muon")]
pub use algorithm::{AdjustLr, MatrixLayout, Muon, NewtonSchulz};
#[cfg(feature = "cudarc")]
pub use cudarc_stream::{CudarcScope, CudarcSlice, CudarcStream};
pub use device::Device;
pub use error::{CheckpointProblem, Error, Result};
pub use graph::Graph;
pub use half::{bf16, f16};
pub use loss_scale::LossScale;
pub use loss_scaler::{LossScaler, ScalerStatus};
pub use memory::{
    Buffer, DType, Element, Float, MaybeTensor, MaybeTensorMut, TensorMut, TensorRef, View, ViewMut,
};
pub use optim::{
    GradNorms, LoadOptions, LoadReport, Optimizer, OptimizerBuilder, Report, StateFormat, Update,
};
pub use plan::Plan;
pub use stream::Stream;
