//! The output layer of a language model, fused with its loss.

mod launches;
mod plan;
mod tensors;

use fusedstep_kernels::abi::{Operand, RescaleArgs};
use fusedstep_kernels::list;

use self::launches::Call;
use self::plan::{Extents, Plan, RunningSums};
pub use self::tensors::{LinearCrossEntropyBackward, LinearCrossEntropyForward};
use super::cross_entropy::CrossEntropy;
use super::element_wise::launch_over;
use super::matrices::{checked_extent, packed};
use crate::check::{self, Checker, Types};
use crate::{DType, Error, Result, Stream, loss, settings};

/// A linear layer without a bias, and the [`CrossEntropy`] of its outputs.
///
/// ```text
/// loss = cross_entropy(x·Wᵀ, labels)       dx = D·W       dW = Dᵀ·x       D = ∂loss/∂logits
/// ```
///
/// The logits exist only for a chunk of rows at a time, in scratch of at most 1 GiB. So the forward
/// pass makes the gradients too, while it has each chunk's logits. The logits and `D` are rounded to
/// the tensors' type, as between separate layers. `dW` is summed over the chunks in `f32`, and is
/// rounded once.
///
/// Under an autograd the loss's own gradient arrives later, and [`backward`](Self::backward) then
/// scales the stored gradients by it.
///
/// ```
/// use fusedstep::layers::{CrossEntropy, LinearCrossEntropy, LinearCrossEntropyForward};
/// use fusedstep::{Buffer, DType, Device, Stream};
///
/// let stream = Stream::new(&Device::emulator())?;
/// let tensor = |values: &[f32]| Buffer::from_slice(&stream, values);
/// let (width, classes) = (1, 2);
/// let layer = LinearCrossEntropy::new(width, CrossEntropy::new(classes));
/// let (x, weight) = (tensor(&[4.0])?, tensor(&[3.0, 3.0])?);
/// let labels = Buffer::from_slice(&stream, &[1])?;
/// let (mut loss, mut dweight) = (tensor(&[0.0])?, tensor(&[0.0; 2])?);
/// let mut scratch = Buffer::zeroed(&stream, layer.scratch_bytes(1, DType::F32)?)?;
///
/// let tensors = LinearCrossEntropyForward::new(&x, &weight, &labels, &mut loss, &mut scratch);
/// layer.forward(&stream, tensors.dweight(&mut dweight))?;
/// assert_eq!(loss.to_vec(&stream)?, [std::f32::consts::LN_2]);
/// assert_eq!(dweight.to_vec(&stream)?, [2.0, -2.0]);
/// # Ok::<(), fusedstep::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq)]
#[must_use = "an operation does nothing until it is run"]
pub struct LinearCrossEntropy {
    width: usize,
    loss: CrossEntropy,
    max_scratch_bytes: usize,
}

impl LinearCrossEntropy {
    /// For rows of `width` inputs, from 1 to 2³⁰. `loss` has the classes and every option. If it has a
    /// [`row_stride`](CrossEntropy::row_stride), the weight has that many rows: those past the
    /// classes are never read, and their gradient is 0.
    pub fn new(width: usize, loss: CrossEntropy) -> Self {
        Self { width, loss, max_scratch_bytes: 1 << 30 }
    }

    /// The most that [`Self::scratch_bytes`] may ask for: by default 1 GiB. Less scratch makes more
    /// chunks, which is slower, and may change the last bits of the results.
    pub fn max_scratch_bytes(self, max_scratch_bytes: usize) -> Self {
        Self { max_scratch_bytes, ..self }
    }

    /// The scratch for a batch of up to `rows` in `dtype`.
    ///
    /// # Errors
    /// [`Error::ScratchTooSmall`] if [`Self::max_scratch_bytes`] is too small for even one row at a
    /// time, besides those for a bad setting, a bad type or more than 2³⁰ rows.
    pub fn scratch_bytes(&self, rows: usize, dtype: DType) -> Result<usize> {
        Ok(check::scratch_bytes(self.scratch_needed(self.extents(rows, dtype, "`dtype`")?)?))
    }

