//! The cross-entropy.

use candle_core::{DType, Result, Tensor};
use fusedstep::layers::{self, CrossEntropyTensors, Reduction};

use super::arguments::{Arguments, require, require_positive};
use super::autograd::attach;
use super::ids::Ids;
use super::kernels::{bridge_to, lend, scratch};
use super::softmax::exponentials;
use crate::bridge::Bridge;

/// Softmax and cross-entropy together, as in `torch.nn.CrossEntropyLoss`. The loss is an `f32` scalar.
///
/// By default it is the mean over the labels other than −100, or 0 if there are none. The core's
/// [`CrossEntropy`](layers::CrossEntropy) has the formulas.
///
/// ```
/// use candle_core::{Device, Tensor};
/// use fusedstep_candle::layers::CrossEntropy;
///
/// let logits = Tensor::new(&[[3.0_f32, 3.0], [1.0, 2.0]], &Device::Cpu)?;
/// let labels = Tensor::new(&[1_i64, -100], &Device::Cpu)?;
/// let loss = CrossEntropy::new().label_smoothing(0.1).loss(&logits, &labels)?;
/// assert!((loss.to_scalar::<f32>()? - 2_f32.ln()).abs() < 1e-6);
/// # Ok::<(), candle_core::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct CrossEntropy {
    /// `None` for all of a row's logits.
    classes: Option<usize>,
    ignored_label: Option<i32>,
    label_smoothing: f64,
    z_loss: f64,
    soft_cap: Option<f64>,
    reduction: Reduction,
}

impl Default for CrossEntropy {
    fn default() -> Self {
        Self {
            classes: None,
            ignored_label: Some(-100),
            label_smoothing: 0.0,
            z_loss: 0.0,
            soft_cap: None,
            reduction: Reduction::Mean,
        }
    }
}

impl CrossEntropy {
    /// With PyTorch's defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// For a padded vocabulary: only this many of each row's logits count, or of the rows of
    /// [`linear_loss`](Self::linear_loss)'s weight. The rest are not read, and their gradient is 0.
    #[must_use]
    pub fn classes(self, classes: usize) -> Self {
        Self { classes: Some(classes), ..self }
    }

    /// The label of rows that do not count, or `None`. A `u32` label is compared as an `i32`, so −1
    /// stands for `u32::MAX`.
    #[must_use]
    pub fn ignored_label(self, label: impl Into<Option<i32>>) -> Self {
        Self { ignored_label: label.into(), ..self }
    }

    /// The share of the label's weight, from 0 to 1, that is spread over all classes.
    #[must_use]
    pub fn label_smoothing(self, label_smoothing: f64) -> Self {
        Self { label_smoothing, ..self }
    }

    /// Adds this times the square of each row's log-sum-exp to its loss.
    #[must_use]
    pub fn z_loss(self, z_loss: f64) -> Self {
        Self { z_loss, ..self }
    }

    /// First replaces each logit `x` by `cap·tanh(x/cap)`.
    #[must_use]
    pub fn soft_cap(self, cap: impl Into<Option<f64>>) -> Self {
        Self { soft_cap: cap.into(), ..self }
    }

    /// How the rows' losses become one: by default, their mean.
    #[must_use]
    pub fn reduction(self, reduction: Reduction) -> Self {
        Self { reduction, ..self }
    }

    /// The loss of `logits`, whose last axis is the classes. `labels` has its other axes.
    pub fn loss(&self, logits: &Tensor, labels: &Tensor) -> Result<Tensor> {
        let (arguments, logits) = Arguments::new("cross_entropy", "logits", logits)?;
        let (leading, width) = arguments.rows("logits", &logits)?;
        let (layer, labels) = self.checked(&arguments, labels, leading, width)?;
        let Some(bridge) = bridge_to(logits.device())? else {
            let logits = logits.reshape((labels.values.len(), width))?;
            return self.composed(&self.without_padding(&logits, 1)?, &labels.values);
        };

        let (inputs, labels) = (vec![Some(logits.clone())], labels.tensor);
        // The gradient waits for the backward pass, so that it is scaled before it is rounded.
        let run = move |bridge: &Bridge, dloss: Option<Tensor>| -> crate::Result<_> {
            let (loss, is_backward) = (bridge.output((), DType::F32)?, dloss.is_some());
            let grad =
                is_backward.then(|| bridge.output(logits.shape(), logits.dtype())).transpose()?;
            let scratch = scratch(bridge, layer.scratch_bytes(labels.elem_count())?)?;
            lend!(bridge, [loss, grad, scratch], [logits, labels, dloss], {
                let (logits, labels) = (logits.tensor()?, labels.view()?);
                let mut tensors =
                    CrossEntropyTensors::new(logits, labels, loss.view()?, scratch.view()?);
                if is_backward {
                    tensors = tensors.grad(grad.tensor()?).loss_scale(dloss.view::<f32>()?);
                }
                layer.run(bridge.stream(), tensors)
            })?;
            Ok((loss, grad))
        };
        let (loss, _) = run(&bridge, None)?;
        Ok(attach(inputs, loss, move |bridge, _, dloss| Ok(vec![run(bridge, Some(dloss))?.1]))?)
    }

