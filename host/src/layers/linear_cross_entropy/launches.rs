//! The launches of the fused output layer, once its tensors have been checked.

use fusedstep_kernels::abi::{
    Accumulate, Activate, ActivationGrad, Format, HopperArgs, Identity, Matrix, Operand, Output,
    Ptr, Scalar, TN,
};
use fusedstep_kernels::list::{accumulate, accumulate_hopper_bf16, accumulate_hopper_f16};
use fusedstep_kernels::shapes::{HOPPER_192, HOPPER_LARGE, MMA, SCALAR};

use super::plan::{Extents, Plan};
use crate::dense::DenseKernels;
use crate::gemm::{Gemm, Kernels, Tiled};
use crate::layers::cross_entropy::LossOptions;
use crate::loss::LossRows;
use crate::{Result, Stream};

/// The kernels that add one chunk's share to `dW`.
fn accumulating(format: Format) -> Kernels<TN, Accumulate> {
    macro_rules! half {
        ($hopper:ident, $portable:ident) => {{
            static HOPPER: &[Tiled<HopperArgs<TN, Accumulate>>] =
                &[(HOPPER_LARGE, &$hopper::large), (HOPPER_192, &$hopper::wide_192)];
            (HOPPER, (MMA, &accumulate::$portable))
        }};
    }
    let (hopper, portable) = match format {
        Format::F16 => half!(accumulate_hopper_f16, mma_f16),
        Format::Bf16 => half!(accumulate_hopper_bf16, mma_bf16),
        _ => (&[][..], (SCALAR, &accumulate::scalar_f32)),
    };
    Kernels::tiled(format, hopper, portable)
}

/// A checked call. For every unsafe method: its addresses are live, retained by the stream and
/// shaped as `extents` says, `plan` was made for them, and what is written overlaps nothing.
pub struct Call {
    pub extents: Extents,
    pub options: LossOptions,
    pub plan: Plan,
    pub x: Matrix,
    pub weight: Matrix,
    /// Either may be absent.
    pub dx: Matrix,
    pub dweight: Matrix,
    pub labels: Ptr<i32>,
    pub loss_scale: Scalar,
    /// Receives the count of labels, for a mean.
    pub divisor: Ptr<f32>,
    pub row_losses: Ptr<f32>,
    pub loss: Ptr<f32>,
}

impl Call {
    pub unsafe fn run(&self, stream: &Stream) -> Result<()> {
        let (Extents { rows, weight_rows, .. }, plan) = (self.extents, &self.plan);
        let whole = self.loss_rows(0, rows);
        // SAFETY: the type's conditions.
        unsafe {
            self.options.count_labels(stream, whole.labels, rows, self.divisor)?;
            for first_class in (0..weight_rows).step_by(plan.band_rows as usize) {
                // An empty batch has one chunk, which writes the zeros of `dW`.
                for top in (0..rows.max(1)).step_by(plan.logits.rows.max(1) as usize) {
                    self.chunk(stream, top, first_class)?;
                }
            }
            whole.launch_total(stream, self.loss.cast())
        }
    }

    /// Makes the logits of the chunk from row `top` on, turns them into their gradient in place, and
    /// multiplies that into `dX` and into the band of `dW` from `first_class` on.
    unsafe fn chunk(&self, stream: &Stream, top: u32, first_class: u32) -> Result<()> {
        let (Self { extents, plan, .. }, classes) = (self, self.options.classes);
        let rows = plan.logits.rows.min(extents.rows - top);
        let (kernels, splits) =
            (DenseKernels::new(extents.format, false), plan.splits(*extents, rows));
        let (x, weight) = (self.x.rows_from(top, rows), self.weight.rows_from(0, classes));
        let logits = Matrix { rows, columns: classes, ..plan.logits };
        // Only the first band makes `dX`.
        let dx = if first_class == 0 { self.dx.rows_from(top, rows) } else { Matrix::ABSENT };

        let band_rows = plan.band_rows.min(extents.weight_rows - first_class);
        let address = logits.address_of(0, first_class, extents.format.size());
        let operands = [Matrix { address, columns: band_rows, ..logits }, x];
        let dweight = self.dweight.rows_from(first_class, band_rows);
        // SAFETY: the type's conditions. The last two GEMMs write apart and share only what they
        // read, so they may run at the same time, unless the first uses the split-K scratch.
        unsafe {
            let output = Output::new(logits, Activate::linear(Matrix::ABSENT));
            Gemm { split_k: splits.forward, ..Gemm::new([x, weight], output) }
                .launch(stream, &kernels.forward)?;
            self.options.launch_rows(stream, self.loss_rows(top, rows))?;

            let output = Output::new(dx, ActivationGrad::NONE);
            let input_grad =
                Gemm { split_k: splits.input_grad, ..Gemm::new([logits, weight], output) };
            let is_independent = input_grad.launch(stream, &kernels.input_grad)? == 1;
            if rows == extents.rows {
                let gemm = Gemm::new(operands, Output::new(dweight, Identity));
                Gemm { split_k: splits.weight_grad, is_independent, ..gemm }
                    .launch(stream, &kernels.weight_grad)?;
            } else {
                let sums = plan.sums.map(|sums| match sums.is_present() {
                    true => sums.rows_from(0, band_rows.next_multiple_of(Accumulate::PATCH[0])),
                    false => dweight,
                });
                let epilogue =
                    Accumulate { sums, is_first: top == 0, is_last: top + rows == extents.rows };
                Gemm { is_independent, ..Gemm::new(operands, Output::new(dweight, epilogue)) }
                    .launch(stream, &accumulating(extents.format))?;
            }
        }
        Ok(())
    }

    /// The loss's view of the `rows` from `top` on, whose logits are in the scratch.
    fn loss_rows(&self, top: u32, rows: u32) -> LossRows {
        let (format, logits) = (self.extents.format, self.plan.logits);
        let operand = Operand::new(Ptr::new(logits.address), format);
        let needs_grad = self.dx.is_present() || self.dweight.is_present();
        LossRows {
            rows,
            classes: self.options.classes,
            pitch: logits.pitch / u64::from(format.size()),
            logits: operand,
            grad: if needs_grad { operand } else { Operand::ABSENT },
            labels: self.options.labels(self.labels.at(top as usize)),
            row_losses: self.row_losses.at(top as usize).cast(),
            loss_scale: self.loss_scale,
            divisor: self.options.divisor(self.divisor),
        }
    }
}
