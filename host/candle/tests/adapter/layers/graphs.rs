//! How the layers behave in candle's graph.

use candle_core::{
    CpuStorage, CustomOp1, DType, Device, Layout, Module, Result, Shape, Tensor, Var,
};
use candle_nn::Activation;
use fusedstep_candle::layers::{self, CrossEntropy, LayerNorm, MlpActivation, ops, with_emulator};

use super::compare::*;
use crate::support::*;

#[test]
fn the_switch_makes_a_layer_one_operation_and_ends_with_its_closure() -> Outcome {
    let x = Var::ones(4, DType::F32, &Device::Cpu)?;
    let operations = || ops::softmax_last_dim(&x).map(|y| y.sorted_nodes().len() - 1);
    assert_eq!(with_emulator(operations)?, 1);
    assert!(operations()? > 1);
    Ok(())
}

#[test]
fn constants_make_no_graph() -> Outcome {
    on_each_path(|device, _| {
        let x = Tensor::ones(4, DType::F32, device)?;
        let (y, sum) = LayerNorm::new_no_bias(x.clone(), 1e-5).forward_with_residual(&x, &x)?;
        assert!(!y.track_op() && !sum.track_op());
        Ok(())
    })
}

#[test]
fn one_tensor_may_be_several_arguments() -> Outcome {
    let ours = |x: &[Tensor]| ops::gated(&x[0], &x[0], Activation::Silu);
    assert_matches_within(2.0, &[&[9]], ours, |x| x[0].silu()? * &x[0])
}

#[test]
fn threads_may_differentiate_one_graph_at_once_and_again() -> Outcome {
    let leaf = |seed| Var::from_tensor(&noise(&[8], seed, DType::F32)?);
    let (x, residual, weight, bias) = (leaf(0)?, leaf(1)?, leaf(2)?, leaf(3)?);
    let norm = LayerNorm::new(weight.as_tensor().clone(), bias.as_tensor().clone(), 1e-5);
    let (y, sum) = with_emulator(|| norm.forward_with_residual(&x, &residual))?;
    let loss = (y * sum)?.sum_all()?;
    let gradient = |scale: f64| -> Outcome<Tensor> {
        let grads = (&loss * scale)?.backward()?;
        Ok((Tensor::stack(
            &[&x, &residual, &weight, &bias].map(|var| grads.get(var).unwrap()),
            0,
        )? / scale)?)
    };
    let alone = values(&gradient(1.0)?)?;
    std::thread::scope(|scope| {
        for scale in [2.0, 4.0] {
            let (gradient, alone) = (&gradient, &alone);
            scope.spawn(move || {
                (0..20)
                    .for_each(|_| assert_eq!(&values(&gradient(scale).unwrap()).unwrap(), alone));
            });
        }
    });
    Ok(())
}

#[test]
fn an_empty_batch_gives_empty_results() -> Outcome {
    on_each_path(|device, _| {
        let (x, weight) =
            (Tensor::zeros((0, 4), DType::F32, device)?, Tensor::ones(4, DType::F32, device)?);
        let (table, ids) =
            (Tensor::ones((3, 4), DType::F32, device)?, Tensor::zeros(0, DType::I64, device)?);
        let square = Tensor::ones((4, 4), DType::F32, device)?;
        for y in [
            ops::gated(&x, &x, Activation::Silu)?,
            ops::softmax_last_dim(&x)?,
            LayerNorm::new_no_bias(weight, 1e-5).forward(&x)?,
            ops::embedding(&table, &ids)?,
            ops::linear(&x, &square, None)?,
            ops::mlp(&x, &[(&square, None); 2], MlpActivation::Relu)?,
        ] {
            assert_eq!(y.dims(), [0, 4]);
        }
        assert_eq!(values(&ops::cross_entropy(&x, &ids)?)?, [0.0]);
        assert_eq!(values(&CrossEntropy::new().linear_loss(&x, &table, &ids)?)?, [0.0]);
        Ok(())
    })
}

#[test]
fn our_backward_adds_up_every_use_of_a_variable() -> Outcome {
    on_each_path(|device, _| {
        let x = Var::new(&[[3.0_f32]], device)?;
        let cube = ops::linear(&ops::linear(&x, &x, None)?, &x, None)?;
        let grads = layers::backward(&(cube + x.sqr()?)?)?;
        assert_eq!(values(grads.get(&x).unwrap())?, [27.0 + 6.0]);
        Ok(())
    })
}

#[test]
fn our_backward_leaves_an_inner_backward_pass_its_gradients() -> Outcome {
    /// `x²`, computed again in the backward pass.
    struct Recomputed;
    impl CustomOp1 for Recomputed {
        fn name(&self) -> &'static str {
            "recomputed"
        }

        fn cpu_fwd(&self, x: &CpuStorage, layout: &Layout) -> Result<(CpuStorage, Shape)> {
            Ok((CpuStorage::F32(vec![x.as_slice::<f32>()?[0].powi(2)]), layout.shape().clone()))
        }

        fn bwd(&self, x: &Tensor, _: &Tensor, dy: &Tensor) -> Result<Option<Tensor>> {
            let x = Var::from_tensor(&x.detach())?;
            Ok((ops::linear(&x, &x, None)? * dy)?.backward()?.remove(&x))
        }
    }
    let x = Var::new(&[[3.0_f32]], &Device::Cpu)?;
    let grads = with_emulator(|| layers::backward(&x.apply_op1(Recomputed)?))?;
    assert_eq!(values(grads.get(&x).unwrap())?, [6.0]);
    Ok(())
}
