//! The cross-entropy of a language model, with its usual options.

use fusedstep_kernels::abi::{self, CountLabelsArgs, Format, Labels, Ptr, WIDE_LOSS_LIMITS};
use fusedstep_kernels::list;
use fusedstep_kernels::rules::cross_entropy::LossSettings;

use crate::check::{self, Checker, Types};
use crate::loss::{self, LossKernel, LossRows, NO_LABEL, Reduction};
use crate::memory::optional_tensors;
use crate::ops::Scalar;
use crate::{MaybeTensorMut, Result, Stream, TensorMut, TensorRef, View, ViewMut, rows, settings};

/// Softmax and cross-entropy together, as in `torch.nn.CrossEntropyLoss`.
///
/// For a row of logits `x` with the label `t`, smoothing `e`, z-loss `ζ` and soft cap `C`:
///
/// ```text
/// z = C·tanh(x/C), or x without a cap          L = ln Σ exp z
/// loss = L − (1 − e)·z_t − e·mean(z) + ζ·L²
/// ```
///
/// One call finds the loss and its gradient from one reading of the logits. Under an autograd, call it
/// without a gradient going forward, and again with the incoming gradient as the
/// [`loss_scale`](CrossEntropyTensors::loss_scale) going backward.
///
/// An ignored row has a loss and a gradient of exactly 0, whatever its logits. Any other label out of
/// range makes the loss and that row's gradient NaN, so an optimizer skips the step. A logit of −∞
/// masks its class, unless there is smoothing or a cap: for a padded vocabulary, set a
/// [`row_stride`](Self::row_stride) instead.
///
/// ```
/// use fusedstep::layers::{CrossEntropy, CrossEntropyTensors};
/// use fusedstep::{Buffer, Device, Stream};
///
/// let stream = Stream::new(&Device::emulator())?;
/// let cross_entropy = CrossEntropy::new(2);
/// let mut logits = Buffer::from_slice(&stream, &[3.0_f32, 3.0, 1.0, 2.0])?;
/// let labels = Buffer::from_slice(&stream, &[1, -100])?;
/// let mut loss = Buffer::zeroed(&stream, 1)?;
/// let mut scratch = Buffer::zeroed(&stream, cross_entropy.scratch_bytes(2)?)?;
///
/// // The gradient replaces the logits.
/// let tensors = CrossEntropyTensors::in_place(&mut logits, &labels, &mut loss, &mut scratch);
/// cross_entropy.run(&stream, tensors)?;
/// assert_eq!(loss.to_vec(&stream)?, [std::f32::consts::LN_2]);
/// assert_eq!(logits.to_vec(&stream)?, [0.5, -0.5, 0.0, 0.0]);
/// # Ok::<(), fusedstep::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq)]
#[must_use = "an operation does nothing until it is run"]
pub struct CrossEntropy {
    classes: usize,
    row_stride: usize,
    ignored_label: Option<i32>,
    label_smoothing: f64,
    z_loss: f64,
    soft_cap: Option<f64>,
    reduction: Reduction,
}

/// The tensors of a [`CrossEntropy`].
#[derive(Debug)]
#[non_exhaustive]
pub struct CrossEntropyTensors<'a> {
    logits: TensorRef<'a>,
    labels: View<'a, i32>,
    loss: ViewMut<'a, f32>,
    scratch: ViewMut<'a, u8>,
    grad: Option<TensorMut<'a>>,
    row_losses: Option<ViewMut<'a, f32>>,
    loss_scale: Scalar<'a>,
}

impl<'a> CrossEntropyTensors<'a> {
    /// `logits` has a row for each of `labels`, `loss` is one element, and `scratch` has at least
    /// [`CrossEntropy::scratch_bytes`].
    pub fn new(
        logits: impl Into<TensorRef<'a>>,
        labels: impl Into<View<'a, i32>>,
        loss: impl Into<ViewMut<'a, f32>>,
        scratch: impl Into<ViewMut<'a, u8>>,
    ) -> Self {
        Self {
            logits: logits.into(),
            labels: labels.into(),
            loss: loss.into(),
            scratch: scratch.into(),
            grad: None,
            row_losses: None,
            loss_scale: Scalar::Host(1.0),
        }
    }

