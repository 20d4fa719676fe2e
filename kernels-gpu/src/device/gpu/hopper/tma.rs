//! The Tensor Memory Accelerator, which copies a whole box of a matrix at one thread's request. A
//! box's corner is its first row and column. If the map is of a batch, the matrix's index comes before
//! those, and for a batch of batches the outer index comes first. A row is an `i32`, and may be negative.
//!
//! For every function here, `map` is the [`address`](crate::device::argument::address) of a
//! [`TensorMap`](crate::abi::TensorMap), and a box at `offset` is aligned to 1,024 and inside the
//! launch's shared memory. Outside the matrix, loads give zeros and stores do nothing, except that a
//! store writes all 16 bytes of a row's last vector.

use core::arch::asm;

use crate::device::Mbarrier;
use crate::device::gpu::shared::address;

/// Fetches the map ahead of its first use.
#[inline(always)]
pub unsafe fn prefetch_map(map: u64) {
    // SAFETY: the module's conditions.
    unsafe { asm!("prefetch.tensormap [{}];", in(reg64) map, options(nostack)) };
}

/// Starts a load that counts its bytes at `barrier`. Nothing uses the box until that phase ends.
#[inline(always)]
pub unsafe fn load(offset: u32, map: u64, corner: &[u32], barrier: Mbarrier) {
    // SAFETY: the module's conditions.
    unsafe {
        match *corner {
            [row, column] => asm!(
                "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes",
                "[{}], [{}, {{{}, {}}}], [{}];",
                in(reg32) address(offset), in(reg64) map, in(reg32) column, in(reg32) row,
                in(reg32) address(barrier.0),
                options(nostack),
            ),
            [matrix, row, column] => asm!(
                "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes",
                "[{}], [{}, {{{}, {}, {}}}], [{}];",
                in(reg32) address(offset), in(reg64) map, in(reg32) column, in(reg32) row, in(reg32) matrix,
                in(reg32) address(barrier.0),
                options(nostack),
            ),
            [outer, matrix, row, column] => asm!(
                "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes",
                "[{}], [{}, {{{}, {}, {}, {}}}], [{}];",
                in(reg32) address(offset), in(reg64) map,
                in(reg32) column, in(reg32) row, in(reg32) matrix, in(reg32) outer,
                in(reg32) address(barrier.0),
                options(nostack),
            ),
            _ => unreachable!(),
        }
    }
}

/// Orders this thread's reads and writes of shared memory before what TMA does there
/// after the next barrier.
#[inline(always)]
pub fn fence() {
    // SAFETY: only orders.
    unsafe { asm!("fence.proxy.async.shared::cta;", options(nostack)) };
}

/// Starts a store of what was written before a [`fence`]. The box stays unchanged until [`wait_for_stores`].
#[inline(always)]
pub unsafe fn store(offset: u32, map: u64, corner: &[u32]) {
    // SAFETY: the module's conditions.
    unsafe {
        match *corner {
            [row, column] => asm!(
                "cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [{}, {{{}, {}}}], [{}];",
                "cp.async.bulk.commit_group;",
                in(reg64) map, in(reg32) column, in(reg32) row, in(reg32) address(offset),
                options(nostack),
            ),
            [matrix, row, column] => asm!(
                "cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [{}, {{{}, {}, {}}}], [{}];",
                "cp.async.bulk.commit_group;",
                in(reg64) map, in(reg32) column, in(reg32) row, in(reg32) matrix, in(reg32) address(offset),
                options(nostack),
            ),
            [outer, matrix, row, column] => asm!(
                "cp.async.bulk.tensor.4d.global.shared::cta.bulk_group [{}, {{{}, {}, {}, {}}}], [{}];",
                "cp.async.bulk.commit_group;",
                in(reg64) map, in(reg32) column, in(reg32) row, in(reg32) matrix, in(reg32) outer,
                in(reg32) address(offset),
                options(nostack),
            ),
            _ => unreachable!(),
        }
    }
}

/// Waits until this thread's stores have read their boxes.
#[inline(always)]
pub fn wait_for_stores() {
    // SAFETY: only waits.
    unsafe { asm!("cp.async.bulk.wait_group.read 0;", options(nostack)) };
}
