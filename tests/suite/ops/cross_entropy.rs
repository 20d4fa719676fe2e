//! Softmax cross-entropy.

use fusedstep::ops::{CrossEntropy, CrossEntropyTensors, Scalar};
use fusedstep::{Buffer, DType, Graph, Stream, TensorMut, ViewMut};
use proptest::prelude::*;
use proptest::sample::select;

use crate::support::*;

const TYPES: &[DType] = &[DType::F32, DType::F16, DType::Bf16, DType::F64];

/// Sums numbers that are not negative, and adds back what the additions rounded away.
fn exact_sum(terms: impl Iterator<Item = f64>) -> f64 {
    let (sum, lost) = terms.fold((0.0, 0.0), |(sum, lost): (f64, f64), term| {
        let next = sum + term;
        (next, lost + (sum.max(term) - next + sum.min(term)))
    });
    sum + lost
}

/// A row's loss and its gradient, by the textbook's formulas.
fn reference(logits: &[f64], label: usize) -> (f64, Vec<f64>) {
    let largest = logits.iter().copied().fold(f64::NEG_INFINITY, f64::max);
    let weights = || logits.iter().map(|logit| (logit - largest).exp());
    let sum = exact_sum(weights());
    let mut grad: Vec<_> = weights().map(|weight| weight / sum).collect();
    grad[label] -= 1.0;
    (sum.ln() + (largest - logits[label]), grad)
}

struct Case {
    classes: usize,
    logits: Guarded,
    labels: Guarded,
    grad: Guarded,
    row_losses: Guarded,
    loss: Guarded,
}

impl Case {
    fn new(
        stream: &Stream,
        at: impl Into<Placement>,
        classes: usize,
        logits: &[f64],
        labels: &[f64],
    ) -> Self {
        let at = at.into();
        let wide = if at.dtype == DType::F64 { DType::F64 } else { DType::F32 };
        let stale = |at: Placement, len| Guarded::new(stream, at, &vec![7.0; len]);
        Self {
            classes,
            logits: Guarded::among_nans(stream, at, logits),
            labels: Guarded::new(stream, DType::I32, labels),
            grad: stale(Placement { offset: at.offset / 2, ..at }, logits.len()),
            row_losses: stale(wide.into(), labels.len()),
            loss: stale(wide.into(), 1),
        }
    }

    fn random(
        stream: &Stream,
        at: impl Into<Placement>,
        [batch, classes]: [usize; 2],
        values: &mut Values,
    ) -> Self {
        let labels: Vec<_> = (0..batch).map(|_| values.index(classes) as f64).collect();
        Self::new(stream, at, classes, &values.within(-6.0..6.0, batch * classes), &labels)
    }

    fn parts(&mut self) -> (CrossEntropyTensors<'_>, TensorMut<'_>) {
        let tensors = CrossEntropyTensors {
            logits: (&self.logits).into(),
            labels: self.labels.view(),
            row_losses: (&mut self.row_losses).into(),
            loss: (&mut self.loss).into(),
        };
        (tensors, (&mut self.grad).into())
    }

    fn run<'a>(&mut self, stream: &Stream, scale: impl Into<Scalar<'a>>) -> Outcome {
        let operation = CrossEntropy::new(self.classes).loss_scale(scale.into());
        let (tensors, grad) = self.parts();
        operation.grad(grad).run(stream, tensors)
    }

    fn outputs(&self, stream: &Stream) -> Vec<f64> {
        [&self.loss, &self.row_losses, &self.grad].map(|tensor| tensor.read(stream)).concat()
    }

    #[track_caller]
    fn assert_exact(&self, stream: &Stream, scale: f64) {
        let (logits, labels) = (self.logits.read(stream), self.labels.read(stream));
        let rows = logits.chunks(self.classes).zip(&labels);
        let (losses, grads): (Vec<_>, Vec<_>) =
            rows.map(|(row, &label)| reference(row, label as usize)).unzip();
        let (batch, wide) = (labels.len().max(1) as f64, self.loss.dtype());
        assert_close("the rows' losses", wide, &self.row_losses.read(stream), &losses);
        let mean = exact_sum(losses.into_iter()) / batch;
        assert_close("the loss", wide, &self.loss.read(stream), &[mean]);

        let grad: Vec<_> = grads.concat().iter().map(|grad| grad * scale / batch).collect();
        let typical = scale / batch / self.classes as f64;
        assert_close_at(typical, "grad", self.grad.dtype(), &self.grad.read(stream), &grad);
    }
}

