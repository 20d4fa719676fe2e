//! What depends only on the tensors' lengths: the chunks, and where things go in the scratch.

use fusedstep_kernels::abi::{
    CHUNK_LEN, Chunk, LONG_TENSOR_CHUNKS, MAX_BLOCKS_PER_CHUNK, MAX_PARTIALS_PER_CHUNK,
};

use crate::memory::{Array, host_vec};
use crate::{Error, Result, Stream};

/// The most elements in a plan: 512 GiB even at half precision, which is more than any GPU holds.
/// The tables grow with the elements, so a mistyped length must fail before they are made.
const MAX_ELEMENTS: u64 = 1 << 38;
const MAX_CHUNKS: u64 = MAX_ELEMENTS / CHUNK_LEN as u64;
// Kernels index blocks and partial results with 32 bits.
const _: () = assert!(MAX_CHUNKS * (MAX_BLOCKS_PER_CHUNK as u64) < 1 << 31);

/// The most tensors in one list: thousands of times what a large model has.
const MAX_TENSORS: usize = 1 << 22;

/// Collects a caller's list with an entry for each tensor. It stops at the limit, so that a huge or
/// endless iterator gets an error before it can fill the host's memory.
pub fn collect_tensors<T>(items: impl IntoIterator<Item = T>) -> Result<Vec<T>> {
    let items = items.into_iter();
    check_count(items.size_hint().0)?;
    let items: Vec<_> = items.take(MAX_TENSORS + 1).collect();
    check_count(items.len()).map(|()| items)
}

fn check_count(tensors: usize) -> Result<()> {
    if tensors > MAX_TENSORS {
        return Err(Error::TooLarge { what: "the number of tensors", limit: MAX_TENSORS as u64 });
    }
    Ok(())
}

fn chunks_of(len: usize) -> u64 {
    (len as u64).div_ceil(CHUNK_LEN.into())
}

/// How many chunks tensors of these lengths have, unless they are more than a plan can take.
pub fn count_chunks(lengths: &[usize]) -> Result<u64> {
    check_count(lengths.len())?;
    let chunks = lengths.iter().fold(0_u64, |sum, &len| sum.saturating_add(chunks_of(len)));
    if chunks > MAX_CHUNKS {
        let what = "the number of elements, with each length rounded up to a multiple of 8,192,";
        return Err(Error::TooLarge { what, limit: MAX_ELEMENTS });
    }
    Ok(chunks)
}

/// The scratch at the start of a plan's own that an operation may use for each tensor.
pub const SCRATCH_BYTES_PER_TENSOR: usize = 112;

/// The widest load that a kernel makes.
const SCRATCH_ALIGNMENT: usize = 16;

pub struct Layout {
    pub chunks: Array<Chunk>,
    /// Each tensor's first chunk, then the number of chunks.
    pub first_chunks: Array<u32>,
    pub long_tensors: Array<u32>,
    pub scratch: ScratchMap,
}

/// Byte offsets into a binding's scratch, which starts with [`SCRATCH_BYTES_PER_TENSOR`] for each
/// tensor.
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
        let mut end = tensors * SCRATCH_BYTES_PER_TENSOR;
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
        let chunk_count = count_chunks(lengths)?;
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
