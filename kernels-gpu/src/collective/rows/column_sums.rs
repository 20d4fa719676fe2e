//! Sums down the columns, made in the same pass as a rule's rows and in a fixed order.
//!
//! With [`Packing::FromRow`](super::Packing::FromRow) a thread has the same columns in every row, so
//! it adds to sums of its own, with no atomics. They wait in shared memory, since the row needs the
//! registers. Each block then writes one row of partial sums, and [`totals`] adds those up.

use super::row::Row;
use super::team::Team;
use crate::abi::{ColumnPartials, ColumnTotalsArgs, RowGeometry, RowLimits};
use crate::collective::held::Place;
use crate::collective::pack::Pack;
use crate::collective::reduce;
use crate::device::{Reuse, WARP_SIZE, afresh, global, opaque, shared, thread, warp};
use crate::kernel::Bounds;

/// Sums move in 16-byte vectors of this many.
const QUAD: usize = 4;

/// The bounds of a row kernel with packs of `pack_len` elements, and `sums` kinds of column sum.
pub const fn bounds(limits: RowLimits, min_blocks: u32, pack_len: usize, sums: usize) -> Bounds {
    let bytes = limits.max_threads * (sums * limits.packs * pack_len * size_of::<f32>()) as u32;
    Bounds::new(limits.max_threads, min_blocks, Team::SHARED_BYTES + bytes)
}

/// A block's `SUMS` kinds of column sum, for packs of `N`.
///
/// For every unsafe method: the launch has the [`bounds`] for `limits`, and as many blocks as
/// `partials` says, which is live and used by nothing else.
pub struct ColumnSums<'a, const N: usize, const SUMS: usize> {
    partials: &'a ColumnPartials,
    geometry: &'a RowGeometry,
    limits: RowLimits,
}

impl<'a, const N: usize, const SUMS: usize> ColumnSums<'a, N, SUMS> {
    /// Sets the sums to zero. Every thread of the block makes this call.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn start(
        partials: &'a ColumnPartials,
        geometry: &'a RowGeometry,
        limits: RowLimits,
    ) -> Self {
        let this = Self { partials, geometry, limits };
        // SAFETY: the type's conditions. Threads write different places, before the barrier.
        unsafe {
            for which in 0..SUMS {
                for quad in 0..(limits.packs * N / QUAD) as u32 {
                    shared::store_wide(this.offset(which, quad, thread::thread_idx_x()), [0; 4]);
                }
                this.each_quad(this.held_columns()..partials.pitch, which, |_, address| {
                    global::store_cached(address, 16, [0; 4]);
                });
            }
            thread::sync_threads();
        }
        this
    }

    /// Adds `term(which, element)` for each kind of sum, and each element of this thread's pack.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn add(&self, row: &Row, place: &Place<N>, term: impl Fn(usize, usize) -> f32) {
        let column = row.column_of(place);
        let plus = |old, which: usize, quad: usize| add(old, |i| term(which, quad * QUAD + i));
        let each = |visit: &dyn Fn(usize, usize)| {
            for i in 0..SUMS * N / QUAD {
                visit(i / (N / QUAD), i % (N / QUAD));
            }
        };
        if self.partials.first.is_none() {
            return;
        }
        // SAFETY: the type's conditions, and only this thread has these sums until `finish`.
        unsafe {
            if row.holds(column, self.held_columns()) {
                let rank = afresh(thread::thread_idx_x());
                each(&|which, quad| {
                    let own_quad = place.pack * (N / QUAD) as u32 + quad as u32;
                    let offset = self.offset(which, own_quad, rank);
                    shared::store_wide(offset, plus(shared::load_wide(offset), which, quad));
                });
            } else {
                // Shared memory has room for one round, so later rounds add to the block's partials.
                each(&|which, quad| {
                    let address = self.address(which, column + (quad * QUAD) as u32);
                    let old = global::load(address, 16, Reuse::Soon);
                    global::store_cached(address, 16, plus(old, which, quad));
                });
            }
        }
    }

    /// Adds up the teams' sums, and writes the block's partials. Every thread makes this call.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn finish(&self) {
        let RowGeometry { team, rows_per_block, .. } = *self.geometry;
        // SAFETY: the type's conditions. The barrier follows every `add`.
        unsafe {
            thread::sync_threads();
            for which in 0..SUMS {
                let columns = 0..self.held_columns().min(self.partials.pitch);
                self.each_quad(columns, which, |column, address| {
                    let (pack, rank) = team.divide(column / N as u32);
                    let quad = (pack * N as u32 + column % N as u32) / QUAD as u32;
                    let mut total = [0; 4];
                    for slot in 0..rows_per_block {
                        let sums =
                            shared::load_wide(self.offset(which, quad, slot * team.value + rank));
                        total = add(total, |i| f32::from_bits(sums[i]));
                    }
                    global::store_cached(address, 16, total);
                });
            }
        }
    }

    /// The columns of a row's first round.
    #[cfg_attr(gpu, inline(always))]
    fn held_columns(&self) -> u32 {
        self.geometry.team.value * (self.limits.packs * N) as u32
    }

    /// Where `thread` keeps its vector number `quad`. Neighbouring threads use different banks.
    #[cfg_attr(gpu, inline(always))]
    fn offset(&self, which: usize, quad: u32, thread: u32) -> u32 {
        let vector = (which * self.limits.packs * N / QUAD) as u32 + quad;
        Team::SHARED_BYTES + (vector * self.limits.max_threads + thread) * 16
    }

    /// Where the block's partial sum of `column` goes.
    #[cfg_attr(gpu, inline(always))]
    fn address(&self, which: usize, column: u32) -> u64 {
        let index = afresh(thread::block_idx_x()) * self.partials.pitch + column;
        self.partials.matrix(which).map_or(0, |matrix| matrix.at(index as usize).address())
    }

    /// Shares out the vectors of the block's partials among its threads, if there are partials.
    #[cfg_attr(gpu, inline(always))]
    fn each_quad(&self, columns: core::ops::Range<u32>, which: usize, visit: impl Fn(u32, u64)) {
        let mut column = columns.start + thread::thread_idx_x() * QUAD as u32;
        while self.partials.first.is_some() && opaque(column) < columns.end {
            visit(column, self.address(which, column));
            column += thread::block_dim_x() * QUAD as u32;
        }
    }
}

