//! Whether a result matches its recording.

use anyhow::{Result, bail, ensure};
use approx::abs_diff_eq;
use fusedstep::DType;

use super::tensors::Recorded;

pub fn compare(ours: &[f64], expected: &Recorded, tolerance: Option<f64>) -> Result<()> {
    let Recorded { role, dtype, values, .. } = expected;
    let len = values.len();
    ensure!(ours.len() == len, "`{role}` has {} elements, not {len}", ours.len());
    let tolerance = match dtype {
        DType::F64 => tolerance.unwrap_or(1e-12),
        DType::F32 => tolerance.unwrap_or(3e-5),
        DType::F16 => tolerance.unwrap_or(2e-3),
        DType::Bf16 => tolerance.unwrap_or(1.6e-2),
        _ => 0.0,
    };
    let rms = finite_rms(values);
    let agree = |ours: f64, expected: f64| match expected.is_finite() {
        true => {
            abs_diff_eq!(ours, expected, epsilon = tolerance * expected.abs() + tolerance * rms)
        }
        false => !ours.is_finite(),
    };
    let wrong: Vec<_> = (0..len).filter(|&index| !agree(ours[index], values[index])).collect();
    let Some(&first) = wrong.first() else { return Ok(()) };
    bail!(
        "`{role}` differs in {} of {len} elements; element {first} is {:?}, not {:?}",
        wrong.len(),
        ours[first],
        values[first]
    )
}

/// The root mean square of the finite values. It uses `hypot`, because a sum of squares that
/// overflowed would make the tolerance infinite.
fn finite_rms(values: &[f64]) -> f64 {
    let finite = || values.iter().filter(|value| value.is_finite());
    let root_count = (finite().count() as f64).sqrt();
    finite().fold(0.0, |rms, value| (value / root_count).hypot(rms))
}
