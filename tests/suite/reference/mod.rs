//! What the library should compute, in plain `f64` and from the papers. It shares no code with it.

mod loss_scale;
mod rules;

use fusedstep::NormType;

pub use self::loss_scale::Scaler;
pub use self::rules::{Rule, lamb_direction, lamb_step_size};

pub fn l2(values: &[f64]) -> f64 {
    values.iter().fold(0.0, |sum, x| sum + x * x).sqrt()
}

pub fn norm(norm_type: NormType, values: &[f64]) -> f64 {
    match norm_type {
        NormType::L2 => l2(values),
        _ => values.iter().map(|x| x.abs()).max_by(f64::total_cmp).unwrap_or(0.0),
    }
}

/// What clipping multiplies the gradients by. A NaN norm gives NaN.
pub fn clip_factor(norm: f64, max_norm: f64, epsilon: f64) -> f64 {
    (max_norm / (norm + epsilon)).clamp(0.0, 1.0)
}

pub fn scaled(values: &[f64], factor: f64) -> Vec<f64> {
    values.iter().map(|x| x * factor).collect()
}

/// `a·x + b·y`.
pub fn axpby(a: f64, x: &[f64], b: f64, y: &[f64]) -> Vec<f64> {
    assert_eq!(x.len(), y.len());
    x.iter().zip(y).map(|(x, y)| a * x + b * y).collect()
}

pub fn all_finite(lists: &[Vec<f64>]) -> bool {
    lists.iter().flatten().all(|x| x.is_finite())
}
