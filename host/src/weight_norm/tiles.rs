//! Cuts a layer into tiles, and the tiles into blocks' jobs. The kernels' `weight_norm/tiles.rs` has
//! a diagram.

use std::ops::RangeInclusive;

use fusedstep_kernels::abi::{Divisor, MAX_TILE_SLICES, Role, TileGeometry, TileJob, tile_packs};

use super::cache::Cache;
use super::sizes::{Sizes, THREADS, segments};
use crate::rows::{LINE_PACKS, WARP};

// The timings here are of `f32` on an H100.

/// What a full applying block reads.
pub const BLOCK_KIB: u64 = 32;
/// A summing block pays for a reduction and a fence, so it takes at least twice the rows.
const LEAST_ROUNDS: u64 = 2;
/// One block adds up a tile's partial sums while the others wait, so they are kept to about this.
const PARTIAL_SUMS: u64 = 32_768;
/// The limit on a tile's summing blocks stays in this range, to keep the GPU busy.
const SUMMING_BLOCKS: RangeInclusive<u64> = 128..=4096;

/// Keeps the numbers of copied slices within what a [`Divisor`] divides.
const MAX_COPIED_SLICES: u64 = 8192;

/// A layer as tiles. Each is a matrix, of which a block covers `width` columns and `height` rows
/// with one pack a thread.
#[derive(Clone, Copy)]
pub struct Tiles {
    /// With the copies side by side.
    sizes: Sizes,
    /// See [`TileGeometry::copies`].
    pub copies: u64,
    /// The layer's elements, which may leave the last row of copies short.
    len: u64,
    packs: u64,
    pub shape: Shape,
    tile_slices: u64,
    /// The columns that a block covers of each slice.
    slice_width: u64,
    width: u64,
    height: u64,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Shape {
    /// The tile is contiguous, and wraps at a block's width.
    Wrapped,
    /// The tile is some columns of the layer, from its top to its bottom.
    Columns,
}

impl Tiles {
    pub fn new(sizes: Sizes, backward: bool) -> Self {
        let plain = Self::plain(sizes, backward);
        let copies = sizes.runs_to_align(sizes.slices * sizes.inner);
        let idle_elements = 4 * plain.width * plain.height < 3 * THREADS * sizes.pack_len;
        let wasteful =
            sizes.outer > 1 && copies > 1 && (plain.shape == Shape::Columns || idle_elements);
        // This choice changes the order of the sums, so it must not depend on the device's own cache.
        if !(wasteful && plain.exceeds(Cache::H100) && sizes.slices <= MAX_COPIED_SLICES) {
            return plain;
        }
        // Ragged rows, laid side by side until they make whole packs. All tiles must then be
        // summed before any is applied, which costs nothing when the cache is no help anyway.
        let wider =
            Sizes { outer: sizes.outer.div_ceil(copies), slices: sizes.slices * copies, ..sizes };
        Self { copies, len: sizes.len(), ..Self::columns(wider, plain.packs, WARP) }
    }

    fn plain(sizes: Sizes, backward: bool) -> Self {
        let Sizes { outer, slices, inner, pack_len } = sizes;
        let (packs, period, block_len) =
            (tile_packs(backward) as u64, slices * inner, THREADS * pack_len);
        let wrapped = |tile_slices, slice_width, width| Self {
            sizes,
            copies: 1,
            len: sizes.len(),
            packs,
            shape: Shape::Wrapped,
            tile_slices,
            slice_width,
            width,
            height: 1,
        };
        let narrowest = pack_len * LINE_PACKS;
        if outer == 1 {
            wrapped(1, block_len, block_len)
        } else if period <= narrowest || (period <= THREADS && !period.is_multiple_of(narrowest)) {
            // One tile, at a width that keeps each element on one slice.
            let unit = period * sizes.runs_to_align(period);
            wrapped(slices, inner, block_len / unit * unit)
        } else {
            // One cache line wide, since narrow tiles stay cached. Ragged ones are wider, so that
            // their edges waste fewer elements.
            Self::columns(
                sizes,
                packs,
                if period.is_multiple_of(pack_len) { LINE_PACKS } else { WARP },
            )
        }
    }

    /// Tiles that are at least `least_packs` wide, where the layer is.
    fn columns(sizes: Sizes, packs: u64, least_packs: u64) -> Self {
        let Sizes { outer, slices, inner, pack_len } = sizes;
        let pitch = slices * inner;
        let ragged_pitch = !pitch.is_multiple_of(pack_len);
        // Narrow, unless wide slices would waste elements, or few rows waste threads.
        let wanted = [
            least_packs,
            (4 * inner).div_ceil(pack_len).next_power_of_two(),
            THREADS / outer.div_ceil(packs).next_power_of_two(),
        ];
        // A thread's rows must be whole packs apart, and no row needs more threads than it has packs.
        let row_packs = pitch.div_ceil(pack_len) + u64::from(ragged_pitch);
        let most = (THREADS / sizes.runs_to_align(pitch)).min(row_packs.next_power_of_two());
        let row_threads = wanted.into_iter().fold(1, u64::max).min(most);
        let (height, capacity) = (THREADS / row_threads, row_threads * pack_len);

        // Tiles that start mid-pack touch one pack more.
        let max_slices = if outer <= height * packs { MAX_TILE_SLICES.into() } else { THREADS };
        let unit = sizes.runs_to_align(inner);
        let aligned_slices =
            if ragged_pitch { 0 } else { (capacity / inner).min(max_slices) / unit * unit };
        let ragged_slices = ((capacity - pack_len) / inner).min(max_slices);
        let (tile_slices, slice_width) = match (aligned_slices, ragged_slices) {
            (0, 0) => {
                let usable = if unit == 1 { capacity } else { capacity - pack_len };
                (1, inner.div_ceil(inner.div_ceil(usable)).next_multiple_of(pack_len))
            }
            // Evenly, so that the last tile's blocks are not nearly empty.
            (0, most) => (slices.div_ceil(slices.div_ceil(most)), inner),
            (most, _) => {
                (slices.div_ceil(slices.div_ceil(most)).next_multiple_of(unit).min(slices), inner)
            }
        };
        Self {
            sizes,
            copies: 1,
            len: sizes.len(),
            packs,
            shape: Shape::Columns,
            tile_slices,
            slice_width,
            width: tile_slices * slice_width,
            height,
        }
    }

