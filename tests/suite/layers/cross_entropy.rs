//! The cross-entropy with a language model's options.

use fusedstep::layers::{CrossEntropy, CrossEntropyTensors, Reduction};
use fusedstep::{Buffer, DType, bf16};
use proptest::prelude::*;
use proptest::sample::select;

use super::checks::*;
use crate::huge::Turn;
use crate::support::*;

#[derive(Clone, Copy, Debug)]
pub struct Options {
    pub classes: usize,
    pub padding: usize,
    pub ignored: Option<i32>,
    pub smoothing: f64,
    pub z_loss: f64,
    pub cap: Option<f64>,
    pub reduction: Reduction,
}

/// The loss, each row's loss, and the gradient.
type Results = [Vec<f64>; 3];

impl Options {
    pub fn new(classes: usize) -> Self {
        let (ignored, reduction) = (Some(-100), Reduction::Mean);
        Self { classes, padding: 0, ignored, smoothing: 0.0, z_loss: 0.0, cap: None, reduction }
    }

    pub fn layer(self) -> CrossEntropy {
        let layer = CrossEntropy::new(self.classes).row_stride(self.classes + self.padding);
        let layer = layer.ignored_label(self.ignored).label_smoothing(self.smoothing);
        layer.z_loss(self.z_loss).soft_cap(self.cap).reduction(self.reduction)
    }

    fn counts(self, label: f64) -> bool {
        self.ignored != Some(label as i32)
    }

    fn divisor(self, labels: &[f64]) -> f64 {
        match self.reduction {
            Reduction::Mean => {
                labels.iter().filter(|&&label| self.counts(label)).count().max(1) as f64
            }
            Reduction::DividedBy(divisor) => divisor,
            _ => 1.0,
        }
    }

    /// By the textbook's formulas, in `f64`.
    pub fn reference(self, logits: &[f64], labels: &[f64], scale: f64) -> Results {
        let Self { classes, padding, smoothing, z_loss, cap, .. } = self;
        let (divisor, spread) = (self.divisor(labels), smoothing / classes as f64);
        let (mut losses, mut grad) = (Vec::new(), Vec::new());
        for (row, &label) in logits.chunks(classes + padding).zip(labels) {
            let mut row_grad = vec![0.0; row.len()];
            let mut loss = 0.0;
            if self.counts(label) {
                let capped = |&x: &f64| cap.map_or(x, |cap| cap * (x / cap).tanh());
                let (z, label): (Vec<_>, _) =
                    (row[..classes].iter().map(capped).collect(), label as usize);
                let log_sum = z.iter().map(|z| z.exp()).sum::<f64>().ln();
                loss = log_sum - (1.0 - smoothing) * z[label] - spread * z.iter().sum::<f64>();
                loss += z_loss * log_sum * log_sum;
                for (j, z) in z.iter().enumerate() {
                    let target = spread + if j == label { 1.0 - smoothing } else { 0.0 };
                    let by_z = (z - log_sum).exp() * (1.0 + 2.0 * z_loss * log_sum) - target;
                    let slope = cap.map_or(1.0, |cap| 1.0 - (z / cap).powi(2));
                    row_grad[j] = by_z * slope * scale / divisor;
                }
            }
            losses.push(loss);
            grad.extend(row_grad);
        }
        [vec![losses.iter().sum::<f64>() / divisor], losses, grad]
    }

    /// With the gradient placed `at[1]`, or over the logits.
    fn run(
        self,
        (at, in_place): ([Placement; 2], bool),
        (logits, labels): (&[f64], &[f64]),
        scale: f64,
    ) -> fusedstep::Result<Results> {
        let (stream, layer) = (stream(), self.layer());
        let mut grad = Guarded::output(&stream, at[1], logits.len());
        let mut logits = Guarded::among_nans(&stream, at[0], logits);
        let labels = Guarded::new(&stream, DType::I32, labels);
        let (mut loss, mut row_losses) =
            (f32_output(&stream, 1), f32_output(&stream, labels.len()));
        let mut scratch = Scratch::new(&stream, layer.scratch_bytes(labels.len())?);
        let tensors = match in_place {
            true => {
                CrossEntropyTensors::in_place(&mut logits, &labels, &mut loss, scratch.view_mut())
            }
            false => CrossEntropyTensors::new(&logits, &labels, &mut loss, scratch.view_mut())
                .grad(&mut grad),
        };
        layer.run(&stream, tensors.row_losses(&mut row_losses).loss_scale(scale))?;
        scratch.assert_guards_intact(&stream);
        Ok([loss, row_losses, if in_place { logits } else { grad }]
            .map(|tensor| tensor.read(&stream)))
    }

    fn run_in_f32(self, logits: &[f64], labels: &[f64]) -> fusedstep::Result<Results> {
        self.run(([DType::F32.into(); 2], false), (logits, labels), 1.0)
    }
}

