//! Programmatic dependent launch: a kernel may start while the one before it is still running.

use core::arch::asm;

/// Waits until the earlier kernel has ended and its writes are visible. Until then, a thread
/// must not touch what that kernel writes, or write what it reads.
#[inline(always)]
pub fn wait_for_earlier() {
    // SAFETY: only waits.
    unsafe { asm!("griddepcontrol.wait;", options(nostack)) };
}

/// The next kernel may start once every block has said so.
#[inline(always)]
pub fn let_next_start() {
    // SAFETY: only signals.
    unsafe { asm!("griddepcontrol.launch_dependents;", options(nostack)) };
}
