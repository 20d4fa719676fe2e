//! The device layer in PTX, for sm_80 and later.

pub mod copy;
pub mod hopper;
pub mod matrix;

#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    // `cargo xtask build-ptx` refuses PTX in which this survives.
    core::intrinsics::abort()
}

// The optimiser does copy barriers into both arms of a branch, and threads that wait at different
// copies of `_syncthreads` hang. These instructions meet across copies.
unsafe extern "C" {
    #[link_name = "llvm.nvvm.barrier.cta.sync.all"]
    fn barrier_sync(barrier: u32);
    #[link_name = "llvm.nvvm.shfl.sync.bfly.i32"]
    fn shuffle_butterfly(members: u32, value: u32, mask: u32, last_lane: u32) -> u32;
    #[link_name = "llvm.nvvm.shfl.sync.idx.i32"]
    fn shuffle_from(members: u32, value: u32, lane: u32, last_lane: u32) -> u32;
    #[link_name = "llvm.nvvm.bar.warp.sync"]
    fn warp_sync(members: u32);
}

/// `value`, hidden from the optimiser so that it neither unrolls on it nor reuses work.
#[inline(always)]
pub fn opaque(mut value: u32) -> u32 {
    // SAFETY: has no instructions.
    unsafe { core::arch::asm!("// {}", inout(reg32) value, options(pure, nomem, nostack)) };
    value
}

/// `value`, hidden anew each time that this runs, so that what follows from it stays in its loop
/// rather than waiting in registers.
#[inline(always)]
pub fn afresh(mut value: u32) -> u32 {
    // SAFETY: has no instructions.
    unsafe { core::arch::asm!("// {}", inout(reg32) value, options(nomem, nostack)) };
    value
}

pub mod thread {
    use core::arch::nvptx;

    #[inline(always)]
    pub fn thread_idx_x() -> u32 {
        // SAFETY: reads a special register.
        unsafe { nvptx::_thread_idx_x() as u32 }
    }

    #[inline(always)]
    pub fn block_dim_x() -> u32 {
        // SAFETY: reads a special register.
        unsafe { nvptx::_block_dim_x() as u32 }
    }

    #[inline(always)]
    pub fn block_idx_x() -> u32 {
        // SAFETY: reads a special register.
        unsafe { nvptx::_block_idx_x() as u32 }
    }

    #[inline(always)]
    pub fn grid_dim_x() -> u32 {
        // SAFETY: reads a special register.
        unsafe { nvptx::_grid_dim_x() as u32 }
    }

    /// # Safety
    /// Every thread of the block makes this call.
    #[inline(always)]
    pub unsafe fn sync_threads() {
        // SAFETY: the caller's condition.
        unsafe { super::barrier_sync(0) }
    }
}

pub mod warp {
    #[inline(always)]
    pub fn lane_id() -> u32 {
        super::thread::thread_idx_x() % crate::device::WARP_SIZE
    }

    /// The `value` of lane `lane_id() ^ mask`.
    ///
    /// # Safety
    /// Every lane of the warp makes this call.
    #[inline(always)]
    pub unsafe fn shuffle_xor(value: u32, mask: u32) -> u32 {
        // SAFETY: the caller's condition makes the full member mask true.
        unsafe { super::shuffle_butterfly(u32::MAX, value, mask, 31) }
    }

    /// The `value` of `lane`.
    ///
    /// # Safety
    /// Every lane of the warp makes this call.
    #[inline(always)]
    pub unsafe fn shuffle(value: u32, lane: u32) -> u32 {
        // SAFETY: the caller's condition makes the full member mask true.
        unsafe { super::shuffle_from(u32::MAX, value, lane, 31) }
    }

    /// A barrier for the warp alone.
    ///
    /// # Safety
    /// Every lane of the warp makes this call.
    #[inline(always)]
    pub unsafe fn sync_warp() {
        // SAFETY: the caller's condition makes the full member mask true.
        unsafe { super::warp_sync(u32::MAX) }
    }
}

/// Rust would copy the argument to local memory to take its address. `cargo xtask build-ptx` turns
/// `kernel_argument` into its symbol instead.
///
/// For both functions, `args` is the kernel's whole argument, and `offset` is inside it.
pub mod argument {
    use core::arch::asm;
    use core::mem::MaybeUninit;

