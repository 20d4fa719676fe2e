//! The losses of a regression or a click model, and the start of its backward pass.

use fusedstep_kernels::abi::{self, Format, PointwiseLossArgs, Ptr, TotalLossArgs};
use fusedstep_kernels::list;
use fusedstep_kernels::rules::pointwise_loss::Criterion;

use super::Scalar;
use crate::check::{self, Checker, Types};
use crate::loss::{self, Reduction};
use crate::memory::optional_tensors;
use crate::{
    DType, Error, MaybeTensorMut, Result, Stream, TensorMut, TensorRef, ViewMut, settings,
};

/// The most elements, as for a plan.
const MAX_LEN: u64 = 1 << 38;

/// A loss that compares each prediction `z` with its own target `t`.
///
/// One call finds the loss and its gradient from one reading of the inputs, and needs no
/// [`Plan`](crate::Plan). By default the loss is the mean over all the elements, as in PyTorch, or
/// 0 if there are none. Its bits do not depend on where the tensors start.
///
/// A NaN makes the loss and that element's gradient NaN, so an optimizer skips the step. An infinite
/// prediction spoils the loss, but only the squared error's gradient.
///
/// ```
/// use fusedstep::ops::{PointwiseLoss, PointwiseLossTensors};
/// use fusedstep::{Buffer, Device, Stream};
///
/// let stream = Stream::new(&Device::emulator())?;
/// let mse = PointwiseLoss::mean_squared_error();
/// let predictions = Buffer::from_slice(&stream, &[1.0_f32, 5.0])?;
/// let targets = Buffer::from_slice(&stream, &[2.0_f32, 2.0])?;
/// let (mut loss, mut grad) = (Buffer::<f32>::zeroed(&stream, 1)?, Buffer::<f32>::zeroed(&stream, 2)?);
/// let mut scratch = Buffer::zeroed(&stream, mse.scratch_bytes(2)?)?;
///
/// let tensors = PointwiseLossTensors::new(&predictions, &targets, &mut loss, &mut scratch);
/// mse.run(&stream, tensors.grad(&mut grad).loss_scale(8.0))?;
/// assert_eq!(loss.to_vec(&stream)?, [5.0]);
/// assert_eq!(grad.to_vec(&stream)?, [-8.0, 24.0]);
/// # Ok::<(), fusedstep::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq)]
#[must_use = "an operation does nothing until it is run"]
pub struct PointwiseLoss {
    criterion: Criterion,
    reduction: Reduction,
}

/// The tensors of a [`PointwiseLoss`].
#[derive(Debug)]
#[non_exhaustive]
pub struct PointwiseLossTensors<'a> {
    predictions: TensorRef<'a>,
    targets: TensorRef<'a>,
    loss: TensorMut<'a>,
    scratch: ViewMut<'a, u8>,
    grad: Option<TensorMut<'a>>,
    loss_scale: Scalar<'a>,
}

impl<'a> PointwiseLossTensors<'a> {
    /// `predictions` and `targets` have one length, and may mix `f32`, `f16` and `bf16`. `loss` is
    /// one `f32`. Or all three are `f64`. `scratch` has at least [`PointwiseLoss::scratch_bytes`].
    pub fn new(
        predictions: impl Into<TensorRef<'a>>,
        targets: impl Into<TensorRef<'a>>,
        loss: impl Into<TensorMut<'a>>,
        scratch: impl Into<ViewMut<'a, u8>>,
    ) -> Self {
        Self {
            predictions: predictions.into(),
            targets: targets.into(),
            loss: loss.into(),
            scratch: scratch.into(),
            grad: None,
            loss_scale: Scalar::Host(1.0),
        }
    }

    optional_tensors! {
        /// Receives the loss's gradient. It has the type and length of the predictions.
        grad: MaybeTensorMut<'a>,
    }

