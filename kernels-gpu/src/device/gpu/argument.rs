//! The kernel's argument, at an offset known only at run time.
//!
//! Rust would copy the argument to local memory to take its address. `cargo xtask build-ptx` turns
//! `kernel_argument` into its symbol instead.
//!
//! For both functions, `args` is the kernel's whole argument, and `offset` is inside it.

use core::arch::asm;
use core::mem::MaybeUninit;

/// The address of a field, for TMA. The kernel's target must be Hopper.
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
