//! Stateless operations on lists of tensors. The caller owns every buffer.
//!
//! Each is a small builder whose `run` takes a stream, a [`Plan`](crate::Plan) for the tensors'
//! lengths, and the tensors. One list may mix `f32`, `f16` and `bf16`, which are computed in `f32`
//! and rounded once. [`Scale`], [`zero`], and [`Step`] with Adam or Adagrad also take lists that
//! are all `f64`, and compute in it.
//!
//! The losses, [`CrossEntropy`] and [`PointwiseLoss`], take single tensors and no plan.
//!
//! A *flag* is one `i32` on the device. Operations only ever raise it, to 1; clearing it is yours.
//!
//! The first use of an operation on a GPU compiles its kernels, and the driver may then wait for all
//! queued work. Later calls never wait. Objects such as an [`Optimizer`](crate::Optimizer) compile
//! theirs when they are built.
//!
//! ```
//! use fusedstep::ops::{Norm, Scale, ScaleTensors};
//! use fusedstep::{Buffer, Device, Plan, Stream};
//!
//! let stream = Stream::new(&Device::emulator())?;
//! let mut grads = [Buffer::from_slice(&stream, &[6.0_f32])?, Buffer::from_slice(&stream, &[8.0])?];
//! let mut plan = Plan::new(&stream, grads.iter().map(Buffer::len))?;
//! let (mut flag, mut norm) = (Buffer::zeroed(&stream, 1)?, Buffer::zeroed(&stream, 1)?);
//!
//! let in_place = grads.iter_mut().map(ScaleTensors::in_place);
//! Scale::new(0.5).overflow(&mut flag).run(&stream, &mut plan, in_place)?;
//! Norm::l2().total(&mut norm).run(&stream, &mut plan, &grads)?;
//! assert_eq!((norm.to_vec(&stream)?, flag.to_vec(&stream)?), (vec![5.0], vec![0]));
//! # Ok::<(), fusedstep::Error>(())
//! ```

mod axpby;
mod clip;
mod cross_entropy;
mod lamb_stages;
mod norm;
mod pointwise_loss;
mod scalar;
mod scale;
mod step;
mod update_scale;
mod zero;

pub use axpby::{Axpby, AxpbyTensors, Checked};
pub use clip::ClipGradNorm;
pub use cross_entropy::{CrossEntropy, CrossEntropyTensors};
pub use lamb_stages::{LambStage1, LambStage1Tensors, LambStage2, LambStage2Tensors};
pub use norm::Norm;
pub use pointwise_loss::{PointwiseLoss, PointwiseLossTensors};
pub use scalar::{Scalar, StepNumber};
pub use scale::{Scale, ScaleTensors};
pub use step::{Step, StepTensors};
pub use update_scale::UpdateScale;
pub use zero::zero;

pub use crate::loss::Reduction;
