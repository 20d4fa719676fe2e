//! The gated activation.

use std::f64::consts::{PI, SQRT_2};

use fusedstep::layers::{Gated, GatedBackward, GatedForward};
use fusedstep::{DType, bf16};
use proptest::prelude::*;
use proptest::sample::select;

use super::checks::*;
use crate::huge::Turn;
use crate::support::*;

/// A layer, and its φ and φ′ as textbooks write them.
type Kind = (Gated, fn(f64) -> [f64; 2]);

fn silu(z: f64) -> [f64; 2] {
    let sigmoid = 1.0 / (1.0 + (-z).exp());
    [z * sigmoid, sigmoid * (1.0 + z * (1.0 - sigmoid))]
}

fn gelu(z: f64) -> [f64; 2] {
    let cumulative = libm::erfc(-z / SQRT_2) / 2.0;
    [z * cumulative, cumulative + z * (-z * z / 2.0).exp() / (2.0 * PI).sqrt()]
}

fn gelu_tanh(z: f64) -> [f64; 2] {
    let (k, c) = ((2.0 / PI).sqrt(), 0.044_715);
    let t = (k * (z + c * z.powi(3))).tanh();
    [z * (1.0 + t) / 2.0, (1.0 + t + z * (1.0 - t * t) * k * (1.0 + 3.0 * c * z * z)) / 2.0]
}

fn kinds() -> Vec<Kind> {
    vec![(Gated::silu(), silu), (Gated::gelu(), gelu), (Gated::gelu_tanh(), gelu_tanh)]
}

#[test]
fn both_passes_match_the_reference() {
    let len = prop_oneof![0..10_usize, 1023..1026_usize, 2047..2050_usize, 0..5000_usize];
    let cases = (select(kinds()), len, placements::<6>(), any::<[bool; 2]>());
    for_all(80, cases, |((layer, exact), len, at, wanted), values| {
        let stream = stream();
        let gate = Guarded::new(&stream, at[0], &values.within(-8.0..8.0, len));
        let [up, dy] = [1, 2].map(|role| values.tensor(&stream, at[role], len));
        let mut y = Guarded::output(&stream, at[3], len);
        let [mut dgate, mut dup] =
            [0, 1].map(|i| wanted[i].then(|| Guarded::output(&stream, at[4 + i], len)));
        layer.forward(&stream, GatedForward::new(&gate, &up, &mut y))?;
        let tensors = GatedBackward::new(&gate, &up, &dy).dgate(dgate.as_mut()).dup(dup.as_mut());
        layer.backward(&stream, tensors)?;

        let [gate, up, dy] = [gate, up, dy].map(|input| input.read(&stream));
        let check = |name, output: Option<Guarded>, formula: &dyn Fn(usize) -> f64| {
            let expected: Vec<_> = (0..len).map(formula).collect();
            output
                .inspect(|found| assert_close(name, at[0].dtype, &found.read(&stream), &expected));
        };
        check("y", Some(y), &|i| exact(gate[i])[0] * up[i]);
        check("dgate", dgate, &|i| dy[i] * up[i] * exact(gate[i])[1]);
        check("dup", dup, &|i| dy[i] * exact(gate[i])[0]);
        Ok(())
    });
}

#[test]
fn the_gradients_match_finite_differences() -> Outcome {
    let (stream, mut values) = (stream(), Values::new(0));
    let [gate, up, dy] = [(); 3].map(|()| values.within(-2.0..2.0, 6));
    let tensor = |values: &[f64]| Guarded::f32(&stream, values);
    for (layer, _) in kinds() {
        let forward = |gate: &[f64], up: &[f64]| {
            let mut y = f32_output(&stream, 6);
            layer.forward(&stream, GatedForward::new(&tensor(gate), &tensor(up), &mut y))?;
            Ok(y.read(&stream))
        };
        let [mut dgate, mut dup] = [(); 2].map(|()| f32_output(&stream, 6));
        let inputs = [&gate, &up, &dy].map(|values| tensor(values));
        let tensors = GatedBackward::new(&inputs[0], &inputs[1], &inputs[2]);
        layer.backward(&stream, tensors.dgate(&mut dgate).dup(&mut dup))?;
        assert_is_gradient("dgate", &dgate.read(&stream), (&gate, &dy), |gate| forward(gate, &up))?;
        assert_is_gradient("dup", &dup.read(&stream), (&up, &dy), |up| forward(&gate, up))?;
    }
    Ok(())
}

