//! The suite's one global allocator, which counts for each thread so that tests do not mix.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

/// What some work asked of the host's heap.
#[derive(Clone, Copy, Debug, Default)]
pub struct HostAllocations {
    pub count: usize,
    /// The most that was held at once, beyond what was held at the start.
    pub peak_bytes: usize,
    held_bytes: isize,
}

thread_local! {
    static TALLY: Cell<Option<HostAllocations>> = const { Cell::new(None) };
}

/// Runs `work`, and returns what it allocated on this thread.
pub fn host_allocations(work: impl FnOnce()) -> HostAllocations {
    TALLY.set(Some(HostAllocations::default()));
    work();
    TALLY.take().expect("measurements must not nest")
}

fn record(allocations: usize, bytes: isize) {
    if let Some(mut tally) = TALLY.get() {
        tally.count += allocations;
        tally.held_bytes = tally.held_bytes.saturating_add(bytes);
        tally.peak_bytes = tally.peak_bytes.max(tally.held_bytes.try_into().unwrap_or(0));
        TALLY.set(Some(tally));
    }
}

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

// SAFETY: every call goes to `System` unchanged, and `record` neither allocates nor unwinds.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        record(1, layout.size() as isize);
        // SAFETY: the caller's conditions.
        unsafe { System.alloc(layout) }
    }

    // The default would write every byte, where the system can hand out untouched pages.
    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        record(1, layout.size() as isize);
        // SAFETY: the caller's conditions.
        unsafe { System.alloc_zeroed(layout) }
    }

    unsafe fn dealloc(&self, memory: *mut u8, layout: Layout) {
        record(0, -(layout.size() as isize));
        // SAFETY: the caller's conditions, and `System` made every allocation.
        unsafe { System.dealloc(memory, layout) }
    }
}

#[test]
fn allocations_and_their_peak_are_counted() {
    let tally = host_allocations(|| {
        drop(std::hint::black_box([vec![1_u8; 100], vec![0; 20]]));
        drop(std::hint::black_box(vec![1_u8; 50]));
    });
    assert_eq!((tally.count, tally.peak_bytes), (3, 120));
}
