//! The modules' parameters, under candle-nn's and PyTorch's names.

use std::collections::HashMap;

use candle_core::{DType, Device, Module, Result, Tensor};
use candle_nn::{VarBuilder, VarMap};
use fusedstep_candle::{layers, named_vars};

use super::compare::*;
use crate::support::*;

/// A file's worth of tensors with these names and shapes.
fn file(tensors: &[(&str, &[usize])]) -> Result<VarBuilder<'static>> {
    let tensor = |(seed, &(name, shape)): (usize, &(&str, _))| {
        Ok((name.into(), noise(shape, seed, DType::F32)?))
    };
    let tensors: HashMap<String, _> =
        tensors.iter().enumerate().map(tensor).collect::<Result<_>>()?;
    Ok(VarBuilder::from_tensors(tensors, DType::F32, &Device::Cpu))
}

#[test]
fn each_module_loads_what_candles_does() -> Outcome {
    let vb = file(&[
        ("norm.weight", &[4]),
        ("norm.bias", &[4]),
        ("table.weight", &[3, 4]),
        ("table.bias", &[3]),
    ])?;
    let (x, ids) = (noise(&[2, 4], 9, DType::F32)?, Tensor::new(&[2_u32, 0], &Device::Cpu)?);
    macro_rules! same {
        ($constructor:ident($($argument:expr),+), $input:expr) => {{
            let ours = layers::$constructor($($argument),+)?.forward($input)?;
            assert_close(&ours, &candle_nn::$constructor($($argument),+)?.forward($input)?, 1e-5)?;
        }};
    }
    same!(layer_norm(4, 0.1, vb.pp("norm")), &x);
    let uncentred = candle_nn::LayerNormConfig { remove_mean: false, affine: false, eps: 0.1 };
    same!(layer_norm(4, uncentred, vb.pp("norm")), &x);
    same!(layer_norm_no_bias(4, 0.1, vb.pp("norm")), &x);
    same!(rms_norm(4, 0.1, vb.pp("norm")), &x);
    same!(embedding(3, 4, vb.pp("table")), &ids);
    same!(linear(4, 3, vb.pp("table")), &x);
    same!(linear_no_bias(4, 3, vb.pp("table")), &x);
    Ok(())
}

#[test]
fn weight_norm_loads_both_of_pytorchs_schemes() -> Outcome {
    for [g, v] in [
        ["weight_g", "weight_v"],
        ["parametrizations.weight.original0", "parametrizations.weight.original1"],
    ] {
        let vb = file(&[(g, &[2, 1]), (v, &[2, 3])])?;
        let load = || layers::weight_norm((2, 3), Some(0), vb.clone())?.weight();
        let weight = load()?;
        assert_close(&layers::with_emulator(load)?, &weight, 1e-6)?;
        assert_close(&weight.sqr()?.sum_keepdim(1)?, &vb.get((2, 1), g)?.sqr()?, 1e-6)?;
    }
    assert_says(layers::weight_norm((2, 3), Some(0), file(&[])?), &["weight_v"]);
    Ok(())
}

#[test]
fn new_variables_have_pytorchs_names() -> Outcome {
    let vars = VarMap::new();
    let vb = VarBuilder::from_varmap(&vars, DType::F32, &Device::Cpu);
    layers::weight_norm((2, 3), None, vb.pp("conv"))?;
    layers::mlp(&[2, 3, 1], layers::MlpActivation::Relu, vb.pp("mlp"))?;
    let norm = layers::gemma_rms_norm(2, 0.0, vb.pp("norm"))?;
    assert_eq!(values(&norm.forward(&Tensor::new(&[3.0_f32, -3.0], &Device::Cpu)?)?)?, [1.0, -1.0]);

    let mut names: Vec<_> = named_vars(&vars).map(|(name, _)| name).collect();
    names.sort();
    let expected =
        "conv.weight_g conv.weight_v mlp.0.bias mlp.0.weight mlp.2.bias mlp.2.weight norm.weight";
    assert_eq!(names.join(" "), expected);
    Ok(())
}
