//! Contiguous slices that stay on chip between their sum and their result.

use super::board::Board;
use super::layer::Layer;
use crate::abi::{
    Divisor, ROW_PACKS, RowArgs, RowGeometry, ShortRowArgs, ShortRowGeometry, TILE_THREADS,
};
use crate::collective::pack::Pack;
use crate::collective::reduce;
use crate::collective::strip::Strip;
use crate::device::{Reuse, thread};
use crate::rules::weight_norm::Pass;
use crate::rules::{Real, Stored};

/// A team of threads for each row: part of a warp, or several warps.
#[inline(always)]
pub unsafe fn rows<S: Stored, const N: usize, const PACKS: usize, const BACKWARD: bool>(
    args: &RowArgs,
) {
    let (first, block) = (&args.work.first, thread::block_idx_x());
    // SAFETY: the contract.
    unsafe {
        let layer = Layer::in_argument(args, &first.tensors);
        if block >= first.blocks {
            let (layer, geometry, block) = Layer::of_block(args, &args.work.all);
            teams::<S, N, PACKS, BACKWARD, false>(layer, geometry, block);
        } else if layer.is_aligned() && first.geometry.len.is_multiple_of(N as u32) {
            // A small layer's time is mostly latency, so the usual case has its own short path.
            teams::<S, N, PACKS, BACKWARD, true>(layer, &first.geometry, block);
        } else {
            teams::<S, N, PACKS, BACKWARD, false>(layer, &first.geometry, block);
        }
    }
}

/// # Safety
/// The contract holds, and every thread of the layer's block number `block` makes this call. If
/// `WHOLE`, every row is whole, aligned packs.
#[inline(always)]
unsafe fn teams<
    S: Stored,
    const N: usize,
    const PACKS: usize,
    const BACKWARD: bool,
    const WHOLE: bool,
>(
    layer: Layer<S, N, BACKWARD>,
    geometry: &RowGeometry,
    block: u32,
) {
    let RowGeometry { rows, len, team, rows_per_block, rows_ahead, streaming } = *geometry;
    let (slot, rank) = team.divide(thread::thread_idx_x());
    let row = u64::from(block) * u64::from(rows_per_block) + u64::from(slot);
    if rows_ahead != 0 && row + u64::from(rows_ahead) < rows {
        layer.prefetch((row + u64::from(rows_ahead)) * u64::from(len), len, rank);
    }
    let has_row = slot < rows_per_block && row < rows;
    let (start, len) = (row * u64::from(len), if has_row { len } else { 0 });
    let strip = if WHOLE {
        Strip::<N, PACKS>::along_packs(start, len, rank, team.value)
    } else {
        Strip::along(start, len, rank, team, layer.is_aligned())
    };
    let reuse = if streaming { Reuse::Never } else { Reuse::Nearby };
    // Two chains of additions hide enough latency, and more would need registers.
    let mut sums = [S::Real::ZERO; 2];
    // SAFETY: the caller's conditions. Teams have different rows, a thread without one has an empty
    // strip, every thread reaches the sum, and one of each team publishes.
    unsafe {
        let load_slice = || if has_row { layer.load_slice(row) } else { [Pack::ZERO; 2] };
        let (held, inputs) = layer.scan(&strip, reuse, load_slice, |_, lane, v, dw| {
            sums[lane % 2] = Pass::<BACKWARD>::absorb(sums[lane % 2], v, dw);
        });
        let total = reduce::team_sum(sums[0] + sums[1], team.value, slot);
        let publish = (has_row && rank == 0).then_some(row);
        let factors = layer.settle(total, Layer::<S, N, BACKWARD>::decode_slice(inputs), publish);
        layer.apply(&held, &strip, 0..N as u32, |_, _| factors);
    }
}

/// A block reads many rows as one run, and sorts out which element is whose in shared memory.
#[inline(always)]
pub unsafe fn short_rows<S: Stored, const N: usize, const BACKWARD: bool>(args: &ShortRowArgs) {
    let (rank, threads) = (thread::thread_idx_x(), const { Divisor::new(TILE_THREADS) });
    // An element's place in the block's run, which starts on a pack.
    let position = |pack: u32, lane: usize| (pack * TILE_THREADS + rank) * N as u32 + lane as u32;
    // SAFETY: the contract. Blocks have different rows and threads different positions, every
    // thread reaches each barrier, and `total` gives a row to one thread.
    unsafe {
        let (layer, geometry, block) = Layer::<S, N, BACKWARD>::of_block(args, &args.work);
        let ShortRowGeometry { rows, rows_per_block, ref segments } = *geometry;
        let (first_row, len) = (u64::from(block) * u64::from(rows_per_block), segments.inner);
        let count = (rows - first_row).min(rows_per_block.into()) as u32;
        let start = first_row * u64::from(len.value);
        let strip = Strip::<N, ROW_PACKS>::along(
            start,
            count * len.value,
            rank,
            threads,
            layer.is_aligned(),
        );

        let post_inputs = || Board::post_inputs(&layer, count, |row| first_row + u64::from(row));
        let (held, ()) = layer.scan(&strip, Reuse::Never, post_inputs, |pack, lane, v, dw| {
            let term = Pass::<BACKWARD>::absorb(S::Real::ZERO, v, dw);
            Board::<_, BACKWARD>::post_sum(position(pack, lane), term);
        });
        Board::<_, BACKWARD>::total(segments, count, |row, total| {
            Board::settle(&layer, row, total, Some(first_row + u64::from(row)));
        });
        thread::sync_threads();
        layer.apply(&held, &strip, 0..N as u32, |pack, lane| {
            Board::<_, BACKWARD>::factors(len.divide(position(pack, lane)).0.min(count - 1))
        });
    }
}
