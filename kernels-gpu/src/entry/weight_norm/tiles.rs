//! Slices that are columns, lie along a middle axis, or are very long rows.
//!
//! The weight is seen as a matrix. A *tile* is a group of whole slices, side by side, and a block takes
//! some of the tile's rows. Here each slice is two columns wide:
//!
//! ```text
//!            tile 0           tile 1
//! slice    0    1    2      3    4    5
//!       +----+----+----+ +----+----+----+
//!       |   block 0    | |   block 3    |    Each thread has one pack in each of several
//!       +----+----+----+ +----+----+----+    rows, all in the same columns. So each of
//!       |   block 1    | |   block 4    |    its `N` sums belongs to one slice.
//!       +----+----+----+ +----+----+----+
//!       |   block 2    | |   block 5    |
//!       +----+----+----+ +----+----+----+
//! ```
//!
//! A *whole* tile fits in one block, which reads it once. A *split* tile, as above, is visited twice:
//! some blocks sum their parts, the last of them to finish adds up the parts, and later blocks of the
//! same launch wait for those totals and write the results.

use core::ops::Range;

use super::slice_table::SliceTable;
use super::tensors::LayerTensors;
use crate::abi::{MAX_TILE_SLICES, Ptr, Role, TILE_THREADS, TileArgs, TileGeometry, TileJob};
use crate::collective::held::{Held, StripTensors, Values};
use crate::collective::reduce;
use crate::collective::rendezvous::Rendezvous;
use crate::collective::strip::{Ends, Strip};
use crate::device::opaque;
use crate::device::{Reuse, global, thread};
use crate::rules::weight_norm::Pass;
use crate::rules::{Real, Stored};

/// The part of a tile that one block takes, as one of its threads sees it.
struct TilePart<'a, S, const N: usize, const PACKS: usize, const BACKWARD: bool> {
    layer: LayerTensors<'a, S, N, BACKWARD>,
    geometry: &'a TileGeometry,
    job: TileJob,
    /// The thread's first row among the part's.
    row: u32,
    /// The part's column of its first element: below 0 where a ragged row starts mid-pack.
    first_column: i32,
}

