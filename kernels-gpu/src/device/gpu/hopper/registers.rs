//! Moves registers from one warpgroup of a block to the others (`setmaxnreg`).
//!
//! All 128 threads of a warpgroup make each call, at the start of a branch that only that kind of
//! warpgroup takes. `COUNT` is a multiple of 8, and the block's counts must come to no more than it
//! was launched with.

use core::arch::asm;

/// Gives up all but `COUNT` registers a thread.
#[inline(always)]
pub unsafe fn shrink_to<const COUNT: u32>() {
    // SAFETY: the module's conditions.
    unsafe { asm!("setmaxnreg.dec.sync.aligned.u32 {};", const COUNT, options(nostack)) };
}

/// Waits until others have given up enough for `COUNT` registers a thread.
#[inline(always)]
pub unsafe fn grow_to<const COUNT: u32>() {
    // SAFETY: the module's conditions.
    unsafe { asm!("setmaxnreg.inc.sync.aligned.u32 {};", const COUNT, options(nostack)) };
}
