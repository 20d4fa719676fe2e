//! The gated activation, the rotary embedding and the embedding.

use candle_core::{DType, Device, Module, Result, Tensor, Var};
use candle_nn::Activation;
use candle_nn::rotary_emb::{rope_i_slow, rope_slow};
use fusedstep_candle::layers::{Embedding, Rotary, ops};

use super::compare::*;
use crate::support::*;

#[test]
fn gated_matches_an_activation_and_a_product() -> Outcome {
    use Activation::{Gelu, GeluPytorchTanh, Silu};
    [Silu, Gelu, GeluPytorchTanh].into_iter().try_for_each(|activation| {
        let theirs = |x: &[Tensor]| activation.forward(&x[0])? * &x[1];
        assert_matches(&[&[2, 3, 7][..]; 2], |x| ops::gated(&x[0], &x[1], activation), theirs)
    })
}

#[test]
fn gated_takes_an_activation_that_has_no_kernel() -> Outcome {
    let ours = |x: &[Tensor]| ops::gated(&x[0], &x[0], Activation::Relu2);
    assert_matches_within(2.0, &[&[9]], ours, |x| x[0].relu()?.sqr()? * &x[0])
}

type Rope = fn(&Tensor, &Tensor, &Tensor) -> Result<Tensor>;

/// Cosines and sines of this shape.
fn tables(shape: &[usize], device: &Device) -> Result<(Tensor, Tensor)> {
    let angles = (noise(shape, 5, DType::F32)? * 3.0)?.to_device(device)?;
    Ok((angles.cos()?, angles.sin()?))
}

#[test]
fn each_rope_matches_candles_slow_one() -> Outcome {
    let thd_slow: Rope = |x, cos, sin| rope_slow(&x.transpose(1, 2)?, cos, sin)?.transpose(1, 2);
    let pairs: [(Rope, Rope); 3] =
        [(ops::rope, rope_slow), (ops::rope_i, rope_i_slow), (ops::rope_thd, thd_slow)];
    for (ours, theirs) in pairs {
        let with_tables = |rope: Rope| {
            move |x: &[Tensor]| {
                tables(&[7, 8], x[0].device()).and_then(|(cos, sin)| rope(&x[0], &cos, &sin))
            }
        };
        assert_matches(&[&[2, 3, 5, 16]], with_tables(ours), with_tables(theirs))?;
    }
    Ok(())
}

#[test]
fn rope_takes_tables_for_each_sequence() -> Outcome {
    let ours = |x: &[Tensor]| {
        let (cos, sin) = tables(&[2, 3, 2], x[0].device())?;
        ops::rope(&x[0], &cos, &sin)
    };
    assert_matches(&[&[2, 2, 3, 4]], ours, |x| {
        let (cos, sin) = tables(&[2, 3, 2], &Device::Cpu)?;
        let sequence = |i| rope_slow(&x[0].narrow(0, i, 1)?, &cos.get(i)?, &sin.get(i)?);
        Tensor::cat(&[sequence(0)?, sequence(1)?], 0)
    })
}

#[test]
fn tables_that_are_variables_get_gradients() -> Outcome {
    on_each_path(|device, _| {
        let (x, (cos, sin)) =
            (Tensor::ones((1, 3, 1, 2), DType::F32, device)?, tables(&[1, 1], device)?);
        let cos = Var::from_tensor(&cos)?;
        let grads = ops::rope(&x, &cos, &sin)?.sum_all()?.backward()?;
        assert_eq!(values(grads.get(&cos).unwrap())?, [6.0]);
        Ok(())
    })
}

#[test]
fn the_rotary_module_makes_the_usual_angles_from_any_start() -> Outcome {
    on_each_path(|device, _| {
        let x = Tensor::new(&[[[[1.0_f32, 1.0, 0.0, 0.0]]]], device)?;
        let y = Rotary::new(8, 4, 100.0, device)?.forward_from(&x, 7)?;
        let expected = [7_f32.cos(), 0.7_f32.cos(), 7_f32.sin(), 0.7_f32.sin()];
        assert_close(&y, &Tensor::new(&[[[expected]]], device)?, 1e-6)
    })
}

#[test]
fn the_embedding_matches_candles_for_each_type_of_id() -> Outcome {
    // Transposed, so that they are not contiguous.
    let ids = |device: &Device| Tensor::new(&[[4_u32, 0, 4], [2, 4, 4]], device)?.t();
    [DType::U32, DType::I64, DType::I32, DType::U8].into_iter().try_for_each(|dtype| {
        let ours = |x: &[Tensor]| {
            let ids = ids(&Device::Cpu)?.t()?.to_dtype(dtype)?.to_device(x[0].device())?.t()?;
            Embedding::new(x[0].clone(), 8).forward(&ids)
        };
        assert_matches(&[&[5, 8]], ours, |x| {
            candle_nn::Embedding::new(x[0].clone(), 8).forward(&ids(&Device::Cpu)?)
        })
    })
}

#[test]
fn a_column_of_i32_ids_is_read_where_it_lies() -> Outcome {
    on_each_path(|device, _| {
        let table = Tensor::new(&[[10.0_f32], [20.0], [30.0]], device)?;
        let ids = Tensor::new(&[[9, 2], [9, 0], [9, 1]], device)?.narrow(1, 1, 1)?;
        assert_eq!(ids.dtype(), DType::I32);
        assert_eq!(values(&ops::embedding(&table, &ids)?)?, [30.0, 10.0, 20.0]);
        Ok(())
    })
}

#[test]
fn the_embeddings_gradient_is_summed_in_f32() -> Outcome {
    on_each_path(|device, _| {
        let table = Var::zeros((2, 1), DType::BF16, device)?;
        let y = ops::embedding(&table, &Tensor::ones(1024, DType::U32, device)?)?;
        // A sum of ones in bf16 stops at 256.
        assert_eq!(values(y.sum_all()?.backward()?.get(&table).unwrap())?, [0.0, 1024.0]);
        Ok(())
    })
}
