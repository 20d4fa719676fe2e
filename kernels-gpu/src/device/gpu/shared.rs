//! The block's shared memory, by byte offset.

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
