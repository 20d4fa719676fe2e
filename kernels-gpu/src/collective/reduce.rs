//! Reductions with a fixed order: the same input always gives the same bits.
//!
//! `merge` must be commutative. Every thread that takes part then gets the same result.

use core::ops::Range;

use crate::abi::{Format, Ptr};
use crate::device::{WARP_SIZE, shared, thread, warp};
use crate::rules::Real;

/// Shared memory for a [`block`] reduction: two words for each of 32 warps.
pub const SHARED_BYTES: u32 = 8 * WARP_SIZE;

/// # Safety
/// Every lane of the warp makes this call.
#[cfg_attr(gpu, inline(always))]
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
#[cfg_attr(gpu, inline(always))]
pub unsafe fn lanes<R: Real>(value: R, width: u32, merge: impl Fn(R, R) -> R) -> R {
    // SAFETY: the caller's conditions.
    unsafe { lanes_together([value], width, merge)[0] }
}

/// Reduces each of `values` as [`lanes`] would, with their shuffles side by side.
///
/// # Safety
/// As for [`lanes`].
#[cfg_attr(gpu, inline(always))]
unsafe fn lanes_together<R: Real, const COUNT: usize>(
    mut values: [R; COUNT],
    width: u32,
    merge: impl Fn(R, R) -> R,
) -> [R; COUNT] {
    let mut mask = width / 2;
    while mask != 0 {
        for value in &mut values {
            // SAFETY: the caller's conditions.
            *value = merge(*value, unsafe { shuffle_xor(*value, mask) });
        }
        mask /= 2;
    }
    values
}

/// Sums each of the first `count` of `values` as [`lanes`] would.
///
/// # Safety
/// As for [`lanes`].
#[cfg_attr(gpu, inline(always))]
pub unsafe fn lanes_of_each<R: Real>(mut values: [R; 8], count: usize, width: u32) -> [R; 8] {
    let mut mask = width / 2;
    while mask != 0 {
        for i in 0..count {
            // SAFETY: the caller's conditions.
            values[i] = values[i] + unsafe { shuffle_xor(values[i], mask) };
        }
        mask /= 2;
    }
    values
}

/// Reduces each of `values` over a block of `threads` threads, a power of two. `merge` is told
/// which value it has.
///
/// # Safety
/// Every thread of the block makes this call. The launch has [`SHARED_BYTES`], and a barrier has
/// passed since they were last used.
#[cfg_attr(gpu, inline(always))]
pub unsafe fn block<R: Real, const COUNT: usize>(
    mut values: [R; COUNT],
    threads: u32,
    merge: impl Fn(usize, R, R) -> R,
) -> [R; COUNT] {
    const { assert!(COUNT * size_of::<R>() * WARP_SIZE as usize <= SHARED_BYTES as usize) };
    let (warp, warps) = (thread::thread_idx_x() / WARP_SIZE, threads / WARP_SIZE);
    let slot = |which: usize, warp: u32| which as u32 * WARP_SIZE + warp;
    // SAFETY: the caller's conditions. Each warp's first lane writes that warp's own slots, and
    // the barrier comes between the writes and the reads.
    unsafe {
        for which in 0..COUNT {
            values[which] = lanes(values[which], WARP_SIZE, |a, b| merge(which, a, b));
        }
        if warp::lane_id() == 0 {
            for which in 0..COUNT {
                store_shared(slot(which, warp), values[which]);
            }
        }
        thread::sync_threads();
        for which in 0..COUNT {
            let of_warp = load_shared(slot(which, warp::lane_id() % warps));
            values[which] = lanes(of_warp, warps, |a, b| merge(which, a, b));
        }
    }
    values
}

