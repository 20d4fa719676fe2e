//! The linear layer.

use fusedstep::layers::{Dense, DenseBackward, DenseForward};
use fusedstep::{DType, bf16};
use ndarray::{Array2, ArrayView2, Axis};
use proptest::prelude::*;
use proptest::sample::select;

use super::checks::*;
use crate::huge::Turn;
use crate::support::*;

/// Multiples of ½ up to 1, whose sums are exact in `f32` in any order. A result then has one right
/// value, which is that sum rounded once.
fn halves(values: &mut Values, shape: [usize; 2]) -> Array2<f64> {
    Array2::from_shape_simple_fn(shape, || values.index(5) as f64 / 2.0 - 1.0)
}

/// `wanted` is the bias, `dx`, `dweight`, `dbias`, and the two tensors that are added.
fn check(
    [rows, inputs, outputs]: [usize; 3],
    at: [Placement; 8],
    wanted: [bool; 5],
    values: &mut Values,
) -> Outcome {
    let (stream, layer) = (&stream(), Dense::new(inputs, outputs));
    let [x, weight, bias, dy] = [[rows, inputs], [outputs, inputs], [1, outputs], [rows, outputs]]
        .map(|shape| halves(values, shape));
    // A large bias makes the rounding before the residual show.
    let bias = if wanted[4] { bias * 256.0 } else { bias };
    let added = [[rows, outputs], [rows, inputs]].map(|shape| halves(values, shape));
    let upload = |role: usize, matrix: &Array2<f64>| {
        Guarded::among_nans(stream, at[role], matrix.as_slice().unwrap())
    };
    let on_device = [upload(0, &x), upload(1, &weight), upload(2, &bias), upload(3, &dy)];
    let [residual, other_dx] = [0, 1].map(|i| wanted[4].then(|| upload(6 + i, &added[i])));
    let mut y = Guarded::output(stream, at[4], dy.len());
    let [mut dx, mut dweight, mut dbias] = [(1, x.len()), (2, weight.len()), (3, outputs)]
        .map(|(i, len)| wanted[i].then(|| Guarded::output(stream, at[4 + i], len)));
    let mut scratch = Scratch::new(stream, layer.scratch_bytes(rows)?);

    let tensors = DenseForward::new(&on_device[0], &on_device[1], &mut y, scratch.view_mut());
    let tensors = tensors.residual(residual.as_ref());
    layer.forward(stream, tensors.bias(wanted[0].then_some(&on_device[2])))?;
    let tensors =
        DenseBackward::new(&on_device[0], &on_device[1], &on_device[3], scratch.view_mut())
            .other_dx(other_dx.as_ref());
    layer.backward(
        stream,
        tensors.dx(dx.as_mut()).dweight(dweight.as_mut()).dbias(dbias.as_mut()),
    )?;

    let rounded = |&sum: &f64| fusedstep_tests::round(at[0].dtype, sum);
    let plus = |sums: Array2<f64>, i: usize| sums.map(rounded) + &added[i] * f64::from(wanted[4]);
    let compare = |name, found: Option<Guarded>, exact: ArrayView2<'_, f64>| {
        let expected: Vec<_> = exact.iter().map(rounded).collect();
        found.inspect(|found| assert!(found.read(stream) == expected, "`{name}` is wrong"));
    };
    compare("y", Some(y), plus(x.dot(&weight.t()) + bias * f64::from(wanted[0]), 0).view());
    compare("dx", dx, plus(dy.dot(&weight), 1).view());
    compare("dweight", dweight, dy.t().dot(&x).view());
    compare("dbias", dbias, dy.sum_axis(Axis(0)).insert_axis(Axis(0)).view());
    scratch.assert_guards_intact(stream);
    Ok(())
}

