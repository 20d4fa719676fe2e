//! The launches of the cross-entropy, for each operation that offers it.

use fusedstep_kernels::abi::{
    CrossEntropyArgs, F64_LOSS_LIMITS, Format, LOSS_LIMITS, Labels, Operand, Ptr, RowLimits,
    Scalar, TotalLossArgs, WIDE_LOSS_LIMITS,
};
use fusedstep_kernels::kernel::Kernel;
use fusedstep_kernels::list;
use fusedstep_kernels::rules::cross_entropy::LossSettings;

use crate::rows::{self, RowShape};
use crate::{Error, Result, Stream};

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
        let kernel = match self.logits.format() {
            Format::F64 => &list::cross_entropy_f64::total,
            _ => &list::cross_entropy_total::total,
        };
        // SAFETY: the caller's conditions.
        unsafe { stream.launch(kernel, 1, TotalLossArgs { row_losses, rows, divisor, loss }) }
    }
}
