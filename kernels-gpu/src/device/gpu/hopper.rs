//! Hopper's own instructions. Only a kernel whose target is `Hopper` may call these.

/// True in one lane of the warp, always the same. The compiler knows that, which it does not of
/// `lane_id() == 0`, and so starts a bulk copy with no loop over the lanes.
///
/// # Safety
/// Every lane of the warp makes this call.
#[inline(always)]
pub unsafe fn is_leader() -> bool {
    let is_elected: u32;
    // SAFETY: the caller's condition makes the full member mask true.
    unsafe {
        core::arch::asm!(
            "{{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.b32 {}, 1, 0, p; }}",
            out(reg32) is_elected,
            options(nostack, nomem),
        );
    }
    is_elected != 0
}

/// Lets a kernel start while the one before it on the stream is still running.
pub mod overlap {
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
}

/// Barriers in shared memory that count threads and bytes: `mbarrier`. A phase ends when all the
/// arrivals and all the expected bytes have come.
///
/// For every function here, `barrier` is the offset of 8 aligned bytes that only they touch, and
/// that a block-wide barrier has followed [`init`](phase::init) on.
pub mod phase {
    use core::arch::asm;

    use crate::device::gpu::shared::address;

    #[inline(always)]
    pub unsafe fn init(barrier: u32, arrivals: u32) {
        // SAFETY: the module's conditions.
        unsafe {
            asm!(
                "mbarrier.init.shared.b64 [{}], {};",
                in(reg32) address(barrier), in(reg32) arrivals,
                options(nostack),
            );
        }
    }

    #[inline(always)]
    pub unsafe fn arrive(barrier: u32) {
        // SAFETY: the module's conditions.
        unsafe {
            asm!(
                "mbarrier.arrive.shared.b64 _, [{}];",
                in(reg32) address(barrier),
                options(nostack),
            );
        }
    }

    /// Arrives, and makes the phase wait for `bytes` more from the copy engine.
    #[inline(always)]
    pub unsafe fn arrive_expecting(barrier: u32, bytes: u32) {
        // SAFETY: the module's conditions.
        unsafe {
            asm!(
                "mbarrier.arrive.expect_tx.shared.b64 _, [{}], {};",
                in(reg32) address(barrier), in(reg32) bytes,
                options(nostack),
            );
        }
    }

    /// Waits while the current phase has this `parity`. The first has 0. Every lane makes the call.
    #[inline(always)]
    pub unsafe fn wait(barrier: u32, parity: u32) {
        let mut has_ended = 0;
        while has_ended == 0 {
            // SAFETY: the module's conditions.
            unsafe {
                asm!(
                    "{{ .reg .pred p; mbarrier.try_wait.parity.shared.b64 p, [{}], {};",
                    "selp.b32 {}, 1, 0, p; }}",
                    in(reg32) address(barrier), in(reg32) parity, out(reg32) has_ended,
                    options(nostack),
                );
            }
        }
    }
}

/// The bulk copy engine, which moves a box of a matrix for one thread.
///
/// For every function here, `map` is the [`address`](crate::device::argument::address) of a
/// [`TensorMap`](crate::abi::TensorMap), and a box at `offset` is aligned to 1,024 and inside the
/// launch's shared memory. Outside the matrix, loads give zeros and stores do nothing.
pub mod bulk {
    use core::arch::asm;

    use crate::device::gpu::shared::address;

    /// Fetches the map ahead of its first use.
    #[inline(always)]
    pub unsafe fn prefetch_map(map: u64) {
        // SAFETY: the module's conditions.
        unsafe { asm!("prefetch.tensormap [{}];", in(reg64) map, options(nostack)) };
    }

    /// Starts a load that counts its bytes at `barrier`. Nothing uses the box until that phase ends.
    #[inline(always)]
    pub unsafe fn load(offset: u32, map: u64, [row, column]: [u32; 2], barrier: u32) {
        // SAFETY: the module's conditions.
        unsafe {
            asm!(
                "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes",
                "[{}], [{}, {{{}, {}}}], [{}];",
                in(reg32) address(offset), in(reg64) map, in(reg32) column, in(reg32) row,
                in(reg32) address(barrier),
                options(nostack),
            );
        }
    }

    /// Orders this thread's reads and writes of shared memory before what the engine does there
    /// after the next barrier.
    #[inline(always)]
    pub fn publish() {
        // SAFETY: only orders.
        unsafe { asm!("fence.proxy.async.shared::cta;", options(nostack)) };
    }

    /// Starts a store of what was [`publish`]ed. The box stays unchanged until [`wait_for_stores`].
    #[inline(always)]
    pub unsafe fn store(offset: u32, map: u64, [row, column]: [u32; 2]) {
        // SAFETY: the module's conditions.
        unsafe {
            asm!(
                "cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [{}, {{{}, {}}}], [{}];",
                "cp.async.bulk.commit_group;",
                in(reg64) map, in(reg32) column, in(reg32) row, in(reg32) address(offset),
                options(nostack),
            );
        }
    }

    /// Waits until this thread's stores have read their boxes.
    #[inline(always)]
    pub fn wait_for_stores() {
        // SAFETY: only waits.
        unsafe { asm!("cp.async.bulk.wait_group.read 0;", options(nostack)) };
    }
}

/// What the two blocks of a cluster do together. The kernel's bounds must ask for pairs, both
/// blocks make the same calls, and the conditions of [`phase`] and [`bulk`] hold in both.
pub mod pair {
    use core::arch::asm;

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
    pub unsafe fn arrive(barrier: u32) {
        // SAFETY: the module's conditions.
        unsafe {
            super::phase::arrive(barrier);
            asm!(
                "{{ .reg .b32 theirs; mapa.shared::cluster.u32 theirs, {}, {};",
                "mbarrier.arrive.shared::cluster.b64 _, [theirs]; }}",
                in(reg32) address(barrier), in(reg32) 1 - block_idx_x() % 2,
                options(nostack),
            );
        }
    }

