//! What the layers that run GEMMs share.

use fusedstep_kernels::abi::{MAX_EXTENT, Matrix, Operand};

use crate::gemm::SplitLimits;
use crate::{Result, settings};

/// A width of 576 has three tiles across, so its slices often come out even only in three waves.
pub const SPLIT_LIMITS: SplitLimits = SplitLimits { bytes: 64 << 20, waves: 3 };

/// Checks a matrix's extent, which the caller knows as `setting`.
pub fn checked_extent(setting: &str, extent: usize) -> Result<u32> {
    let in_range = (1..=MAX_EXTENT as usize).contains(&extent);
    settings::require(setting, extent, in_range, "a number from 1 to 2^30")
        .map(|extent| extent as u32)
}

/// A tensor as a matrix of this shape with no gaps. `check` is given the length that it must have.
pub fn packed(
    shape @ [rows, columns]: [u32; 2],
    check: impl FnOnce(usize) -> Result<Operand>,
) -> Result<Matrix> {
    let tensor = check(rows as usize * columns as usize)?;
    if !tensor.is_present() {
        return Ok(Matrix::ABSENT);
    }
    let pitch = u64::from(columns) * u64::from(tensor.format().size());
    Ok(Matrix::new(tensor.address(), shape, pitch))
}