impl<'a, R: Real, S: Stored<Real = R>, const N: usize, const PACKS: usize, const BACKWARD: bool>
    TilePart<'a, S, N, PACKS, BACKWARD>
{
    /// # Safety
    /// The contract holds for `args`, and `job` is this block's.
    #[cfg_attr(gpu, inline(always))]
    unsafe fn in_table(args: &'a TileArgs, job: TileJob) -> Self {
        // SAFETY: the contract gives each job's layer a geometry and tensors.
        unsafe {
            Self::new(
                LayerTensors::in_table(args, job.layer),
                args.work.geometries.borrow(job.layer),
                job,
            )
        }
    }

    #[cfg_attr(gpu, inline(always))]
    fn new(
        layer: LayerTensors<'a, S, N, BACKWARD>,
        geometry: &'a TileGeometry,
        job: TileJob,
    ) -> Self {
        let row = thread::thread_idx_x() >> geometry.row_threads_log2;
        let pack = thread::thread_idx_x() - (row << geometry.row_threads_log2);
        let phase =
            (job.start as u32).wrapping_add(row.wrapping_mul(geometry.pitch as u32)) % N as u32;
        Self { layer, geometry, job, row, first_column: (pack * N as u32) as i32 - phase as i32 }
    }

    /// A slice's number among all the tiles' slices.
    #[cfg_attr(gpu, inline(always))]
    fn among_tiles(&self, slice: u32) -> u64 {
        u64::from(self.job.tile) * u64::from(self.geometry.tile_slices) + u64::from(slice)
    }

    /// The layer's slice that it is a copy of.
    #[cfg_attr(gpu, inline(always))]
    fn in_layer(&self, slice: u32) -> u64 {
        let (number, geometry) = (self.among_tiles(slice), self.geometry);
        if geometry.copies == 1 {
            number
        } else {
            geometry.true_slices.divide(number as u32).1.into()
        }
    }

    /// The elements of each pack that lie in the part. The others belong to its neighbours.
    #[cfg_attr(gpu, inline(always))]
    fn own_elements(&self) -> Range<u32> {
        let element_of = |column: i32| (column - self.first_column).clamp(0, N as i32) as u32;
        element_of(0)..element_of(self.job.columns.into())
    }

    /// The thread's packs among the rows from `top` on.
    #[cfg_attr(gpu, inline(always))]
    fn strip(&self, top: u32) -> Strip<N, PACKS> {
        let &TileGeometry { pitch, height_log2, .. } = self.geometry;
        let row = top + self.row;
        let first =
            (self.job.start + u64::from(row) * pitch).wrapping_add_signed(self.first_column.into());
        let mut ends = Ends { head: 0, whole_packs: 0, tail: 0 };
        if row < self.job.rows && !self.own_elements().is_empty() {
            let rows_below = self.job.rows - 1 - row;
            let left = i32::from(self.job.last_row_len) - self.first_column;
            let is_cut = rows_below.trailing_zeros() >= height_log2 && left < N as i32;
            ends.whole_packs = (rows_below >> height_log2) + u32::from(!is_cut);
            ends.tail = if is_cut { left.max(0) as u32 } else { 0 };
            ends.head = if row == 0 && self.first_column == 0 { self.job.head.into() } else { 0 };
        }
        Strip::new(first, pitch << height_log2, ends, self.layer.is_aligned())
    }

    /// Adds up the elements' sums, and gives each slice's to one thread.
    ///
    /// # Safety
    /// Every thread makes this call, before any other use of the table's sums.
    #[cfg_attr(gpu, inline(always))]
    unsafe fn total(&self, sums: [R; N], take: impl FnMut(u32, R)) {
        let (width, first_column) = (self.geometry.width, self.first_column);
        // SAFETY: the caller's conditions. The table has the block's `height × width` values, and
        // each is one element of one thread.
        unsafe {
            for element in 0..N {
                let column = (first_column + element as i32) as u32;
                if column < width {
                    let sum =
                        if column < self.job.columns.into() { sums[element] } else { R::ZERO };
                    SliceTable::<R, BACKWARD>::post_sum(self.row * width + column, sum);
                }
            }
            SliceTable::<R, BACKWARD>::total(&self.geometry.segments, self.job.slices.into(), take);
        }
    }

    /// Waits for the slices to be settled, and writes the results.
    ///
    /// # Safety
    /// Every thread makes this call, with what it read of its first strip.
    #[cfg_attr(gpu, inline(always))]
    unsafe fn apply(&self, held: &Held<N, PACKS>, strip: &Strip<N, PACKS>) {
        let (segments, last_slice) = (self.geometry.segments, u32::from(self.job.slices) - 1);
        // SAFETY: the caller's conditions. Blocks' own elements do not overlap.
        unsafe {
            thread::sync_threads();
            // Without `opaque`, the compiler works out every element's column at the kernel's
            // start, and keeps them all in registers.
            let first_column = opaque(self.first_column as u32) as i32;
            let factors: [_; N] = core::array::from_fn(|element| {
                let (_, column) =
                    segments.period.divide((first_column + element as i32).max(0) as u32);
                SliceTable::<R, BACKWARD>::factors(segments.inner.divide(column).0.min(last_slice))
            });
            self.layer.apply(held, strip, self.own_elements(), |_, [v, dw]| {
                core::array::from_fn(|i| Pass::<BACKWARD>::apply(factors[i], v[i], dw[i]))
            });
        }
    }

    #[cfg_attr(gpu, inline(always))]
    fn totals(&self, args: &TileArgs) -> Ptr<R> {
        args.work.sums.at(self.geometry.first_sum as usize).cast()
    }

    /// Where the tile's summing block number `part` leaves its sums.
    #[cfg_attr(gpu, inline(always))]
    fn partials(&self, args: &TileArgs, part: u32) -> Ptr<R> {
        let &TileGeometry { tiles, summing_blocks, tile_slices, .. } = self.geometry;
        let rows_before =
            tiles as usize + self.job.tile as usize * summing_blocks as usize + part as usize;
        self.totals(args).at(rows_before * tile_slices as usize)
    }

    /// The total of all the copies of one of the layer's slices.
    ///
    /// # Safety
    /// The block has passed its gate.
    #[cfg_attr(gpu, inline(always))]
    unsafe fn read_total(&self, args: &TileArgs, slice: u64) -> R {
        let (first, step) = (self.totals(args).at(slice as usize), self.geometry.true_slices.value);
        // SAFETY: the gate opens once every copy's total is written.
        unsafe {
            match self.geometry.copies {
                1 => first.read(0),
                copies => reduce::strided::<R, N>(first, 0..copies * step, 0, step, |a, b| a + b),
            }
        }
    }

    #[cfg_attr(gpu, inline(always))]
    fn rendezvous(&self, args: &TileArgs) -> Rendezvous {
        let &TileGeometry { first_counter, summing_blocks, waiters, copies, tiles, .. } =
            self.geometry;
        let counter_of = |tile: u32| args.work.counters.at((first_counter + 2 * tile) as usize);
        let (gate, openers) = if copies == 1 { (self.job.tile, 1) } else { (0, tiles) };
        Rendezvous {
            counter: counter_of(self.job.tile),
            arrivals: summing_blocks,
            gate: counter_of(gate).at(1),
            openers,
            waiters,
        }
    }

    /// Sums the part, or waits for its tile's totals and applies them.
    ///
    /// # Safety
    /// The contract holds, and every thread of a split tile's block makes this call.
    #[cfg_attr(gpu, inline(always))]
    unsafe fn run_split(&self, args: &TileArgs) {
        // SAFETY: the caller's conditions, and a block's threads all have one role. A split tile
        // has a thread for each slice, which posted its inputs. Only the first part of a slice's
        // first copy publishes.
        unsafe {
            if self.job.role != Role::Apply {
                return self.sum(args);
            }
            let strip = self.strip(0);
            let held = self.layer.load(&strip, Reuse::Never);
            let (slice, slices) = (thread::thread_idx_x(), u32::from(self.job.slices));
            SliceTable::post_inputs(&self.layer, slices.min(TILE_THREADS), |slice| {
                self.in_layer(slice)
            });
            self.rendezvous(args).wait();
            if slice < slices {
                let number = self.in_layer(slice);
                let is_first = self.job.part == 0 && number == self.among_tiles(slice);
                SliceTable::settle(
                    &self.layer,
                    slice,
                    self.read_total(args, number),
                    is_first.then_some(number),
                );
            }
            self.apply(&held, &strip);
        }
    }

    /// Writes the part's sums. The last block to do so for a tile adds up all the parts, in order.
    ///
    /// # Safety
    /// The contract holds, and every thread of a summing block makes this call.
    #[cfg_attr(gpu, inline(always))]
    unsafe fn sum(&self, args: &TileArgs) {
        /// Many loads at once: other blocks are waiting for this sum, and the registers are free.
        const IN_FLIGHT: usize = 32;
        let reuse = if self.job.role == Role::Sum { Reuse::Soon } else { Reuse::Never };
        let (mut sums, mut top) = ([R::ZERO; N], 0);
        // SAFETY: the caller's conditions. A part has its own row of the scratch. The rendezvous
        // orders those writes before the reads, and has barriers between the uses of the table.
        unsafe {
            while top < self.job.rows {
                let absorb = |values| add_each::<R, N, BACKWARD>(&mut sums, values);
                self.layer.skim(&self.strip(top), reuse, absorb);
                top += (PACKS as u32) << self.geometry.height_log2;
            }
            self.total(sums, |slice, sum| self.partials(args, self.job.part).write(slice, sum));
            if !self.rendezvous(args).arrive() {
                return;
            }
            let &TileGeometry { summing_blocks: parts, tile_slices, ref final_segments, .. } =
                self.geometry;
            let (rank, threads) = (thread::thread_idx_x(), final_segments.count * tile_slices);
            if rank < threads && final_segments.period.divide(rank).1 < self.job.slices.into() {
                let all = 0..parts * tile_slices;
                let share = reduce::strided::<R, IN_FLIGHT>(
                    self.partials(args, 0),
                    all,
                    rank,
                    threads,
                    |a, b| a + b,
                );
                SliceTable::<R, BACKWARD>::post_sum(rank, share);
            }
            SliceTable::<R, BACKWARD>::total(
                final_segments,
                self.job.slices.into(),
                |slice, total| {
                    self.totals(args).at(self.among_tiles(slice) as usize).write(0, total);
                },
            );
            self.rendezvous(args).open();
        }
    }
}