#[test]
fn matches_the_reference() {
    let near =
        |edges: Vec<usize>| (select(edges), 0..3_usize).prop_map(|(edge, step)| edge - 1 + step);
    let shape = prop_oneof![
        2 => (prop_oneof![0..4_usize, 63..66_usize], 1..20_usize),
        3 => (1..10_usize, near(vec![80, 288, 640, 1000, 2304])),
        1 => (1..3_usize, near(vec![15_360, 30_720, 55_296, 110_592])),
    ];
    let reductions =
        vec![Reduction::Mean, Reduction::Mean, Reduction::Sum, Reduction::DividedBy(37.5)];
    let settings =
        (select(vec![0, 0, 1, 7, 47]), select(vec![Some(-100), Some(0), None]), select(reductions));
    let cases = (shape, placements::<2>(), settings, any::<[bool; 4]>());
    for_all(70, cases, |((rows, classes), at, (padding, ignored, reduction), choices), values| {
        let [smoothed, with_z_loss, capped, in_place] = choices;
        let (smoothing, z_loss) = (0.1 * f64::from(smoothed), 0.01 * f64::from(with_z_loss));
        let cap = capped.then_some(5.0);
        let options = Options { classes, padding, ignored, smoothing, z_loss, cap, reduction };
        let (mut logits, mut labels) = (Vec::new(), Vec::new());
        for _ in 0..rows {
            let label =
                ignored.filter(|_| values.chance(0.3)).unwrap_or(values.index(classes) as i32);
            // Neither padding nor an ignored row may reach a result.
            let len = if options.counts(label.into()) { classes } else { 0 };
            logits.extend(values.within(-6.0..6.0, len));
            logits.extend(vec![f64::NAN; classes + padding - len]);
            labels.push(f64::from(label));
        }
        let logits = Guarded::new(&stream(), at[0].dtype, &logits).read(&stream());
        let found = options.run((at, in_place), (&logits, &labels), 64.0)?;
        let exact = options.reference(&logits, &labels, 64.0);
        let divisor = options.divisor(&labels);
        assert_close_at(rows as f64 / divisor, "the loss", DType::F32, &found[0], &exact[0]);
        assert_close("the rows' losses", DType::F32, &found[1], &exact[1]);
        assert_close_at(64.0 / divisor / classes as f64, "grad", at[0].dtype, &found[2], &exact[2]);
        Ok(())
    });
}

#[test]
fn a_worked_example_comes_out() -> Outcome {
    for (smoothing, z_loss, cap, exact) in [
        (0.0, 0.0, None, [3.065_884, 0.017_148, -0.953_387, 0.936_240]),
        (0.1, 0.0, None, [2.999_217, -0.016_186, -0.886_721, 0.902_906]),
        (0.0, 0.01, None, [3.322_516, 0.018_885, -0.948_665, 1.031_097]),
        (0.0, 0.0, Some(3.0), [1.458_616, 0.095_222, -0.506_791, 0.087_968]),
        (0.1, 0.01, Some(3.0), [1.552_757, 0.071_442, -0.452_917, 0.089_176]),
    ] {
        let options = Options { smoothing, z_loss, cap, ..Options::new(3) };
        let [loss, _, grad] = options.run_in_f32(&[1.0, 2.0, 5.0], &[1.0])?;
        assert_close("the loss and its gradient", DType::F32, &[loss, grad].concat(), &exact);
    }
    Ok(())
}

#[test]
fn the_gradient_matches_finite_differences() -> Outcome {
    let options = Options { smoothing: 0.2, z_loss: 0.1, cap: Some(1.5), ..Options::new(4) };
    let (logits, labels) = (Values::new(0).signed(12), [3.0, -100.0, 0.0]);
    let [_, _, grad] = options.run_in_f32(&logits, &labels)?;
    assert_is_gradient("grad", &grad, (&logits, &[1.0]), |logits| {
        options.run_in_f32(logits, &labels).map(|[loss, ..]| loss)
    })
}

#[test]
fn by_default_minus_100_is_ignored_and_other_labels_out_of_range_give_nan() -> Outcome {
    let options = Options::new(2);
    assert_eq!(options.layer(), CrossEntropy::new(2));
    let all_ignored = options.run_in_f32(&[1.0, f64::NAN, f64::INFINITY, 2.0], &[-100.0; 2])?;
    assert_same_bits("an ignored batch", &all_ignored.concat(), &[0.0; 7]);
    for (ignored, label) in [(Some(-100), -1), (Some(-100), 2), (Some(-1), -100), (None, i32::MIN)]
    {
        let found = Options { ignored, ..options }.run_in_f32(&[0.0; 4], &[0.0, label.into()])?;
        let spoilt: Vec<_> = found.concat().into_iter().map(f64::is_nan).collect();
        assert_eq!(spoilt, [true, false, true, false, false, true, true], "the label {label}");
    }
    Ok(())
}

