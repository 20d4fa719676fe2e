//! The transformer layers, each against a reference in `f64`.

mod checks;
mod cross_entropy;
mod embedding;
mod gated;
mod normalization;
mod rotary;
mod softmax;
