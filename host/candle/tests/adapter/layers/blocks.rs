//! Self-attention, the feed-forward network and the stack of them.

use candle_core::{DType, Device, Module, Result, Tensor, Var};
use candle_nn::ops::rms_norm_slow;
use candle_nn::{Activation, VarBuilder, VarMap};
use fusedstep_candle::layers::{
    self, FeedForward, Linear, ResidualStack, RmsNorm, Rotary, SelfAttention, with_emulator,
};
use fusedstep_candle::named_vars;

use super::attention::{copied_if_f32, slow_attention};
use super::compare::*;
use crate::support::*;

const X: &[usize] = &[2, 3, 8];
const NORM: &[usize] = &[8];
/// Four weights, for two heads that share a key head, and then the queries' bias.
const ATTENTION: [&[usize]; 5] = [&[64, 8], &[32, 8], &[32, 8], &[8, 64], &[64]];
/// Three weights, and then the last one's bias.
const MLP: [&[usize]; 4] = [&[16, 8], &[16, 8], &[8, 16], &[8]];

fn linear(weight: &Tensor, bias: Option<&Tensor>) -> Linear {
    Linear::new(weight.clone(), bias.cloned())
}

fn slow_linear(x: &Tensor, weight: &Tensor, bias: Option<&Tensor>) -> Result<Tensor> {
    candle_nn::Linear::new(weight.clone(), bias.cloned()).forward(x)
}

fn attention(p: &[Tensor]) -> Result<SelfAttention> {
    let [key, value, output] = [1, 2, 3].map(|i| linear(&p[i], None));
    let rotary = Rotary::new(4, 32, 100.0, p[0].device())?;
    Ok(SelfAttention::new(linear(&p[0], p.get(4)), key, value, output, 32).rotary(rotary))
}

fn slow_self_attention(x: &Tensor, p: &[Tensor]) -> Result<Tensor> {
    let angles = (0..48).map(|at| (at / 16) as f32 * 100_f32.powf(-(at % 16) as f32 / 16.0));
    let angles = Tensor::from_iter(angles, x.device())?.reshape((3, 16))?;
    let heads = |i, bias| slow_linear(x, &p[i], bias)?.reshape((2, 3, (), 32))?.transpose(1, 2);
    let turned = |x| candle_nn::rotary_emb::rope_slow(&x, &angles.cos()?, &angles.sin()?);
    let (q, k, v) = (turned(heads(0, p.get(4))?)?, turned(heads(1, None)?)?, heads(2, None)?);
    let mixed = slow_attention([&q, &k, &v], 32_f64.sqrt().recip(), true)?;
    slow_linear(&mixed.transpose(1, 2)?.flatten_from(2)?, &p[3], None)
}

fn mlp(p: &[Tensor], activation: Activation) -> FeedForward {
    FeedForward::new(linear(&p[0], None), linear(&p[1], None), linear(&p[2], p.get(3)), activation)
}

fn slow_mlp(x: &Tensor, p: &[Tensor], activation: Activation) -> Result<Tensor> {
    let hidden = slow_linear(x, &p[0], None)?.apply(&activation)? * slow_linear(x, &p[1], None)?;
    slow_linear(&hidden?, &p[2], p.get(3))
}

/// `p` is a norm, [`ATTENTION`], a norm and [`MLP`].
fn stack(p: &[Tensor]) -> Result<ResidualStack> {
    let mut stack = ResidualStack::new();
    stack.push(RmsNorm::new(p[0].clone(), 1e-5), attention(&p[1..6])?);
    stack.push(RmsNorm::new(p[6].clone(), 1e-5), mlp(&p[7..], Activation::Silu));
    Ok(stack)
}

fn stack_shapes() -> Vec<&'static [usize]> {
    [&[X, NORM][..], &ATTENTION, &[NORM], &MLP].concat()
}

/// The stack's input and parameters, of which those that `is_trained` are variables.
fn stack_inputs(device: &Device, is_trained: impl Fn(usize) -> bool) -> Result<Vec<Tensor>> {
    let input = |(i, shape)| {
        let values = noise(shape, i, DType::BF16)?.to_device(device)?;
        if is_trained(i) { Var::from_tensor(&values).map(Var::into_inner) } else { Ok(values) }
    };
    stack_shapes().into_iter().enumerate().map(input).collect()
}

#[test]
fn self_attention_matches_candles_layers() -> Outcome {
    let ours = |x: &[Tensor]| attention(&x[1..])?.forward(&x[0]);
    let shapes = [&[X][..], &ATTENTION].concat();
    assert_matches_within(4.0, &shapes, ours, |x| slow_self_attention(&x[0], &x[1..]))
}

#[test]
fn self_attention_is_causal_until_that_is_turned_off() -> Outcome {
    on_each_path(|device, _| {
        let x = stack_inputs(device, |_| false)?;
        let other_end = Tensor::cat(&[x[0].narrow(1, 0, 2)?, x[0].narrow(1, 2, 1)?.neg()?], 1)?;
        let sees_later = |attention: SelfAttention| {
            let first = |x: &Tensor| values(&attention.forward(x)?.narrow(1, 0, 1)?);
            anyhow::Ok(first(&x[0])? != first(&other_end)?)
        };
        assert!(!sees_later(attention(&x[2..7])?.scale(0.01))?);
        assert!(sees_later(attention(&x[2..7])?.scale(0.01).causal(false))?);
        Ok(())
    })
}

