//! Barriers in shared memory that count threads and bytes. A phase ends when all the arrivals and
//! all the expected bytes have come.
//!
//! For every function here, nothing else touches the mbarrier's bytes, and a block-wide barrier has
//! followed its [`init`].

use core::arch::asm;

use crate::device::Mbarrier;
use crate::device::gpu::shared::address;

#[inline(always)]
pub unsafe fn init(barrier: Mbarrier, arrivals: u32) {
    // SAFETY: the module's conditions.
    unsafe {
        asm!(
            "mbarrier.init.shared.b64 [{}], {};",
            in(reg32) address(barrier.0), in(reg32) arrivals,
            options(nostack),
        );
    }
}

#[inline(always)]
pub unsafe fn arrive(barrier: Mbarrier) {
    // SAFETY: the module's conditions.
    unsafe {
        asm!(
            "mbarrier.arrive.shared.b64 _, [{}];",
            in(reg32) address(barrier.0),
            options(nostack),
        );
    }
}

/// Arrives, and makes the phase wait for `bytes` more from TMA.
#[inline(always)]
pub unsafe fn arrive_expecting(barrier: Mbarrier, bytes: u32) {
    // SAFETY: the module's conditions.
    unsafe {
        asm!(
            "mbarrier.arrive.expect_tx.shared.b64 _, [{}], {};",
            in(reg32) address(barrier.0), in(reg32) bytes,
            options(nostack),
        );
    }
}

/// Waits while the current phase has this `parity`. The first has 0. Every lane makes the call.
#[inline(always)]
pub unsafe fn wait(barrier: Mbarrier, parity: u32) {
    let mut has_ended = 0;
    while has_ended == 0 {
        // SAFETY: the module's conditions.
        unsafe {
            asm!(
                "{{ .reg .pred p; mbarrier.try_wait.parity.shared.b64 p, [{}], {};",
                "selp.b32 {}, 1, 0, p; }}",
                in(reg32) address(barrier.0), in(reg32) parity, out(reg32) has_ended,
                options(nostack),
            );
        }
    }
}