/// Adds each element of a pack to a sum of its own, since each may belong to another slice.
#[cfg_attr(gpu, inline(always))]
pub fn add_each<R: Real, const N: usize, const BACKWARD: bool>(
    sums: &mut [R; N],
    [v, dw]: Values<R, N>,
) {
    for i in 0..N {
        sums[i] = Pass::<BACKWARD>::absorb(sums[i], v[i], dw[i]);
    }
}

/// Tiles that fit in a block's registers.
#[cfg_attr(gpu, inline(always))]
pub unsafe fn whole_tiles<S: Stored, const N: usize, const PACKS: usize, const BACKWARD: bool>(
    args: &TileArgs,
) {
    let mut sums = [S::Real::ZERO; N];
    // SAFETY: the contract. Every thread makes every call, and `total` gives a slice to one.
    unsafe {
        let part = TilePart::<S, N, PACKS, BACKWARD>::in_table(args, block_job(args));
        let strip = part.strip(0);
        // Stating the bound lets the compiler drop the registers for more slices than that.
        let slices = MAX_TILE_SLICES.min(part.job.slices.into());
        let post_inputs =
            || SliceTable::post_inputs(&part.layer, slices, |slice| part.among_tiles(slice));
        let mut absorb = |_: &_, values| add_each::<_, N, BACKWARD>(&mut sums, values);
        // On an H100, the backward pass in `f32` is up to 5% faster if the held packs are read last.
        let held = if BACKWARD && N == 4 {
            part.layer.for_loose(&strip, &mut absorb);
            post_inputs();
            part.layer.scan(&strip.only_held(), Reuse::Never, || (), absorb).0
        } else {
            part.layer.scan(&strip, Reuse::Never, post_inputs, absorb).0
        };
        part.total(sums, |slice, total| {
            SliceTable::settle(&part.layer, slice, total, Some(part.among_tiles(slice)))
        });
        part.apply(&held, &strip);
    }
}