/// The sigmoid has no kernel.
#[test]
fn the_feed_forward_network_matches_candles_layers() -> Outcome {
    for activation in [Activation::Silu, Activation::Sigmoid] {
        let ours = |x: &[Tensor]| mlp(&x[1..], activation).forward(&x[0]);
        let shapes = [&[X][..], &MLP].concat();
        assert_matches_within(3.0, &shapes, ours, |x| slow_mlp(&x[0], &x[1..], activation))?;
    }
    Ok(())
}

#[test]
fn the_stack_matches_candles_layers() -> Outcome {
    assert_matches_within(
        8.0,
        &stack_shapes(),
        |x| stack(&x[1..])?.forward(&copied_if_f32(&x[0])?),
        |x| {
            let middle =
                (slow_self_attention(&rms_norm_slow(&x[0], &x[1], 1e-5)?, &x[2..7])? + &x[0])?;
            slow_mlp(&rms_norm_slow(&middle, &x[7], 1e-5)?, &x[8..], Activation::Silu)? + middle
        },
    )
}

#[test]
fn the_stack_leaves_candle_no_activation_but_its_output() -> Outcome {
    let x = stack_inputs(&Device::Cpu, |_| true)?;
    let y = with_emulator(|| stack(&x[1..])?.forward(&x[0]))?;
    let is_activation = |node: &&Tensor| !node.is_variable() && node.elem_count() != 0;
    assert_eq!(y.sorted_nodes().into_iter().filter(is_activation).count(), 1);
    Ok(())
}

/// With each input as the first variable, and with `backward` in place of candle's.
#[test]
fn freezing_the_start_of_the_stack_changes_no_other_gradient() -> Outcome {
    with_emulator(|| {
        on_each_device(|device| {
            let all = stack_inputs(device, |_| true)?;
            let expected = stack(&all[1..])?.forward(&all[0])?.backward()?;
            for first in 0..=all.len() {
                let x = stack_inputs(device, |i| i >= first)?;
                let y = stack(&x[1..])?.forward(&x[0])?;
                assert_eq!(y.track_op(), first < all.len());
                let found = layers::backward(&y)?;
                for (i, (input, in_all)) in x.iter().zip(&all).enumerate() {
                    let expected = expected.get(in_all).filter(|_| i >= first);
                    let [found, expected] =
                        [found.get(input), expected].map(|grad| grad.map(values));
                    assert_eq!(found.transpose()?, expected.transpose()?, "{i}, from {first} on");
                }
            }
            Ok(())
        })
    })
}

#[test]
fn the_modules_have_transformers_names_and_load_the_biases_that_exist() -> Outcome {
    let vars = VarMap::new();
    let vb = VarBuilder::from_varmap(&vars, DType::F32, &Device::Cpu);
    vb.get_with_hints(8, "down_proj.bias", candle_nn::Init::Const(5.0))?;
    layers::self_attention(8, 2, 1, 6, vb.clone())?;
    let mlp = layers::feed_forward(8, 16, Activation::Silu, vb)?;
    let found: Vec<_> =
        named_vars(&vars).map(|(name, var)| format!("{name}{:?}", var.dims())).collect();
    let expected = "down_proj.bias[8] down_proj.weight[8, 16] gate_proj.weight[16, 8] \
        k_proj.weight[6, 8] o_proj.weight[8, 12] q_proj.weight[12, 8] up_proj.weight[16, 8] \
        v_proj.weight[6, 8]";
    assert_eq!(found.join(" "), expected);
    assert_eq!(values(&mlp.forward(&Tensor::zeros(8, DType::F32, &Device::Cpu)?)?)?, [5.0; 8]);
    Ok(())
}

#[test]
fn a_part_that_does_not_fit_is_named() -> Outcome {
    on_each_path(|device, _| {
        let with = |i: usize, shape: &[usize]| {
            let mut x = stack_inputs(device, |_| false)?;
            x[i] = Tensor::zeros(shape, DType::BF16, device)?;
            stack(&x[1..])?.forward(&x[0])
        };
        assert_says(with(0, &[3, 8]), &["`x` of `residual_stack`", "three axes"]);
        assert_says(with(0, &[1, 5, 8]), &["`cos`", "5 or more"]);
        assert_says(with(2, &[48, 8]), &["`head_width` is 32"]);
        assert_says(with(3, &[96, 8]), &["`key_heads` is 3"]);
        assert_says(with(4, &[64, 8]), &["`v_proj.weight`", "[32, 8]"]);
        assert_says(with(6, &[8]), &["`q_proj.bias`", "[64]"]);
        assert_says(with(10, &[4, 16]), &["`down_proj.weight`", "[8, 16]"]);
        assert_eq!(with(0, &[0, 3, 8])?.dims(), [0, 3, 8]);
        Ok(())
    })
}
