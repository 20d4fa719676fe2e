//! Layer norm and RMS norm.

use fusedstep::layers::{Normalization, NormalizationBackward, NormalizationForward};
use fusedstep::{Buffer, DType, Stream, bf16};
use proptest::prelude::*;
use proptest::sample::select;

use super::checks::*;
use crate::huge::Turn;
use crate::support::*;

#[derive(Clone, Copy, Debug)]
struct Options {
    centred: bool,
    width: usize,
    epsilon: f64,
    offset: f64,
}

impl Options {
    fn new(centred: bool, width: usize) -> Self {
        Self { centred, width, epsilon: 1e-5, offset: 0.0 }
    }

    fn layer(self) -> Normalization {
        let new = if self.centred { Normalization::layer_norm } else { Normalization::rms_norm };
        new(self.width).epsilon(self.epsilon).weight_offset(self.offset)
    }

    /// `y`, `dx`, `dw` and `db` in `f64`, and the largest `ρ`.
    fn reference(self, x: &[f64], gain: &[f64], bias: &[f64], dy: &[f64]) -> ([Vec<f64>; 4], f64) {
        let width = self.width;
        let mean = |term: &dyn Fn(usize) -> f64| (0..width).map(term).sum::<f64>() / width as f64;
        let centre = |term: &dyn Fn(usize) -> f64| if self.centred { mean(term) } else { 0.0 };
        let [mut y, mut dx, mut dw, mut db] = [0, 0, width, width].map(|len| vec![0.0; len]);
        let mut largest_rstd = 0.0_f64;
        for (x, dy) in x.chunks(width).zip(dy.chunks(width)) {
            let mu = centre(&|j| x[j]);
            let rstd = (mean(&|j| (x[j] - mu).powi(2)) + self.epsilon).sqrt().recip();
            let (normalized, q) = (|j: usize| (x[j] - mu) * rstd, |j: usize| dy[j] * gain[j]);
            let (mean_q, projection) = (centre(&q), mean(&|j| q(j) * normalized(j)));
            for j in 0..width {
                y.push(normalized(j) * gain[j] + bias[j]);
                dx.push(rstd * (q(j) - mean_q - normalized(j) * projection));
                dw[j] += dy[j] * normalized(j);
                db[j] += dy[j];
            }
            largest_rstd = largest_rstd.max(rstd);
        }
        ([y, dx, dw, db], largest_rstd)
    }

    /// `y`, `dx`, `dw` and `db` from both passes, with every tensor placed `at`.
    fn run(
        self,
        at: impl Into<Placement>,
        inputs: [&[f64]; 4],
    ) -> fusedstep::Result<[Vec<f64>; 4]> {
        let (stream, at, layer) = (stream(), at.into(), self.layer());
        let [x, weight, bias, dy] = inputs.map(|values| Guarded::among_nans(&stream, at, values));
        let mut outputs =
            [x.len(), x.len(), self.width, self.width].map(|len| Guarded::output(&stream, at, len));
        both_passes(&stream, layer, [&x, &weight, &bias, &dy], &mut outputs)?;
        Ok(outputs.map(|output| output.read(&stream)))
    }
}

fn both_passes(
    stream: &Stream,
    layer: Normalization,
    [x, weight, bias, dy]: [&Guarded; 4],
    [y, dx, dw, db]: &mut [Guarded; 4],
) -> Outcome {
    let rows = x.len() / weight.len();
    let mut statistics = f32_output(stream, layer.statistics_len(rows));
    let mut scratch = Scratch::new(stream, layer.scratch_bytes(rows)?);
    let tensors = NormalizationForward::new(x, y).weight(weight).bias(bias);
    layer.forward(stream, tensors.statistics(&mut statistics))?;
    let tensors = NormalizationBackward::new(x, &statistics, dy).weight(weight).dx(dx);
    layer.backward(stream, tensors.dweight(dw).dbias(db).scratch(scratch.view_mut()))
}