    /// Queues the loss, and the gradients that `tensors` has, for an incoming gradient of 1.
    pub fn forward(&self, stream: &Stream, tensors: LinearCrossEntropyForward<'_>) -> Result<()> {
        let (options, dtype) = (self.loss.checked()?, tensors.x.dtype());
        let extents = self.extents(tensors.labels.len(), dtype, "`x`")?;
        let (rows, bytes) = (extents.rows as usize, self.scratch_needed(extents)?);
        let (of_x, of_weight) =
            ([extents.rows, extents.width], [extents.weight_rows, extents.width]);
        let call = Checker::run(stream, |check| {
            let x = packed(of_x, |len| check.read("x", tensors.x, dtype, len))?;
            let weight = packed(of_weight, |len| check.read("weight", tensors.weight, dtype, len))?;
            let dx = packed(of_x, |len| check.write("dx", tensors.dx, dtype, len))?;
            let dweight =
                packed(of_weight, |len| check.write("dweight", tensors.dweight, dtype, len))?;
            let scratch = check.scratch(tensors.scratch, bytes)?.cast::<f32>();
            let sums = RunningSums::of(dweight, extents.format);
            Ok(Call {
                extents,
                options,
                plan: Plan::new(extents, sums, scratch.address(), bytes as u64),
                x,
                weight,
                dx,
                dweight,
                labels: check.input("labels", tensors.labels, rows)?,
                loss_scale: tensors.loss_scale.check(check, "loss_scale", settings::positive)?,
                divisor: scratch,
                row_losses: match tensors.row_losses {
                    Some(row_losses) => check.output("row_losses", row_losses, rows)?,
                    None => scratch.at(1),
                },
                loss: check.output("loss", tensors.loss, 1)?,
            })
        })?;
        // SAFETY: the checker found every tensor of this type and shape, and the outputs apart.
        unsafe { call.run(stream) }
    }

    /// Multiplies the forward pass's gradients by the loss's own, in place.
    ///
    /// A factor of exactly 1 touches no memory, and a power of two is exact. Any other rounds half
    /// precision a second time. In `f16`, what underflowed going forward stays 0, so give a loss scale
    /// to the [forward pass](LinearCrossEntropyForward::loss_scale) rather than to this one.
    pub fn backward(&self, stream: &Stream, tensors: LinearCrossEntropyBackward<'_>) -> Result<()> {
        let LinearCrossEntropyBackward { dloss, dx, dweight } = tensors;
        let Extents { width, weight_rows, .. } = self.extents(0, DType::F32, "`dtype`")?;
        let dx_len = dx.as_ref().map_or(0, |dx| dx.0.len());
        check::rows("dx", dx_len, self.width)?;
        let weight_len = weight_rows as usize * width as usize;
        let (factor, grads) = Checker::run(stream, |check| {
            let dx = check.write("dx", dx, Types::UpToF32, dx_len)?;
            let dweight = check.write("dweight", dweight, Types::UpToF32, weight_len)?;
            Ok((
                dloss.check(check, "dloss", settings::finite)?,
                [(dx, dx_len), (dweight, weight_len)],
            ))
        })?;
        for (tensor, len) in grads.into_iter().filter(|&(tensor, _)| tensor != Operand::ABSENT) {
            let args = RescaleArgs { tensor, len: len as u64, factor };
            // SAFETY: the checker found the tensor of this length, and apart from the factor.
            unsafe { launch_over(stream, &list::rescale_gradient::apply, args.len, args) }?;
        }
        Ok(())
    }

    /// Checks the settings and the sizes. An error about the type calls it that of `typed`.
    fn extents(&self, rows: usize, dtype: DType, typed: &str) -> Result<Extents> {
        let weight_rows = self.loss.checked()?.row_stride;
        let format = dtype.format().filter(|_| dtype != DType::F64).ok_or_else(|| {
            Error::WrongType { tensor: typed.into(), found: dtype, expected: "f32, f16 or bf16" }
        })?;
        let (rows, width) = (loss::checked_rows(rows)?, checked_extent("width", self.width)?);
        Ok(Extents { rows, width, weight_rows, format })
    }

    /// The aligned bytes that a call uses: all that it may, unless the batch is one chunk in fewer.
    fn scratch_needed(&self, extents: Extents) -> Result<usize> {
        let (most, least) =
            (self.max_scratch_bytes, check::scratch_bytes(extents.least_bytes() as usize));
        if most < least {
            return Err(Error::ScratchTooSmall { limit: most, least });
        }
        let slack = least - extents.least_bytes() as usize;
        Ok((most - slack).min(extents.unchunked_bytes() as usize))
    }
}