    /// The address of a field, for the copy engine. The kernel's target must be Hopper.
    #[inline(always)]
    pub unsafe fn address<Args>(_args: &Args, offset: usize) -> u64 {
        let start: u64;
        // SAFETY: takes a symbol's address.
        unsafe {
            asm!(
                "mov.u64 {0}, kernel_argument; cvta.param.u64 {0}, {0};",
                out(reg64) start,
                options(pure, nomem, nostack),
            );
        }
        start + offset as u64
    }

    /// The `T` at `offset`, which must be one, and is aligned to 8.
    #[inline(always)]
    pub unsafe fn read<Args, T>(_args: &Args, offset: usize) -> T {
        const { assert!(size_of::<T>().is_multiple_of(8)) };
        let mut value = MaybeUninit::<T>::uninit();
        // SAFETY: the caller's conditions; the loop fills all of `value`.
        unsafe {
            let start: u64;
            asm!("mov.u64 {}, kernel_argument;", out(reg64) start, options(pure, nomem, nostack));
            for index in 0..size_of::<T>() / 8 {
                let word: u64;
                asm!(
                    "ld.param.u64 {}, [{}];",
                    out(reg64) word, in(reg64) start + (offset + 8 * index) as u64,
                    options(pure, nomem, nostack),
                );
                value.as_mut_ptr().cast::<u64>().add(index).write(word);
            }
            value.assume_init()
        }
    }
}

pub mod shared {
    use core::arch::{asm, global_asm};

    // Rust has no attribute for shared memory. The launch gives this array its size.
    global_asm!(".extern .shared .align 16 .b8 smem[];");

    #[inline(always)]
    pub(super) fn address(offset: u32) -> u32 {
        let base: u32;
        // SAFETY: takes a symbol's address.
        unsafe { asm!("mov.u32 {}, smem;", out(reg32) base, options(pure, nomem, nostack)) };
        base + offset
    }

    /// # Safety
    /// The word at `offset` is aligned, inside the launch's shared memory, and was written before
    /// the last barrier.
    #[inline(always)]
    pub unsafe fn load(offset: u32) -> u32 {
        let word;
        // SAFETY: the caller's conditions.
        unsafe {
            asm!(
                "ld.shared.b32 {}, [{}];",
                out(reg32) word, in(reg32) address(offset),
                options(nostack, readonly),
            );
        }
        word
    }

    /// # Safety
    /// The word at `offset` is aligned, inside the launch's shared memory, and no other thread
    /// uses it between the last barrier and the next.
    #[inline(always)]
    pub unsafe fn store(offset: u32, word: u32) {
        // SAFETY: the caller's conditions.
        unsafe {
            asm!(
                "st.shared.b32 [{}], {};",
                in(reg32) address(offset), in(reg32) word,
                options(nostack),
            );
        }
    }

    /// # Safety
    /// As for [`load`], for 16 bytes.
    #[inline(always)]
    pub unsafe fn load_wide(offset: u32) -> [u32; 4] {
        let [a, b, c, d];
        // SAFETY: the caller's conditions.
        unsafe {
            asm!(
                "ld.shared.v4.b32 {{{}, {}, {}, {}}}, [{}];",
                out(reg32) a, out(reg32) b, out(reg32) c, out(reg32) d, in(reg32) address(offset),
                options(nostack, readonly),
            );
        }
        [a, b, c, d]
    }

    /// # Safety
    /// As for [`store`], for 16 bytes.
    #[inline(always)]
    pub unsafe fn store_wide(offset: u32, [a, b, c, d]: [u32; 4]) {
        // SAFETY: the caller's conditions.
        unsafe {
            asm!(
                "st.shared.v4.b32 [{}], {{{}, {}, {}, {}}};",
                in(reg32) address(offset), in(reg32) a, in(reg32) b, in(reg32) c, in(reg32) d,
                options(nostack),
            );
        }
    }
}

/// In `asm!` because the compiler splits wide accesses of small elements, and uses generic
/// addressing for pointers read from a table.
///
/// Wide accesses are marked as streaming (`.cs`), so that they do not push the tables out of the
/// caches. That takes Adam on 4,000 small tensors from 242 to 214 µs on an H100.
pub mod global {
    use core::arch::asm;

    use crate::device::Reuse;

