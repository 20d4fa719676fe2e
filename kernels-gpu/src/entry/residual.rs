//! The epilogue that adds a residual to a linear layer's results.

use super::gemm::{Epilogue, rounded};
use crate::abi::{AddResidual, Matrix};
use crate::collective::matrix::vector::Vector;
use crate::rules::Stored;

impl Epilogue for AddResidual {
    const MAY_ADD_ROW: bool = true;
    const MAY_HAVE_SOURCE: bool = true;

    #[cfg_attr(gpu, inline(always))]
    fn added_row(&self) -> Matrix {
        self.bias
    }

    #[cfg_attr(gpu, inline(always))]
    unsafe fn apply<T: Stored>(
        &self,
        batch_index: u32,
        at: [u32; 2],
        vector: Vector<T>,
    ) -> Vector<T> {
        // SAFETY: the caller's conditions.
        let residual = unsafe { Vector::<T>::load(&self.residual.in_batch(batch_index), at) };
        let (rounded, residual) = (vector.values(), residual.values());
        Vector::from_fn(|i| rounded[i] + residual[i])
    }

    #[cfg_attr(gpu, inline(always))]
    fn combine<T: Stored>(sum: f32, residual: f32) -> f32 {
        rounded::<T>(sum) + residual
    }
}
