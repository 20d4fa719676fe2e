//! The output layer that is fused with its loss.

use fusedstep::layers::{
    CrossEntropy, LinearCrossEntropy, LinearCrossEntropyBackward as Backward,
    LinearCrossEntropyForward as Forward, Reduction,
};
use fusedstep::{Buffer, DType, Stream, bf16};
use fusedstep_tests::round;
use ndarray::{Array2, s};
use proptest::prelude::*;
use proptest::sample::select;

use super::checks::*;
use super::cross_entropy::Options;
use crate::huge::Turn;
use crate::support::*;

const IGNORED: i32 = -100;
const LOSS_SCALE: f64 = 64.0;

#[derive(Clone, Copy, Debug)]
struct Case {
    rows: usize,
    width: usize,
    classes: usize,
    /// Rows of the weight after the classes.
    padding: usize,
    /// Whether it has smoothing, z-loss, a soft cap and a given divisor.
    has_options: bool,
    max_scratch_bytes: usize,
    /// Of `x`, the weight, `dx` and `dweight`.
    at: [Placement; 4],
    /// `dx` and `dweight`.
    wanted: [bool; 2],
}

impl Case {
    fn new([rows, width, classes]: [usize; 3], dtype: DType, max_scratch_bytes: usize) -> Self {
        let (at, wanted) = ([dtype.into(); 4], [true; 2]);
        Self { rows, width, classes, padding: 0, has_options: false, max_scratch_bytes, at, wanted }
    }

    fn options(&self) -> Options {
        let plain = Options { padding: self.padding, ..Options::new(self.classes) };
        let (cap, reduction) = (Some(3.0), Reduction::DividedBy(50.0));
        let all = Options { smoothing: 0.1, z_loss: 0.01, cap, reduction, ..plain };
        if self.has_options { all } else { plain }
    }

    fn layer(&self) -> LinearCrossEntropy {
        LinearCrossEntropy::new(self.width, self.options().layer())
            .max_scratch_bytes(self.max_scratch_bytes)
    }

    fn check(&self, values: &mut Values) -> Outcome {
        let Self { rows, width, classes, at, .. } = *self;
        let (stream, layer, dtype) = (&stream(), self.layer(), at[0].dtype);
        // Eighths, so that each logit is an exact sum that has one right rounding.
        let mut eighths = |shape: [usize; 2]| {
            Array2::from_shape_simple_fn(shape, || values.index(9) as f64 / 8.0 - 0.5)
        };
        let (x, mut weight) = (eighths([rows, width]), eighths([classes + self.padding, width]));
        weight.slice_mut(s![classes.., ..]).fill(f64::NAN);
        let label = |_| if values.chance(0.2) { IGNORED } else { values.index(classes) as i32 };
        let labels: Vec<_> = (0..rows).map(label).collect();

        let inputs = [(0, &x), (1, &weight)].map(|(role, matrix)| {
            Guarded::among_nans(stream, at[role], matrix.as_slice().unwrap())
        });
        let [mut dx, mut dweight] = [(0, x.len()), (1, weight.len())]
            .map(|(i, len)| self.wanted[i].then(|| Guarded::output(stream, at[2 + i], len)));
        let [mut loss, mut row_losses] = [1, rows].map(|len| f32_output(stream, len));
        let (on_device, bytes) =
            (Buffer::from_slice(stream, &labels)?, layer.scratch_bytes(rows, dtype)?);
        assert!(bytes <= self.max_scratch_bytes);
        let mut scratch = Scratch::new(stream, bytes);
        let tensors =
            Forward::new(&inputs[0], &inputs[1], &on_device, &mut loss, scratch.view_mut());
        let tensors = tensors.dx(dx.as_mut()).dweight(dweight.as_mut()).row_losses(&mut row_losses);
        layer.forward(stream, tensors.loss_scale(LOSS_SCALE))?;
        scratch.assert_guards_intact(stream);

        let logits: Vec<_> = x.dot(&weight.t()).iter().map(|&logit| round(dtype, logit)).collect();
        let labels: Vec<_> = labels.into_iter().map(f64::from).collect();
        let [total, losses, d] = self.options().reference(&logits, &labels, LOSS_SCALE);
        assert_close_at(8.0, "row_losses", DType::F32, &row_losses.read(stream), &losses);
        assert_close_at(8.0, "loss", DType::F32, &loss.read(stream), &total);
        let d = Array2::from_shape_vec([rows, classes + self.padding], d).unwrap();
        let weight = weight.slice(s![..classes, ..]);

        // Each term of a sum has `d`'s rounding, and then the sum has its own.
        let rounding = match dtype {
            DType::Bf16 => 2_f64.powi(-8),
            DType::F16 => 2_f64.powi(-11),
            _ => 0.0,
        };
        let compare = |name, found: Option<Guarded>, a: Array2<f64>, b: Array2<f64>| {
            let Some(found) = found else { return };
            let (exact, sizes) = (a.dot(&b), a.abs().dot(&b.abs()));
            for (i, ((found, exact), size)) in
                found.read(stream).iter().zip(&exact).zip(&sizes).enumerate()
            {
                let allowed = rounding * (size + exact.abs()) + 4e-6 * (size + 1.0);
                assert!((found - exact).abs() <= allowed, "{name}[{i}] is {found}, not {exact}");
            }
        };
        compare("dx", dx, d.slice(s![.., ..classes]).to_owned(), weight.to_owned());
        compare("dweight", dweight, d.t().to_owned(), x);
        Ok(())
    }
}

