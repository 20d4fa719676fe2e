//! Lays matrices out in scratch memory.

use fusedstep_kernels::abi::{Matrix, VECTOR_BYTES};

use crate::{Error, Result, memory};

/// Matrices start this far apart, so that tiles cover whole cache lines.
const LINE_BYTES: u64 = memory::LINE_BYTES as u64;

/// Hands out matrices one after another. Their rows are padded to whole vectors, so that a width
/// like 1 or 10 does not keep a GEMM from the fast kernels.
///
/// Running the same code with a cursor from 0 measures the scratch that it needs. The address
/// saturates, so an impossible size ends in an error from [`Self::bytes`].
#[derive(Clone, Copy)]
pub struct Cursor {
    pub address: u64,
}

impl Cursor {
    pub fn skip(&mut self, bytes: u64) {
        self.address = self.address.saturating_add(bytes);
    }

    /// At the next start of a cache line.
    pub fn aligned(self) -> Self {
        Self { address: self.address.checked_next_multiple_of(LINE_BYTES).unwrap_or(u64::MAX) }
    }

    /// A matrix with elements of `size` bytes.
    pub fn matrix(&mut self, shape: [u32; 2], size: u32) -> Matrix {
        Matrix { batch_stride: 0, ..self.batch(1, shape, size) }
    }

    /// `count` such matrices.
    pub fn batch(&mut self, count: u32, shape @ [rows, columns]: [u32; 2], size: u32) -> Matrix {
        let pitch = (u64::from(columns) * u64::from(size)).next_multiple_of(VECTOR_BYTES.into());
        let batch_stride = (u64::from(rows) * pitch).next_multiple_of(LINE_BYTES);
        let first = Matrix { batch_stride, ..Matrix::new(self.address, shape, pitch) };
        self.skip(batch_stride.saturating_mul(count.into()));
        first
    }

    /// The bytes that a cursor from 0 has passed. An error calls them `what`.
    pub fn bytes(self, what: &'static str) -> Result<usize> {
        let limit = isize::MAX as u64;
        if self.address > limit {
            return Err(Error::TooLarge { what, limit });
        }
        Ok(self.address as usize)
    }
}