/// Widths on both sides of a pack, of each size of team, and of each kernel's longest single round.
fn shapes() -> impl Strategy<Value = (usize, usize)> {
    let near = |edges: Vec<usize>| {
        (select(edges), select(vec![0, 7, 8, 8, 8, 9, 16])).prop_map(|(edge, step)| edge + step - 8)
    };
    prop_oneof![
        2 => (prop_oneof![0..4_usize, 60..70_usize], 1..20_usize),
        3 => (1..20_usize, near(vec![64, 80, 128, 160, 320, 576, 640, 1024, 1280])),
        1 => (1..4_usize, near(vec![4096, 8192, 10_240, 20_480])),
    ]
}

#[test]
fn both_passes_match_the_reference() {
    let cases = (shapes(), placements::<7>(), any::<[bool; 9]>());
    for_all(80, cases, |((rows, width), at, choices), values| {
        let [centred, has_weight, has_bias, gemma, wide, adds, wants_dx, wants_dw, wants_db] =
            choices;
        let wanted = [wants_dx, wants_dw && has_weight, wants_db];
        let offset = if gemma && has_weight { 1.0 } else { 0.0 };
        let (stream, options) = (stream(), Options { offset, ..Options::new(centred, width) });
        let (layer, dtype, len) = (options.layer(), at[0].dtype, rows * width);
        let of_weights = Placement { dtype: if wide { DType::F32 } else { dtype }, ..at[1] };
        let mut input = |present: bool, at, len| {
            present.then(|| Guarded::among_nans(&stream, at, &values.signed(len)))
        };
        let [x, dy] = [0, 2].map(|role| input(true, at[role], len).unwrap());
        let [residual, dsum] = [3, 4].map(|role| input(adds, at[role], len));
        let [weight, bias] = [has_weight, has_bias].map(|has| input(has, of_weights, width));
        let [mut y, mut sum] = [5, 6].map(|role| Guarded::output(&stream, at[role], len));
        let mut statistics = f32_output(&stream, layer.statistics_len(rows));

        let mut tensors = NormalizationForward::new(&x, &mut y).statistics(&mut statistics);
        if let Some(residual) = &residual {
            tensors = tensors.residual(residual, &mut sum);
        }
        layer.forward(&stream, tensors.weight(weight.as_ref()).bias(bias.as_ref()))?;
        let normalized = if adds { &sum } else { &x };
        let places = [(at[5], len), (of_weights, width), (of_weights, width)];
        let mut grads = [0, 1, 2]
            .map(|i| wanted[i].then(|| Guarded::output(&stream, places[i].0, places[i].1)));
        let [dx, dw, db] = grads.each_mut().map(Option::as_mut);
        let mut scratch = Scratch::new(&stream, layer.scratch_bytes(rows)?);
        let tensors =
            NormalizationBackward::new(normalized, &statistics, &dy).weight(weight.as_ref());
        let tensors = tensors.dsum(dsum.as_ref()).dx(dx).dweight(dw).dbias(db);
        layer.backward(&stream, tensors.scratch(scratch.view_mut()))?;
        scratch.assert_guards_intact(&stream);

        let read = |tensor: &Option<Guarded>, absent, len| {
            tensor.as_ref().map_or(vec![absent; len], |tensor| tensor.read(&stream))
        };
        let plus =
            |a: Vec<f64>, b: Vec<f64>| a.iter().zip(b).map(|(a, b)| a + b).collect::<Vec<_>>();
        let exact_sum = plus(x.read(&stream), read(&residual, 0.0, len));
        assert_close("the sum", dtype, &normalized.read(&stream), &exact_sum);
        let gain = plus(read(&weight, 1.0, width), vec![offset; width]);
        let ([exact_y, dx, dw, db], rstd) = options.reference(
            &normalized.read(&stream),
            &gain,
            &read(&bias, 0.0, width),
            &dy.read(&stream),
        );
        // The saved mean is rounded to `f32`, and `ρ` magnifies that: once in `x̂`, and again in `dx`.
        let size = rstd.max(1.0);
        assert_close_at(size, "y", dtype, &y.read(&stream), &exact_y);
        let summed = size * (rows as f64).sqrt();
        let exact = [
            ("dx", size * size, plus(dx, read(&dsum, 0.0, len))),
            ("dw", summed, dw),
            ("db", summed, db),
        ];
        for (found, (name, size, exact)) in grads.iter().zip(exact) {
            let check = |found: &&Guarded| {
                assert_close_at(size, name, found.dtype(), &found.read(&stream), &exact)
            };
            found.as_ref().inspect(check);
        }
        Ok(())
    });
}