    /// Reads 2, 4, 8 or 16 `bytes` into the first words of the result.
    ///
    /// # Safety
    /// The bytes are live, aligned to their number, and no other thread is writing them.
    #[inline(always)]
    pub unsafe fn load(address: u64, bytes: usize, reuse: Reuse) -> [u32; 4] {
        let [mut a, mut b, mut c, mut d] = [0; 4];
        // SAFETY: the caller's conditions.
        unsafe {
            match (bytes, reuse) {
                (2, _) => asm!(
                    "ld.global.u16 {}, [{}];",
                    out(reg32) a, in(reg64) address,
                    options(nostack, readonly),
                ),
                (4, _) => asm!(
                    "ld.global.b32 {}, [{}];",
                    out(reg32) a, in(reg64) address,
                    options(nostack, readonly),
                ),
                (8, _) => asm!(
                    "ld.global.cs.v2.b32 {{{}, {}}}, [{}];",
                    out(reg32) a, out(reg32) b, in(reg64) address,
                    options(nostack, readonly),
                ),
                (_, Reuse::Never) => asm!(
                    "ld.global.cs.v4.b32 {{{}, {}, {}, {}}}, [{}];",
                    out(reg32) a, out(reg32) b, out(reg32) c, out(reg32) d, in(reg64) address,
                    options(nostack, readonly),
                ),
                (_, Reuse::Soon) => asm!(
                    "ld.global.v4.b32 {{{}, {}, {}, {}}}, [{}];",
                    out(reg32) a, out(reg32) b, out(reg32) c, out(reg32) d, in(reg64) address,
                    options(nostack, readonly),
                ),
                (_, Reuse::Nearby) => asm!(
                    "ld.global.L2::256B.v4.b32 {{{}, {}, {}, {}}}, [{}];",
                    out(reg32) a, out(reg32) b, out(reg32) c, out(reg32) d, in(reg64) address,
                    options(nostack, readonly),
                ),
            }
        }
        [a, b, c, d]
    }

    /// Writes the first 2, 4, 8 or 16 `bytes` of `words`.
    ///
    /// # Safety
    /// The bytes are live, aligned to their number, and no other thread is using them.
    #[inline(always)]
    pub unsafe fn store(address: u64, bytes: usize, words: [u32; 4]) {
        let [a, b, c, d] = words;
        // SAFETY: the caller's conditions.
        unsafe {
            match bytes {
                2 => asm!(
                    "st.global.u16 [{}], {};",
                    in(reg64) address, in(reg32) a,
                    options(nostack),
                ),
                4 => asm!(
                    "st.global.b32 [{}], {};",
                    in(reg64) address, in(reg32) a,
                    options(nostack),
                ),
                8 => asm!(
                    "st.global.cs.v2.b32 [{}], {{{}, {}}};",
                    in(reg64) address, in(reg32) a, in(reg32) b,
                    options(nostack),
                ),
                _ => asm!(
                    "st.global.cs.v4.b32 [{}], {{{}, {}, {}, {}}};",
                    in(reg64) address, in(reg32) a, in(reg32) b, in(reg32) c, in(reg32) d,
                    options(nostack),
                ),
            }
        }
    }

    /// Like [`store`], for 8 or 16 `bytes` that will soon be read, and so should stay in the cache.
    ///
    /// # Safety
    /// As for [`store`].
    #[inline(always)]
    pub unsafe fn store_cached(address: u64, bytes: usize, [a, b, c, d]: [u32; 4]) {
        // SAFETY: the caller's conditions.
        unsafe {
            match bytes {
                8 => asm!(
                    "st.global.v2.b32 [{}], {{{}, {}}};",
                    in(reg64) address, in(reg32) a, in(reg32) b,
                    options(nostack),
                ),
                _ => asm!(
                    "st.global.v4.b32 [{}], {{{}, {}, {}, {}}};",
                    in(reg64) address, in(reg32) a, in(reg32) b, in(reg32) c, in(reg32) d,
                    options(nostack),
                ),
            }
        }
    }

    /// Starts bringing `address` into the L2 cache. Any address will do.
    #[inline(always)]
    pub fn prefetch(address: u64) {
        // SAFETY: a prefetch never faults.
        unsafe { asm!("prefetch.global.L2 [{}];", in(reg64) address, options(nostack, readonly)) };
    }