#[test]
fn both_passes_match_the_reference() {
    let width = || select(&[1, 3, 4, 5, 8, 24, 63, 64, 72, 129, 136]);
    let rows = select(&[0, 1, 17, 64, 65, 130]);
    let cases = ((rows, width(), width()), placements::<8>(), any::<[bool; 5]>());
    for_all(30, cases, |((rows, inputs, outputs), at, wanted), values| {
        check([rows, inputs, outputs], at, wanted, values)
    });
}

#[test]
fn each_long_extent_is_split() -> Outcome {
    let values = &mut Values::new(0);
    for dtype in [DType::Bf16, DType::F32] {
        for extents in [[2100, 8, 16], [5, 2104, 8], [5, 8, 2104]] {
            check(extents, [dtype.into(); 8], [true, true, true, true, false], values)?;
        }
        check([2100, 72, 16], [dtype.into(); 8], [false, false, false, true, false], values)?;
    }
    Ok(())
}

/// On the emulator's four multiprocessors these sizes take the tile that is 192 wide. Its last
/// columns go out by TMA if `y` is aligned, and a vector at a time if not.
#[test]
fn a_width_of_192_is_one_tile() -> Outcome {
    for offset in [0, 1] {
        let at =
            [0, 0, 0, 0, offset, 0, 0, 0].map(|offset| Placement { dtype: DType::F16, offset });
        check([250, 8, 384], at, [true, false, false, false, false], &mut Values::new(0))?;
    }
    Ok(())
}

/// Each of Hopper's two tiles, in each pass, by TMA and a vector at a time.
#[test]
fn residuals_are_added_in_each_tile() -> Outcome {
    for (width, offset) in [(192, 0), (192, 1), (256, 0)] {
        let at = [0, 0, 0, 0, 0, 0, offset, offset]
            .map(|offset| Placement { dtype: DType::Bf16, offset });
        check([70, width, width], at, [true, true, false, false, true], &mut Values::new(0))?;
    }
    Ok(())
}

#[test]
fn the_gradients_match_finite_differences() -> Outcome {
    let (stream, mut values, layer) = (stream(), Values::new(0), Dense::new(3, 2));
    let [x, weight, bias, dy] = [6, 6, 2, 4].map(|len| values.signed(len));
    let tensor = |values: &[f64]| Guarded::f32(&stream, values);
    let scratch = || Scratch::new(&stream, layer.scratch_bytes(2).unwrap());
    let forward = |inputs: [&[f64]; 3]| {
        let ([x, weight, bias], mut y) = (inputs.map(tensor), f32_output(&stream, 4));
        layer.forward(
            &stream,
            DenseForward::new(&x, &weight, &mut y, scratch().view_mut()).bias(&bias),
        )?;
        Ok(y.read(&stream))
    };
    let [mut dx, mut dweight, mut dbias] = [6, 6, 2].map(|len| f32_output(&stream, len));
    let (inputs, mut scratch) = ([&x, &weight, &dy].map(|values| tensor(values)), scratch());
    let tensors = DenseBackward::new(&inputs[0], &inputs[1], &inputs[2], scratch.view_mut());
    layer.backward(&stream, tensors.dx(&mut dx).dweight(&mut dweight).dbias(&mut dbias))?;
    let [dx, dweight, dbias] = [dx, dweight, dbias].map(|grad| grad.read(&stream));
    assert_is_gradient("dx", &dx, (&x, &dy), |x| forward([x, &weight, &bias]))?;
    assert_is_gradient("dweight", &dweight, (&weight, &dy), |weight| forward([&x, weight, &bias]))?;
    assert_is_gradient("dbias", &dbias, (&bias, &dy), |bias| forward([&x, &weight, bias]))
}