/// Reduces each of `values` over every run of `size` threads, of which this thread is in run number
/// `slot`. `size` is a power of two below a warp, or whole warps. Merging `neutral` changes nothing.
///
/// # Safety
/// Every thread of the block makes this call, with the same `size`. Seen as an array of `R`, shared
/// memory has 32 elements for each value from `first` on, and a barrier has passed since their last use.
#[cfg_attr(gpu, inline(always))]
pub unsafe fn team<R: Real, const COUNT: usize>(
    mut values: [R; COUNT],
    (size, slot): (u32, u32),
    first: u32,
    neutral: R,
    merge: impl Fn(R, R) -> R,
) -> [R; COUNT] {
    let index = |which: usize, warp: u32| first + which as u32 * WARP_SIZE + warp;
    // SAFETY: the caller's conditions, under which all threads take one branch. A team that the
    // block's end cuts short reads only the warps that exist.
    unsafe {
        if size <= WARP_SIZE {
            return lanes_together(values, size, &merge);
        }
        values = lanes_together(values, WARP_SIZE, &merge);
        if warp::lane_id() == 0 {
            for which in 0..COUNT {
                store_shared(index(which, thread::thread_idx_x() / WARP_SIZE), values[which]);
            }
        }
        thread::sync_threads();
        let other = slot * (size / WARP_SIZE) + warp::lane_id();
        let is_teammate =
            warp::lane_id() < size / WARP_SIZE && other < thread::block_dim_x() / WARP_SIZE;
        for which in 0..COUNT {
            values[which] = if is_teammate { load_shared(index(which, other)) } else { neutral };
        }
        lanes_together(values, WARP_SIZE, &merge)
    }
}

/// Writes element `index` of shared memory, seen as an array of `R`.
///
/// # Safety
/// As for [`shared::store`].
#[cfg_attr(gpu, inline(always))]
pub unsafe fn store_shared<R: Real>(index: u32, value: R) {
    let size = size_of::<R>() as u32;
    for word in 0..size / 4 {
        // SAFETY: the caller's conditions.
        unsafe { shared::store(index * size + 4 * word, (value.to_word() >> (32 * word)) as u32) };
    }
}

/// Reads element `index` of shared memory, seen as an array of `R`.
///
/// # Safety
/// As for [`shared::load`].
#[cfg_attr(gpu, inline(always))]
pub unsafe fn load_shared<R: Real>(index: u32) -> R {
    let (size, mut bits) = (size_of::<R>() as u32, 0);
    for word in 0..size / 4 {
        // SAFETY: the caller's conditions.
        bits |= u64::from(unsafe { shared::load(index * size + 4 * word) }) << (32 * word);
    }
    R::from_word(bits)
}

/// One thread's share of `values[range]`: every `stride`-th from `rank`. Zero must be neutral.
/// The loop waits on the L2 cache, so each round starts `IN_FLIGHT` loads.
///
/// # Safety
/// `values[range]` is live, nothing is writing it, and it ends below 2³¹.
#[cfg_attr(gpu, inline(always))]
pub unsafe fn strided<R: Copy + Default, const IN_FLIGHT: usize>(
    values: Ptr<R>,
    range: Range<u32>,
    rank: u32,
    stride: u32,
    merge: impl Fn(R, R) -> R,
) -> R {
    // SAFETY: the caller's conditions, and `index` is in `range`.
    let value = |index| unsafe { values.read(index) };
    strided_terms::<R, IN_FLIGHT>(value, range, rank, stride, merge)
}

/// Like [`strided`], where `term` gives the value at each index of `range`.
#[cfg_attr(gpu, inline(always))]
pub fn strided_terms<R: Copy + Default, const IN_FLIGHT: usize>(
    term: impl Fn(u32) -> R,
    range: Range<u32>,
    rank: u32,
    stride: u32,
    merge: impl Fn(R, R) -> R,
) -> R {
    let mut total = R::default();
    let mut first = range.start + rank;
    while first < range.end {
        let mut loaded = [R::default(); IN_FLIGHT];
        for i in 0..IN_FLIGHT {
            let index = first + i as u32 * stride;
            if index < range.end {
                loaded[i] = term(index);
            }
        }
        total = merge(total, loaded.into_iter().fold(R::default(), &merge));
        first += IN_FLIGHT as u32 * stride;
    }
    total
}