#[test]
fn large_gates_saturate_and_a_nan_passes_through() -> Outcome {
    let stream = stream();
    for (dtype, large) in [(DType::F32, 2e37), (DType::F16, 6e4), (DType::Bf16, 2e37)] {
        let gate = Guarded::new(&stream, dtype, &[large, -large, f64::NAN]);
        let ones = Guarded::new(&stream, dtype, &[1.0; 3]);
        for (layer, _) in kinds() {
            let [mut y, mut dgate] = [(); 2].map(|()| Guarded::new(&stream, dtype, &[7.0; 3]));
            layer.forward(&stream, GatedForward::new(&gate, &ones, &mut y))?;
            layer.backward(&stream, GatedBackward::new(&gate, &ones, &ones).dgate(&mut dgate))?;
            assert_close("y", dtype, &y.read(&stream), &[large, 0.0, f64::NAN]);
            assert_close("dgate", dtype, &dgate.read(&stream), &[1.0, 0.0, f64::NAN]);
        }
    }
    Ok(())
}

#[test]
fn bad_tensors_are_refused_before_anything_is_written() {
    let (stream, layer) = (stream(), Gated::silu());
    let (good, mut out) = (Guarded::f32(&stream, &[1.0; 2]), Guarded::f32(&stream, &[7.0; 2]));
    let [half, double] = [DType::F16, DType::F64].map(|t| Guarded::new(&stream, t, &[1.0; 2]));
    let mut short = f32_output(&stream, 1);
    let mut forward = |gate, up| layer.forward(&stream, GatedForward::new(gate, up, &mut out));
    assert_refused!(forward(&double, &double), WrongType, "`gate` is f64");
    assert_refused!(forward(&good, &half), WrongType, "`up` is f16", "f32");
    assert_refused!(forward(&good, &short), LengthMismatch, "`up` has 1");
    let tensors = GatedBackward::new(&good, &good, &good).dgate(&mut out).dup(&mut short);
    assert_refused!(layer.backward(&stream, tensors), LengthMismatch, "`dup` has 1");
    assert_eq!(out.read(&stream), [7.0; 2]);
}

#[test]
fn a_graph_replays_both_passes() -> Outcome {
    let (stream, mut values) = (private_stream(), Values::new(0));
    let [gate, up] = [(); 2].map(|()| values.tensor(&stream, DType::F32, 9));
    assert_replays(&stream, [(); 2].map(|()| f32_output(&stream, 9)), |stream, [y, dup]| {
        Gated::gelu().forward(stream, GatedForward::new(&gate, &up, &mut *y))?;
        Gated::gelu().backward(stream, GatedBackward::new(&gate, &up, &*y).dup(dup))
    })
}

mod huge {
    use super::*;

    #[test]
    fn the_last_elements_are_reached() -> Outcome {
        let (turn, len) = (Turn::take(), HUGE_LEN + 3);
        let (stream, last) = (&turn.stream, [0.5, -1.0, 0.25, 2.0, -0.75]);
        let (x, mut out) =
            (ending_with::<bf16>(stream, len, &last), ending_with::<bf16>(stream, len, &[]));
        Gated::silu().forward(stream, GatedForward::new(&x, &x, &mut out))?;
        assert_ends_with(stream, out.view(), &last.map(|x| silu(x)[0] * x));
        Gated::silu().backward(stream, GatedBackward::new(&x, &x, &x).dgate(&mut out))?;
        assert_ends_with(stream, out.view(), &last.map(|x| silu(x)[1] * x * x));
        Ok(())
    }
}
