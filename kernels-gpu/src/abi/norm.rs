//! Arguments of the two passes of a norm: a partial result for each block, then their combination.

use super::{Chunk, Column, Flag, Ptr, Scalar};
use crate::rules::norm::NormKind;

/// The most partial results that one chunk gives for one norm.
pub const MAX_PARTIALS_PER_CHUNK: u32 = 4;

/// Tensors of more chunks than this are combined by a block, and the others by a warp.
pub const LONG_TENSOR_CHUNKS: u32 = 256;

/// The first pass, over `x·factor`. An absent tensor counts as zeros.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
#[allow(missing_docs)]
pub struct NormArgs {
    pub chunks: Ptr<Chunk>,
    pub chunk_count: u32,
    pub x: Column,
    pub factor: Scalar,
    /// When raised, every tensor counts as zeros.
    pub skip: Flag,
    /// Receives each chunk's sum of squares.
    pub squares: Ptr<f32>,
    /// Receives each chunk's largest magnitude, if the kernel finds those.
    pub maxima: Ptr<f32>,
}

/// One norm for the second pass to finish.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
#[allow(missing_docs)]
pub struct NormJob {
    pub kind: NormKind,
    /// `partials_per_chunk` values for each chunk.
    pub partials: Ptr<f32>,
    /// Receives the norm of all tensors together.
    pub total: Option<Ptr<f32>>,
    /// Receives one norm for each tensor.
    pub per_tensor: Option<Ptr<f32>>,
}

/// The second pass, launched with [`Self::blocks_per_job`] blocks for each of one or two jobs.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
#[allow(missing_docs)]
pub struct CombineArgs {
    pub jobs: [NormJob; 2],
    pub partials_per_chunk: u32,
    pub tensors: u32,
    /// Each tensor's first chunk, then the number of chunks.
    pub first_chunks: Ptr<u32>,
    /// The `long_count` tensors of more than [`LONG_TENSOR_CHUNKS`].
    pub long_tensors: Ptr<u32>,
    pub long_count: u32,
    /// Raised when a norm that is written is not finite.
    pub overflow: Flag,
}

impl CombineArgs {
    /// The threads in each block of the launch.
    pub const THREADS: u32 = 1024;

    /// A block for the total, one for each long tensor, and then a warp for each tensor.
    #[inline(always)]
    pub fn blocks_per_job(&self) -> u32 {
        let warps = Self::THREADS / crate::device::WARP_SIZE;
        if self.jobs[0].per_tensor.is_some() || self.jobs[1].per_tensor.is_some() {
            1 + self.long_count + self.tensors.div_ceil(warps)
        } else {
            1
        }
    }
}