    /// Like [`bulk::load`](super::bulk::load) of a box that both blocks want. Block `reader` of the
    /// two reads it, once, for both.
    #[inline(always)]
    pub unsafe fn load(offset: u32, map: u64, [row, column]: [u32; 2], barrier: u32, reader: u32) {
        if block_idx_x() % 2 != reader {
            return;
        }
        // SAFETY: the module's conditions.
        unsafe {
            asm!(
                "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster",
                "[{}], [{}, {{{}, {}}}], [{}], {};",
                in(reg32) address(offset), in(reg64) map, in(reg32) column, in(reg32) row,
                in(reg32) address(barrier), in(reg16) 0b11_u16,
                options(nostack),
            );
        }
    }
}

/// Products by four warps together, from shared memory: `wgmma`. All 128 threads make each call.
pub mod warpgroup {
    use core::arch::asm;

    use crate::abi::{Format, Product, transposed};
    use crate::device::PANEL_BYTES;
    use crate::device::gpu::shared::address;

    /// Describes an operand whose rows of 128 bytes are swizzled in eights.
    #[inline(always)]
    fn descriptor(offset: u32) -> u64 {
        let in_sixteens = |bytes: u32| u64::from((bytes & 0x3ffff) >> 4);
        let (between_panels, between_eights, swizzle_128) = (PANEL_BYTES, 8 * 128, 1);
        in_sixteens(address(offset))
            | in_sixteens(between_panels) << 16
            | in_sixteens(between_eights) << 32
            | swizzle_128 << 62
    }

    /// Comes before the first of a run of products.
    #[inline(always)]
    pub unsafe fn begin() {
        // SAFETY: the module's condition.
        unsafe { asm!("wgmma.fence.sync.aligned;", options(nostack)) };
    }

    /// Starts `C += A·Bᵀ` over 16 values of `k`, where `C` is 64 × `8·N`, and `N` is 8, 16 or 32.
    /// Each warp holds 16 rows, and `c[n]` is as in [`matrix::multiply`](crate::device::matrix).
    ///
    /// # Safety
    /// `a` and `b` are the offsets of the operands' first elements, in panels of [`PANEL_BYTES`]
    /// that are aligned to 1,024. They stay unchanged, and `c` unused, until [`wait`] covers this.
    #[inline(always)]
    pub unsafe fn multiply<const PRODUCT: Product, const N: usize>(
        format: Format,
        [a, b]: [u32; 2],
        c: &mut [[f32; 4]; N],
    ) {
        let c = c.as_flattened_mut();
        macro_rules! wgmma {
            ($width:literal: $($i:literal)+) => {
                match format {
                    Format::F16 => wgmma!("f16", $width: $($i)+),
                    _ => wgmma!("bf16", $width: $($i)+),
                }
            };
            ($type:literal, $width:literal: $($i:literal)+) => {
                asm!(
                    concat!("wgmma.mma_async.sync.aligned.m64n", $width, "k16.f32.", $type, ".", $type),
                    concat!("{{{0}", $(",{", $i, "}",)+ "}}, {a}, {b}, 1, 1, 1, {ta}, {tb};"),
                    inout(reg32) c[0], $(inout(reg32) c[$i],)+
                    a = in(reg64) descriptor(a), b = in(reg64) descriptor(b),
                    ta = const transposed(PRODUCT)[0] as u32, tb = const transposed(PRODUCT)[1] as u32,
                    options(nostack),
                )
            };
        }
        // SAFETY: the caller's conditions.
        unsafe {
            match N {
                8 => {
                    wgmma!(64: 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15 16 17 18 19 20 21 22 23 24 25 26
                    27 28 29 30 31)
                }
                16 => wgmma!(128: 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15 16 17 18 19 20 21 22 23 24 25
                    26 27 28 29 30 31 32 33 34 35 36 37 38 39 40 41 42 43 44 45 46 47 48 49 50 51 52
                    53 54 55 56 57 58 59 60 61 62 63),
                _ => wgmma!(256: 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15 16 17 18 19 20 21 22 23 24 25
                    26 27 28 29 30 31 32 33 34 35 36 37 38 39 40 41 42 43 44 45 46 47 48 49 50 51 52
                    53 54 55 56 57 58 59 60 61 62 63 64 65 66 67 68 69 70 71 72 73 74 75 76 77 78 79
                    80 81 82 83 84 85 86 87 88 89 90 91 92 93 94 95 96 97 98 99 100 101 102 103 104
                    105 106 107 108 109 110 111 112 113 114 115 116 117 118 119 120 121 122 123 124
                    125 126 127),
            }
        }
    }

    /// Makes a group of the products since the last.
    #[inline(always)]
    pub unsafe fn commit() {
        // SAFETY: the module's condition.
        unsafe { asm!("wgmma.commit_group.sync.aligned;", options(nostack)) };
    }

    /// Waits for all groups but the latest `PENDING`. Every one of them adds to `c`.
    #[inline(always)]
    pub unsafe fn wait<const PENDING: u32>(c: &mut [[f32; 4]]) {
        // SAFETY: the module's condition. The comments only keep reads of `c` below the last wait.
        unsafe {
            asm!("wgmma.wait_group.sync.aligned {};", const PENDING, options(nostack));
            for value in c.as_flattened_mut().iter_mut().filter(|_| PENDING == 0) {
                asm!("// {}", inout(reg32) * value, options(nostack));
            }
        }
    }
}