    /// Like [`Self::new`], and the gradient is written over the logits.
    pub fn in_place(
        logits: impl Into<TensorMut<'a>>,
        labels: impl Into<View<'a, i32>>,
        loss: impl Into<ViewMut<'a, f32>>,
        scratch: impl Into<ViewMut<'a, u8>>,
    ) -> Self {
        let logits = logits.into();
        Self::new(logits.0, labels, loss, scratch).grad(logits)
    }

    optional_tensors! {
        /// Receives the loss's gradient. It has the type and length of the logits.
        grad: MaybeTensorMut<'a>,
    }

    /// Receives each row's own loss.
    #[must_use]
    pub fn row_losses(self, row_losses: impl Into<ViewMut<'a, f32>>) -> Self {
        Self { row_losses: Some(row_losses.into()), ..self }
    }

    /// Multiplies the gradient before it is rounded, and leaves the losses unscaled. Pass
    /// [`Optimizer::loss_scale`](crate::Optimizer::loss_scale), or a positive number.
    #[must_use]
    pub fn loss_scale(self, scale: impl Into<Scalar<'a>>) -> Self {
        Self { loss_scale: scale.into(), ..self }
    }
}

impl CrossEntropy {
    /// For rows of 1 to 2³⁰ logits. As in PyTorch, it takes the mean, and ignores the label −100.
    pub fn new(classes: usize) -> Self {
        Self {
            classes,
            row_stride: classes,
            ignored_label: Some(-100),
            label_smoothing: 0.0,
            z_loss: 0.0,
            soft_cap: None,
            reduction: Reduction::Mean,
        }
    }

    /// The elements in each row of the logits, of which only the first `classes` are read. The
    /// gradient of the rest is written as 0.
    pub fn row_stride(self, row_stride: usize) -> Self {
        Self { row_stride, ..self }
    }

    /// The label of rows that do not count, or `None`. This is PyTorch's `ignore_index`.
    pub fn ignored_label(self, label: impl Into<Option<i32>>) -> Self {
        Self { ignored_label: label.into(), ..self }
    }

    /// `e`, from 0, the default, to 1. It is spread over all classes, the label's included.
    pub fn label_smoothing(self, label_smoothing: f64) -> Self {
        Self { label_smoothing, ..self }
    }

    /// `ζ`, by default 0. Its term is part of the loss.
    pub fn z_loss(self, z_loss: f64) -> Self {
        Self { z_loss, ..self }
    }

    /// `C`, by default none.
    pub fn soft_cap(self, cap: impl Into<Option<f64>>) -> Self {
        Self { soft_cap: cap.into(), ..self }
    }

    /// How the rows' losses become one.
    pub fn reduction(self, reduction: Reduction) -> Self {
        Self { reduction, ..self }
    }

    /// The scratch for a batch of up to `rows`, which is at most 2³⁰.
    pub fn scratch_bytes(&self, rows: usize) -> Result<usize> {
        Ok(check::scratch_bytes(Self::scratch_needed(loss::checked_rows(rows)?)))
    }

    /// Queues the loss, and its gradient if `tensors` has one.
    pub fn run(&self, stream: &Stream, tensors: CrossEntropyTensors<'_>) -> Result<()> {
        let options = self.checked()?;
        let (batch, cell, loss) = Checker::run(stream, |check| {
            let (dtype, rows) = (tensors.logits.dtype(), loss::checked_rows(tensors.labels.len())?);
            let len = rows as usize * self.row_stride;
            let logits = check.read("logits", tensors.logits, Types::UpToF32, len)?;
            let grad = check.write("grad", tensors.grad, dtype, len)?;
            check.may_alias(logits, grad);
            let cell = check.scratch(tensors.scratch, Self::scratch_needed(rows))?.cast::<f32>();
            let row_losses = match tensors.row_losses {
                Some(row_losses) => check.output("row_losses", row_losses, rows as usize)?,
                None => cell.at(1),
            };
            let batch = LossRows {
                rows,
                classes: options.classes,
                pitch: self.row_stride as u64,
                logits,
                grad,
                labels: options.labels(check.input("labels", tensors.labels, rows as usize)?),
                row_losses: row_losses.cast(),
                loss_scale: tensors.loss_scale.check(check, "loss_scale", settings::positive)?,
                divisor: options.divisor(cell),
            };
            Ok((batch, cell, check.output("loss", tensors.loss, 1)?))
        })?;
        // SAFETY: every address was checked for these sizes, and each launch reads what the one
        // before it wrote.
        unsafe {
            options.count_labels(stream, batch.labels, batch.rows, cell)?;
            options.launch_rows(stream, batch)?;
            batch.launch_total(stream, loss.cast())
        }
    }

