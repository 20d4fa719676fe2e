//! Arguments of attention, on any GPU.

use super::{Matrix, Ptr, VECTOR_BYTES, WideDivisor};
use crate::rules::attention::Mask;

/// The most queries or keys in a sequence. Sums of a few of them then fit in an `i32`.
pub const MAX_POSITIONS: u32 = 1 << 28;

/// A batch × position × head × width tensor of the kernel's type, whose last axis has no gaps.
/// Strides are in bytes. That of an axis of size 1 is [`VECTOR_BYTES`], and an input's may be 0.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
#[allow(missing_docs)]
pub struct Heads {
    pub address: u64,
    pub batch_stride: u64,
    pub position_stride: u64,
    pub head_stride: u64,
}

impl Heads {
    /// A gradient that was not asked for.
    pub const ABSENT: Self =
        Self { address: 0, batch_stride: 0, position_stride: 0, head_stride: 0 };

    /// Whether there is a tensor, even one with no elements.
    #[inline(always)]
    pub fn is_present(&self) -> bool {
        self.address != 0
    }

    /// Whether every row starts on a multiple of [`VECTOR_BYTES`].
    #[inline(always)]
    pub fn is_aligned(&self) -> bool {
        (self.address | self.batch_stride | self.position_stride | self.head_stride)
            .is_multiple_of(VECTOR_BYTES as u64)
    }

    /// One head of one sequence, as a matrix of this many positions and this width.
    #[inline(always)]
    pub fn matrix(&self, [sequence, head]: [u32; 2], shape: [u32; 2]) -> Matrix {
        let offset = u64::from(sequence) * self.batch_stride + u64::from(head) * self.head_stride;
        Matrix::new(self.address + offset, shape, self.position_stride)
    }
}

/// The sizes and settings of a call. The head's width is part of the kernel.
///
/// Only `queries` and `keys` can be 0. A grid with a block for each 16 queries or keys of every
/// query head has fewer than 2³¹ blocks.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct AttentionShape {
    /// The number of sequences.
    pub batch: u32,
    /// The heads of keys and values.
    pub key_heads: u32,
    /// The query heads that share each of those: query head `h` uses key head `h / group`.
    pub group: u32,
    /// The queries of a sequence, padding included.
    pub queries: u32,
    /// The keys of a sequence, padding included.
    pub keys: u32,
    /// Multiplies the scores. It is positive.
    pub scale: f32,
    /// Whether a query sees only the keys up to its own place.
    pub causal: bool,
    /// Each sequence's valid queries: any number, which is clamped to `0..=queries`.
    pub query_lengths: Option<Ptr<i32>>,
    /// Likewise for its keys.
    pub key_lengths: Option<Ptr<i32>>,
}

impl AttentionShape {
    /// The query heads.
    #[inline(always)]
    pub fn heads(&self) -> u32 {
        self.key_heads * self.group
    }

    /// Which keys each query of a sequence sees.
    ///
    /// # Safety
    /// The contract, and `sequence` is in the batch.
    #[inline(always)]
    pub unsafe fn mask(&self, sequence: u32) -> Mask {
        let valid = |lengths: Option<Ptr<i32>>, all: u32| match lengths {
            // SAFETY: the caller's conditions.
            Some(lengths) => (unsafe { lengths.read(sequence) }.max(0) as u32).min(all),
            None => all,
        };
        let queries = valid(self.query_lengths, self.queries);
        Mask::new(queries, valid(self.key_lengths, self.keys), self.causal)
    }

    /// Where a head's first query is in a batch × head × `rows` array.
    #[inline(always)]
    pub fn first_row(&self, [sequence, head]: [u32; 2], rows: u32) -> usize {
        (sequence * self.heads() + head) as usize * rows as usize
    }
}

/// The forward pass. Padding in the inputs may hold anything, and that of `y` receives zeros.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
#[allow(missing_docs)]
pub struct AttentionArgs {
    pub q: Heads,
    pub k: Heads,
    pub v: Heads,
    pub y: Heads,
    /// batch × head × query: the natural logarithm, and −∞ for a query that sees no key.
    pub log_sum_exp: Option<Ptr<f32>>,
    pub shape: AttentionShape,
}

/// The backward pass. Any gradient may be absent, and its padding receives zeros.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
#[allow(missing_docs)]
pub struct AttentionGradArgs {
    /// All inputs here, and `log_sum_exp` is present.
    pub forward: AttentionArgs,
    pub dy: Heads,
    pub dq: Heads,
    pub dk: Heads,
    pub dv: Heads,
    /// Scratch, aligned to 256, in which one kernel leaves each query's
    /// [`QueryTerms`](crate::rules::attention::QueryTerms) for the next: batch × head ×
    /// [`Self::term_rows`] of them.
    pub terms: Ptr<[f32; 2]>,
}

impl AttentionGradArgs {
    /// The terms of one head, which are padded so that any tile of queries has room.
    #[inline(always)]
    pub fn term_rows(queries: u32) -> u32 {
        queries.next_multiple_of(128)
    }
}