    /// Checks the settings for rows of `width` logits, and that `labels` has this shape.
    pub(super) fn checked(
        &self,
        arguments: &Arguments,
        labels: &Tensor,
        shape: &[usize],
        width: usize,
    ) -> Result<(layers::CrossEntropy, Ids)> {
        let Self { ignored_label, label_smoothing: smoothing, z_loss, soft_cap, .. } = *self;
        let classes = self.classes.unwrap_or(width);
        let expected = "a number from 1 to the number of logits in a row";
        require("classes", classes, (1..=width).contains(&classes), expected)?;
        require(
            "label_smoothing",
            smoothing,
            (0.0..=1.0).contains(&smoothing),
            "a number from 0 to 1",
        )?;
        let is_weight = z_loss >= 0.0 && (z_loss as f32).is_finite();
        require("z_loss", z_loss, is_weight, "a finite number, 0 or more")?;
        require_positive("soft_cap", soft_cap.unwrap_or(1.0))?;
        require_positive("reduction", self.divisor(1)?)?;
        let layer = layers::CrossEntropy::new(classes)
            .row_stride(width)
            .ignored_label(ignored_label)
            .label_smoothing(smoothing)
            .z_loss(z_loss)
            .soft_cap(soft_cap)
            .reduction(self.reduction);
        Ok((layer, Ids::new(arguments, ("labels", labels), shape, (classes, ignored_label))?))
    }

    /// What the sum of the losses is divided by, if `count` rows are not ignored.
    fn divisor(&self, count: usize) -> Result<f64> {
        Ok(match self.reduction {
            Reduction::Mean => count as f64,
            Reduction::Sum => 1.0,
            Reduction::DividedBy(divisor) => divisor,
            other => {
                candle_core::bail!("`reduction` is {other:?}; upgrade fusedstep-candle to use it")
            }
        })
    }

    /// The part of `tensor` that belongs to classes, which lie along `axis`.
    pub(super) fn without_padding(&self, tensor: &Tensor, axis: usize) -> Result<Tensor> {
        let Some(classes) = self.classes else { return Ok(tensor.clone()) };
        tensor.narrow(axis, 0, classes)?.contiguous()
    }

    /// From candle's operations, for a matrix of logits.
    pub(super) fn composed(&self, logits: &Tensor, labels: &[i32]) -> Result<Tensor> {
        // Ignored rows are left out, and not multiplied by 0, since they may hold NaN.
        let counted =
            (0_u32..).zip(labels).filter(|&(_, &label)| Some(label) != self.ignored_label);
        let (rows, labels): (Vec<_>, Vec<_>) =
            counted.map(|(row, &label)| (row, label as u32)).unzip();
        let (count, device) = (rows.len(), logits.device());
        let mut z = logits.to_dtype(DType::F32)?.index_select(&Tensor::new(rows, device)?, 0)?;
        if count == 0 {
            return z.sum_all();
        }
        if let Some(cap) = self.soft_cap {
            z = ((z / cap)?.tanh()? * cap)?;
        }
        let (weights, largest) = exponentials(&z)?;
        let log_sum = (weights.sum_keepdim(1)?.log()? + largest)?;
        let labelled = z.gather(&Tensor::from_vec(labels, (count, 1), device)?, 1)?;

        // A term whose weight is 0 is skipped, because a masked class would make it 0·∞.
        let mut losses = log_sum.clone();
        for (weight, term) in [
            (self.label_smoothing - 1.0, labelled),
            (-self.label_smoothing, z.mean_keepdim(1)?),
            (self.z_loss, log_sum.sqr()?),
        ] {
            if weight != 0.0 {
                losses = (losses + term * weight)?;
            }
        }
        losses.sum_all()? / self.divisor(count)?
    }
}

/// In place of [`candle_nn::loss::cross_entropy`]: a [`CrossEntropy`] with its defaults.
pub fn cross_entropy(logits: &Tensor, labels: &Tensor) -> Result<Tensor> {
    CrossEntropy::new().loss(logits, labels)
}
