//! Seeded initial parameters. A seed must give the same values in every release.
//!
//! They come from a named generator and IEEE arithmetic alone, since the platform's logarithm and
//! other crates' distributions may change in the last bit or altogether.

use fusedstep_kernels::rules::special::ln;
use rand::rngs::Xoshiro256PlusPlus;
use rand::{Rng, SeedableRng};

use super::parameters::{Parameters, round};
use crate::memory::host_vec;
use crate::{Float, Result, Stream, ViewMut};

/// Draws every parameter, in order, from one sequence.
pub fn draw<T: Float>(stream: &Stream, params: &mut Parameters<T>, seed: u64) -> Result<()> {
    let mut normals = standard_normals(seed);
    for (param, shape) in params.values().zip(params.shapes()) {
        // 2 / (outputs + inputs) for a weight, and 1 / outputs for a bias.
        let variance = shape.len() as f64 / shape.iter().sum::<usize>() as f64;
        let mut values = host_vec("an MLP's initial parameters", param.len())?;
        let drawn = normals.by_ref().take(param.len());
        values.extend(drawn.map(|normal| round::<T>(normal * variance.sqrt())));
        ViewMut::new(param).copy_from(stream, &values)?;
    }
    Ok(())
}

/// Marsaglia's polar method: each point that falls inside the unit circle gives two samples.
fn standard_normals(seed: u64) -> impl Iterator<Item = f64> {
    let mut generator = Xoshiro256PlusPlus::seed_from_u64(seed);
    let mut coordinate = move || (generator.next_u64() >> 11) as f64 * f64::EPSILON - 1.0;
    let points = std::iter::repeat_with(move || [coordinate(), coordinate()]);
    let pairs = points.filter_map(|[x, y]| {
        let square = x * x + y * y;
        let inside = square > 0.0 && square < 1.0;
        inside.then(|| (-2.0 * ln(square) / square).sqrt()).map(|factor| [x * factor, y * factor])
    });
    pairs.flatten()
}