#[test]
fn a_worked_example_comes_out() -> Outcome {
    let inputs: [&[f64]; 4] =
        [&[1.0, 2.0, 3.0, 6.0], &[1.0, 0.5, 2.0, 1.0], &[0.0; 4], &[1.0, -1.0, 2.0, 0.5]];
    let layer_norm = [
        [-1.069_043, -0.267_261, 0.0, 1.603_565],
        [-0.133_630, -0.935_413, 1.469_935, -0.400_891],
        [-1.069_043, 0.534_522, 0.0, 0.801_783],
    ];
    let rms_norm = [
        [0.282_843, 0.282_843, 1.697_056, 1.697_056],
        [0.197_990, -0.311_127, 0.876_812, -0.367_695],
        [0.282_843, -0.565_685, 1.697_056, 0.848_528],
    ];
    for (centred, exact) in [(true, layer_norm), (false, rms_norm)] {
        let found = Options::new(centred, 4).run(DType::F32, inputs)?;
        assert_close("y, dx and dw", DType::F32, &found[..3].concat(), exact.as_flattened());
    }
    Ok(())
}

#[test]
fn the_gradients_match_finite_differences() -> Outcome {
    let mut values = Values::new(0);
    let [x, weight, bias, dy] = [10, 5, 5, 10].map(|len| values.signed(len));
    for centred in [true, false] {
        let options = Options { offset: 1.0, ..Options::new(centred, 5) };
        let [_, grads @ ..] = options.run(DType::F32, [&x, &weight, &bias, &dy])?;
        for (role, name) in ["dx", "dw", "db"].into_iter().enumerate() {
            let inputs = [&x[..], &weight, &bias, &dy];
            assert_is_gradient(name, &grads[role], (inputs[role], &dy), |moved| {
                let inputs = std::array::from_fn(|i| if i == role { moved } else { inputs[i] });
                options.run(DType::F32, inputs).map(|[y, ..]| y)
            })?;
        }
    }
    Ok(())
}

#[test]
fn a_large_mean_or_an_outlier_does_not_cancel_the_variance() -> Outcome {
    for (width, first) in [(7, 1000.0), (1024, 1000.0), (40_000, 1000.0), (40_000, -1e6)] {
        let mut x = Values::new(0).within(999.99..1000.01, width);
        x[0] = first;
        let x: Vec<_> = x.into_iter().map(|x| f64::from(x as f32)).collect();
        let (ones, options) =
            (vec![1.0; width], Options { epsilon: 0.0, ..Options::new(true, width) });
        let [y, ..] = options.run(DType::F32, [&x, &ones, &vec![0.0; width], &ones])?;
        let mean = y.iter().sum::<f64>() / width as f64;
        let variance = y.iter().map(|y| (y - mean).powi(2)).sum::<f64>() / width as f64;
        // Half a unit in the last place of 1,000 is about 0.5% of these rows' deviation.
        assert!(mean.abs() < 0.01 && (variance - 1.0).abs() < 1e-4, "{width}: {mean}, {variance}");
    }
    Ok(())
}

#[test]
fn a_constant_row_gives_the_bias_and_a_bad_row_spoils_only_itself() -> Outcome {
    for width in [1, 3, 576] {
        let (ones, bias) = (vec![1.0; width], vec![0.25; width]);
        let x = [0.0, 0.1, 3e30, f64::INFINITY, f64::NAN, 0.0].map(|x| vec![x; width]).concat();
        let [y, ..] =
            Options::new(true, width).run(DType::F32, [&x, &ones, &bias, &ones.repeat(6)])?;
        let rows: Vec<_> = y.chunks(width).collect();
        assert_eq!([rows[0], rows[1], rows[5]], [&bias; 3], "at a width of {width}");
        assert!(rows[3..5].concat().iter().all(|y| y.is_nan()));
        // Squares that overflow must not pass for a row of zeros.
        let [y, ..] =
            Options::new(false, width).run(DType::F32, [&x, &ones, &bias, &ones.repeat(6)])?;
        assert!(y[2 * width..5 * width].iter().all(|y| y.is_nan()) && y[5 * width..] == bias);
    }
    Ok(())
}

