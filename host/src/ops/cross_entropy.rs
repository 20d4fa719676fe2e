//! A classifier's loss, and the start of its backward pass.

use fusedstep_kernels::abi::{self, Labels, Ptr};
use fusedstep_kernels::rules::cross_entropy::LossSettings;

use super::Scalar;
use crate::check::Checker;
use crate::loss::{self, LossRows, NO_LABEL};
use crate::{DType, Result, Stream, TensorMut, TensorRef, View, rows, settings};

/// The tensors of a [`CrossEntropy`]. Losses are `f32`, or `f64` if the logits are.
#[derive(Debug)]
pub struct CrossEntropyTensors<'a> {
    /// Batch × classes, row-major, of any floating-point type.
    pub logits: TensorRef<'a>,
    /// Each row's class, from 0. Their number is the batch.
    pub labels: View<'a, i32>,
    /// Receives each row's loss.
    pub row_losses: TensorMut<'a>,
    /// One element, which receives the mean of those, or 0 if there are none.
    pub loss: TensorMut<'a>,
}

/// Softmax and cross-entropy together, averaged over the batch, as in `torch.nn.CrossEntropyLoss()`.
///
/// ```text
/// row loss = −ln softmax(z)[label]
/// grad = (softmax(z) − onehot(label))·loss_scale / batch
/// ```
///
/// It needs no [`Plan`](crate::Plan). A logit of −∞ masks its class. A label out of range, or a
/// logit that is NaN or +∞, makes the loss and that row's gradient NaN, so an optimizer skips the
/// step. A label whose class is masked gives an infinite loss but a finite gradient, as in PyTorch.
///
/// No label is ignored here, not even PyTorch's −100. For that and a language model's other options,
/// use `layers::CrossEntropy`, which runs the same kernels.
///
/// ```
/// use fusedstep::ops::{CrossEntropy, CrossEntropyTensors};
/// use fusedstep::{Buffer, Device, Stream};
///
/// let stream = Stream::new(&Device::emulator())?;
/// let logits = Buffer::from_slice(&stream, &[3.0_f32, 3.0])?;
/// let labels = Buffer::from_slice(&stream, &[1])?;
/// let zeros = |len| Buffer::<f32>::zeroed(&stream, len);
/// let (mut row_losses, mut loss, mut grad) = (zeros(1)?, zeros(1)?, zeros(2)?);
///
/// let tensors = CrossEntropyTensors {
///     logits: (&logits).into(),
///     labels: labels.view(),
///     row_losses: (&mut row_losses).into(),
///     loss: (&mut loss).into(),
/// };
/// CrossEntropy::new(2).grad(&mut grad).loss_scale(8.0).run(&stream, tensors)?;
/// assert_eq!(loss.to_vec(&stream)?, [std::f32::consts::LN_2]);
/// assert_eq!(grad.to_vec(&stream)?, [4.0, -4.0]);
/// # Ok::<(), fusedstep::Error>(())
/// ```
#[derive(Debug)]
#[must_use = "an operation does nothing until it is run"]
pub struct CrossEntropy<'a> {
    classes: usize,
    grad: Option<TensorMut<'a>>,
    loss_scale: Scalar<'a>,
}

impl<'a> CrossEntropy<'a> {
    /// For rows of 1 to 2³⁰ logits. Without a [`grad`](Self::grad), it only finds the losses.
    pub fn new(classes: usize) -> Self {
        Self { classes, grad: None, loss_scale: Scalar::Host(1.0) }
    }

    /// Also writes the mean's gradient to `grad`, which has the type and length of the logits.
    pub fn grad(self, grad: impl Into<TensorMut<'a>>) -> Self {
        Self { grad: Some(grad.into()), ..self }
    }

    /// Multiplies the gradient before it is rounded, and leaves the losses unscaled. Pass
    /// [`Optimizer::loss_scale`](crate::Optimizer::loss_scale), or a positive number.
    pub fn loss_scale(self, scale: impl Into<Scalar<'a>>) -> Self {
        Self { loss_scale: scale.into(), ..self }
    }

    /// Queues the operation, for up to 2³⁰ rows.
    pub fn run(self, stream: &Stream, tensors: CrossEntropyTensors<'_>) -> Result<()> {
        let (batch, mean) = Checker::run(stream, |check| self.bind(check, tensors))?;
        let kernel = loss::uncapped_kernel(batch.logits.format());
        // SAFETY: `bind` checked each tensor's type and length, and found them apart.
        unsafe {
            batch.launch(stream, kernel, LossSettings::default())?;
            batch.launch_total(stream, mean)
        }
    }

    /// The rows, and where their mean goes.
    fn bind(
        self,
        check: &mut Checker<'_>,
        CrossEntropyTensors { logits, labels, row_losses, loss }: CrossEntropyTensors<'_>,
    ) -> Result<(LossRows, Ptr<u8>)> {
        let classes = rows::checked_len("classes", self.classes)?;
        let (rows, batch) = (loss::checked_rows(labels.len())?, labels.len());
        let labels = Labels { values: check.input("labels", labels, batch)?, ignored: NO_LABEL };
        let loss_scale = self.loss_scale.check(check, "loss_scale", settings::positive)?;
        let (dtype, len) = (logits.dtype(), batch * self.classes);
        let wide = if dtype == DType::F64 { DType::F64 } else { DType::F32 };
        let rows = LossRows {
            rows,
            classes,
            pitch: classes.into(),
            logits: check.read("logits", logits, dtype, len)?,
            grad: check.write("grad", self.grad, dtype, len)?,
            labels,
            row_losses: Ptr::new(check.write("row_losses", row_losses, wide, batch)?.address()),
            loss_scale,
            divisor: abi::Scalar::Host(rows.max(1).into()),
        };
        Ok((rows, Ptr::new(check.write("loss", loss, wide, 1)?.address())))
    }
}
