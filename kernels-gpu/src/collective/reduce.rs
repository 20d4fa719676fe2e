//! Reductions with a fixed order: the same input always gives the same bits.
//!
//! `merge` must be commutative. Every thread that takes part then gets the same result.

use core::ops::Range;

use crate::abi::{Format, Ptr};
use crate::device::{WARP_SIZE, shared, thread, warp};
use crate::rules::Real;

/// Shared memory for one [`block`] reduction: an `f64` for each of 32 warps.
const SLOT_BYTES: u32 = 8 * WARP_SIZE;

/// Shared memory that a kernel needs for slots 0 and 1.
pub const SHARED_BYTES: u32 = 2 * SLOT_BYTES;

/// # Safety
/// Every lane of the warp makes this call.
#[inline(always)]
unsafe fn shuffle_xor<R: Real>(value: R, mask: u32) -> R {
    let word = value.to_word();
    // SAFETY: the caller's condition; the branch is on a constant.
    let (low, high) = unsafe {
        let low = warp::shuffle_xor(word as u32, mask);
        let wide = R::FORMAT == Format::F64;
        (low, if wide { warp::shuffle_xor((word >> 32) as u32, mask) } else { 0 })
    };
    R::from_word(u64::from(low) | u64::from(high) << 32)
}

/// Reduces each aligned run of `width` lanes. `width` is a power of two, at most a warp.
///
/// # Safety
/// Every lane of the warp makes this call, with the same `width`.
#[inline(always)]
pub unsafe fn lanes<R: Real>(mut value: R, width: u32, merge: impl Fn(R, R) -> R) -> R {
    let mut mask = width / 2;
    while mask != 0 {
        // SAFETY: the caller's conditions.
        value = merge(value, unsafe { shuffle_xor(value, mask) });
        mask /= 2;
    }
    value
}

/// Reduces a block of `threads` threads, a power of two, through shared memory `slot`.
///
/// # Safety
/// Every thread of the block makes this call. The launch has [`SHARED_BYTES`], `slot` is 0 or 1,
/// and a barrier has passed since that slot was last used.
#[inline(always)]
pub unsafe fn block<R: Real>(value: R, threads: u32, slot: u32, merge: impl Fn(R, R) -> R) -> R {
    let warps = threads / WARP_SIZE;
    let words = size_of::<R>() as u32 / 4;
    let offset = |warp: u32, word: u32| slot * SLOT_BYTES + 4 * (word * WARP_SIZE + warp);
    // SAFETY: the caller's conditions. Each warp's first lane writes that warp's own words, and
    // the barrier comes between the writes and the reads.
    unsafe {
        let of_warp = lanes(value, WARP_SIZE, &merge).to_word();
        if warp::lane_id() == 0 {
            for word in 0..words {
                let warp = thread::thread_idx_x() / WARP_SIZE;
                shared::store(offset(warp, word), (of_warp >> (32 * word)) as u32);
            }
        }
        thread::sync_threads();
        let mut of_other = 0;
        for word in 0..words {
            of_other |=
                u64::from(shared::load(offset(warp::lane_id() % warps, word))) << (32 * word);
        }
        lanes(R::from_word(of_other), warps, &merge)
    }
}

/// One thread's share of `values[range]`: every `stride`-th from `rank`. Zero must be neutral.
///
/// # Safety
/// `values[range]` is live, nothing is writing it, and it ends below 2³¹.
#[inline(always)]
pub unsafe fn strided<R: Real>(
    values: Ptr<R>,
    range: Range<u32>,
    rank: u32,
    stride: u32,
    merge: impl Fn(R, R) -> R,
) -> R {
    /// The loop waits on the L2 cache, so each round starts this many loads.
    const IN_FLIGHT: usize = 8;
    let mut total = R::ZERO;
    let mut first = range.start + rank;
    while first < range.end {
        let mut loaded = [R::ZERO; IN_FLIGHT];
        for i in 0..IN_FLIGHT {
            let index = first + i as u32 * stride;
            if index < range.end {
                // SAFETY: `index` is in `range`.
                loaded[i] = unsafe { values.read(index) };
            }
        }
        total = merge(total, loaded.into_iter().fold(R::ZERO, &merge));
        first += IN_FLIGHT as u32 * stride;
    }
    total
}
