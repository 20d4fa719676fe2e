//! The transformer layers, each against a reference in `f64`.

mod attention;
pub mod checks;
mod cross_entropy;
mod dense;
mod embedding;
mod gated;
mod linear_cross_entropy;
mod normalization;
mod rotary;
mod softmax;
