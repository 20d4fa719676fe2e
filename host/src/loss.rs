//! What the losses share: their reduction to one number, and the cross-entropy's launches.

use fusedstep_kernels::abi::{
    CrossEntropyArgs, F64_LOSS_LIMITS, Format, LOSS_LIMITS, Labels, Operand, Ptr, RowLimits,
    Scalar, TotalLossArgs, WIDE_LOSS_LIMITS,
};
use fusedstep_kernels::kernel::Kernel;
use fusedstep_kernels::list;
use fusedstep_kernels::rules::cross_entropy::LossSettings;

use crate::rows::{self, RowShape};
use crate::{Error, Result, Stream, settings};

/// How the losses of a batch's rows, or of its elements, become one.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Reduction {
    /// Their sum over their number, or 0 if there are none. A cross-entropy's ignored rows do not
    /// count. The device finds how many those are, so nothing waits.
    Mean,
    /// Their sum.
    Sum,
    /// Their sum over this positive number. To accumulate gradients, give each micro-batch the count
    /// of labels or elements in all of them: the mean of their means is wrong when their counts differ.
    DividedBy(f64),
}

impl Reduction {
    /// What divides the sum, or `None` if that is the number of losses.
    pub(crate) fn divisor(self) -> Result<Option<f64>> {
        match self {
            Self::Mean => Ok(None),
            Self::Sum => Ok(Some(1.0)),
            Self::DividedBy(divisor) => settings::positive("reduction", divisor).map(Some),
        }
    }
}

/// The most rows in a batch.
const MAX_ROWS: usize = 1 << 30;

/// An ignored label that no `i32` equals.
pub const NO_LABEL: i64 = i64::MIN;

pub fn checked_rows(rows: usize) -> Result<u32> {
    match rows {
        ..=MAX_ROWS => Ok(rows as u32),
        _ => Err(Error::TooLarge { what: "the batch", limit: MAX_ROWS as u64 }),
    }
}

/// A kernel for each row's loss and gradient, and what it was compiled for.
pub type LossKernel = (&'static Kernel<CrossEntropyArgs>, RowLimits);

/// The kernel for logits of this type without a soft cap.
pub fn uncapped_kernel(format: Format) -> LossKernel {
    match format {
        Format::F32 => (&list::cross_entropy_f32::rows, WIDE_LOSS_LIMITS),
        Format::F16 => (&list::cross_entropy_f16::rows, LOSS_LIMITS),
        Format::Bf16 => (&list::cross_entropy_bf16::rows, LOSS_LIMITS),
        Format::F64 => (&list::cross_entropy_f64::rows, F64_LOSS_LIMITS),
    }
}

/// Some rows of logits: a whole batch, or one chunk of it.
#[derive(Clone, Copy)]
pub struct LossRows {
    pub rows: u32,
    pub classes: u32,
    /// The elements from the start of one row to the start of the next.
    pub pitch: u64,
    pub logits: Operand,
    /// It may be absent, or exactly the logits. It gets zeros between the rows.
    pub grad: Operand,
    pub labels: Labels,
    /// Receives an `f32` for each row, or an `f64` if the logits are.
    pub row_losses: Ptr<u8>,
    /// The gradient is that of the rows' sum, times `loss_scale`, over `divisor`.
    pub loss_scale: Scalar,
    pub divisor: Scalar,
}

impl LossRows {
    /// Queues each row's loss and gradient.
    ///
    /// # Safety
    /// The addresses were checked for these sizes and for `stream`, and `kernel` is for the logits' type.
    pub unsafe fn launch(
        self,
        stream: &Stream,
        (kernel, limits): LossKernel,
        settings: LossSettings,
    ) -> Result<()> {
        let Self { classes, pitch, logits, grad, labels, row_losses, loss_scale, divisor, .. } =
            self;
        let shape =
            RowShape { rows: self.rows.into(), len: classes, pitch, format: logits.format() };
        // Two half-size blocks on a multiprocessor overlap one's loads with the other's arithmetic. That
        // is worth reading half of a row again: on an H100, rows of 50,257 `bf16` go from 79% of copy
        // bandwidth to 93%. The second readings of longer rows would overflow the L2 cache.
        let halved = shape.cover(RowLimits { max_threads: limits.max_threads / 2, ..limits });
        let rows = if halved.rounds <= 2 { halved } else { shape.cover(limits) };
        let aligned = rows::are_aligned(&[logits, grad]);
        let args = CrossEntropyArgs {
            rows,
            aligned,
            logits,
            grad,
            labels,
            row_losses,
            loss_scale,
            divisor,
            settings,
        };
        // SAFETY: the caller's conditions.
        unsafe { rows::launch(stream, kernel, &rows, args) }
    }

    /// Queues the sum of the rows' losses over the divisor, into `loss`.
    ///
    /// # Safety
    /// As for [`Self::launch`], which has been queued for all these rows. `loss` is one such number.
    pub unsafe fn launch_total(self, stream: &Stream, loss: Ptr<u8>) -> Result<()> {
        let Self { row_losses, rows, divisor, .. } = self;
        let args = TotalLossArgs { row_losses, rows, divisor, loss };
        // SAFETY: the caller's conditions.
        unsafe { launch_total(stream, self.logits.format(), args) }
    }
}

/// Queues the sum of some losses, which are `f64` if `format` is, and otherwise `f32`.
///
/// # Safety
/// The addresses were checked for `stream`, and earlier launches have written the losses.
pub unsafe fn launch_total(stream: &Stream, format: Format, args: TotalLossArgs) -> Result<()> {
    let kernel = match format {
        Format::F64 => &list::cross_entropy_f64::total,
        _ => &list::cross_entropy_total::total,
    };
    // SAFETY: the caller's conditions.
    unsafe { stream.launch(kernel, 1, args) }
}