#[test]
fn a_weight_too_small_to_add_to_one_in_bf16_still_counts() -> Outcome {
    let options = Options { offset: 1.0, epsilon: 0.0, ..Options::new(false, 2) };
    let tiny = 2_f64.powi(-10);
    let [y, ..] = options.run(DType::Bf16, [&[1.0; 2], &[tiny; 2], &[-1.0; 2], &[1.0; 2]])?;
    assert_eq!(y, [tiny; 2]);
    Ok(())
}

#[test]
fn the_bits_do_not_depend_on_the_address() -> Outcome {
    // More rows than the emulator has blocks for, so that a block takes several.
    for (centred, rows, width) in [(true, 60, 2056), (false, 3, 8200)] {
        let mut values = Values::new(0);
        let inputs = [rows * width, width, width, rows * width].map(|len| values.signed(len));
        let run = |offset| {
            let at = Placement { dtype: DType::Bf16, offset };
            Options::new(centred, width).run(at, inputs.each_ref().map(Vec::as_slice))
        };
        assert_same_bits("y, dx, dw and db", &run(3)?.concat(), &run(0)?.concat());
    }
    Ok(())
}

#[test]
fn many_rows_add_up_in_the_weights_gradient() -> Outcome {
    // Enough for each block of an H100 to take several rows too.
    let (rows, width) = if cfg!(feature = "cuda") { (5000, 1032) } else { (200, 1032) };
    let mut values = Values::new(0);
    let rounded =
        |values: Vec<f64>| values.into_iter().map(|x| f64::from(x as f32)).collect::<Vec<_>>();
    let [x, w, b, dy] =
        [rows * width, width, width, rows * width].map(|len| rounded(values.signed(len)));
    let options = Options::new(true, width);
    let (found, (exact, _)) =
        (options.run(DType::F32, [&x, &w, &b, &dy])?, options.reference(&x, &w, &b, &dy));
    assert_close("dx", DType::F32, &found[1], &exact[1]);
    let size = (rows as f64).sqrt();
    assert_close_at(size, "dw and db", DType::F32, &found[2..].concat(), &exact[2..].concat());
    Ok(())
}

#[test]
fn both_passes_replay_from_a_graph() -> Outcome {
    let (stream, mut values, layer) =
        (private_stream(), Values::new(0), Normalization::layer_norm(24));
    let [x, dy] = [(); 2].map(|()| values.tensor(&stream, DType::F16, 5 * 24));
    let weight = values.tensor(&stream, DType::F32, 24);
    let mut scratch = Scratch::new(&stream, layer.scratch_bytes(5)?);
    let outputs = [(DType::F16, 120), (DType::F32, 10), (DType::F16, 120), (DType::F32, 24)];
    let outputs = outputs.map(|(dtype, len)| Guarded::output(&stream, dtype, len));
    assert_replays(&stream, outputs, |stream, [y, statistics, dx, dw]| {
        let tensors = NormalizationForward::new(&x, y).weight(&weight);
        layer.forward(stream, tensors.statistics(&mut *statistics))?;
        let tensors = NormalizationBackward::new(&x, &*statistics, &dy).weight(&weight);
        layer.backward(stream, tensors.dx(dx).dweight(dw).scratch(scratch.view_mut()))
    })
}