#[cfg_attr(gpu, inline(always))]
fn add(sums: [u32; QUAD], term: impl Fn(usize) -> f32) -> [u32; QUAD] {
    core::array::from_fn(|i| (f32::from_bits(sums[i]) + term(i)).to_bits())
}

/// A block of [`totals`] has a warp for each of its columns. Its square of sums has padded rows, so
/// that a warp reads down a column without bank conflicts.
pub const TOTALS: Bounds = Bounds::new(WARP_SIZE * WARP_SIZE, 1, WARP_SIZE * (WARP_SIZE + 1) * 4);

/// Adds up the blocks' partial sums. Each warp sums some rows of 32 columns, and then one column.
///
/// # Safety
/// The launch contract.
#[cfg_attr(gpu, inline(always))]
pub unsafe fn totals(args: &ColumnTotalsArgs) {
    /// Enough for the partial sums of an H100 to need one wait for the L2 cache.
    const IN_FLIGHT: usize = 16;
    let ColumnPartials { pitch, blocks, .. } = args.partials;
    let (which, block) = match thread::block_idx_x().checked_sub(args.blocks_per_sum()) {
        None => (0, thread::block_idx_x()),
        Some(block) => (1, block),
    };
    let out = if which == 0 { args.totals[0] } else { args.totals[1] };
    let (Some(matrix), true) = (args.partials.matrix(which), out.is_present()) else { return };
    let (left, warp, lane) =
        (block * WARP_SIZE, thread::thread_idx_x() / WARP_SIZE, warp::lane_id());
    let add = |a, b| a + b;
    // SAFETY: the contract. Whole blocks have returned, a barrier separates the writes of shared
    // memory from its reads, and one lane writes each total.
    unsafe {
        let rows = 0..if left + lane < args.columns { blocks } else { 0 };
        let partial = |row| matrix.read(row * pitch + left + lane);
        let share = reduce::strided_terms::<f32, IN_FLIGHT>(partial, rows, warp, WARP_SIZE, add);
        reduce::store_shared(warp * (WARP_SIZE + 1) + lane, share);
        thread::sync_threads();
        let total =
            reduce::lanes(reduce::load_shared(lane * (WARP_SIZE + 1) + warp), WARP_SIZE, add);
        if lane == 0 && left + warp < args.columns {
            Pack::<1>::store(out, (left + warp).into(), [total]);
        }
    }
}