    /// Writes a word that the host may be reading, atomically but in no order.
    ///
    /// # Safety
    /// The word is live and aligned, and the host only accesses it atomically.
    #[inline(always)]
    pub unsafe fn store_for_host(address: u64, word: u64) {
        // SAFETY: the caller's conditions.
        unsafe {
            asm!(
                "st.relaxed.sys.global.b64 [{}], {};",
                in(reg64) address, in(reg64) word,
                options(nostack),
            );
        }
    }
}

/// Counters that the blocks of a launch share. Each counts up to `last`, and then wraps to 0.
///
/// For every function here, the counter must be live and aligned, and only they may touch it.
pub mod counter {
    use core::arch::asm;

    /// Counts, and returns the old value. It publishes the block's writes from before its last
    /// barrier, and sees what earlier calls published.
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

    /// Counts, in no order with other accesses.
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
}

pub mod convert {
    use core::arch::asm;

    /// Four of the eight bytes of `low` and `high`, numbered by the hexadecimal digits of `bytes`.
    #[inline(always)]
    pub fn permute(low: u32, high: u32, bytes: u32) -> u32 {
        let word;
        // SAFETY: only touches registers.
        unsafe {
            asm!(
                "prmt.b32 {}, {}, {}, {};",
                out(reg32) word, in(reg32) low, in(reg32) high, in(reg32) bytes,
                options(pure, nomem, nostack),
            );
        }
        word
    }

    #[inline(always)]
    pub fn unpack_f16(word: u32) -> [f32; 2] {
        let (low, high);
        // SAFETY: only touches registers.
        unsafe {
            asm!(
                "{{ .reg .b16 low, high; mov.b32 {{low, high}}, {2};",
                "cvt.f32.f16 {0}, low; cvt.f32.f16 {1}, high; }}",
                out(reg32) low, out(reg32) high, in(reg32) word,
                options(pure, nomem, nostack),
            );
        }
        [low, high]
    }

    #[inline(always)]
    pub fn pack_f16([low, high]: [f32; 2]) -> u32 {
        let word;
        // SAFETY: only touches registers.
        unsafe {
            asm!(
                "cvt.rn.f16x2.f32 {}, {}, {};",
                out(reg32) word, in(reg32) high, in(reg32) low,
                options(pure, nomem, nostack),
            );
        }
        word
    }

    /// Packs the ReLU of a pair, as `f16` or else as `bf16`.
    #[inline(always)]
    pub fn pack_relu(format: crate::abi::Format, [low, high]: [f32; 2]) -> u32 {
        let word;
        macro_rules! cvt {
            ($type:literal) => {
                asm!(
                    concat!("cvt.rn.relu.", $type, ".f32 {}, {}, {};"),
                    out(reg32) word, in(reg32) high, in(reg32) low,
                    options(pure, nomem, nostack),
                )
            };
        }
        // SAFETY: only touches registers.
        unsafe { if format == crate::abi::Format::F16 { cvt!("f16x2") } else { cvt!("bf16x2") } };
        word
    }

    #[inline(always)]
    pub fn unpack_bf16(word: u32) -> [f32; 2] {
        [f32::from_bits(word << 16), f32::from_bits(word & 0xffff_0000)]
    }

    #[inline(always)]
    pub fn pack_bf16([low, high]: [f32; 2]) -> u32 {
        let word;
        // SAFETY: only touches registers.
        unsafe {
            asm!(
                "cvt.rn.bf16x2.f32 {}, {}, {};",
                out(reg32) word, in(reg32) high, in(reg32) low,
                options(pure, nomem, nostack),
            );
        }
        word
    }
}

pub mod math {
    pub use core::intrinsics::{
        fmaf32 as fma_f32, fmaf64 as fma_f64, sqrtf32 as sqrt_f32, sqrtf64 as sqrt_f64,
    };

    /// The upper half of `a·b`. Written with `u64` in a loop, ptxas 13.0 miscompiles it: it moves a
    /// later multiplication inside the shift.
    #[inline(always)]
    pub fn mul_hi(a: u32, b: u32) -> u32 {
        let high;
        // SAFETY: only touches registers.
        unsafe {
            core::arch::asm!(
                "mul.hi.u32 {}, {}, {};",
                out(reg32) high, in(reg32) a, in(reg32) b,
                options(pure, nomem, nostack),
            );
        }
        high
    }
}
