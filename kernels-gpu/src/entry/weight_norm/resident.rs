//! Tiles that are too long for one block, but stay on chip in a group of them, and so are read once.
//!
//! ```text
//!             tile 0      tile 1      tile 2      tile 3
//!           +---------+ +---------+ +---------+ +---------+
//! member 0  | block 0 | | block 1 | | block 0 | | block 1 |    A block fills a multiprocessor's
//!           +---------+ +---------+ +---------+ +---------+    shared memory and some registers.
//! member 1  | block 2 | | block 3 | | block 2 | | block 3 |    As it writes one tile, it reads
//!           +---------+ +---------+ +---------+ +---------+    the next into the same places.
//!             group 0     group 1     group 0     group 1
//! ```

use super::tensors::LayerTensors;
use super::tiles::add_each;
use crate::abi::{GROUP_THREADS, RESIDENT_PACKS, ResidentArgs, ResidentGeometry, tile_packs};
use crate::collective::all_reduce::{self, AllReduce};
use crate::collective::deep_strip::{DeepStrip, SLOT_BYTES};
use crate::collective::pack::Pack;
use crate::collective::reduce::{load_shared, store_shared};
use crate::device::{afresh, thread};
use crate::rules::Stored;
use crate::rules::weight_norm::{Factors, Pass};

/// Where each area of shared memory starts: the factors counted in `f32`, and the slots in bytes.
const SCALES: u32 = all_reduce::shared_bytes(8) / 4;
const PROJECTIONS: u32 = SCALES + GROUP_THREADS;
const SLOTS: u32 = 4 * (PROJECTIONS + GROUP_THREADS);

/// The shared memory of a block.
pub const SHARED_BYTES: u32 = SLOTS + (RESIDENT_PACKS - tile_packs(false) as u32) * SLOT_BYTES;

/// Tiles that groups of blocks hold.
#[cfg_attr(gpu, inline(always))]
pub unsafe fn resident_tiles<
    S: Stored<Real = f32>,
    const N: usize,
    const PACKS: usize,
    const BACKWARD: bool,
>(
    args: &ResidentArgs,
) {
    let (geometry, rank) = (&args.work.geometry, thread::thread_idx_x());
    const { assert!(N <= 8, "shared memory has room for 8 sums from each thread") };
    if geometry.tiles == 0 {
        return;
    }
    let (groups, slices) = (geometry.groups.value, args.work.mailboxes.width);
    let (member, group) = geometry.groups.divide(thread::block_idx_x());
    // SAFETY: the contract. A group's threads all go round the loop equally often, and at least once.
    // Their strips do not overlap, and only its first member publishes. The barriers of `sum` come
    // between one tile's reads of the factors and the next one's writes.
    unsafe {
        let layer = LayerTensors::<S, N, BACKWARD>::in_argument(args, &args.work.tensors);
        let mut strip = first_strip::<N, PACKS>(geometry, group, member, layer.is_aligned());
        let mut held = strip.load(&layer);
        let mut all_reduce = AllReduce::join(&args.work.mailboxes, group, member);
        let mut tile = group;
        while tile < geometry.tiles {
            let slice = u64::from(tile) * u64::from(slices) + u64::from(rank);
            let inputs = if rank < slices { layer.slice_loader()(slice) } else { [Pack::ZERO; 2] };
            tile += groups;
            let next = DeepStrip {
                first: strip.first + u64::from(groups) * geometry.tile_step,
                packs: if tile < geometry.tiles { strip.packs } else { 0 },
                ..strip
            };
            // Memory would be idle while the group adds up its sums. One thread asks for each line.
            let prefetch = || {
                if rank % 8 == 0 {
                    next.prefetch(&layer);
                }
            };
            let mut sums = [0.0; N];
            strip.scan(&layer, &held, prefetch, |values| {
                add_each::<_, N, BACKWARD>(&mut sums, values)
            });

            let total = all_reduce.sum(sums);
            if rank < slices {
                let inputs = LayerTensors::<S, N, BACKWARD>::decode_slice(inputs);
                let factors = layer.settle(total, inputs, (member == 0).then_some(slice));
                store_shared(SCALES + rank, factors.scale);
                store_shared(PROJECTIONS + rank, factors.projection);
            }
            thread::sync_threads();

            let column = afresh(rank) * N as u32;
            let factors: [_; N] = core::array::from_fn(|element| {
                let slice = (column + element as u32) & (slices - 1);
                let projection = if BACKWARD { load_shared(PROJECTIONS + slice) } else { 0.0 };
                Factors { scale: load_shared(SCALES + slice), projection }
            });
            held = strip.apply_and_load(&layer, &held, &next, |[v, dw]| {
                core::array::from_fn(|i| Pass::<BACKWARD>::apply(factors[i], v[i], dw[i]))
            });
            strip = next;
        }
        all_reduce.leave();
    }
}

/// The thread's packs of its group's first tile. They all lie in the same columns.
#[cfg_attr(gpu, inline(always))]
fn first_strip<const N: usize, const PACKS: usize>(
    geometry: &ResidentGeometry,
    group: u32,
    member: u32,
    is_aligned: bool,
) -> DeepStrip<N, PACKS> {
    let &ResidentGeometry { pitch, tile_step, rows, block_rows, row_threads_log2, .. } = geometry;
    let (rank, height_log2) = (thread::thread_idx_x(), GROUP_THREADS.ilog2() - row_threads_log2);
    let row = member * block_rows + (rank >> row_threads_log2);
    let column = (rank & ((1 << row_threads_log2) - 1)) * N as u32;
    let rows_left = rows.min((member + 1) * block_rows).saturating_sub(row);
    DeepStrip {
        first: u64::from(group) * tile_step + u64::from(row) * pitch + u64::from(column),
        step: pitch << height_log2,
        packs: (rows_left + (1 << height_log2) - 1) >> height_log2,
        is_aligned,
        slots: SLOTS,
    }
}
