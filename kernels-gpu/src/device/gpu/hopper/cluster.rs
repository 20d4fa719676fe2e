//! What the two blocks of a cluster do together. The kernel's bounds must ask for clusters of two, both
//! blocks make the same calls, and the conditions of `mbarrier` and `tma` hold in both.

use core::arch::asm;

use crate::device::Mbarrier;
use crate::device::gpu::shared::address;
use crate::device::gpu::thread::block_idx_x;

/// A barrier for all threads of both blocks. One comes before any other call here, and one after.
#[inline(always)]
pub unsafe fn sync() {
    // SAFETY: the module's conditions.
    unsafe { asm!("barrier.cluster.arrive;", "barrier.cluster.wait;", options(nostack)) };
}

/// Arrives at `barrier` in both blocks.
#[inline(always)]
pub unsafe fn arrive(barrier: Mbarrier) {
    // SAFETY: the module's conditions.
    unsafe {
        super::mbarrier::arrive(barrier);
        asm!(
            "{{ .reg .b32 theirs; mapa.shared::cluster.u32 theirs, {}, {};",
            "mbarrier.arrive.shared::cluster.b64 _, [theirs]; }}",
            in(reg32) address(barrier.0), in(reg32) 1 - block_idx_x() % 2,
            options(nostack),
        );
    }
}

/// Like [`tma::load`](super::tma::load) of a box that both blocks want. Block `reader` of the
/// two reads it, once, for both.
#[inline(always)]
pub unsafe fn multicast(offset: u32, map: u64, corner: &[u32], barrier: Mbarrier, reader: u32) {
    if block_idx_x() % 2 != reader {
        return;
    }
    // SAFETY: the module's conditions.
    unsafe {
        match *corner {
            [row, column] => asm!(
                "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster",
                "[{}], [{}, {{{}, {}}}], [{}], {};",
                in(reg32) address(offset), in(reg64) map, in(reg32) column, in(reg32) row,
                in(reg32) address(barrier.0), in(reg16) 0b11_u16,
                options(nostack),
            ),
            [matrix, row, column] => asm!(
                "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster",
                "[{}], [{}, {{{}, {}, {}}}], [{}], {};",
                in(reg32) address(offset), in(reg64) map, in(reg32) column, in(reg32) row, in(reg32) matrix,
                in(reg32) address(barrier.0), in(reg16) 0b11_u16,
                options(nostack),
            ),
            _ => unreachable!(),
        }
    }
}
