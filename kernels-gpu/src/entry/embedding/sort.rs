//! A stable radix sort of the ids, least significant digit first, with two launches for each digit.
//!
//! A block takes consecutive tiles of [`RADIX`] ids. Each thread compares a whole tile's digits with
//! its own, in shared memory. That takes about a microsecond, and needs no atomics.

use crate::abi::{Occurrence, RADIX, SortArgs};
use crate::collective::reduce;
use crate::device::{opaque, shared, thread};
use crate::kernel::Bounds;

/// Shared memory is two arrays with a word for each thread, at these byte offsets.
const POSTED: u32 = 0;
const NEXT_SLOT: u32 = 4 * RADIX;

pub const SORT: Bounds = Bounds::new(RADIX, 2, 8 * RADIX);

/// Posts `own`, and shows `visit` every thread's number and the word that it posted.
///
/// # Safety
/// Every thread of the block makes this call.
#[cfg_attr(gpu, inline(always))]
unsafe fn exchange(own: u32, mut visit: impl FnMut(u32, u32)) {
    // SAFETY: each thread writes its own word, and barriers come before and after the reads.
    unsafe {
        shared::store(POSTED + 4 * thread::thread_idx_x(), own);
        thread::sync_threads();
        let mut first = 0;
        while first < RADIX {
            let words = shared::load_wide(POSTED + 4 * first);
            for i in 0..4 {
                visit(first + i as u32, words[i]);
            }
            first = opaque(first + 4);
        }
        thread::sync_threads();
    }
}

/// For each of the block's tiles, calls `visit` with this thread's occurrence and its digit. Past the
/// last id, the digit is [`RADIX`].
///
/// # Safety
/// The contract holds for `args`.
#[cfg_attr(gpu, inline(always))]
unsafe fn for_each_tile(args: &SortArgs, mut visit: impl FnMut(Occurrence, u32)) {
    let mut tile = thread::block_idx_x() * args.ids_per_block;
    let end = args.len.min(tile + args.ids_per_block);
    while tile < end {
        let position = tile + thread::thread_idx_x();
        let index = position.min(end - 1);
        // SAFETY: the contract, and the index is below `len`.
        let occurrence = unsafe {
            match args.from {
                Some(from) => from.read(index),
                // A negative id becomes a large one.
                None => {
                    Occurrence { id: args.largest_id.min(args.ids.read(index) as u32), position }
                }
            }
        };
        visit(
            occurrence,
            if position < end { (occurrence.id >> args.shift) % RADIX } else { RADIX },
        );
        tile += RADIX;
    }
}

/// Thread `d` counts the block's ids whose digit is `d`.
#[cfg_attr(gpu, inline(always))]
pub unsafe fn count(args: &SortArgs) {
    let (thread, mut count) = (thread::thread_idx_x(), 0);
    // SAFETY: the contract. All threads visit the same tiles, and each writes its own count.
    unsafe {
        for_each_tile(args, |_, own| exchange(own, |_, digit| count += u32::from(digit == thread)));
        args.counts.write(thread::block_idx_x() * RADIX + thread, count);
    }
}

/// Moves each id to its place: after all lower digits, and after its own digit's earlier ids.
#[cfg_attr(gpu, inline(always))]
pub unsafe fn scatter(args: &SortArgs) {
    let thread = thread::thread_idx_x();
    // SAFETY: the contract, and all threads make the same exchanges. Thread `d` alone writes digit
    // `d`'s next slot, between an exchange's barriers and a barrier that ends the reads before it. The
    // counts are those of these same ids, so the slots are distinct.
    unsafe {
        let count_in = |blocks: core::ops::Range<u32>| {
            let range = blocks.start * RADIX..blocks.end * RADIX;
            reduce::strided::<_, 16>(args.counts, range, thread, RADIX, |a, b| a + b)
        };
        let mut next_slot = count_in(0..thread::block_idx_x());
        let total = next_slot + count_in(thread::block_idx_x()..thread::grid_dim_x());
        exchange(total, |digit, total| next_slot += if digit < thread { total } else { 0 });

        for_each_tile(args, |occurrence, own| {
            shared::store(NEXT_SLOT + 4 * thread, next_slot);
            let mut rank = 0;
            exchange(own, |other, digit| {
                rank += u32::from(digit == own && other < thread);
                next_slot += u32::from(digit == thread);
            });
            if own < RADIX {
                // The limit matters only if another stream has changed the ids since they were counted.
                let slot = (shared::load(NEXT_SLOT + 4 * own) + rank).min(args.len - 1);
                args.to.write(slot, occurrence);
            }
            thread::sync_threads();
        });
    }
}
