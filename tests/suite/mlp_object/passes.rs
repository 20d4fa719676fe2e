//! The forward and backward passes.

use fusedstep::mlp::{
    Activation, Backward, Forward, Inference, Linear, Mlp, MlpBackward, MlpForward, MlpInference,
    Network,
};
use fusedstep::{Buffer, Float, Result, Stream, bf16, f16};
use fusedstep_tests::Number;

use super::{random, read, small};
use crate::support::*;

/// The output, the input's gradient and the parameters' gradients, from fresh buffers that are
/// just large enough.
fn stateless<T: Float + Number>(
    stream: &Stream,
    mlp: &Mlp<T>,
    x: &Buffer<T>,
    dy: &Buffer<T>,
) -> Result<Vec<f64>> {
    let (network, zeros) = (mlp.network(), |len| Buffer::<T>::zeroed(stream, len).unwrap());
    let batch = x.len() / network.widths()[0];
    let (mut y, mut dx) = (zeros(dy.len()), zeros(x.len()));
    let mut reserved = zeros(network.reserved_len(batch)?);
    let mut workspace = zeros(network.workspace_len(batch)?);
    let mut grads: Vec<_> = mlp.params().map(|(_, param)| zeros(param.len())).collect();

    let weights = mlp.weights().map(|(_, weight)| weight);
    let biases = mlp.biases().map(|(_, bias)| bias);
    let tensors = Forward { x: x.into(), y: (&mut y).into(), reserved: (&mut reserved).into() };
    MlpForward::new(network, batch).run(stream, tensors, layers(weights, biases))?;

    let tensors = Backward {
        x: x.into(),
        y: (&y).into(),
        reserved: (&reserved).into(),
        dy: dy.into(),
        workspace: (&mut workspace).into(),
    };
    let (dw, db) = grads.split_at_mut(network.layers());
    let layers = mlp.weights().map(|(_, weight)| weight).zip(layers(dw.iter_mut(), db.iter_mut()));
    MlpBackward::new(network, batch).input_grad(&mut dx).run(stream, tensors, layers)?;
    Ok(read(stream, [&y, &dx].into_iter().chain(&grads).map(Buffer::view)))
}

fn layers<T: Into<Tensor>, Tensor>(
    weights: impl Iterator<Item = T>,
    mut biases: impl Iterator<Item = T>,
) -> impl Iterator<Item = Linear<Tensor>> {
    weights.map(move |weight| biases.next().into_iter().fold(Linear::new(weight), Linear::bias))
}

fn matches_the_stateless_passes<T: Float + Number>() -> Outcome {
    let (stream, mut values) = (stream(), Values::new(0));
    for (widths, activation, bias) in [
        (&[5, 17, 9, 3][..], Activation::Gelu, true),
        (&[3, 131, 2], Activation::Relu, false),
        (&[7, 1], Activation::Sigmoid, true),
    ] {
        let network = Network::new(widths, T::DTYPE)?.activation(activation).bias(bias);
        let mut mlp = Mlp::<T>::new(&stream, network, 130, 1)?;
        // Each batch finds what the one before left in the object's memory.
        for batch in [130, 1, 0, 37] {
            let x = random::<T>(&stream, batch * widths[0], &mut values);
            let dy = random::<T>(&stream, batch * widths[widths.len() - 1], &mut values);
            let mut dx = random::<T>(&stream, x.len(), &mut values);
            let expected = stateless(&stream, &mlp, &x, &dy)?;
            assert_eq!(batch == 0, expected.iter().all(|&value| value == 0.0));

            assert_eq!(mlp.forward(&stream, &x)?.len(), dy.len());
            mlp.backward_with_input_grad(&stream, &x, &dy, &mut dx)?;
            let found = read(&stream, [mlp.output(), dx.view()].into_iter().chain(mlp.grads()));
            assert_same_bits(format!("{widths:?} on {batch} rows"), &found, &expected);
        }
    }
    Ok(())
}

#[test]
fn every_batch_matches_the_stateless_passes() -> Outcome {
    matches_the_stateless_passes::<f32>()?;
    matches_the_stateless_passes::<f64>()?;
    matches_the_stateless_passes::<f16>()?;
    matches_the_stateless_passes::<bf16>()
}

