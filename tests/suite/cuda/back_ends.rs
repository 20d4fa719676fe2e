//! Where the kernels use only IEEE operations in a fixed order, a GPU gives the emulator's bits.
//!
//! That is claimed for the optimizers' rules, the norms and the exact special functions. It is not
//! claimed for the `fast_` functions, or for matrix products, whose order depends on the device.

use fusedstep::mlp::{Activation, Mlp, Network};
use fusedstep::{Adam, Buffer, DType, Device, Float, LossScale, StateFormat, Stream};
use fusedstep_tests::Number;

use crate::support::*;

fn on_both<T>(work: impl Fn(&Stream) -> fusedstep::Result<T>) -> fusedstep::Result<[T; 2]> {
    Ok([work(&stream())?, work(&Stream::new(&Device::emulator())?)?])
}

for_each_algorithm!(clipped_and_scaled_steps_have_the_same_bits);

fn clipped_and_scaled_steps_have_the_same_bits<A: Subject>() -> Outcome {
    let [gpu, emulator] = on_both(|stream| {
        let scale = LossScale::dynamic().initial(3.0).growth_interval(2);
        let mut model = Model::mixed(stream, A::typical(), |builder| {
            builder.loss_scale(scale).clip_global_norm(0.7)
        });
        let (mut values, mut norms) = (Values::new(1), Vec::new());
        for _ in 0..5 {
            let grads = model.random_grads(stream, &mut values);
            model.step(stream, &grads)?;
            norms.push(f64::from(model.report(stream).grad_norm));
        }
        Ok((norms, model.snapshot(stream)))
    })?;
    assert_same_bits("the gradients' norms", &gpu.0, &emulator.0);
    assert_same_parameters(&gpu.1, &emulator.1);
    Ok(())
}

#[test]
fn compact_state_rounds_to_the_same_bits() -> Outcome {
    for format in [StateFormat::Remainder, StateFormat::Bf16Moments, StateFormat::EightBit] {
        let [gpu, emulator] = on_both(|stream| {
            let mut values = Values::new(2);
            let params = vec![values.tensor(stream, DType::Bf16, 8195)];
            let mut model = Model::new(stream, &[Adam::adamw(0.01)], params, |builder| {
                builder.state_format(format)
            });
            for _ in 0..5 {
                let grads = model.random_grads(stream, &mut values);
                model.step(stream, &grads)?;
            }
            let master = model.optimizer.read_master(stream, "p0", &model.params[0])?;
            Ok(master.into_iter().map(f64::from).collect::<Vec<_>>())
        })?;
        assert_same_bits(format_args!("{format:?}"), &gpu, &emulator);
    }
    Ok(())
}

/// A layer of one weight, which is 1, applies only its activation.
fn activation_and_slope<T: Float + Number>(activation: Activation) -> Outcome {
    let inputs: Vec<_> =
        Values::new(3).within(-12.0..12.0, 1000).into_iter().map(T::narrow).collect();
    let [gpu, emulator] = on_both(|stream| {
        let network = Network::new(&[1, 1], T::DTYPE)?.bias(false).activation(activation);
        let mut mlp = Mlp::<T>::new(stream, network.last_activation(activation), inputs.len(), 0)?;
        mlp.param_mut("0.weight")?.copy_from(stream, &[T::narrow(1.0)])?;
        let (x, mut dx) =
            (Buffer::from_slice(stream, &inputs)?, Buffer::<T>::zeroed(stream, inputs.len())?);
        let y = mlp.forward(stream, &x)?.to_vec(stream)?;
        mlp.backward_with_input_grad(stream, &x, &x, &mut dx)?;
        Ok(y.into_iter().chain(dx.to_vec(stream)?).map(T::widen).collect::<Vec<_>>())
    })?;
    assert_same_bits(format_args!("{activation:?} in {}", T::DTYPE), &gpu, &emulator);
    Ok(())
}

#[test]
fn the_exact_special_functions_give_the_same_bits() -> Outcome {
    for activation in [Activation::Sigmoid, Activation::Gelu] {
        activation_and_slope::<f32>(activation)?;
        activation_and_slope::<f64>(activation)?;
    }
    Ok(())
}
