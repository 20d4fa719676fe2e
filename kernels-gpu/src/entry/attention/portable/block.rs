//! What the three kernels share: their shared memory, their pipeline and their two kinds of product.
//!
//! ```text
//! shared memory:  | kept tiles: 1 or 2 | stage 0: 2 tiles | stage 1: 2 tiles | each stage's terms |
//! ```

use core::marker::PhantomData;

use crate::abi::{AttentionTile, Heads, NN, NT};
use crate::collective::matrix::accumulator::{Accumulator, load_operand};
use crate::collective::matrix::tile::{Team, Tile};
use crate::device::{Reuse, WARP_SIZE, afresh, copy, opaque, thread, warp};
use crate::kernel::Bounds;
use crate::rules::Stored;
use crate::rules::attention::QueryTerms;
use crate::shapes::STEP_BYTES;

const THREADS: u32 = AttentionTile::WARPS * WARP_SIZE;
const STAGES: u32 = 2;
/// The k-blocks of the widest head.
const MAX_K_BLOCKS: usize = 8;

pub const TERM_BYTES: u32 = size_of::<QueryTerms>() as u32;

/// The bytes of a row in shared memory. A head of 32 fills only half of its panel.
const fn row_bytes(width: u32) -> u32 {
    (2 * width).next_multiple_of(STEP_BYTES)
}

/// For a kernel that keeps this many tiles. The most is 97 KiB, and sm_86 allows 99.
pub const fn bounds(tile: AttentionTile, width: u32, kept: u32) -> Bounds {
    let rows = kept * tile.rows + 2 * STAGES * tile.step;
    Bounds::new(THREADS, tile.min_blocks, rows * row_bytes(width) + STAGES * tile.step * TERM_BYTES)
}

/// One head of a tensor, of which the first `len` positions count.
#[derive(Clone, Copy)]
pub struct Head<'a> {
    pub tensor: &'a Heads,
    /// The sequence and the head.
    pub head: [u32; 2],
    pub len: u32,
}

// The GPU's build inlines every call. These are left unmarked to save the emulator's compile time.
impl Head<'_> {
    /// Starts filling `tile` from position `top` on, with zeros past the length.
    ///
    /// # Safety
    /// As for [`Tile::fill`].
    pub unsafe fn load_into<T: Stored>(self, tile: &Tile<T>, top: u32) {
        // The main loops have no registers for what follows from these, so it is worked out anew.
        let (rank, head) = (afresh(thread::thread_idx_x()), self.head.map(afresh));
        let matrix = self.tensor.matrix(head, [self.len, tile.columns]);
        // SAFETY: the caller's conditions.
        unsafe { tile.fill_among((rank, THREADS), &matrix, [top, 0], true) }
    }

    /// Writes the team's rows of a tile that starts at position `top`, if the tensor is present.
    ///
    /// # Safety
    /// As for [`Tile::drain`].
    unsafe fn write_from<T: Stored>(self, tile: &Tile<T>, team: Team, top: u32) {
        if self.tensor.is_present() {
            let matrix = self.tensor.matrix(self.head, [self.len, tile.columns]);
            // SAFETY: the caller's conditions.
            unsafe { tile.drain(team, &matrix, [top, 0], Reuse::Soon) };
        }
    }
}

/// A block that keeps `KEPT` tiles.
///
/// For every unsafe method: the launch has [`bounds`] and meets the contract, and every thread of
/// the block makes the call, or every lane if it concerns only a warp.
pub struct Block<T, const W: usize, const M: usize, const N: usize, const KEPT: u32>(
    PhantomData<T>,
);