/// Tiles that some blocks sum and later blocks apply.
#[cfg_attr(gpu, inline(always))]
pub unsafe fn split_tiles<S: Stored, const N: usize, const PACKS: usize, const BACKWARD: bool>(
    args: &TileArgs,
) {
    let first = &args.work.first;
    // SAFETY: the contract.
    unsafe {
        let job = block_job(args);
        if thread::block_idx_x() < first.blocks {
            let layer = LayerTensors::in_argument(args, &first.tensors);
            TilePart::<S, N, PACKS, BACKWARD>::new(layer, &first.geometry, job).run_split(args);
        } else {
            TilePart::<S, N, PACKS, BACKWARD>::in_table(args, job).run_split(args);
        }
    }
}

/// # Safety
/// The contract holds for `args`.
#[cfg_attr(gpu, inline(always))]
unsafe fn block_job(args: &TileArgs) -> TileJob {
    /// How far ahead to prefetch. It is more blocks than run at once, so that a block finds its job
    /// in the cache when it starts.
    const AHEAD: usize = 1024;
    let block = thread::block_idx_x();
    if thread::thread_idx_x() == 0 {
        global::prefetch(args.work.jobs.at(block as usize + AHEAD).address());
    }
    // SAFETY: the contract gives each block a job.
    unsafe { args.work.jobs.read(block) }
}