#[test]
fn bad_arguments_are_refused_before_anything_is_written() {
    let (stream, layer) = (stream(), Normalization::layer_norm(3));
    let tensor = |dtype, len| Guarded::new(&stream, dtype, &vec![1.0; len]);
    let (x, mut y, mut dw) = (tensor(DType::F16, 6), tensor(DType::F16, 6), tensor(DType::F32, 3));
    let mut forward = |layer: Normalization, x: &Guarded, weight: Option<&Guarded>| {
        layer.forward(&stream, NormalizationForward::new(x, &mut y).weight(weight))
    };
    assert_refused!(forward(Normalization::rms_norm(0), &x, None), InvalidSetting, "`width`");
    assert_refused!(forward(Normalization::rms_norm(4), &x, None), NotWholeRows, "`x`");
    for epsilon in [-1.0, f64::NAN, 1e-60] {
        assert_refused!(forward(layer.epsilon(epsilon), &x, None), InvalidSetting, "`epsilon`");
    }
    assert_refused!(forward(layer.weight_offset(1.0), &x, None), MissingTensor, "`weight`");
    assert_refused!(forward(layer, &tensor(DType::F64, 6), None), WrongType, "`x`");
    assert_refused!(forward(layer, &tensor(DType::F16, 9), None), LengthMismatch, "`y`");
    assert_refused!(forward(layer, &x, Some(&tensor(DType::Bf16, 3))), WrongType, "`weight`");
    assert_refused!(forward(layer, &x, Some(&tensor(DType::F32, 4))), LengthMismatch, "`weight`");

    let (saved, short) = (tensor(DType::F32, 4), tensor(DType::F32, 2));
    let result = layer.backward(&stream, NormalizationBackward::new(&x, &short, &x).dx(&mut y));
    assert_refused!(result, LengthMismatch, "`statistics`");
    let tensors = NormalizationBackward::new(&x, &saved, &x).dx(&mut y).dweight(&mut dw);
    assert_refused!(layer.backward(&stream, tensors), MissingTensor, "`weight`");
    let tensors = NormalizationBackward::new(&x, &saved, &x).dx(&mut y).dbias(&mut dw);
    assert_refused!(layer.backward(&stream, tensors), MissingTensor, "`scratch`");
    let mut scratch = Scratch::new(&stream, layer.scratch_bytes(2).unwrap() - 1);
    let tensors = NormalizationBackward::new(&x, &saved, &x).dx(&mut y).dbias(&mut dw);
    assert_refused!(
        layer.backward(&stream, tensors.scratch(scratch.view_mut())),
        LengthMismatch,
        "`scratch`"
    );
    assert_eq!([y.read(&stream), dw.read(&stream)].concat(), [1.0; 9]);
}

mod huge {
    use super::*;

    #[test]
    fn the_last_row_is_reached() -> Outcome {
        let (turn, width) = (Turn::take(), 1024);
        let (stream, options) = (&turn.stream, Options::new(true, width));
        let (layer, rows) = (options.layer(), HUGE_LEN / width);
        let last: Vec<_> = (0..width).map(|j| (j % 5) as f64 - 1.0).collect();
        let (x, mut out) = (
            ending_with::<bf16>(stream, HUGE_LEN, &last),
            ending_with::<bf16>(stream, HUGE_LEN, &[]),
        );
        let mut statistics = Buffer::zeroed(stream, layer.statistics_len(rows))?;
        let ones = Guarded::new(stream, DType::F32, &vec![1.0; width]);
        let mut dw = f32_output(stream, width);
        let mut scratch = Scratch::new(stream, layer.scratch_bytes(rows)?);
        let ([y, dx, exact_dw, _], _) =
            options.reference(&last, &vec![1.0; width], &vec![0.0; width], &last);

        layer
            .forward(stream, NormalizationForward::new(&x, &mut out).statistics(&mut statistics))?;
        assert_ends_with(stream, out.view(), &y);
        let tensors = NormalizationBackward::new(&x, &statistics, &x).weight(&ones).dx(&mut out);
        layer.backward(stream, tensors.dweight(&mut dw).scratch(scratch.view_mut()))?;
        assert_ends_with(stream, out.view(), &dx);
        assert_close("dw", DType::F32, &dw.read(stream), &exact_dw);
        Ok(())
    }
}