#[test]
fn matches_the_reference() {
    let stream = stream();
    let near =
        |edges: Vec<usize>| (select(edges), 0..3_usize).prop_map(|(edge, step)| edge - 1 + step);
    let shape = prop_oneof![
        3 => (prop_oneof![0..6_usize, near(vec![32, 64, 128])], near(vec![2, 4, 8, 16, 32])),
        2 => (1..10_usize, prop_oneof![near(vec![64, 128, 256, 512]), 1..700_usize]),
        1 => (1..3_usize, near(vec![1024, 4096, 8192, 12_288])),
    ];
    let cases = (shape, select(TYPES), 0..8_usize, Argument::within(0.5..30_000.0));
    for_all(150, cases, |((batch, classes), dtype, offset, scale), values| {
        let mut case = Case::random(&stream, Placement { dtype, offset }, [batch, classes], values);
        case.run(&stream, &scale.place(&stream))?;
        case.assert_exact(&stream, scale.value);
        Ok(())
    });
}

#[test]
fn a_vocabulary_and_a_large_batch_match_the_reference() -> Outcome {
    let stream = stream();
    for (dtype, shape) in TYPES.iter().flat_map(|&t| [(t, [2, 50_257]), (t, [8193, 3])]) {
        let mut case = Case::random(&stream, dtype, shape, &mut Values::new(0));
        case.run(&stream, 1024.0)?;
        case.assert_exact(&stream, 1024.0);
    }
    Ok(())
}

#[test]
fn large_and_masked_logits_are_stable() -> Outcome {
    let stream = stream();
    for &dtype in TYPES {
        let huge = if dtype == DType::F16 { 65_504.0 } else { 1e37 };
        let rows = [
            [huge, huge, -huge],
            [huge, 0.0, -huge],
            [-huge, -huge, -huge],
            [1000.0, 992.0, 0.0],
            [f64::NEG_INFINITY, -3.0, -2.0],
        ];
        let mut case =
            Case::new(&stream, dtype, 3, rows.as_flattened(), &[1.0, 2.0, 0.0, 1.0, 1.0]);
        case.run(&stream, 1.0)?;
        case.assert_exact(&stream, 1.0);
        assert_eq!(case.grad.read(&stream)[12], 0.0, "the gradient of a masked class");
    }
    Ok(())
}

#[test]
fn a_confident_row_keeps_its_digits() -> Outcome {
    let (stream, tiny) = (stream(), (-50.0_f64).exp());
    for dtype in [DType::F32, DType::F64] {
        let mut case = Case::new(&stream, dtype, 2, &[50.0, 0.0], &[0.0]);
        case.run(&stream, 1.0)?;
        assert_close_at(0.0, "outputs", dtype, &case.outputs(&stream), &[tiny, tiny, -tiny, tiny]);
    }
    Ok(())
}

#[test]
fn a_bad_label_or_logit_spoils_the_loss_and_only_its_own_row() -> Outcome {
    let stream = stream();
    for (&dtype, classes) in TYPES.iter().zip([1, 10, 300, 3]) {
        let labels = [-1.0, -100.0, classes as f64, i32::MAX.into(), i32::MIN.into()];
        let logits = [f64::NAN, f64::INFINITY].map(|bad| [(0.0, bad), (classes as f64 - 1.0, bad)]);
        for (label, logit) in labels.map(|label| (label, 0.0)).into_iter().chain(logits.concat()) {
            let mut logits = Values::new(0).signed(3 * classes);
            logits[classes] = logit;
            let mut case = Case::new(&stream, dtype, classes, &logits, &[0.0, label, 0.0]);
            case.run(&stream, 1.0)?;
            let spoilt: Vec<_> = case.outputs(&stream).into_iter().map(f64::is_nan).collect();
            let grads = [false, true, false].map(|spoilt| vec![spoilt; classes]).concat();
            assert_eq!(spoilt, [vec![true, false, true, false], grads].concat(), "{label} {logit}");
        }
    }
    Ok(())
}

