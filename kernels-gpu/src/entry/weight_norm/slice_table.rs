//! A table in shared memory, for a block whose threads each touch several slices.
//!
//! The threads *post* their partial sums to it. It adds them up by slice, and then holds each slice's
//! factors for the threads to look up.

use core::marker::PhantomData;

use super::tensors::LayerTensors;
use crate::abi::{MAX_SHORT_ROWS, Segments, TILE_THREADS};
use crate::collective::pack::Pack;
use crate::collective::reduce::{self, load_shared, store_shared};
use crate::device::{WARP_SIZE, thread};
use crate::rules::weight_norm::Factors;
use crate::rules::{Real, Stored};

const SLICES_PER_THREAD: usize = (MAX_SHORT_ROWS / TILE_THREADS) as usize;

/// A gap after every 32 values, so that lanes a power of two apart use different banks.
const fn padded(index: u32) -> u32 {
    index + index / WARP_SIZE
}

/// Where each area starts, counted in values. Until a slice is settled, its places for the two
/// factors hold its gain and its saved norm.
const SCALES: u32 = reduce::SHARED_BYTES / 4;
const PROJECTIONS: u32 = SCALES + padded(MAX_SHORT_ROWS);

const fn sums_start(backward: bool) -> u32 {
    PROJECTIONS + if backward { padded(MAX_SHORT_ROWS) } else { 0 }
}

/// Shared memory for a block whose threads each post `sums` sums.
pub const fn shared_bytes<R>(sums: usize, backward: bool) -> u32 {
    (sums_start(backward) + padded(TILE_THREADS * sums as u32)) * size_of::<R>() as u32
}

/// The table of one block. Every method needs the launch to have [`shared_bytes`].
pub struct SliceTable<R, const BACKWARD: bool>(PhantomData<R>);

impl<R: Real, const BACKWARD: bool> SliceTable<R, BACKWARD> {
    /// Posts the gains and saved norms of the block's `count` slices, given each one's number in
    /// the layer.
    ///
    /// # Safety
    /// The contract holds, the layer has those slices, and no thread has used the factors yet.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn post_inputs<S: Stored<Real = R>, const N: usize>(
        layer: &LayerTensors<S, N, BACKWARD>,
        count: u32,
        in_layer: impl Fn(u32) -> u64,
    ) {
        let first = thread::thread_idx_x();
        if first >= count {
            return;
        }
        // All that differs between turns is a constant, so that a turn needs no registers but its loads'.
        let offset = |turn: usize| turn as u32 * TILE_THREADS;
        // SAFETY: the caller's conditions.
        let load = unsafe { layer.slice_loader() };
        let mut inputs = [[Pack::ZERO; 2]; SLICES_PER_THREAD];
        for turn in 0..SLICES_PER_THREAD {
            if offset(turn) < count - first {
                inputs[turn] = load(in_layer(first + offset(turn)));
            }
        }
        for turn in 0..SLICES_PER_THREAD {
            if offset(turn) < count - first {
                let [scale, projection] =
                    LayerTensors::<S, N, BACKWARD>::decode_slice(inputs[turn]);
                let place = padded(first) + padded(offset(turn));
                // SAFETY: the caller's conditions, and this thread alone has the slice.
                unsafe { Self::set_factors(place, Factors { scale, projection }) };
            }
        }
    }

    /// # Safety
    /// No other thread uses `position` between the last barrier and the next.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn post_sum(position: u32, sum: R) {
        // SAFETY: the caller's conditions.
        unsafe { store_shared(sums_start(BACKWARD) + padded(position), sum) }
    }

    /// Waits for all sums to be posted, then gives each of `count` slices' totals to one thread.
    ///
    /// # Safety
    /// Every thread makes this call, and the positions of those slices have been posted.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn total(segments: &Segments, count: u32, mut take: impl FnMut(u32, R)) {
        let (segments, team) = (*segments, segments.team.value);
        let (slot, rank) = segments.team.divide(thread::thread_idx_x());
        // SAFETY: the caller's conditions. The loop's bounds are the same in every thread, and a
        // team of several warps goes round it once.
        unsafe {
            thread::sync_threads();
            let mut first = 0;
            while first < count {
                let (slice, mut sum) = (first + slot, R::ZERO);
                let mut value = if slice < count { rank } else { segments.count };
                while value < segments.count {
                    let (row, column) = segments.inner.divide(value);
                    let position =
                        row * segments.period.value + slice * segments.inner.value + column;
                    sum = sum + load_shared(sums_start(BACKWARD) + padded(position));
                    value += team;
                }
                let [total] = reduce::team([sum], (team, slot), 0, R::ZERO, |a, b| a + b);
                if slice < count && rank == 0 {
                    take(slice, total);
                }
                first += segments.team.divide(TILE_THREADS).0;
            }
        }
    }

    /// Replaces a slice's posted inputs with its factors. See [`LayerTensors::settle`].
    ///
    /// # Safety
    /// As for that. The inputs were posted by this thread or before a barrier, and no other thread
    /// uses the slice until the next.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn settle<S: Stored<Real = R>, const N: usize>(
        layer: &LayerTensors<S, N, BACKWARD>,
        slice: u32,
        total: R,
        publish: Option<u64>,
    ) {
        // SAFETY: the caller's conditions.
        unsafe {
            let Factors { scale: gain, projection: norm } = Self::factors(slice);
            Self::set_factors(padded(slice), layer.settle(total, [gain, norm], publish));
        }
    }

    /// # Safety
    /// They were set by this thread, or before the last barrier.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn factors(slice: u32) -> Factors<R> {
        // SAFETY: the caller's condition.
        unsafe {
            let projection =
                if BACKWARD { load_shared(PROJECTIONS + padded(slice)) } else { R::ZERO };
            Factors { scale: load_shared(SCALES + padded(slice)), projection }
        }
    }

    /// `place` is a slice's padded number.
    ///
    /// # Safety
    /// No other thread uses the slice between the last barrier and the next.
    #[cfg_attr(gpu, inline(always))]
    unsafe fn set_factors(place: u32, factors: Factors<R>) {
        // SAFETY: the caller's condition.
        unsafe {
            store_shared(SCALES + place, factors.scale);
            if BACKWARD {
                store_shared(PROJECTIONS + place, factors.projection);
            }
        }
    }
}
