//! Chooses how blocks cover a layer. It depends only on the shape and type, and so do the bits.

use fusedstep_kernels::abi::{
    DEEP_ROW_PACKS, Divisor, MAX_DEEP_ROW_THREADS, MAX_SHORT_ROWS, ROW_PACKS, RowGeometry,
    Segments, ShortRowGeometry, TILE_THREADS, max_row_threads,
};

use super::Layer;
use super::tiles::Tiles;
use crate::DType;

pub const THREADS: u64 = TILE_THREADS as u64;
pub const WARP: u64 = 32;
/// The packs in a cache line.
pub const LINE_PACKS: u64 = 8;
/// What the L2 cache keeps between two reads, of the H100's 50 MB. Streaming the rest of a longer
/// tile takes the backward pass on 16 rows of 2²² `f32` from 401 to 385 µs.
pub const CACHED_KIB: u64 = 18 * 1024;

/// A team of four reads whole 32-byte sectors. On rows of 64 `f16` on an H100, the forward pass
/// takes 92 µs with it and 104 with eight, whose threads are half empty.
const SMALLEST_TEAM: u64 = 4;
/// Above this, only one or two teams fit on a multiprocessor, and memory idles while they sum.
const LARGE_TEAM: u64 = 512;
/// So each fetches a later row: one for each multiprocessor of an H100. There, that takes the
/// forward pass on rows of 11,264 `f32` from 33.8 to 32.8 µs.
const ROWS_AHEAD: u32 = 132;
/// Rows of up to this many packs would leave even the smallest team's threads mostly empty.
const SHORT_PACKS: u64 = 7;
/// A team reads a ragged row's two ends slowly, which matters up to about this many packs. It also
/// leaves a block of short rows at least eight, enough to make whole packs.
const SHORT_RAGGED_PACKS: u64 = 128;

pub enum Strategy {
    Rows(RowKernel, RowGeometry),
    ShortRows(ShortRowGeometry),
    Tiles(Tiles),
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum RowKernel {
    Plain,
    /// For long rows of `f32` going backward, of which too few would fit on a multiprocessor.
    Deep,
}

const _: () = assert!(
    max_row_threads(4, true) as usize * ROW_PACKS <= MAX_DEEP_ROW_THREADS as usize * DEEP_ROW_PACKS
);

/// A layer's sizes, and the elements in one 16-byte pack.
#[derive(Clone, Copy)]
pub struct Sizes {
    pub outer: u64,
    pub slices: u64,
    pub inner: u64,
    pub lanes: u64,
}

impl Sizes {
    pub fn len(self) -> u64 {
        self.outer * self.slices * self.inner
    }

    /// The fewest runs of `len` elements that make whole packs.
    pub fn runs_to_align(self, len: u64) -> u64 {
        self.lanes >> len.trailing_zeros().min(self.lanes.ilog2())
    }

    /// Whether contiguous slices start in the middle of packs.
    pub fn has_ragged_rows(self) -> bool {
        self.slices > 1 && !self.inner.is_multiple_of(self.lanes)
    }
}

pub fn choose(layer: &Layer, backward: bool) -> Strategy {
    let [outer, slices, inner] = [layer.outer, layer.slices, layer.inner].map(|size| size as u64);
    let lanes = 16 / layer.dtype().size() as u64;
    let sizes = Sizes { outer, slices, inner, lanes };
    let short_limit =
        lanes * if sizes.has_ragged_rows() { SHORT_RAGGED_PACKS } else { SHORT_PACKS };
    let row_packs = inner.div_ceil(lanes) + u64::from(sizes.has_ragged_rows());
    if outer > 1
        || row_packs > u64::from(max_row_threads(lanes as usize, backward)) * ROW_PACKS as u64
    {
        Strategy::Tiles(Tiles::new(sizes, backward))
    } else if (1..=short_limit).contains(&inner) {
        Strategy::ShortRows(short_rows(sizes))
    } else if backward && layer.dtype() == DType::F32 && row_packs > THREADS * ROW_PACKS as u64 {
        Strategy::Rows(RowKernel::Deep, rows(sizes, row_packs, DEEP_ROW_PACKS))
    } else {
        Strategy::Rows(RowKernel::Plain, rows(sizes, row_packs, ROW_PACKS))
    }
}

fn rows(sizes: Sizes, row_packs: u64, thread_packs: usize) -> RowGeometry {
    let needed = row_packs.div_ceil(thread_packs as u64).max(SMALLEST_TEAM);
    let team =
        if needed < WARP { needed.next_power_of_two() } else { needed.next_multiple_of(WARP) };
    RowGeometry {
        rows: sizes.slices,
        len: sizes.inner as u32,
        team: Divisor::new(team as u32),
        rows_per_block: (THREADS / team).max(1) as u32,
        rows_ahead: if team > LARGE_TEAM { ROWS_AHEAD } else { 0 },
        // A small team reads part of a cache line at a time, and comes back for the rest.
        streaming: team >= LINE_PACKS,
    }
}

fn short_rows(sizes: Sizes) -> ShortRowGeometry {
    let capacity = THREADS * ROW_PACKS as u64 * sizes.lanes;
    let unit = sizes.runs_to_align(sizes.inner);
    let rows_per_block = (capacity / sizes.inner).min(MAX_SHORT_ROWS.into()) / unit * unit;
    let segments = segments(rows_per_block, sizes.inner, 1);
    ShortRowGeometry { rows: sizes.slices, rows_per_block: rows_per_block as u32, segments }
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