#[test]
fn a_mask_may_cover_whole_rounds_of_a_long_row() -> Outcome {
    let (classes, options) = (70_000, Options { z_loss: 0.01, ..Options::new(70_000) });
    for kept in [0, classes - 2] {
        let mut logits = vec![f64::NEG_INFINITY; classes];
        logits[kept..kept + 2].copy_from_slice(&[0.5, 1.5]);
        let found =
            options.run(([DType::Bf16.into(); 2], false), (&logits, &[kept as f64]), 1.0)?;
        let [loss, _, pair] = Options { classes: 2, ..options }.reference(&[0.5, 1.5], &[0.0], 1.0);
        let mut grad = vec![0.0; classes];
        grad[kept..kept + 2].copy_from_slice(&pair);
        assert_close("the loss", DType::F32, &found[0], &loss);
        assert_close_at(0.0, "grad", DType::Bf16, &found[2], &grad);
    }
    Ok(())
}

#[test]
fn a_graph_counts_the_labels_as_it_replays() -> Outcome {
    let (stream, layer) = (private_stream(), CrossEntropy::new(2));
    let logits = Guarded::f32(&stream, &[0.0; 6]);
    let mut labels = Guarded::new(&stream, DType::I32, &[0.0; 3]);
    let mut scratch = Scratch::new(&stream, layer.scratch_bytes(3)?);
    let mut run = |stream: &_, labels: &Guarded, [loss, grad]: &mut [Guarded; 2]| {
        layer.run(
            stream,
            CrossEntropyTensors::new(&logits, labels, loss, scratch.view_mut()).grad(grad),
        )
    };
    let outputs = || [1, 6].map(|len| f32_output(&stream, len));
    assert_replays(&stream, outputs(), |stream, outputs| run(stream, &labels, outputs))?;

    let mut outputs = outputs();
    let graph =
        fusedstep::Graph::capture(stream.device(), |stream| run(stream, &labels, &mut outputs))?;
    labels.write(&stream, &[-100.0, 1.0, -100.0]);
    graph.launch(&stream)?;
    assert_eq!(outputs[1].read(&stream), [0.0, 0.0, 0.5, -0.5, 0.0, 0.0]);
    Ok(())
}

#[test]
fn bad_arguments_are_refused_before_anything_is_written() -> Outcome {
    let (stream, layer) = (stream(), CrossEntropy::new(3));
    let tensor = |dtype, len| Guarded::new(&stream, dtype, &vec![1.0; len]);
    let (mut logits, labels, mut loss) =
        (tensor(DType::F16, 6), tensor(DType::I32, 2), tensor(DType::F32, 1));
    let bytes = layer.scratch_bytes(2)?;
    let mut run = |layer: CrossEntropy, bytes| {
        let mut scratch = Scratch::new(&stream, bytes);
        layer.run(
            &stream,
            CrossEntropyTensors::in_place(&mut logits, &labels, &mut loss, scratch.view_mut()),
        )
    };
    for (layer, name) in [
        (CrossEntropy::new(0), "`classes`"),
        (layer.row_stride(2), "`row_stride`"),
        (layer.label_smoothing(1.5), "`label_smoothing`"),
        (layer.label_smoothing(f64::NAN), "`label_smoothing`"),
        (layer.z_loss(-1.0), "`z_loss`"),
        (layer.soft_cap(0.0), "`soft_cap`"),
        (layer.reduction(Reduction::DividedBy(0.0)), "`reduction`"),
    ] {
        assert_refused!(run(layer, bytes), InvalidSetting, name);
    }
    assert_refused!(run(layer.row_stride(4), bytes), LengthMismatch, "`logits`");
    assert_refused!(run(layer, bytes - 1), LengthMismatch, "`scratch`");
    assert_refused!(layer.scratch_bytes(usize::MAX), TooLarge, "the batch");
    assert_eq!([logits.read(&stream), loss.read(&stream)].concat(), [1.0; 7]);
    Ok(())
}

mod huge {
    use super::*;

    #[test]
    fn the_last_row_is_reached() -> Outcome {
        let (turn, options) = (Turn::take(), Options::new(1024));
        let (stream, layer, rows) = (&turn.stream, options.layer(), HUGE_LEN / 1024);
        let last: Vec<_> = (0..1024).map(|j| f64::from(j % 5)).collect();
        let mut logits = ending_with::<bf16>(stream, HUGE_LEN, &last);
        let labels = Buffer::from_slice(stream, &[vec![-100; rows - 1], vec![7]].concat())?;
        let (mut loss, mut scratch) =
            (f32_output(stream, 1), Scratch::new(stream, layer.scratch_bytes(rows)?));
        layer.run(
            stream,
            CrossEntropyTensors::in_place(&mut logits, &labels, &mut loss, scratch.view_mut()),
        )?;
        let [exact_loss, _, grad] = options.reference(&last, &[7.0], 1.0);
        assert_close("the loss", DType::F32, &loss.read(stream), &exact_loss);
        assert_ends_with(stream, logits.view(), &grad);
        Ok(())
    }
}