/// The order in which a kernel takes the tiles of all heads. A portable kernel has a block for each.
///
/// Under a causal mask the tiles differ in cost, so the grid starts with the costliest tile of every
/// head. If the heads' keys and values would not stay in the L2 cache, it does so for a section of
/// the heads at a time.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct TileOrder {
    /// The tiles of one head.
    pub tiles: u32,
    /// The tiles of all heads.
    pub len: u32,
    last_section: u32,
    /// The blocks of a whole section.
    section_blocks: WideDivisor,
    whole_sections: u32,
    /// The heads of a whole section, and of a shorter last one.
    section_heads: [WideDivisor; 2],
    /// The heads of one sequence.
    heads: WideDivisor,
    /// The heads for each key head.
    group: WideDivisor,
}

/// One block's place in a [`TileOrder`].
#[derive(Clone, Copy)]
pub struct TilePlace {
    /// The sequence and the head.
    pub head: [u32; 2],
    /// The sequence and the key head.
    pub key_head: [u32; 2],
    /// How many tiles of the head start before this one.
    pub rank: u32,
    /// How many sections come after its own.
    pub later_sections: u32,
}

impl TileOrder {
    /// For `tiles` in each head, `group` heads for each key head, and `section` key heads in a
    /// section. Only `tiles` may be 0.
    pub fn new(shape: &AttentionShape, tiles: u32, group: u32, section: u32) -> Self {
        let (key_heads, heads) = (shape.batch * shape.key_heads, section * group);
        Self {
            tiles,
            len: tiles * group * key_heads,
            last_section: (key_heads - 1) / section,
            section_blocks: WideDivisor::new(heads * tiles.max(1)),
            whole_sections: key_heads / section,
            section_heads: [heads, (key_heads % section * group).max(1)].map(WideDivisor::new),
            heads: WideDivisor::new(shape.key_heads * group),
            group: WideDivisor::new(group),
        }
    }

    /// Where block number `block` works.
    #[inline(always)]
    pub fn place(&self, block: u32) -> TilePlace {
        let ((section, within), [whole, last]) =
            (self.section_blocks.divide(block), self.section_heads);
        let (rank, head) = if section < self.whole_sections { whole } else { last }.divide(within);
        let (sequence, head) = self.heads.divide(section * whole.value + head);
        TilePlace {
            head: [sequence, head],
            key_head: [sequence, self.group.divide(head).0],
            rank,
            later_sections: self.last_section - section,
        }
    }
}

/// The argument of a portable kernel, for either pass.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
#[allow(missing_docs)]
pub struct PortableArgs<Pass> {
    pub pass: Pass,
    pub order: TileOrder,
}

/// The tiles of a portable kernel. A block keeps `rows` queries or keys, and walks over the others.
#[derive(Clone, Copy, Debug)]
pub struct AttentionTile {
    /// The positions that a block keeps.
    pub rows: u32,
    /// The other positions that it takes at once.
    pub step: u32,
    /// Whether the warps hold their rows in registers, instead of reading them at every step.
    pub holds_rows: bool,
    /// Blocks that must fit on a multiprocessor.
    pub min_blocks: u32,
}

impl AttentionTile {
    /// The warps of a block, which share out its rows.
    pub const WARPS: u32 = 4;

    /// For the forward pass, for the queries' gradient, and for the keys' and values'.
    ///
    /// With 32 rows a warp, each fragment read from shared memory serves two products. Only the
    /// forward pass has the registers for that at every width.
    pub const fn for_width(width: u32) -> [Self; 3] {
        const fn tile(rows: u32, step: u32, holds_rows: bool, min_blocks: u32) -> AttentionTile {
            AttentionTile { rows, step, holds_rows, min_blocks }
        }
        match width {
            128 => [tile(128, 64, false, 2), tile(64, 64, true, 2), tile(64, 64, false, 2)],
            _ => [tile(128, 64, true, 2), tile(64, 64, true, 3), tile(64, 64, true, 2)],
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn every_tile_has_one_block_whatever_the_sections() {
        let (batch, key_heads, group, tiles) = (3, 5, 2, 7);
        let shape = AttentionShape {
            batch,
            key_heads,
            group,
            queries: 0,
            keys: 0,
            scale: 1.0,
            causal: true,
            query_lengths: None,
            key_lengths: None,
        };
        for section in 1..=batch * key_heads {
            let (order, mut seen) =
                (TileOrder::new(&shape, tiles, group, section), BTreeSet::new());
            for block in 0..batch * shape.heads() * tiles {
                let TilePlace { head: [sequence, head], key_head, rank, .. } = order.place(block);
                assert!(sequence < batch && head < shape.heads() && rank < tiles);
                assert_eq!(key_head, [sequence, head / group]);
                assert!(seen.insert((sequence, head, rank)), "two blocks share a tile");
            }
        }
    }
}
