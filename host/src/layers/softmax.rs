//! The scaled softmax.

use fusedstep_kernels::abi::{Format, Operand, SOFTMAX_LIMITS, SoftmaxArgs};
use fusedstep_kernels::kernel::Kernel;
use fusedstep_kernels::list;

use crate::check::{self, Checker, Types};
use crate::rows::{self, RowShape};
use crate::{Result, Stream, TensorMut, TensorRef, settings};

/// The softmax along each row, of the inputs times a scale `k`.
///
/// ```text
/// y = exp(k·x) / Σ exp(k·x)          dx = k·y·(dy − Σ dy·y)
/// ```
///
/// An input of −∞ is masked. As in Apex, a row that is wholly masked gives zeros.
///
/// ```
/// use fusedstep::layers::{Softmax, SoftmaxForward};
/// use fusedstep::{Buffer, Device, Stream};
///
/// let stream = Stream::new(&Device::emulator())?;
/// let x = Buffer::from_slice(&stream, &[2.0_f32, 2.0, 5.0, f32::NEG_INFINITY])?;
/// let mut y = Buffer::<f32>::zeroed(&stream, 4)?;
/// Softmax::new(2).scale(0.125).forward(&stream, SoftmaxForward::new(&x, &mut y))?;
/// assert_eq!(y.to_vec(&stream)?, [0.5, 0.5, 1.0, 0.0]);
/// # Ok::<(), fusedstep::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq)]
#[must_use = "an operation does nothing until it is run"]
pub struct Softmax {
    width: usize,
    scale: f64,
}

/// The tensors of [`Softmax::forward`], which have one type and length.
#[derive(Debug)]
#[non_exhaustive]
pub struct SoftmaxForward<'a> {
    x: TensorRef<'a>,
    y: TensorMut<'a>,
}

impl<'a> SoftmaxForward<'a> {
    /// `x` is whole rows, and `y` receives their softmax.
    pub fn new(x: impl Into<TensorRef<'a>>, y: impl Into<TensorMut<'a>>) -> Self {
        Self { x: x.into(), y: y.into() }
    }
}

/// The tensors of [`Softmax::backward`], which have one type and length.
#[derive(Debug)]
#[non_exhaustive]
pub struct SoftmaxBackward<'a> {
    y: TensorRef<'a>,
    dy: TensorRef<'a>,
    dx: TensorMut<'a>,
}

impl<'a> SoftmaxBackward<'a> {
    /// `y` is the forward pass's output, `dy` its gradient, and `dx` receives the input's.
    pub fn new(
        y: impl Into<TensorRef<'a>>,
        dy: impl Into<TensorRef<'a>>,
        dx: impl Into<TensorMut<'a>>,
    ) -> Self {
        Self { y: y.into(), dy: dy.into(), dx: dx.into() }
    }
}

impl Softmax {
    /// For rows of 1 to 2³⁰ elements.
    pub fn new(width: usize) -> Self {
        Self { width, scale: 1.0 }
    }

    /// `k`: a positive number, by default 1.
    pub fn scale(self, scale: f64) -> Self {
        Self { scale, ..self }
    }

    /// Queues the forward pass.
    pub fn forward(
        &self,
        stream: &Stream,
        SoftmaxForward { x, y }: SoftmaxForward<'_>,
    ) -> Result<()> {
        let args = Checker::run(stream, |check| {
            let input = check.read("x", x, Types::UpToF32, x.len())?;
            let output = check.write("y", y, x.dtype(), x.len())?;
            self.args(("x", x.len()), [input, Operand::ABSENT], output)
        })?;
        // SAFETY: the tensors were checked, and the kernel is for their type.
        unsafe { rows::launch(stream, kernels(args.output.format())[0], &args.rows, args) }
    }

    /// Queues the backward pass.
    pub fn backward(&self, stream: &Stream, tensors: SoftmaxBackward<'_>) -> Result<()> {
        let SoftmaxBackward { y, dy, dx } = tensors;
        let (dtype, len) = (y.dtype(), y.len());
        let args = Checker::run(stream, |check| {
            let inputs =
                [check.read("y", y, Types::UpToF32, len)?, check.read("dy", dy, dtype, len)?];
            self.args(("y", len), inputs, check.write("dx", dx, dtype, len)?)
        })?;
        // SAFETY: the tensors were checked, and the kernel is for their type.
        unsafe { rows::launch(stream, kernels(args.output.format())[1], &args.rows, args) }
    }

    /// For checked tensors, of which the first has this role and length.
    fn args(
        &self,
        (role, len): (&'static str, usize),
        inputs: [Operand; 2],
        output: Operand,
    ) -> Result<SoftmaxArgs> {
        let width = rows::checked_len("width", self.width)?;
        let rows = check::rows(role, len, self.width)? as u64;
        let shape = RowShape { rows, len: width, pitch: width.into(), format: output.format() };
        Ok(SoftmaxArgs {
            rows: shape.cover(SOFTMAX_LIMITS),
            aligned: rows::are_aligned(&[inputs[0], inputs[1], output]),
            inputs,
            output,
            scale: settings::positive("scale", self.scale)? as f32,
        })
    }
}

/// Forward, and backward.
fn kernels(format: Format) -> [&'static Kernel<SoftmaxArgs>; 2] {
    match format {
        Format::F16 => [&list::softmax_f16::forward, &list::softmax_f16::backward],
        Format::Bf16 => [&list::softmax_bf16::forward, &list::softmax_bf16::backward],
        _ => [&list::softmax_f32::forward, &list::softmax_f32::backward],
    }
}
