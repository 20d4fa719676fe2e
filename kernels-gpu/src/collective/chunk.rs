//! The element-wise loop, over one tensor or a whole list of them, of any length and alignment.
//!
//! A block takes a [`Span`]: part of one chunk of a list, or of a single tensor. Which thread gets
//! which element, and in what order, depends only on the element's index, so sums have the same bits
//! at every alignment.

use super::pack::Pack;
use crate::abi::{CHUNK_LEN, Chunk, MAX_BLOCKS_PER_CHUNK, Operand, Ptr};
use crate::device::opaque;
use crate::device::{WARP_SIZE, thread};
use crate::kernel::Bounds;
use crate::rules::Real;

/// The elements of one tensor that belong to this block. It may be empty.
#[derive(Clone, Copy)]
pub struct Span {
    /// The tensor's index in every column.
    pub tensor: u32,
    start: u64,
    len: u32,
}

impl Span {
    /// The first `len` elements of operands that the kernel found for itself.
    #[cfg(feature = "muon")]
    pub fn leading(len: u32) -> Self {
        Self { tensor: 0, start: 0, len }
    }

    pub fn is_empty(self) -> bool {
        self.len == 0
    }
}

/// One of a thread's packs.
#[derive(Clone, Copy)]
pub struct Place {
    /// Its first element's index in the tensor.
    pub index: u64,
    /// How many of its elements exist, from none to all.
    pub len: u32,
}

/// Work that takes a pack at a time, because it depends on neighbouring elements.
pub trait PackWork {
    /// A pack of each input.
    type Loaded: Copy;

    /// Starts reading.
    ///
    /// # Safety
    /// `place` is this thread's alone.
    unsafe fn load(&self, place: Place) -> Self::Loaded;

    /// Computes and writes.
    ///
    /// # Safety
    /// `loaded` is from `place`, and every lane of the warp makes this call.
    unsafe fn finish(&self, place: Place, loaded: Self::Loaded);
}

/// How a block covers its span: `THREADS` threads each take `PACKS` packs of `PACK_LEN` elements.
pub struct Tiling<const THREADS: u32, const PACK_LEN: usize, const PACKS: usize>;

impl<const THREADS: u32, const PACK_LEN: usize, const PACKS: usize>
    Tiling<THREADS, PACK_LEN, PACKS>
{
    /// Elements between one of a thread's packs and its next.
    const STRIDE: u32 = THREADS * PACK_LEN as u32;
    const SPAN_LEN: u32 = Self::STRIDE * PACKS as u32;
    const BLOCKS_PER_CHUNK: u32 = CHUNK_LEN / Self::SPAN_LEN;

    /// Bounds for a kernel with this tiling, leaving room for a block reduction.
    pub const fn bounds(min_blocks: u32) -> Bounds {
        assert!(CHUNK_LEN.is_multiple_of(Self::SPAN_LEN));
        assert!(Self::BLOCKS_PER_CHUNK <= MAX_BLOCKS_PER_CHUNK);
        let (shared_bytes, blocks_per_chunk) =
            (super::reduce::SHARED_BYTES, Self::BLOCKS_PER_CHUNK);
        Bounds { blocks_per_chunk, ..Bounds::new(THREADS, min_blocks, shared_bytes) }
    }

    /// Bounds for a kernel over a single tensor, which has no reduction.
    pub const fn single_bounds(min_blocks: u32) -> Bounds {
        assert!(CHUNK_LEN.is_multiple_of(Self::SPAN_LEN));
        Bounds { blocks_per_chunk: Self::BLOCKS_PER_CHUNK, ..Bounds::new(THREADS, min_blocks, 0) }
    }

    /// The span of block number `block`.
    ///
    /// # Safety
    /// `chunks` is live, and `block` is below its length times the blocks for each chunk.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn span(chunks: Ptr<Chunk>, block: u32) -> Span {
        // SAFETY: the caller's conditions.
        let chunk = unsafe { chunks.read(block / Self::BLOCKS_PER_CHUNK) };
        let offset = block % Self::BLOCKS_PER_CHUNK * Self::SPAN_LEN;
        let len = chunk.len.saturating_sub(offset).min(Self::SPAN_LEN);
        Span { tensor: chunk.tensor, start: chunk.start + u64::from(offset), len }
    }

    /// This block's span of a single tensor of `len` elements, which needs no table of chunks. The
    /// launch has [`Bounds::blocks_for`] that length.
    #[cfg_attr(gpu, inline(always))]
    pub fn span_of_single(len: u64) -> Span {
        let start = u64::from(thread::block_idx_x()) * u64::from(Self::SPAN_LEN);
        Span { tensor: 0, start, len: len.saturating_sub(start).min(Self::SPAN_LEN.into()) as u32 }
    }

    /// Whether every pack of `span` is whole.
    #[cfg_attr(gpu, inline(always))]
    pub fn fills(span: Span) -> bool {
        span.len == Self::SPAN_LEN
    }

    /// Does `work` on each of this thread's packs, with all their loads in flight at once.
    ///
    /// # Safety
    /// `span` is this block's alone and [filled](Self::fills), and every thread makes this call.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn whole_packs(span: Span, work: &impl PackWork) {
        let first = span.start + u64::from(thread::thread_idx_x() * PACK_LEN as u32);
        let place = |pack: usize| Place {
            index: first + pack as u64 * Self::STRIDE as u64,
            len: PACK_LEN as u32,
        };
        // SAFETY: the caller's conditions, and threads start a pack apart.
        unsafe {
            let mut loaded = [work.load(place(0)); PACKS];
            for pack in 1..PACKS {
                loaded[pack] = work.load(place(pack));
            }
            for pack in 0..PACKS {
                work.finish(place(pack), loaded[pack]);
            }
        }
    }

    /// Like [`Self::whole_packs`] for any span, one pack after another.
    ///
    /// # Safety
    /// As for that, though `span` need not be filled.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn ragged_packs(span: Span, work: &impl PackWork) {
        let warp_len = WARP_SIZE * PACK_LEN as u32;
        let mut offset = thread::thread_idx_x() * PACK_LEN as u32;
        while offset - offset % warp_len < span.len {
            let len = span.len.saturating_sub(offset).min(PACK_LEN as u32);
            let place = Place { index: span.start + u64::from(offset), len };
            // SAFETY: the caller's conditions, and a warp leaves the loop together.
            unsafe { work.finish(place, work.load(place)) };
            offset = opaque(offset + Self::STRIDE);
        }
    }

    /// For each of this thread's elements in order, reads `inputs`, calls `rule` and writes
    /// `outputs`.
    ///
    /// # Safety
    /// `span` is this block's alone, and every operand present is live and covers it. An output
    /// is exactly one of the inputs or overlaps nothing else in the launch.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn map<R: Real, const IN: usize, const OUT: usize>(
        span: Span,
        inputs: [Operand; IN],
        outputs: [Operand; OUT],
        mut rule: impl FnMut([R; IN]) -> [R; OUT],
    ) {
        let aligned = Pack::<PACK_LEN>::are_aligned::<R, _>(inputs)
            & Pack::<PACK_LEN>::are_aligned::<R, _>(outputs);
        let wide_len = if aligned { span.len - span.len % PACK_LEN as u32 } else { 0 };
        let first = thread::thread_idx_x() * PACK_LEN as u32;
        let start_of = |pack: usize| first + pack as u32 * Self::STRIDE;

        // Every load starts before the first is used, or too few bytes would be in flight.
        let mut loaded = [[Pack::<PACK_LEN>::ZERO; IN]; PACKS];
        for pack in 0..PACKS {
            if start_of(pack) < wide_len {
                // SAFETY: the pack is aligned, inside the span and this thread's alone.
                loaded[pack] = unsafe { load::<R, _, _>(inputs, span, start_of(pack)) };
            }
        }
        for pack in 0..PACKS {
            if start_of(pack) < wide_len {
                // SAFETY: as for the load.
                unsafe { finish(loaded[pack], inputs, outputs, span, start_of(pack), &mut rule) };
            }
        }

        // The ragged end of a tensor, or all of an unaligned one, goes an element at a time.
        if wide_len == span.len {
            return;
        }
        let mut offset = first;
        while offset < span.len {
            if offset >= wide_len {
                // SAFETY: the element is inside the span, and in one of this thread's packs.
                unsafe {
                    let element = load::<R, 1, _>(inputs, span, offset);
                    finish(element, inputs, outputs, span, offset, &mut rule);
                }
            }
            offset += 1;
            if offset.is_multiple_of(PACK_LEN as u32) {
                offset += Self::STRIDE - PACK_LEN as u32;
            }
        }
    }
}

