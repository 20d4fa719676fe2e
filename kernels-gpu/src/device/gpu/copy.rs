//! Copies from global to shared memory that pass through no register: `cp.async`.

use core::arch::asm;

use super::shared;

/// Starts filling the 16 bytes at `offset` with the first `bytes` at `address`, and then zeros.
///
/// It has no cache hint, because ptxas 13.0 can compile one into an illegal instruction.
///
/// # Safety
/// Both places are aligned to 16, and the `bytes`, at most 16, are live and not being written.
/// Nothing uses the target until this thread has [`wait`]ed for it, and no other thread until a
/// barrier after that.
#[inline(always)]
pub unsafe fn start(offset: u32, address: u64, bytes: u32) {
    // SAFETY: the caller's conditions.
    unsafe {
        asm!(
            "cp.async.cg.shared.global [{}], [{}], 16, {};",
            in(reg32) shared::address(offset), in(reg64) address, in(reg32) bytes,
            options(nostack),
        );
    }
}

/// Commits this thread's copies since the last commit as one group, which may be empty.
#[inline(always)]
pub fn commit() {
    // SAFETY: a commit accesses no memory.
    unsafe { asm!("cp.async.commit_group;", options(nostack)) };
}

/// Waits for all of this thread's groups but the latest `PENDING`.
#[inline(always)]
pub fn wait<const PENDING: u32>() {
    // SAFETY: only waits.
    unsafe { asm!("cp.async.wait_group {};", const PENDING, options(nostack)) };
}
