//! The layers of a transformer, each with its backward pass.
//!
//! A layer is a small struct of settings, whose `forward` and `backward` take a stream and a struct
//! of tensors. The caller owns every buffer, and a gradient that is not asked for is not computed.
//!
//! They take `f16` and `bf16` at any alignment, and all but [`Attention`] take `f32`. They compute in
//! `f32`, and results repeat bit for bit. Once its kernels are loaded a call neither waits nor
//! allocates, and it can be captured in a [`Graph`](crate::Graph).

mod attention;
mod cross_entropy;
mod dense;
mod element_wise;
mod embedding;
mod gated;
mod linear_cross_entropy;
mod matrices;
mod normalization;
mod residual;
mod rotary;
mod softmax;

pub use attention::{Attention, AttentionBackward, AttentionForward, AttentionTensor, Strides};
pub use cross_entropy::{CrossEntropy, CrossEntropyTensors};
pub use dense::{Dense, DenseBackward, DenseForward};
pub use embedding::{Embedding, EmbeddingBackward, EmbeddingForward};
pub use gated::{Gated, GatedBackward, GatedForward};
pub use linear_cross_entropy::{
    LinearCrossEntropy, LinearCrossEntropyBackward, LinearCrossEntropyForward,
};
pub use normalization::{Normalization, NormalizationBackward, NormalizationForward};
pub use rotary::{Rotary, RotaryTensors};
pub use softmax::{Softmax, SoftmaxBackward, SoftmaxForward};

pub use crate::loss::Reduction;
