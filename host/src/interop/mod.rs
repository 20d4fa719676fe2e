//! What an adapter for another framework is built from.
//!
//! An adapter lends fusedstep the framework's stream and tensors, one call at a time, so nothing is
//! copied and nothing waits.
//!
//! | To lend | With cudarc | With any other library |
//! | --- | --- | --- |
//! | A stream | `CudarcStream::new` | [`Stream::from_raw`], then [`Stream::refusing_capture`] |
//! | Memory | `CudarcStream::scope` | [`View::lent`] and [`ViewMut::lent`] |
//!
//! All are cheap enough to make for each call, and so is [`Device::cuda`], because a process opens
//! each GPU and compiles each kernel once. Tensors on the CPU are lent to [`Device::emulator`], whose
//! work has finished when a call returns:
//!
//! ```
//! use fusedstep::ops::{Scale, ScaleTensors};
//! use fusedstep::{Device, Plan, Stream, ViewMut};
//!
//! let stream = Stream::new(&Device::emulator())?;
//! let mut plan = Plan::new(&stream, [2])?;
//! let mut theirs = vec![1.0_f32, 2.0];
//!
//! // SAFETY: nothing else uses the vector until the view has gone, and the emulator does not queue.
//! let view = unsafe { ViewMut::<f32>::lent(&stream, theirs.as_mut_ptr() as u64, theirs.len()) }?;
//! Scale::new(0.5).run(&stream, &mut plan, [ScaleTensors::in_place(view)])?;
//! assert_eq!(theirs, [0.5, 1.0]);
//! # Ok::<(), fusedstep::Error>(())
//! ```
//!
//! Lent views may share memory, as a framework's tensors do. Each call checks that what it writes
//! overlaps nothing else. [`TensorRef::with_layout`] has it check the strides too.

mod lend;
mod warn;

#[cfg(feature = "muon")]
pub use crate::algorithm::{MuonSplit, split_for_muon};
#[cfg(doc)]
use crate::{Device, Stream, TensorRef, View, ViewMut};
pub use warn::WarnOnce;
