//! What depends only on the tensors' lengths: the chunks, and the scratch for norms.

use fusedstep_kernels::abi::{
    CHUNK_LEN, Chunk, LONG_TENSOR_CHUNKS, MAX_BLOCKS_PER_CHUNK, MAX_PARTIALS_PER_CHUNK,
};

use crate::memory::{Array, host_vec};
use crate::{Error, Result, Stream};

/// Keeps every grid, and every index of a partial result, below 2³¹.
const MAX_CHUNKS: u64 = i32::MAX as u64 / MAX_BLOCKS_PER_CHUNK as u64;

pub struct Layout {
    pub chunks: Array<Chunk>,
    /// Each tensor's first chunk, then the number of chunks.
    pub first_chunks: Array<u32>,
    pub long_tensors: Array<u32>,
    /// Room for two norms' partial results.
    pub partials: [Array<f32>; 2],
    /// Room for two norms of each tensor.
    pub norms: [Array<f32>; 2],
}

impl Layout {
    pub fn new(stream: &Stream, lengths: &[usize]) -> Result<Self> {
        const WHAT: &str = "a plan's tables";
        let chunks_of = |len: usize| (len as u64).div_ceil(CHUNK_LEN.into());
        let chunk_count =
            lengths.iter().fold(0_u64, |sum, &len| sum.saturating_add(chunks_of(len)));
        if chunk_count > MAX_CHUNKS || lengths.len() as u64 > MAX_CHUNKS {
            let limit = MAX_CHUNKS * u64::from(CHUNK_LEN);
            return Err(Error::TooLarge {
                what: "the number of elements, in whole chunks,",
                limit,
            });
        }
        stream.eager("allocating")?;
        let scratch = |len| Array::uninit(stream.device(), WHAT, len);
        let partial_count = chunk_count as usize * MAX_PARTIALS_PER_CHUNK as usize;
        let partials = [scratch(partial_count)?, scratch(partial_count)?];

        let (mut chunks, mut first_chunks, mut long_tensors) =
            (host_vec(WHAT, chunk_count as usize)?, vec![0], Vec::new());
        for (tensor, &len) in (0..).zip(lengths) {
            chunks.extend((0..len as u64).step_by(CHUNK_LEN as usize).map(|start| Chunk {
                start,
                tensor,
                len: (len as u64 - start).min(CHUNK_LEN.into()) as u32,
            }));
            first_chunks.push(chunks.len() as u32);
            if chunks_of(len) > LONG_TENSOR_CHUNKS.into() {
                long_tensors.push(tensor);
            }
        }
        Ok(Self {
            chunks: Array::from_slice(stream, WHAT, &chunks)?,
            first_chunks: Array::from_slice(stream, WHAT, &first_chunks)?,
            long_tensors: Array::from_slice(stream, WHAT, &long_tensors)?,
            partials,
            norms: [scratch(lengths.len())?, scratch(lengths.len())?],
        })
    }
}
