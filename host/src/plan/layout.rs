//! What depends only on the tensors' lengths: the chunks, and where things go in the scratch.

use fusedstep_kernels::abi::{
    CHUNK_LEN, Chunk, LONG_TENSOR_CHUNKS, MAX_BLOCKS_PER_CHUNK, MAX_PARTIALS_PER_CHUNK, StepSlot,
};

use crate::memory::{Array, host_vec};
use crate::{Error, Result, Stream};

/// Keeps every grid, and every index of a partial result, below 2³¹.
const MAX_CHUNKS: u64 = i32::MAX as u64 / MAX_BLOCKS_PER_CHUNK as u64;

/// The widest load that a kernel makes.
const SCRATCH_ALIGNMENT: usize = 16;

pub struct Layout {
    pub chunks: Array<Chunk>,
    /// Each tensor's first chunk, then the number of chunks.
    pub first_chunks: Array<u32>,
    pub long_tensors: Array<u32>,
    pub scratch: ScratchMap,
}

/// Byte offsets into a binding's scratch, which starts with a step for each tensor.
pub struct ScratchMap {
    /// Room for two norms' partial results.
    pub partials: [usize; 2],
    /// Room for two norms of each tensor.
    pub norms: [usize; 2],
    /// The size of it all.
    pub bytes: usize,
}

impl ScratchMap {
    fn new(tensors: usize, chunks: usize) -> Self {
        let mut end = tensors * size_of::<StepSlot>();
        let mut place = |floats: usize| {
            let start = end.next_multiple_of(SCRATCH_ALIGNMENT);
            end = start + floats * size_of::<f32>();
            start
        };
        let partials = [chunks * MAX_PARTIALS_PER_CHUNK as usize; 2].map(&mut place);
        let norms = [tensors; 2].map(place);
        Self { partials, norms, bytes: end }
    }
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
            scratch: ScratchMap::new(lengths.len(), chunks.len()),
        })
    }
}