    pub fn count(&self) -> u64 {
        self.sizes.slices.div_ceil(self.tile_slices)
    }

    fn pitch(&self) -> u64 {
        if self.shape == Shape::Wrapped { self.width } else { self.sizes.slices * self.sizes.inner }
    }

    /// The elements in a wrapped tile.
    fn wrapped_len(&self) -> u64 {
        self.sizes.outer * self.tile_slices * self.sizes.inner
    }

    /// The most rows in a tile.
    fn rows(&self) -> u64 {
        if self.shape == Shape::Columns {
            return self.sizes.outer;
        }
        let ragged = self.sizes.outer == 1 && self.sizes.has_ragged_rows();
        (self.wrapped_len() + if ragged { self.sizes.pack_len - 1 } else { 0 }).div_ceil(self.width)
    }

    /// The blocks side by side across a tile: several only for one wide slice.
    fn blocks_across(&self) -> u64 {
        if self.shape == Shape::Wrapped { 1 } else { self.sizes.inner.div_ceil(self.slice_width) }
    }

    /// The rows that a block of this role takes.
    pub fn rows_of(&self, role: Role) -> u64 {
        let in_registers = self.height * self.packs;
        if role == Role::Apply {
            return in_registers;
        }
        let max_parts =
            (PARTIAL_SUMS / self.tile_slices).clamp(*SUMMING_BLOCKS.start(), *SUMMING_BLOCKS.end());
        let rounds =
            self.rows().div_ceil(in_registers).div_ceil(max_parts.div_ceil(self.blocks_across()));
        in_registers * rounds.max(LEAST_ROUNDS)
    }

    /// A tile's blocks of one role.
    pub fn blocks_of(&self, role: Role) -> u64 {
        self.rows().div_ceil(self.rows_of(role)) * self.blocks_across()
    }

    pub fn is_split(&self) -> bool {
        self.blocks_of(Role::Apply) > 1 || self.copies > 1
    }

    pub fn blocks(&self) -> u64 {
        let summing = if self.is_split() { self.blocks_of(Role::Sum) } else { 0 };
        self.count().saturating_mul(summing + self.blocks_of(Role::Apply))
    }

    /// The sums in the scratch of a split layer.
    pub fn scratch_len(&self) -> u64 {
        self.count() * (self.blocks_of(Role::Sum) + 1) * self.tile_slices
    }

    pub fn geometry(&self, first_counter: u32, first_sum: u64) -> TileGeometry {
        let Self { tile_slices, slice_width, width, height, .. } = *self;
        let copied = self.copies > 1;
        TileGeometry {
            pitch: self.pitch(),
            tile_slices: tile_slices as u32,
            width: width as u32,
            height_log2: height.ilog2(),
            row_threads_log2: (THREADS / height).ilog2(),
            segments: segments(
                tile_slices,
                slice_width,
                height * width / (tile_slices * slice_width),
            ),
            final_segments: segments(tile_slices, 1, (THREADS / tile_slices).max(1)),
            summing_blocks: self.blocks_of(Role::Sum) as u32,
            waiters: (self.blocks_of(Role::Apply) * if copied { self.count() } else { 1 }) as u32,
            copies: self.copies as u32,
            true_slices: Divisor::new(
                if copied { self.sizes.slices / self.copies } else { 1 } as u32
            ),
            tiles: self.count() as u32,
            first_counter,
            first_sum,
        }
    }

    pub fn job(&self, layer: u32, role: Role, block_rows: u64, tile: u64, part: u64) -> TileJob {
        let Sizes { slices, inner, pack_len, .. } = self.sizes;
        let slices = self.tile_slices.min(slices - tile * self.tile_slices);
        let origin = tile * self.tile_slices * inner;
        let (top, left) =
            (part / self.blocks_across() * block_rows, part % self.blocks_across() * self.width);
        // A wrapped tile's matrix starts with the pack that holds its first element.
        let (head, end, columns) = match self.shape {
            Shape::Wrapped => (origin % pack_len, origin + self.wrapped_len(), self.width),
            Shape::Columns => (0, self.len, self.width.min(slices * inner - left)),
        };
        let start = origin - head + top * self.pitch() + left;
        let rows = end.saturating_sub(start).div_ceil(self.pitch()).min(block_rows);
        let last_row_len = end.saturating_sub(start + rows.saturating_sub(1) * self.pitch());
        TileJob {
            start,
            layer,
            tile: tile as u32,
            part: part as u32,
            rows: rows as u32,
            last_row_len: last_row_len.min(u16::MAX.into()) as u16,
            columns: columns as u16,
            slices: slices as u16,
            head: if top == 0 { head as u8 } else { 0 },
            role,
        }
    }

    pub fn tile_kib(&self) -> u64 {
        BLOCK_KIB * self.blocks_of(Role::Apply)
    }

    /// Whether even one tile is too large to be read again from the cache. Ragged ones share cache
    /// lines with their neighbours, so they need the room of two.
    pub fn exceeds(&self, cache: Cache) -> bool {
        self.tile_kib() << u32::from(!self.pitch().is_multiple_of(self.sizes.pack_len))
            > cache.kept_kib()
    }
}