/// The smaller limits make several chunks, and with the wider weights several bands too.
#[test]
fn the_loss_and_gradients_match_the_reference() {
    let sizes = (select(&[0, 1, 19, 90]), select(&[1, 13, 32, 40]), select(&[1, 7, 64, 131]));
    let limit = select(&[1 << 30, 22_000, 26_000]);
    let cases = (sizes, select(&[0, 5]), limit, placements::<4>(), any::<[bool; 3]>());
    for_all(30, cases, |((rows, width, classes), padding, limit, at, [a, b, c]), values| {
        let case = Case::new([rows, width, classes], at[0].dtype, limit);
        Case { padding, at, has_options: a, wanted: [b, c || !b], ..case }.check(values)
    });
}

#[test]
fn every_home_of_the_running_sums_on_every_kernel() -> Outcome {
    let values = &mut Values::new(0);
    for dtype in [DType::Bf16, DType::F16, DType::F32] {
        // Three chunks and more: with half the sums in `dweight`, and with all in the scratch.
        for (width, x_offset) in [(32, 0), (32, 1), (24, 0)] {
            let mut case = Case::new([100, width, 80], dtype, 16_000);
            case.at[0].offset = x_offset;
            case.check(values)?;
        }
    }
    // Several bands, of which the last is partly padding, and then Hopper's widest tile.
    Case { padding: 13, ..Case::new([50, 32, 291], DType::Bf16, 20_000) }.check(values)?;
    Case::new([700, 256, 16], DType::F16, 87_000).check(values)
}

#[test]
fn a_loss_alone_needs_no_gradient() -> Outcome {
    Case { wanted: [false; 2], ..Case::new([70, 16, 131], DType::Bf16, 16_000) }
        .check(&mut Values::new(0))
}

/// With a zero weight, `d` is ±½ for two classes. The first row adds 256 to each element of `dweight`
/// and each other row adds 1/64, which a sum that was rounded to `bf16` after each chunk would lose.
#[test]
fn the_weight_gradient_is_rounded_once() -> Outcome {
    const ROWS: usize = 513;
    let stream = &stream();
    let loss = CrossEntropy::new(2).row_stride(16).reduction(Reduction::Sum);
    for width in [32, 8] {
        let layer = LinearCrossEntropy::new(width, loss).max_scratch_bytes(15_000);
        let x = [vec![512.0; width], vec![1.0 / 32.0; (ROWS - 1) * width]].concat();
        let [x, weight] =
            [x, vec![0.0; 16 * width]].map(|of| Guarded::new(stream, DType::Bf16, &of));
        let (labels, mut loss) = (Buffer::from_slice(stream, &[1; ROWS])?, f32_output(stream, 1));
        let mut dweight = Guarded::output(stream, DType::Bf16, 16 * width);
        let mut scratch = Scratch::new(stream, layer.scratch_bytes(ROWS, DType::Bf16)?);
        let tensors = Forward::new(&x, &weight, &labels, &mut loss, scratch.view_mut());
        layer.forward(stream, tensors.dweight(&mut dweight))?;
        let expected = [vec![264.0; width], vec![-264.0; width], vec![0.0; 14 * width]];
        assert_eq!(dweight.read(stream), expected.concat());
    }
    Ok(())
}

