//! The epilogue that adds a residual to a linear layer's results.

use super::{EpilogueArgs, Matrix};

/// Adds a bias, rounds, and adds a matrix, so the results are those of two separate operations.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct AddResidual {
    /// One row, or absent.
    pub bias: Matrix,
    /// Shaped like `C`.
    pub residual: Matrix,
}

impl EpilogueArgs for AddResidual {
    #[inline(always)]
    fn source(&self) -> Matrix {
        self.residual
    }
}