impl<const THREADS: u32, const PACK_LEN: usize> Tiling<THREADS, PACK_LEN, 1> {
    /// Where this thread's one pack starts in a single tensor of `len` elements, if it has one.
    #[cfg_attr(gpu, inline(always))]
    pub fn own_pack(len: u64) -> Option<u64> {
        let (span, offset) = (Self::span_of_single(len), thread::thread_idx_x() * PACK_LEN as u32);
        (offset < span.len).then_some(span.start + u64::from(offset))
    }
}

/// # Safety
/// [`Pack::load`]'s conditions hold for every input, `offset` elements into `span`.
#[cfg_attr(gpu, inline(always))]
unsafe fn load<R: Real, const N: usize, const IN: usize>(
    inputs: [Operand; IN],
    span: Span,
    offset: u32,
) -> [Pack<N>; IN] {
    let mut packs = [Pack::ZERO; IN];
    for input in 0..IN {
        // SAFETY: the caller's conditions.
        packs[input] = unsafe { Pack::load::<R>(inputs[input], span.start + u64::from(offset)) };
    }
    packs
}

/// Decodes one pack of each input, applies `rule` to each element, and stores the results.
///
/// # Safety
/// [`Pack::store`]'s conditions hold for every output, `offset` elements into `span`.
#[cfg_attr(gpu, inline(always))]
unsafe fn finish<R: Real, const N: usize, const IN: usize, const OUT: usize>(
    packs: [Pack<N>; IN],
    inputs: [Operand; IN],
    outputs: [Operand; OUT],
    span: Span,
    offset: u32,
    rule: &mut impl FnMut([R; IN]) -> [R; OUT],
) {
    let mut values = [[R::ZERO; N]; IN];
    for input in 0..IN {
        values[input] = packs[input].decode(inputs[input].format());
    }
    let mut results = [[R::ZERO; N]; OUT];
    for element in 0..N {
        let result = rule(core::array::from_fn(|input| values[input][element]));
        for output in 0..OUT {
            results[output][element] = result[output];
        }
    }
    for output in 0..OUT {
        // SAFETY: the caller's conditions.
        unsafe { Pack::store(outputs[output], span.start + u64::from(offset), results[output]) };
    }
}