/// The loss, `dx` and `dweight` of three rows of width 2 in `f32`, with 4 classes.
fn small(
    stream: &Stream,
    x: &[f64],
    weight: &[f64],
    labels: [i32; 3],
) -> fusedstep::Result<[Guarded; 3]> {
    let layer = Case { has_options: true, ..Case::new([3, 2, 4], DType::F32, 1 << 30) }.layer();
    let ([x, weight], labels) =
        ([x, weight].map(|of| Guarded::f32(stream, of)), Buffer::from_slice(stream, &labels)?);
    let [mut loss, mut dx, mut dweight] = [1, 6, 8].map(|len| f32_output(stream, len));
    let mut scratch = Scratch::new(stream, layer.scratch_bytes(3, DType::F32)?);
    let tensors = Forward::new(&x, &weight, &labels, &mut loss, scratch.view_mut());
    layer.forward(stream, tensors.dx(&mut dx).dweight(&mut dweight))?;
    let dloss = Guarded::f32(stream, &[-75.0]);
    layer.backward(stream, Backward::new(dloss.view()).dx(&mut dx).dweight(&mut dweight))?;
    stream.synchronize()?;
    Ok([loss, dx, dweight])
}

#[test]
fn the_gradients_match_finite_differences_after_a_late_incoming_gradient() -> Outcome {
    let (stream, mut values, labels) = (&stream(), Values::new(0), [2, IGNORED, 0]);
    let (x, weight) = (values.signed(6), values.signed(8));
    let [_, dx, dweight] = small(stream, &x, &weight, labels)?.map(|output| output.read(stream));
    let loss = |x: &[f64], weight: &[f64]| Ok(small(stream, x, weight, labels)?[0].read(stream));
    assert_is_gradient("dx", &dx, (&x, &[-75.0]), |x| loss(x, &weight))?;
    assert_is_gradient("dweight", &dweight, (&weight, &[-75.0]), |weight| loss(&x, weight))
}

#[test]
fn a_label_out_of_range_gives_nan() -> Outcome {
    let stream = &stream();
    let [loss, dx, dweight] =
        small(stream, &[0.5; 6], &[0.25; 8], [0, 4, 1])?.map(|of| of.read(stream));
    assert!([&loss[..], &dx[2..4], &dweight].concat().iter().all(|value| value.is_nan()));
    assert!(dx[0].is_finite() && dx[5].is_finite());
    Ok(())
}

#[test]
fn the_backward_pass_scales_every_type_at_any_alignment() {
    let cases = (0..3000_usize, placements::<2>(), select(&[1.0, 0.0, 0.25, -3.0]));
    for_all(12, cases, |(rows, at, factor), values| {
        let (stream, layer) = (&stream(), LinearCrossEntropy::new(3, CrossEntropy::new(5)));
        let mut grads = [(0, 3 * rows), (1, 15)].map(|(i, len)| values.tensor(stream, at[i], len));
        let before = read_all(stream, &grads);
        let [dx, dweight] = &mut grads;
        layer.backward(stream, Backward::new(factor).dx(dx).dweight(dweight))?;
        for (found, before) in read_all(stream, &grads).iter().zip(before) {
            let expected: Vec<_> = before.iter().map(|x| round(at[0].dtype, x * factor)).collect();
            assert_same_bits("a gradient", found, &expected);
        }
        Ok(())
    });
}

#[test]
fn the_scratch_never_falls_with_the_rows_nor_passes_a_gibibyte() -> Outcome {
    for (width, classes) in [(576, 49_152), (2048, 128_256), (8192, 262_144), (3, 5)] {
        let layer = LinearCrossEntropy::new(width, CrossEntropy::new(classes));
        for dtype in [DType::Bf16, DType::F32] {
            let sizes = (0..=26).map(|power| layer.scratch_bytes(1 << power, dtype));
            let sizes = sizes.collect::<fusedstep::Result<Vec<_>>>()?;
            assert!(sizes.is_sorted() && sizes[0] < 80 << 20 && sizes[26] == 1 << 30, "{sizes:?}");
        }
    }
    Ok(())
}

