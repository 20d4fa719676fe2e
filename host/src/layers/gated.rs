//! The gated activation of SwiGLU and GeGLU.

use fusedstep_kernels::abi::{Format, GatedArgs};
use fusedstep_kernels::list::{gated_bf16, gated_f16, gated_f32};
use fusedstep_kernels::rules::gated::Gate;

use super::element_wise::launch_over;
use crate::check::{Checker, Types};
use crate::memory::optional_tensors;
use crate::{MaybeTensorMut, Result, Stream, TensorMut, TensorRef};

/// The tensors of a [`Gated`] activation's forward pass, all of one type and length.
#[derive(Debug)]
#[non_exhaustive]
pub struct GatedForward<'a> {
    gate: TensorRef<'a>,
    up: TensorRef<'a>,
    y: TensorMut<'a>,
}

impl<'a> GatedForward<'a> {
    /// `y` receives `φ(gate)·up`.
    pub fn new(
        gate: impl Into<TensorRef<'a>>,
        up: impl Into<TensorRef<'a>>,
        y: impl Into<TensorMut<'a>>,
    ) -> Self {
        Self { gate: gate.into(), up: up.into(), y: y.into() }
    }
}

/// The tensors of a [`Gated`] activation's backward pass, all of one type and length.
#[derive(Debug)]
#[non_exhaustive]
pub struct GatedBackward<'a> {
    gate: TensorRef<'a>,
    up: TensorRef<'a>,
    dy: TensorRef<'a>,
    dgate: Option<TensorMut<'a>>,
    dup: Option<TensorMut<'a>>,
}

impl<'a> GatedBackward<'a> {
    /// The forward pass's inputs, and its output's gradient.
    pub fn new(
        gate: impl Into<TensorRef<'a>>,
        up: impl Into<TensorRef<'a>>,
        dy: impl Into<TensorRef<'a>>,
    ) -> Self {
        Self { gate: gate.into(), up: up.into(), dy: dy.into(), dgate: None, dup: None }
    }

    optional_tensors! {
        /// Receives the gradient of `gate`.
        dgate: MaybeTensorMut<'a>,
        /// Receives the gradient of `up`.
        dup: MaybeTensorMut<'a>,
    }
}

/// The gated activation of SwiGLU and GeGLU ([Shazeer](https://arxiv.org/abs/2002.05202)).
///
/// ```text
/// y = φ(gate)·up       dgate = dy·up·φ′(gate)       dup = dy·φ(gate)
/// ```
///
/// The backward pass computes φ again, so only the two inputs are kept. Half precision uses the
/// GPU's approximate exponential, so a result's last bit may differ from the emulator's.
///
/// ```
/// use fusedstep::layers::{Gated, GatedBackward, GatedForward};
/// use fusedstep::{Buffer, Device, Stream};
///
/// let stream = Stream::new(&Device::emulator())?;
/// let tensor = |values: &[f32]| Buffer::from_slice(&stream, values);
/// let (gate, up, dy) = (tensor(&[0.0, 20.0])?, tensor(&[4.0, 0.5])?, tensor(&[1.0, 1.0])?);
/// let (mut y, mut dgate) = (tensor(&[0.0; 2])?, tensor(&[0.0; 2])?);
///
/// Gated::silu().forward(&stream, GatedForward::new(&gate, &up, &mut y))?;
/// Gated::silu().backward(&stream, GatedBackward::new(&gate, &up, &dy).dgate(&mut dgate))?;
/// assert_eq!(y.to_vec(&stream)?, [0.0, 10.0]);
/// assert_eq!(dgate.to_vec(&stream)?, [2.0, 0.5]);
/// # Ok::<(), fusedstep::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq)]
#[must_use = "an operation does nothing until it is run"]
pub struct Gated(Gate);

impl Gated {
    /// `φ(z) = z / (1 + e⁻ᶻ)`, as in Llama.
    pub fn silu() -> Self {
        Self(Gate::Silu)
    }

    /// `φ(z) = z·Φ(z)`, with the exact normal distribution Φ, as in `torch.nn.GELU()`.
    pub fn gelu() -> Self {
        Self(Gate::Gelu)
    }

    /// `φ(z) = z/2·(1 + tanh(√(2/π)·(z + 0.044715·z³)))`, as in Gemma.
    pub fn gelu_tanh() -> Self {
        Self(Gate::GeluTanh)
    }

    /// Queues the forward pass.
    pub fn forward(&self, stream: &Stream, tensors: GatedForward<'_>) -> Result<()> {
        let GatedForward { gate, up, y } = tensors;
        let (dtype, len) = (gate.dtype(), gate.len());
        let args = Checker::run(stream, |check| {
            let inputs =
                [check.read("gate", gate, Types::UpToF32, len)?, check.read("up", up, dtype, len)?];
            let outputs = [check.write("y", y, dtype, len)?];
            Ok(GatedArgs { inputs, outputs, len: len as u64, gate: self.0 })
        })?;
        let kernel = match args.inputs[0].format() {
            Format::F16 => &gated_f16::forward,
            Format::Bf16 => &gated_bf16::forward,
            _ => &gated_f32::forward,
        };
        // SAFETY: the checker found every tensor of this type and length, and the output apart.
        unsafe { launch_over(stream, kernel, args.len, args) }
    }

    /// Queues the backward pass, which overwrites the gradients that it is given.
    pub fn backward(&self, stream: &Stream, tensors: GatedBackward<'_>) -> Result<()> {
        let GatedBackward { gate, up, dy, dgate, dup } = tensors;
        let (dtype, len) = (gate.dtype(), gate.len());
        let args = Checker::run(stream, |check| {
            let inputs = [
                check.read("gate", gate, Types::UpToF32, len)?,
                check.read("up", up, dtype, len)?,
                check.read("dy", dy, dtype, len)?,
            ];
            let outputs =
                [check.write("dgate", dgate, dtype, len)?, check.write("dup", dup, dtype, len)?];
            Ok(GatedArgs { inputs, outputs, len: len as u64, gate: self.0 })
        })?;
        let kernel = match args.inputs[0].format() {
            Format::F16 => &gated_f16::backward,
            Format::Bf16 => &gated_bf16::backward,
            _ => &gated_f32::backward,
        };
        // SAFETY: the checker found every tensor of this type and length, and the outputs apart.
        unsafe { launch_over(stream, kernel, args.len, args) }
    }
}
