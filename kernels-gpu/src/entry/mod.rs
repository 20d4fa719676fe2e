//! The kernels. Each joins a rule to a collective, and is declared in [`crate::list`].
//!
//! "The contract" in a `SAFETY` comment is the launch contract in [`crate::abi`]. It is also the
//! safety condition of every kernel here.

#[cfg(feature = "layers")]
pub mod attention;
pub mod compact;
pub mod control;
pub mod cross_entropy;
pub mod dense;
#[cfg(feature = "layers")]
pub mod embedding;
#[cfg(feature = "layers")]
pub mod gated;
pub mod gemm;
pub mod lamb;
pub mod linear;
#[cfg(feature = "layers")]
pub mod linear_loss;
pub mod mlp;
#[cfg(feature = "muon")]
pub mod muon;
pub mod norm;
#[cfg(feature = "layers")]
pub mod normalization;
pub mod pointwise_loss;
pub mod prepare;
pub mod ranks;
#[cfg(feature = "layers")]
pub mod residual;
#[cfg(feature = "layers")]
pub mod rotary;
#[cfg(feature = "layers")]
pub mod softmax;
pub mod tuning;
pub mod update;
pub mod weight_norm;