#[test]
fn bad_calls_are_refused_before_anything_is_written() -> Outcome {
    let (stream, layer) = (&stream(), LinearCrossEntropy::new(2, CrossEntropy::new(2)));
    let [four, six] = [4, 6].map(|len| Guarded::f32(stream, &vec![1.0; len]));
    let [half, double] = [DType::F16, DType::F64].map(|t| Guarded::new(stream, t, &[1.0; 4]));
    let [mut loss, mut dx] = [1, 4].map(|len| Guarded::f32(stream, &vec![7.0; len]));
    let (labels, enough) =
        (Buffer::from_slice(stream, &[0, 1])?, layer.scratch_bytes(2, DType::F32)?);
    let mut forward = |layer: LinearCrossEntropy, x, weight, bytes| {
        let mut scratch = Scratch::new(stream, bytes);
        layer.forward(
            stream,
            Forward::new(x, weight, &labels, &mut loss, scratch.view_mut()).dx(&mut dx),
        )
    };
    assert_refused!(forward(layer, &double, &double, enough), WrongType, "`x` is f64");
    assert_refused!(forward(layer, &four, &half, enough), WrongType, "`weight` is f16");
    assert_refused!(forward(layer, &six, &four, enough), LengthMismatch, "`x` has 6");
    assert_refused!(forward(layer, &four, &six, enough), LengthMismatch, "`weight` has 6");
    assert_refused!(forward(layer, &four, &four, enough - 1), LengthMismatch, "`scratch`");
    let tight = layer.max_scratch_bytes(100);
    assert_refused!(forward(tight, &four, &four, enough), ScratchTooSmall, "100", "at least");
    let smoothed = LinearCrossEntropy::new(2, CrossEntropy::new(2).label_smoothing(2.0));
    assert_refused!(forward(smoothed, &four, &four, enough), InvalidSetting, "label_smoothing");
    assert_refused!(
        layer.backward(stream, Backward::new(f64::NAN).dx(&mut dx)),
        InvalidSetting,
        "dloss"
    );
    let tensors = Backward::new(2.0).dx(&mut dx).dweight(&mut loss);
    assert_refused!(layer.backward(stream, tensors), LengthMismatch, "`dweight` has 1");
    assert_eq!((loss.read(stream), dx.read(stream)), (vec![7.0], vec![7.0; 4]));
    Ok(())
}

#[test]
fn a_graph_replays_several_chunks() -> Outcome {
    let (stream, mut values) = (private_stream(), Values::new(0));
    let layer = Case::new([100, 32, 70], DType::Bf16, 16_000).layer();
    let [x, weight] = [100, 70].map(|rows| values.tensor(&stream, DType::Bf16, rows * 32));
    let (labels, dloss) = (Buffer::from_slice(&stream, &[3; 100])?, Guarded::f32(&stream, &[0.3]));
    let mut scratch = Scratch::new(&stream, layer.scratch_bytes(100, DType::Bf16)?);
    let [dx, dweight] = [100, 70].map(|rows| Guarded::output(&stream, DType::Bf16, rows * 32));
    assert_replays(&stream, [f32_output(&stream, 1), dx, dweight], |stream, [loss, dx, dweight]| {
        let tensors = Forward::new(&x, &weight, &labels, loss, scratch.view_mut());
        layer.forward(stream, tensors.dx(&mut *dx).dweight(&mut *dweight))?;
        layer.backward(stream, Backward::new(dloss.view()).dx(dx).dweight(dweight))
    })
}

mod huge {
    use super::*;

    /// More than 2³¹ logits, all 0, so that `d` is `1/classes`, less 1 at the label. Only the first and
    /// the last row of `x` are not 0, in their last column, and they are in different chunks.
    #[test]
    fn the_first_and_last_chunks_meet_in_the_weight_gradient() -> Outcome {
        let (turn, width) = (Turn::take(), 32);
        let (classes, limit) =
            if cfg!(feature = "cuda") { (1 << 16, 1 << 30) } else { (128, 20_000) };
        let (stream, rows) = (&turn.stream, HUGE_LEN.div_ceil(classes));
        let loss = CrossEntropy::new(classes).reduction(Reduction::Sum);
        let layer = LinearCrossEntropy::new(width, loss).max_scratch_bytes(limit);
        let mut x = ending_with::<bf16>(stream, rows * width, &[2.0]);
        x.view_mut().slice(width - 1..width)?.copy_from(stream, &[bf16::ONE])?;
        let [weight, mut dweight] =
            [(); 2].map(|()| ending_with::<bf16>(stream, classes * width, &[]));
        let (labels, mut loss) =
            (Buffer::from_slice(stream, &vec![0; rows])?, f32_output(stream, 1));
        let mut scratch = Buffer::zeroed(stream, layer.scratch_bytes(rows, DType::Bf16)?)?;
        let tensors = Forward::new(&x, &weight, &labels, &mut loss, &mut scratch);
        layer.forward(stream, tensors.dweight(&mut dweight))?;
        let total = rows as f64 * (classes as f64).ln();
        assert_close("loss", DType::F32, &loss.read(stream), &[total]);
        assert_ends_with(stream, dweight.view(), &[0.0, 3.0 / classes as f64]);
        Ok(())
    }

    /// Many tiles in each direction and several jobs for each block, with a vocabulary that is odd.
    #[cfg(feature = "cuda")]
    #[test]
    fn a_gpu_full_of_tiles() -> Outcome {
        let _turn = Turn::take();
        Case::new([1100, 576, 9001], DType::Bf16, 20 << 20).check(&mut Values::new(0))?;
        Case::new([700, 1024, 4496], DType::F16, 8 << 20).check(&mut Values::new(1))
    }
}