    /// Multiplies the gradient before it is rounded, and leaves the loss unscaled. Pass
    /// [`Optimizer::loss_scale`](crate::Optimizer::loss_scale), or a positive number.
    #[must_use]
    pub fn loss_scale(self, scale: impl Into<Scalar<'a>>) -> Self {
        Self { loss_scale: scale.into(), ..self }
    }
}

impl PointwiseLoss {
    /// `(z − t)²`, as in `torch.nn.MSELoss`.
    pub fn mean_squared_error() -> Self {
        Self::of(Criterion::SquaredError)
    }

    /// `(z − t)²/2` within a positive `delta` of the target, and `delta·(|z − t| − delta/2)` beyond,
    /// as in `torch.nn.HuberLoss`.
    pub fn huber(delta: f64) -> Self {
        Self::of(Criterion::Huber { delta })
    }

    /// `−t·ln σ(z) − (1 − t)·ln(1 − σ(z))`, as in `torch.nn.BCEWithLogitsLoss`. Targets are
    /// probabilities. Like PyTorch, it does not check that they lie from 0 to 1.
    pub fn binary_cross_entropy_with_logits() -> Self {
        Self::of(Criterion::BinaryCrossEntropy)
    }

    fn of(criterion: Criterion) -> Self {
        Self { criterion, reduction: Reduction::Mean }
    }

    /// How the elements' losses become one.
    pub fn reduction(self, reduction: Reduction) -> Self {
        Self { reduction, ..self }
    }

    /// The scratch for up to `len` predictions of any type. `len` is at most 2³⁸.
    pub fn scratch_bytes(&self, len: usize) -> Result<usize> {
        Ok(check::scratch_bytes(partial_bytes(blocks_for(len)?)))
    }

    /// Queues the loss, and its gradient if `tensors` has one.
    pub fn run(&self, stream: &Stream, tensors: PointwiseLossTensors<'_>) -> Result<()> {
        if let Criterion::Huber { delta } = self.criterion {
            settings::positive("delta", delta)?;
        }
        let PointwiseLossTensors { predictions, targets, loss, scratch, grad, loss_scale } =
            tensors;
        let (dtype, len) = (predictions.dtype(), predictions.len());
        let divisor = self.reduction.divisor()?.unwrap_or(len.max(1) as f64);
        let (blocks, types) = (blocks_for(len)?, Types::following(dtype));
        let (args, loss) = Checker::run(stream, |check| {
            let args = PointwiseLossArgs {
                inputs: [
                    check.read("predictions", predictions, types, len)?,
                    check.read("targets", targets, types, len)?,
                ],
                grad: check.write("grad", grad, dtype, len)?,
                len: len as u64,
                partials: check.scratch(scratch, partial_bytes(blocks))?,
                loss_scale: loss_scale.check(check, "loss_scale", settings::positive)?,
                divisor,
                criterion: self.criterion,
            };
            Ok((args, Ptr::new(check.write("loss", loss, types.exact(), 1)?.address())))
        })?;
        let (kernel, format) = match dtype {
            DType::F64 => (&list::pointwise_loss_f64::blocks, Format::F64),
            _ => (&list::pointwise_loss::blocks, Format::F32),
        };
        let divisor = abi::Scalar::Host(divisor);
        let total = TotalLossArgs { row_losses: args.partials, rows: blocks, divisor, loss };
        // SAFETY: the checker found every tensor of its type and length, and the outputs apart. The
        // second launch reads the sums that the first one wrote.
        unsafe {
            stream.launch(kernel, blocks, args)?;
            loss::launch_total(stream, format, total)
        }
    }
}

/// The blocks that cover `len` elements. Both kernels have the same tiling.
fn blocks_for(len: usize) -> Result<u32> {
    match len as u64 {
        len @ ..=MAX_LEN => Ok(list::pointwise_loss::blocks.entry.bounds.blocks_for(len) as u32),
        _ => Err(Error::TooLarge { what: "the number of predictions", limit: MAX_LEN }),
    }
}

/// Room for each block's sum, in the widest type.
fn partial_bytes(blocks: u32) -> usize {
    blocks as usize * size_of::<f64>()
}
