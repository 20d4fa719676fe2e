//! The transformer layers, each against a reference in `f64`.

mod checks;
mod embedding;
mod gated;
mod rotary;
