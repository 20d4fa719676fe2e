//! An emulated thread's stack.

use corosensei::stack::{DefaultStack, Stack, StackPointer};

/// Unoptimised kernels have large frames. Pages that are never touched cost nothing.
const STACK_BYTES: usize = 1 << 20;

const LINE_BYTES: usize = 64;
const PAGE_BYTES: usize = 4096;

/// Each starts at a different place in its page. Otherwise the frames of all a block's threads would
/// compete for the same few sets of the CPU's caches.
pub(super) struct ThreadStack {
    pages: DefaultStack,
    unused_bytes: usize,
}

impl ThreadStack {
    /// A machine's stack of this number, if there is memory for it.
    pub fn new(number: usize) -> Option<Self> {
        // An odd step reaches every line. Windows commits only the top page, which must hold the first frame.
        let unused_bytes = if cfg!(windows) { 0 } else { number * 7 * LINE_BYTES % PAGE_BYTES };
        Some(Self { pages: DefaultStack::new(STACK_BYTES).ok()?, unused_bytes })
    }
}

// SAFETY: it is a `DefaultStack` without its first few lines, so it keeps the guard page and the alignment.
unsafe impl Stack for ThreadStack {
    fn base(&self) -> StackPointer {
        StackPointer::new(self.pages.base().get() - self.unused_bytes)
            .expect("it is above the limit")
    }

    fn limit(&self) -> StackPointer {
        self.pages.limit()
    }

    #[cfg(windows)]
    fn teb_fields(&self) -> corosensei::stack::StackTebFields {
        self.pages.teb_fields()
    }

    #[cfg(windows)]
    fn update_teb_fields(&mut self, stack_limit: usize, guaranteed_stack_bytes: usize) {
        self.pages.update_teb_fields(stack_limit, guaranteed_stack_bytes);
    }
}
