//! Atomic counters that the blocks of a launch share. Each counts up to `last`, then wraps to 0.
//!
//! For every function here, the counter must be live and aligned, and nothing else may access it.

use core::arch::asm;

/// Adds 1 with acquire-release ordering, and returns the old value. So it publishes the block's
/// writes from before its last barrier, and sees what earlier calls published.
#[inline(always)]
pub unsafe fn advance_in_order(address: u64, last: u32) -> u32 {
    let old;
    // SAFETY: the module's conditions.
    unsafe {
        asm!(
            "atom.acq_rel.gpu.global.inc.u32 {}, [{}], {};",
            out(reg32) old, in(reg64) address, in(reg32) last,
            options(nostack),
        );
    }
    old
}

/// Adds 1 with relaxed ordering.
#[inline(always)]
pub unsafe fn advance(address: u64, last: u32) {
    // SAFETY: the module's conditions.
    unsafe {
        asm!(
            "red.relaxed.gpu.global.inc.u32 [{}], {};",
            in(reg64) address, in(reg32) last,
            options(nostack),
        );
    }
}

/// Spins until the counter exceeds `value`, and then sees what was published.
#[inline(always)]
pub unsafe fn wait_above(address: u64, value: u32) {
    loop {
        let count: u32;
        // SAFETY: the module's conditions.
        unsafe {
            asm!(
                "ld.acquire.gpu.global.u32 {}, [{}];",
                out(reg32) count, in(reg64) address,
                options(nostack),
            );
            if count > value {
                return;
            }
            asm!("nanosleep.u32 100;", options(nostack, nomem));
        }
    }
}
