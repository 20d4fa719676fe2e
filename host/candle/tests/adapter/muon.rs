//! Muon beside AdamW, on variables that bring their own shapes.

use candle_core::{DType, Device, Tensor, Var};
use fusedstep_candle::{Adam, AnyAlgorithm, Muon, Optimizer};

use crate::support::*;

fn split(
    vars: &[(&str, Var)],
    outer_layers: &[&str],
) -> fusedstep_candle::Result<Optimizer<AnyAlgorithm>> {
    let (muon, adam) = (Muon::new(0.5).weight_decay(0.0), Adam::new(0.25));
    let builder = Optimizer::builder(vars[0].1.device());
    builder.muon_with_adamw(muon, adam, vars.iter().cloned(), outer_layers).strict().build()
}

/// Five rounds take the singular values 0.6 and 0.8 to 0.7229 and 1.1192. Adam's first step is the
/// gradient's sign.
#[test]
fn hidden_matrices_get_muon_and_the_rest_adamw() -> Outcome {
    on_each_device(|device| {
        let zeros = |shape: &[usize]| Var::zeros(shape, DType::BF16, device);
        let vars = [
            ("model.embed.weight", zeros(&[2, 2])?),
            ("model.mlp.bias", zeros(&[4])?),
            ("model.mlp.weight", zeros(&[2, 2])?),
        ];
        let mut optimizer = split(&vars, &["embed"])?;
        let grad = Tensor::new(&[3.0_f32, 0.0, 0.0, 4.0], device)?.to_dtype(DType::BF16)?;
        let shaped = |var: &Var| grad.reshape(var.shape()).unwrap();
        optimizer.step(&grads(vars.iter().map(|(_, var)| (var, shaped(var)))))?;

        for (_, var) in &vars[..2] {
            assert_eq!(values(var)?, [-0.25, 0.0, 0.0, -0.25]);
        }
        let found = optimizer.read_master("model.mlp.weight")?;
        let mut gaps = found.iter().zip([0.7229, 0.0, 0.0, 1.1192]).map(|(p, o)| p + 0.5 * o);
        assert!(gaps.all(|gap| gap.abs() < 0.005), "{found:?}");
        Ok(())
    })
}

#[test]
fn an_unknown_layer_and_a_shape_without_a_layout_are_refused() -> Outcome {
    let vars = [("conv", Var::zeros((2, 2, 3), DType::F32, &Device::Cpu)?)];
    assert_says(split(&vars, &["lm_head"]), &["`lm_head`"]);
    assert_says(split(&vars, &[]), &["`conv`", "[2, 2, 3]", "convolution"]);
    Ok(())
}