#[test]
fn inference_matches_the_forward_pass_and_does_not_disturb_training() -> Outcome {
    let (stream, mut values) = (stream(), Values::new(0));
    for widths in [&[5, 17, 3][..], &[5, 72, 72, 72, 72, 3], &[5, 131, 9, 3]] {
        let mut mlp = small::<f16>(&stream, widths, 1);
        let [x, dy, mut dx, other, mut y, ragged] =
            [10, 6, 10, 40, 24, 41].map(|len| random::<f16>(&stream, len, &mut values));
        let expected_y = read(&stream, [mlp.forward(&stream, &other)?]);
        let expected = stateless(&stream, &mlp, &x, &dy)?;

        mlp.forward(&stream, &x)?;
        let mut scratch =
            Buffer::zeroed(&stream, MlpInference::new(mlp.network(), 8).scratch_bytes()?)?;
        let mut infer = |x| mlp.infer(&stream, Inference::new(x, &mut y, &mut scratch));
        infer(&other)?;
        assert_refused!(infer(&ragged), LengthMismatch, "`x`, in rows of 5");
        assert_refused!(infer(&x), LengthMismatch, "`y`");
        mlp.backward_with_input_grad(&stream, &x, &dy, &mut dx)?;
        let found = read(&stream, [mlp.output(), dx.view()].into_iter().chain(mlp.grads()));
        assert_same_bits(format!("training {widths:?}"), &found, &expected);
        assert_same_bits(format!("`y` of {widths:?}"), &read(&stream, [y.view()]), &expected_y);
    }
    Ok(())
}

#[test]
fn named_parameters_give_a_worked_example() -> Outcome {
    let stream = stream();
    let mut mlp = small::<f32>(&stream, &[2, 2, 1], 0);
    mlp.param_mut("0.weight")?.copy_from(&stream, &[1.0, 2.0, -3.0, 1.0])?;
    mlp.param_mut("0.bias")?.copy_from(&stream, &[0.5, 0.0])?;
    mlp.param_mut("2.weight")?.copy_from(&stream, &[2.0, 7.0])?;
    mlp.param_mut("2.bias")?.copy_from(&stream, &[-1.0])?;
    let x = Buffer::from_slice(&stream, &[1.0_f32, 2.0])?;
    assert_eq!(mlp.forward(&stream, &x)?.to_vec(&stream)?, [10.0]);

    // A second backward pass overwrites the first.
    for dy in [1.0_f32, 3.0] {
        mlp.backward(&stream, &x, &Buffer::from_slice(&stream, &[dy])?)?;
    }
    let grads = ["0.weight", "0.bias", "2.weight", "2.bias"].map(|name| mlp.grad(name).unwrap());
    assert_eq!(read(&stream, grads), [6.0, 12.0, 0.0, 0.0, 6.0, 0.0, 16.5, 0.0, 3.0]);
    Ok(())
}

#[test]
fn bad_passes_are_refused_and_change_nothing() -> Outcome {
    let (stream, mut values) = (stream(), Values::new(0));
    let mut mlp = small::<f32>(&stream, &[3, 4, 2], 0);
    let mut floats = |len| random::<f32>(&stream, len, &mut values);
    let (x, dy) = (floats(6), floats(4));
    assert!(mlp.output().is_empty());
    assert_refused!(mlp.forward(&stream, &floats(7)), LengthMismatch, "rows of 3", "7");
    assert_refused!(mlp.backward(&stream, &x, &dy), BackwardBeforeForward, "forward");

    mlp.forward(&stream, &x)?;
    mlp.backward(&stream, &x, &dy)?;
    let results = |mlp: &Mlp<f32>| read(&stream, mlp.grads().chain([mlp.output()]));
    let before = results(&mlp);

    assert_refused!(mlp.forward(&stream, &floats(27)), TooLarge, "the batch exceeds 8");
    let halves = Buffer::<f16>::zeroed(&stream, 3)?;
    assert_refused!(mlp.forward(&stream, &halves), WrongType, "`x`", "f16");
    let elsewhere = Stream::new(&fusedstep::Device::emulator())?;
    let far_x = Buffer::<f32>::zeroed(&elsewhere, 3)?;
    assert_refused!(mlp.forward(&elsewhere, &far_x), WrongDevice, "one device");
    assert_refused!(mlp.backward(&stream, &floats(3), &floats(2)), LengthMismatch, "a batch of 2");
    assert_refused!(mlp.backward(&stream, &floats(6), &dy), InputChanged, "`x`");
    assert_refused!(mlp.backward(&stream, &x, &floats(2)), LengthMismatch, "`dy`");
    let result = mlp.backward_with_input_grad(&stream, &x, &dy, &mut floats(5));
    assert_refused!(result, LengthMismatch, "`dx`");
    assert_same_bits("after the refusals", &results(&mlp), &before);

    mlp.backward(&stream, &x, &dy)?;
    assert_same_bits("after another backward pass", &results(&mlp), &before);
    Ok(())
}
