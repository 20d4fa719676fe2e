//! Arguments of the radix sort that groups equal ids.

use super::Ptr;

/// The bits of an id that one pass sorts by.
pub const RADIX_BITS: u32 = 8;

/// The values of such a digit. A block has a thread for each, and takes as many ids at a time.
pub const RADIX: u32 = 1 << RADIX_BITS;

/// The most blocks in a pass. Each reads every other's counts, so their number must be bounded.
pub const MAX_SORT_BLOCKS: u32 = 256;

/// An id, and where it stood before sorting.
#[derive(Clone, Copy, Debug)]
#[repr(C, align(8))]
#[allow(missing_docs)]
pub struct Occurrence {
    pub id: u32,
    pub position: u32,
}

/// One pass, whose two launches have `len.div_ceil(ids_per_block)` blocks.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct SortArgs {
    /// `len` ids of any value, which the first pass reads.
    pub ids: Ptr<i32>,
    /// What the previous pass wrote, if there was one.
    pub from: Option<Ptr<Occurrence>>,
    /// Receives `len` occurrences, in the order of their digits and otherwise as they were.
    pub to: Ptr<Occurrence>,
    /// [`RADIX`] for each block: how often each digit occurs among its ids.
    pub counts: Ptr<u32>,
    /// At most 2³⁰.
    pub len: u32,
    /// A multiple of [`RADIX`].
    pub ids_per_block: u32,
    /// Negative and greater ids become this.
    pub largest_id: u32,
    /// The digit's lowest bit.
    pub shift: u32,
}