#[test]
fn bad_tensors_are_refused_before_anything_is_written() {
    let (stream, layer) = (stream(), Dense::new(2, 2));
    let [four, three] = [4, 3].map(|len| Guarded::f32(&stream, &vec![1.0; len]));
    let [half, double] = [DType::F16, DType::F64].map(|t| Guarded::new(&stream, t, &[1.0; 4]));
    let (mut out, mut scratch) = (Guarded::f32(&stream, &[7.0; 4]), Scratch::new(&stream, 0));
    let mut forward = |layer: Dense, x, weight, bias: Option<&Guarded>| {
        layer
            .forward(&stream, DenseForward::new(x, weight, &mut out, scratch.view_mut()).bias(bias))
    };
    assert_refused!(forward(layer, &double, &double, None), WrongType, "`x` is f64");
    assert_refused!(forward(layer, &four, &half, None), WrongType, "`weight` is f16", "f32");
    assert_refused!(forward(layer, &three, &four, None), NotWholeRows, "`x`", "3");
    assert_refused!(forward(layer, &four, &four, Some(&three)), LengthMismatch, "`bias` has 3");
    assert_refused!(forward(Dense::new(0, 2), &four, &four, None), InvalidSetting, "inputs");
    let tensors = DenseForward::new(&four, &four, &mut out, scratch.view_mut()).residual(&three);
    assert_refused!(layer.forward(&stream, tensors), LengthMismatch, "`residual` has 3");
    assert_refused!(layer.scratch_bytes((1 << 30) + 1), TooLarge, "rows");

    let (long, mut short) = (Guarded::f32(&stream, &[1.0; 2048]), f32_output(&stream, 1));
    let tensors = DenseBackward::new(&long, &four, &long, scratch.view_mut()).dweight(&mut out);
    assert_refused!(layer.backward(&stream, tensors), LengthMismatch, "`scratch` has 0");
    let tensors = DenseBackward::new(&four, &four, &four, scratch.view_mut()).dx(&mut out);
    assert_refused!(
        layer.backward(&stream, tensors.dbias(&mut short)),
        LengthMismatch,
        "`dbias` has 1"
    );
    assert_eq!(out.read(&stream), [7.0; 4]);
}

#[test]
fn a_graph_replays_both_passes() -> Outcome {
    let (stream, mut values, layer) = (private_stream(), Values::new(0), Dense::new(8, 8));
    let [x, weight] = [600 * 8, 64].map(|len| values.tensor(&stream, DType::Bf16, len));
    let mut scratch = Scratch::new(&stream, layer.scratch_bytes(600)?);
    let outputs = [600 * 8, 64].map(|len| Guarded::output(&stream, DType::Bf16, len));
    assert_replays(&stream, outputs, |stream, [y, dweight]| {
        layer.forward(stream, DenseForward::new(&x, &weight, &mut *y, scratch.view_mut()))?;
        layer.backward(
            stream,
            DenseBackward::new(&x, &weight, &*y, scratch.view_mut()).dweight(dweight),
        )
    })
}

mod huge {
    use super::*;

    /// The weight is 2 at its last place, and 0 elsewhere.
    #[test]
    fn the_last_rows_are_reached() -> Outcome {
        let (turn, layer) = (Turn::take(), Dense::new(64, 64));
        let stream = &turn.stream;
        let [x, mut y] = [&[3.0][..], &[]].map(|last| ending_with::<bf16>(stream, HUGE_LEN, last));
        let [weight, mut dweight] =
            [&[2.0][..], &[]].map(|last| ending_with::<bf16>(stream, 64 * 64, last));
        let mut scratch = Scratch::new(stream, layer.scratch_bytes(HUGE_LEN / 64)?);
        layer.forward(stream, DenseForward::new(&x, &weight, &mut y, scratch.view_mut()))?;
        assert_ends_with(stream, y.view(), &[0.0, 6.0]);
        let tensors = DenseBackward::new(&x, &weight, &x, scratch.view_mut());
        layer.backward(stream, tensors.dx(&mut y).dweight(&mut dweight))?;
        assert_ends_with(stream, y.view(), &[0.0, 6.0]);
        assert_ends_with(stream, dweight.view(), &[0.0, 9.0]);
        Ok(())
    }
}