#[test]
fn the_bits_depend_on_neither_the_address_nor_the_gradient() -> Outcome {
    let stream = stream();
    let case_at = |at| Case::random(&stream, at, [3, 301], &mut Values::new(0));
    staggered::<1>(TYPES, |shapes, _| {
        let mut case = case_at(shapes[0].1[0]);
        case.run(&stream, 1.0)?;
        Ok(case.outputs(&stream))
    })?;

    let [mut with, mut without] = [DType::F16.into(); 2].map(case_at);
    with.run(&stream, 512.0)?;
    CrossEntropy::new(301).run(&stream, without.parts().0)?;
    assert_same_bits("the losses", &without.outputs(&stream)[..4], &with.outputs(&stream)[..4]);
    Ok(())
}

#[test]
fn a_graph_reads_the_scale_as_it_replays_and_a_call_allocates_nothing() -> Outcome {
    let stream = Stream::new(&private_device())?;
    let mut case = Case::random(&stream, DType::F16, [5, 10], &mut Values::new(0));
    let mut scale = Buffer::from_slice(&stream, &[1.0_f32])?;
    let bytes = stream.device().allocated_bytes();
    let graph = Graph::capture(stream.device(), |stream| case.run(stream, &scale))?;
    for value in [4.0, 4096.0] {
        scale.copy_from(&stream, &[value])?;
        graph.launch(&stream)?;
        case.assert_exact(&stream, value.into());
    }

    // The emulator allocates for each launch, replayed or not.
    let of_replay = host_allocations(|| graph.launch(&stream).unwrap());
    let (tensors, grad) = case.parts();
    let operation = CrossEntropy::new(10).grad(grad).loss_scale(&scale);
    let of_call = host_allocations(|| operation.run(&stream, tensors).unwrap());
    assert_eq!((of_call.count, stream.device().allocated_bytes()), (of_replay.count, bytes));
    Ok(())
}

#[test]
fn bad_arguments_are_refused_before_anything_is_written() -> Outcome {
    let stream = stream();
    let mut case = Case::random(&stream, DType::F16, [2, 3], &mut Values::new(0));
    let before = case.outputs(&stream);
    for classes in [0, (1 << 30) + 1] {
        let result = CrossEntropy::new(classes).run(&stream, case.parts().0);
        assert_refused!(result, InvalidSetting, "`classes`");
    }
    let result = CrossEntropy::new(4).run(&stream, case.parts().0);
    assert_refused!(result, LengthMismatch, "`logits` has 6", "8");
    for scale in [0.0, -1.0, f64::NAN, f64::INFINITY] {
        assert_refused!(case.run(&stream, scale), InvalidSetting, "`loss_scale`");
    }
    let pair = Buffer::<f32>::zeroed(&stream, 2)?;
    assert_refused!(case.run(&stream, &pair), LengthMismatch, "`loss_scale`");
    let elsewhere = Buffer::<f32>::zeroed(&Stream::new(&fusedstep::Device::emulator())?, 1)?;
    assert_refused!(case.run(&stream, &elsewhere), WrongDevice, "`loss_scale`");

    type Field = fn(&mut Case) -> &mut Guarded;
    let outputs: [(&str, Field); 3] = [
        ("`grad`", |case| &mut case.grad),
        ("`row_losses`", |case| &mut case.row_losses),
        ("`loss`", |case| &mut case.loss),
    ];
    for (name, field) in outputs {
        let (dtype, len) = (field(&mut case).dtype(), field(&mut case).len());
        let good = std::mem::replace(field(&mut case), Guarded::output(&stream, dtype, len - 1));
        assert_refused!(case.run(&stream, 1.0), LengthMismatch, name);
        *field(&mut case) = Guarded::output(&stream, DType::Bf16, len);
        assert_refused!(case.run(&stream, 1.0), WrongType, name, "bf16");
        *field(&mut case) = good;
    }

    let (mut tensors, _) = case.parts();
    tensors.logits = tensors.logits.with_layout(&[2, 3], &[1, 2]);
    assert_refused!(CrossEntropy::new(3).run(&stream, tensors), NotContiguous, "`logits`");

    let (device, address) = (stream.device(), case.logits.view::<fusedstep::f16>().address());
    // SAFETY: the logits are six live elements of this type.
    let alias = unsafe { ViewMut::<fusedstep::f16>::from_raw(device, address, 6) }?;
    let result = CrossEntropy::new(3).grad(alias).run(&stream, case.parts().0);
    assert_refused!(result, Overlap, "`logits`", "`grad`");
    assert_same_bits("the outputs", &case.outputs(&stream), &before);
    Ok(())
}
