//! A layer's sizes, as every strategy needs them.

use fusedstep_kernels::abi::{Divisor, Segments, TILE_THREADS};

pub const THREADS: u64 = TILE_THREADS as u64;

/// The layer is `outer × slices × inner`, and a 16-byte pack has `pack_len` elements.
#[derive(Clone, Copy)]
pub struct Sizes {
    pub outer: u64,
    pub slices: u64,
    pub inner: u64,
    pub pack_len: u64,
}

impl Sizes {
    pub fn len(self) -> u64 {
        self.outer * self.slices * self.inner
    }

    /// The fewest runs of `len` elements that make whole packs.
    pub fn runs_to_align(self, len: u64) -> u64 {
        self.pack_len >> len.trailing_zeros().min(self.pack_len.ilog2())
    }

    /// Whether contiguous slices start in the middle of packs.
    pub fn has_ragged_rows(self) -> bool {
        self.slices > 1 && !self.inner.is_multiple_of(self.pack_len)
    }
}

/// For `depth` rows of `slices` slices that are each `inner` values wide.
pub fn segments(slices: u64, inner: u64, depth: u64) -> Segments {
    let count = depth * inner;
    let team: u32 = 1 << (THREADS / slices).clamp(1, count).ilog2();
    Segments {
        period: Divisor::new((slices * inner) as u32),
        inner: Divisor::new(inner as u32),
        count: count as u32,
        team: Divisor::new(team),
    }
}
