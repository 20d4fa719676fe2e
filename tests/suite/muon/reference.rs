//! Muon in `f64`, and in PyTorch's own arithmetic, from their definitions.

use std::f64::consts::TAU;

use fusedstep::{AdjustLr, Muon, bf16};
use ndarray::{Array1, Array2};

use crate::support::Values;

pub type Matrix = Array2<f64>;

pub fn matrix([rows, columns]: [usize; 2], values: &[f64]) -> Matrix {
    Array2::from_shape_vec((rows, columns), values.into()).unwrap()
}

pub fn flat(matrix: &Matrix) -> Vec<f64> {
    matrix.iter().copied().collect()
}

fn norm(matrix: &Matrix) -> f64 {
    matrix.iter().map(|x| x * x).sum::<f64>().sqrt()
}

/// `‖found − exact‖ / ‖exact‖`.
pub fn distance(found: &Matrix, exact: &Matrix) -> f64 {
    norm(&(found - exact)) / norm(exact)
}

/// The iteration of `u`, with every stored number passed through `round`.
fn iterate(settings: &Muon, u: &Matrix, round: fn(f64) -> f64) -> Matrix {
    if u.nrows() > u.ncols() {
        return iterate(settings, &u.t().to_owned(), round).reversed_axes();
    }
    let x = u.mapv(round);
    let mut x = (&x / round(norm(&x)).max(settings.epsilon)).mapv(round);
    for step in 0..settings.ns_steps {
        let [a, b, c] = settings.ns_coefficients[step.min(settings.ns_coefficients.len() - 1)];
        let gram = x.dot(&x.t()).mapv(round);
        let polynomial = (b * &gram + c * gram.dot(&gram)).mapv(round);
        x = (a * &x + polynomial.dot(&x)).mapv(round);
    }
    x
}

/// `O`, without rounding.
pub fn exact(settings: &Muon, u: &Matrix) -> Matrix {
    iterate(settings, u, |x| x)
}

/// `O`, rounded to `bf16` wherever `torch.optim.Muon` rounds it.
pub fn as_pytorch(settings: &Muon, u: &Matrix) -> Matrix {
    iterate(settings, u, |x| bf16::from_f64(x).into())
}

/// `s`, for a matrix with a row for each output.
pub fn adjustment(settings: &Muon, matrix: &Matrix) -> f64 {
    let (outputs, inputs) = (matrix.nrows() as f64, matrix.ncols() as f64);
    match settings.adjust_lr {
        AdjustLr::Original => (outputs / inputs).max(1.0).sqrt(),
        AdjustLr::MatchRmsAdamw => 0.2 * outputs.max(inputs).sqrt(),
        _ => (outputs / inputs).sqrt(),
    }
}

/// One step on a weight and its momentum.
pub fn step(settings: &Muon, [weight, momentum]: [&mut Matrix; 2], grad: &Matrix) {
    let mu = settings.momentum;
    *momentum = mu * &*momentum + (1.0 - mu) * grad;
    let u = if settings.nesterov { mu * &*momentum + (1.0 - mu) * grad } else { momentum.clone() };
    let step = settings.lr * adjustment(settings, grad) * exact(settings, &u);
    *weight = (1.0 - settings.lr * settings.weight_decay) * &*weight - step;
}

/// A bound on the largest singular value, within a few thousandths: the norm of a high power of the
/// Gram matrix, to the inverse power.
pub fn spectral_norm(matrix: &Matrix) -> f64 {
    let (mut power, mut bound) = (matrix.dot(&matrix.t()), 1.0);
    for squarings in 1..=10 {
        let size = norm(&power);
        bound *= size.powf(0.5_f64.powi(squarings));
        power = power.dot(&power) / (size * size);
    }
    bound
}

/// Normally distributed values that an `f32` holds.
pub fn gaussian(values: &mut Values, shape: [usize; 2]) -> Matrix {
    let uniform = values.within(f64::MIN_POSITIVE..1.0, 2 * shape[0] * shape[1]);
    let normal = |pair: &[f64]| ((-2.0 * pair[0].ln()).sqrt() * (TAU * pair[1]).cos()) as f32;
    matrix(shape, &uniform.chunks(2).map(|pair| normal(pair).into()).collect::<Vec<_>>())
}

/// A sum of random outer products, with the `weight` of each as a function of its number and of
/// their count. Its singular values fall as those weights do.
pub fn with_spectrum(
    values: &mut Values,
    [rows, columns]: [usize; 2],
    weight: fn(f64, f64) -> f64,
) -> Matrix {
    let order = rows.min(columns);
    let weights = Array1::from_iter((0..order).map(|i| weight(i as f64, order as f64)));
    let left = gaussian(values, [rows, order]) * weights;
    left.dot(&gaussian(values, [order, columns])).mapv(|x| f64::from(x as f32))
}
