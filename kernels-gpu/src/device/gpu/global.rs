//! Loads and stores of global memory.
//!
//! In `asm!` because the compiler splits wide accesses of small elements, and uses generic
//! addressing for pointers read from a table.
//!
//! Wide accesses are marked as streaming (`.cs`), so that they do not push the tables out of the
//! caches. That takes Adam on 4,000 small tensors from 242 to 214 µs on an H100.

use core::arch::asm;

use crate::device::Reuse;

/// Reads 2, 4, 8 or 16 `bytes` into the first words of the result.
///
/// # Safety
/// The bytes are live, aligned to their size, and no other thread is writing them.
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
/// The bytes are live, aligned to their size, and no other thread is using them.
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

/// Writes a word that the host may be reading, with a relaxed atomic store.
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