    /// The divisor, and then each row's loss.
    fn scratch_needed(rows: u32) -> usize {
        (1 + rows as usize) * size_of::<f32>()
    }

    /// Checks the settings.
    pub(crate) fn checked(&self) -> Result<LossOptions> {
        let Self { row_stride, label_smoothing: smoothing, .. } = *self;
        let classes = rows::checked_len("classes", self.classes)?;
        let holds_row = (self.classes..=1 << 30).contains(&row_stride);
        settings::require("row_stride", row_stride, holds_row, "a number from `classes` to 2^30")?;
        let is_share = (0.0..=1.0).contains(&smoothing);
        settings::require("label_smoothing", smoothing, is_share, "a number from 0 to 1")?;
        let cap = self.soft_cap.map(|cap| settings::positive("soft_cap", cap)).transpose()?;
        let divisor = self.reduction.divisor()?;
        let settings = LossSettings {
            smoothing: smoothing as f32,
            z_loss: settings::non_negative("z_loss", self.z_loss)? as f32,
            cap: cap.unwrap_or(0.0) as f32,
        };
        let ignored = self.ignored_label.map_or(NO_LABEL, i64::from);
        Ok(LossOptions { classes, row_stride: row_stride as u32, settings, ignored, divisor })
    }
}

/// A [`CrossEntropy`]'s checked settings, which the fused output layer uses too.
#[derive(Clone, Copy)]
pub(crate) struct LossOptions {
    pub classes: u32,
    pub row_stride: u32,
    settings: LossSettings,
    ignored: i64,
    /// `None` if the device must count the labels.
    divisor: Option<f64>,
}

impl LossOptions {
    pub fn labels(&self, values: Ptr<i32>) -> Labels {
        Labels { values, ignored: self.ignored }
    }

    /// The divisor, given the `cell` that [`Self::count_labels`] writes.
    pub fn divisor(&self, cell: Ptr<f32>) -> abi::Scalar {
        self.divisor.map_or(abi::Scalar::Device(cell), abi::Scalar::Host)
    }

    /// For a mean, queues the count of a whole batch's labels into `cell`.
    ///
    /// # Safety
    /// There are `rows` labels, `cell` is one `f32`, and both were checked for `stream`.
    pub unsafe fn count_labels(
        &self,
        stream: &Stream,
        labels: Labels,
        rows: u32,
        cell: Ptr<f32>,
    ) -> Result<()> {
        let args = CountLabelsArgs { labels, rows, divisor: cell };
        let blocks = u32::from(self.divisor.is_none());
        // SAFETY: the caller's conditions.
        unsafe { stream.launch(&list::cross_entropy_count::labels, blocks, args) }
    }

    /// Queues each row's loss and gradient.
    ///
    /// # Safety
    /// The addresses were checked for these sizes and for `stream`, and the logits are not `f64`.
    pub unsafe fn launch_rows(&self, stream: &Stream, rows: LossRows) -> Result<()> {
        // SAFETY: the caller's conditions.
        unsafe { rows.launch(stream, self.kernel(rows.logits.format()), self.settings) }
    }

    fn kernel(&self, format: Format) -> LossKernel {
        let capped = match format {
            _ if self.settings.cap == 0.0 => return loss::uncapped_kernel(format),
            Format::F16 => &list::cross_entropy_capped_f16::rows,
            Format::Bf16 => &list::cross_entropy_capped_bf16::rows,
            _ => &list::cross_entropy_capped_f32::rows,
        };
        (capped, WIDE_LOSS_LIMITS)
    }
}