impl<T: Stored, const W: usize, const M: usize, const N: usize, const KEPT: u32>
    Block<T, W, M, N, KEPT>
{
    pub const WIDTH: u32 = 8 * W as u32;
    pub const WARP_ROWS: u32 = 16 * M as u32;
    pub const ROWS: u32 = AttentionTile::WARPS * Self::WARP_ROWS;
    pub const STEP: u32 = 8 * N as u32;

    pub const NEW: Self = Self(PhantomData);

    /// The block's rows, a warp's, and a step's.
    #[cfg_attr(gpu, inline(always))]
    pub fn extents(&self) -> [u32; 3] {
        [Self::ROWS, Self::WARP_ROWS, Self::STEP]
    }

    /// The first of this warp's rows in the kept tiles.
    #[cfg_attr(gpu, inline(always))]
    pub fn warp_top(&self) -> u32 {
        thread::thread_idx_x() / WARP_SIZE * Self::WARP_ROWS
    }

    /// The tile of `rows` that starts `after` so many rows of shared memory.
    #[cfg_attr(gpu, inline(always))]
    fn tile(after: u32, rows: u32) -> Tile<T> {
        Tile::new(after * row_bytes(Self::WIDTH), [rows, Self::WIDTH])
    }

    #[cfg_attr(gpu, inline(always))]
    pub fn kept(&self, which: u32) -> Tile<T> {
        Self::tile(which * Self::ROWS, Self::ROWS)
    }

    #[cfg_attr(gpu, inline(always))]
    pub fn stage(&self, stage: u32) -> [Tile<T>; 2] {
        let first = KEPT * Self::ROWS + 2 * stage * Self::STEP;
        [Self::tile(first, Self::STEP), Self::tile(first + Self::STEP, Self::STEP)]
    }

    /// Room for another tile like the kept ones, in stage 1, until the first step begins.
    #[cfg_attr(gpu, inline(always))]
    pub fn spare(&self) -> Tile<T> {
        const { assert!(Self::ROWS <= 2 * Self::STEP) };
        Tile::new(self.stage(1)[0].start(), [Self::ROWS, Self::WIDTH])
    }

    /// The offset of the terms of a stage's queries.
    #[cfg_attr(gpu, inline(always))]
    pub fn terms(&self, stage: u32) -> u32 {
        self.stage(STAGES)[0].start() + stage * Self::STEP * TERM_BYTES
    }

    /// Walks over `steps`, loading each into one stage while it computes the last in the other.
    ///
    /// `load` gets each step in turn, and its stage. `begin` runs once the first step has arrived, along
    /// with all that was started before this call. `compute` gets what that returned, a step and its stage.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn each_step<Begun>(
        &self,
        steps: u32,
        mut load: impl FnMut(u32, u32),
        begin: impl FnOnce() -> Begun,
        mut compute: impl FnMut(&Begun, u32, u32),
    ) {
        // The barrier also ends the reads of the stage that is loaded next.
        let wait_for_loads = || {
            copy::commit();
            copy::wait::<0>();
            // SAFETY: the type's conditions.
            unsafe { thread::sync_threads() };
        };
        if steps != 0 {
            load(0, 0);
        }
        wait_for_loads();
        let (begun, mut step) = (begin(), 0);
        while opaque(step) < steps {
            if step + 1 < steps {
                load(step + 1, (step + 1) % STAGES);
            }
            compute(&begun, step, afresh(step % STAGES));
            wait_for_loads();
            step += 1;
        }
    }

    /// This warp's rows of a kept tile, which is filled.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn own_rows(&self, which: u32, are_held: bool) -> OwnRows<M> {
        let mut rows = OwnRows { which, are_held, held: [[[0; 4]; M]; MAX_K_BLOCKS] };
        for k_block in 0..if are_held { W / 2 } else { 0 } {
            // SAFETY: the type's conditions.
            rows.held[k_block] = unsafe { self.load_own(which, k_block) };
        }
        rows
    }

    #[cfg_attr(gpu, inline(always))]
    unsafe fn load_own(&self, which: u32, k_block: usize) -> [[u32; 4]; M] {
        // SAFETY: the type's conditions.
        unsafe { load_operand::<T, NT, M>(&self.kept(which), self.warp_top(), k_block as u32) }
    }

    /// The dot product of each of the warp's rows with each row of a stage's tile.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn dot_products(&self, own: &OwnRows<M>, others: &Tile<T>) -> Accumulator<M, N> {
        let mut products = Accumulator::zero([0, 0]);
        for k_block in 0..W / 2 {
            // SAFETY: the type's conditions.
            unsafe {
                let of_a = match own.are_held {
                    true => own.held[k_block],
                    false => self.load_own(own.which, k_block),
                };
                products.multiply_held::<T, NT>(of_a, others, k_block as u32);
            }
        }
        products
    }

    /// A row of zeros for each of the warp's rows.
    #[cfg_attr(gpu, inline(always))]
    pub fn zeros(&self) -> Accumulator<M, W> {
        Accumulator::zero([self.warp_top(), 0])
    }

    /// Adds the rows of a stage's tile to each row of `sums`, under `weights` that it rounds to `T`.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn add_weighted(
        &self,
        sums: &mut Accumulator<M, W>,
        weights: &Accumulator<M, N>,
        others: &Tile<T>,
    ) {
        for k_block in 0..N / 2 {
            let of_a = weights.as_operand::<T>(k_block);
            // SAFETY: the type's conditions.
            unsafe { sums.multiply_held::<T, NN>(of_a, others, k_block as u32) };
        }
    }

    /// Writes the warp's `sums` to a target, if that is present, in which the block's rows start at
    /// `top`. They pass through the warp's rows of a kept tile, which no other warp reads.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn write(
        &self,
        mut sums: Accumulator<M, W>,
        which: u32,
        target: Head<'_>,
        top: u32,
    ) {
        let (tile, lane) = (self.kept(which), afresh(warp::lane_id()));
        // SAFETY: the type's conditions, and the warp's barriers part its reads from its writes.
        unsafe {
            warp::sync_warp();
            sums.stage(&tile);
            warp::sync_warp();
            target.write_from(&tile, Team::warp(lane, self.warp_top(), Self::WARP_ROWS), top);
        }
    }
}

/// A warp's rows of a kept tile, as the left operand of a product.
pub struct OwnRows<const M: usize> {
    which: u32,
    are_held: bool,
    /// The fragments of each k-block. Those that are never used take no registers.
    held: [[[u32; 4]; M]; MAX_K_BLOCKS],
}
