//! Fused layers with backward passes, under the names and signatures of [`candle_nn`]'s.
//!
//! On an NVIDIA GPU a layer is a kernel or two in each direction, on candle's stream. On the CPU and
//! Metal it is made of candle's own differentiable operations, so the same model runs anywhere.
//! Tensors are `f32`, `f16` or `bf16`, and a parameter that is not a variable gets no gradient.
//!
//! ```
//! use candle_core::{DType, Device, Module, Tensor};
//! use candle_nn::{VarBuilder, VarMap};
//! use fusedstep_candle::layers;
//!
//! let (device, vars) = (Device::Cpu, VarMap::new());
//! let vb = VarBuilder::from_varmap(&vars, DType::BF16, &device);
//! let embedding = layers::embedding(100, 16, vb.pp("embedding"))?;
//! let norm = layers::rms_norm(16, 1e-5, vb.pp("norm"))?;
//!
//! let ids = Tensor::new(&[[3_u32, 14, 15]], &device)?;
//! let loss = layers::ops::cross_entropy(&norm.forward(&embedding.forward(&ids)?)?, &ids)?;
//! let grads = loss.backward()?;
//! assert!(vars.all_vars().iter().all(|var| grads.get(var).is_some()));
//! # Ok::<(), candle_core::Error>(())
//! ```

mod arguments;
mod attention;
mod autograd;
mod backward;
mod branch;
mod cross_entropy;
mod embedding;
mod feed_forward;
mod gated;
mod ids;
mod kernels;
mod linear;
mod mlp;
mod norm_modules;
mod normalization;
mod output_loss;
mod residual_stack;
mod rotary;
mod self_attention;
mod softmax;
mod weight_norm;

pub use attention::Attention;
pub use backward::backward;
pub use branch::Branch;
pub use cross_entropy::CrossEntropy;
pub use embedding::{Embedding, embedding};
pub use feed_forward::{FeedForward, feed_forward};
#[doc(no_inline)]
pub use fusedstep::layers::Reduction;
#[doc(no_inline)]
pub use fusedstep::mlp::Activation as MlpActivation;
pub use kernels::with_emulator;
pub use linear::{Linear, linear, linear_b, linear_no_bias};
pub use mlp::{Mlp, mlp};
pub use norm_modules::{
    LayerNorm, RmsNorm, gemma_rms_norm, layer_norm, layer_norm_no_bias, rms_norm,
};
pub use residual_stack::ResidualStack;
pub use rotary::Rotary;
pub use self_attention::{SelfAttention, self_attention};
pub use softmax::Softmax;
pub use weight_norm::{WeightNorm, weight_norm};

/// The layers as differentiable functions of their parameters.
pub mod ops {
    pub use super::attention::attention;
    pub use super::cross_entropy::cross_entropy;
    pub use super::embedding::look_up as embedding;
    pub use super::gated::gated;
    pub use super::linear::apply as linear;
    pub use super::mlp::apply as mlp;
    pub use super::normalization::{layer_norm, rms_norm};
    pub use super::rotary::{rope, rope_i, rope_thd};
    pub use super::softmax::softmax_last_dim;
    pub use super::weight_norm::normalise as weight_norm;
}
