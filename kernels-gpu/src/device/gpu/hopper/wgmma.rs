//! Asynchronous matrix instructions of a warpgroup (four warps). All 128 threads make each call.

use core::arch::asm;

use crate::abi::{Format, Layout};
use crate::device::gpu::opaque;
use crate::device::gpu::shared::address;
use crate::device::{LeftOperand, SharedOperand};

/// The matrix descriptor of an operand with the 128-byte swizzle, which repeats every 8 rows.
#[inline(always)]
fn descriptor(offset: u32, between_panels: u32) -> u64 {
    let in_sixteens = |bytes: u32| u64::from((bytes & 0x3ffff) >> 4);
    let (between_eights, swizzle_128) = (8 * 128, 1);
    in_sixteens(address(offset))
        | in_sixteens(between_panels) << 16
        | in_sixteens(between_eights) << 32
        | swizzle_128 << 62
}

impl SharedOperand {
    /// All operands out of one tile share its descriptor, and add a constant to the lower word.
    #[inline(always)]
    fn descriptor(self) -> u64 {
        let of_tile = descriptor(self.tile, self.panel_bytes);
        of_tile >> 32 << 32 | u64::from(opaque(of_tile as u32) + (self.skip >> 4))
    }
}

/// One `wgmma` on the `$n` fragments of `$c`, which are `inout` or only `out`. `$rest` is the
/// instruction's text after the accumulator, and the operands that it names follow.
macro_rules! wgmma {
    ($format:ident, $n:ident, $access:ident $c:ident, $rest:literal, $($operands:tt)+) => {
        match $format {
            Format::F16 => wgmma!(@widths "k16.f32.f16.f16", $n, $access $c, $rest, $($operands)+),
            _ => wgmma!(@widths "k16.f32.bf16.bf16", $n, $access $c, $rest, $($operands)+),
        }
    };
    (@widths $type:literal, $n:ident, $($tail:tt)+) => {
        match $n {
            4 => wgmma!(@asm $type, 32 [1 2 3 4 5 6 7 8 9 10 11 12 13 14 15] $($tail)+),
            8 => wgmma!(@asm $type, 64 [1 2 3 4 5 6 7 8 9 10 11 12 13 14 15 16 17 18 19 20 21 22 23
                24 25 26 27 28 29 30 31] $($tail)+),
            16 => wgmma!(@asm $type, 128 [1 2 3 4 5 6 7 8 9 10 11 12 13 14 15 16 17 18 19 20 21 22
                23 24 25 26 27 28 29 30 31 32 33 34 35 36 37 38 39 40 41 42 43 44 45 46 47 48 49 50
                51 52 53 54 55 56 57 58 59 60 61 62 63] $($tail)+),
            24 => wgmma!(@asm $type, 192 [1 2 3 4 5 6 7 8 9 10 11 12 13 14 15 16 17 18 19 20 21 22
                23 24 25 26 27 28 29 30 31 32 33 34 35 36 37 38 39 40 41 42 43 44 45 46 47 48 49 50
                51 52 53 54 55 56 57 58 59 60 61 62 63 64 65 66 67 68 69 70 71 72 73 74 75 76 77 78
                79 80 81 82 83 84 85 86 87 88 89 90 91 92 93 94 95] $($tail)+),
            _ => wgmma!(@asm $type, 256 [1 2 3 4 5 6 7 8 9 10 11 12 13 14 15 16 17 18 19 20 21 22
                23 24 25 26 27 28 29 30 31 32 33 34 35 36 37 38 39 40 41 42 43 44 45 46 47 48 49 50
                51 52 53 54 55 56 57 58 59 60 61 62 63 64 65 66 67 68 69 70 71 72 73 74 75 76 77 78
                79 80 81 82 83 84 85 86 87 88 89 90 91 92 93 94 95 96 97 98 99 100 101 102 103 104
                105 106 107 108 109 110 111 112 113 114 115 116 117 118 119 120 121 122 123 124 125
                126 127] $($tail)+),
        }
    };
    (@asm $type:literal, $width:literal [$($i:literal)+]
        $access:ident $c:ident, $rest:literal, $($operands:tt)+) => {
        asm!(
            concat!("wgmma.mma_async.sync.aligned.m64n", $width, $type),
            concat!("{{{0}", $(",{", $i, "}",)+ "}}, ", $rest),
            $access(reg32) $c[0], $($access(reg32) $c[$i],)+
            $($operands)+
            options(nostack),
        )
    };
}

/// Orders earlier writes of registers before the `wgmma`s that follow.
#[inline(always)]
pub unsafe fn fence() {
    // SAFETY: the module's condition.
    unsafe { asm!("wgmma.fence.sync.aligned;", options(nostack)) };
}

/// Starts `C += A·Bᵀ` over 16 values of `k`, where `C` is 64 × `8·N`, and `N` is 4, 8, 16, 24 or 32.
/// Each warp holds 16 rows, and `c[n]` is as in [`matrix::multiply`](crate::device::matrix).
///
/// # Safety
/// The operands stay unchanged, and `c` unused, until [`wait`] covers this.
#[inline(always)]
pub unsafe fn multiply<L: Layout, const N: usize>(
    format: Format,
    [a, b]: [SharedOperand; 2],
    c: &mut [[f32; 4]; N],
) {
    let c = c.as_flattened_mut();
    // SAFETY: the caller's conditions.
    unsafe {
        wgmma!(
            format, N, inout c, "{a}, {b}, 1, 1, 1, {ta}, {tb};",
            a = in(reg64) a.descriptor(), b = in(reg64) b.descriptor(),
            ta = const L::MN_MAJOR[0] as u32, tb = const L::MN_MAJOR[1] as u32,
        )
    }
}

/// Like [`multiply`], over 8 values of `k` in TF32. Each warp holds its 16 rows of `A`, as
/// `matrix::multiply` takes them, and `B` is K-major.
///
/// # Safety
/// As for that, and the registers of `a` stay unchanged too.
#[inline(always)]
pub unsafe fn multiply_tf32<const N: usize>(a: [u32; 4], b: SharedOperand, c: &mut [[f32; 4]; N]) {
    let c = c.as_flattened_mut();
    // SAFETY: the caller's conditions.
    unsafe {
        wgmma!(
            @widths "k8.f32.tf32.tf32", N, inout c, "{{{a0}, {a1}, {a2}, {a3}}}, {b}, 1, 1, 1;",
            a0 = in(reg32) a[0], a1 = in(reg32) a[1], a2 = in(reg32) a[2], a3 = in(reg32) a[3],
            b = in(reg64) b.descriptor(),
        )
    }
}

/// Like [`multiply`], for an `A` that may be in registers, and for tiles of any height. Unless it
/// `adds`, it replaces `C`.
///
/// # Safety
/// `L` has a K-major `A`. The operands stay unchanged, and `c` unused, until [`finish`] covers this.
#[inline(always)]
pub unsafe fn start<L: Layout, const N: usize>(
    format: Format,
    (a, b): (LeftOperand, SharedOperand),
    c: &mut [[f32; 4]; N],
    adds: bool,
) {
    let (c, b) = (c.as_flattened_mut(), b.descriptor());
    macro_rules! with {
        ($access:ident, $adds:literal) => {
            match a {
                LeftOperand::Shared(a) => wgmma!(
                    format, N, $access c, "{a}, {b}, {adds}, 1, 1, 0, {tb};",
                    a = in(reg64) a.descriptor(), b = in(reg64) b,
                    adds = const $adds, tb = const L::MN_MAJOR[1] as u32,
                ),
                LeftOperand::Registers(a) => wgmma!(
                    format, N, $access c, "{{{a0}, {a1}, {a2}, {a3}}}, {b}, {adds}, 1, 1, {tb};",
                    a0 = in(reg32) a[0], a1 = in(reg32) a[1], a2 = in(reg32) a[2], a3 = in(reg32) a[3],
                    b = in(reg64) b, adds = const $adds, tb = const L::MN_MAJOR[1] as u32,
                ),
            }
        };
    }
    // SAFETY: the caller's conditions.
    unsafe { if adds { with!(inout, 1) } else { with!(out, 0) } }
}

/// Makes a group of the `wgmma`s since the last group.
#[inline(always)]
pub unsafe fn commit() {
    // SAFETY: the module's condition.
    unsafe { asm!("wgmma.commit_group.sync.aligned;", options(nostack)) };
}

/// Waits for all groups but the latest `PENDING`. Every one of them adds to `c`.
#[inline(always)]
pub unsafe fn wait<const PENDING: u32>(c: &mut [[f32; 4]]) {
    // SAFETY: the module's condition. The empty `asm!`s only keep reads of `c` below the last wait.
    unsafe {
        asm!("wgmma.wait_group.sync.aligned {};", const PENDING, options(nostack));
        for value in c.as_flattened_mut().iter_mut().filter(|_| PENDING == 0) {
            asm!("// {}", inout(reg32) * value, options(nostack));
        }
    }
}

/// Waits for all groups but the latest `PENDING`. That ends one group, whose result is then in `c`.
#[inline(always)]
pub unsafe fn finish<const PENDING: u32>(c: &mut [[f32; 4]]) {
    // SAFETY: the module's condition.
    unsafe { wait::<PENDING>(&mut []) };
    pin(c);
}

/// Keeps the compiler from moving the making or the use of `values` across this point. It does not
/// know that registers which a `wgmma` uses must be written before the [`fence`].
#[inline(always)]
pub fn pin(values: &mut [[f32; 4]]) {
    for value in values.as_flattened_mut() {
        // SAFETY: has no instructions.
        unsafe { asm!("// {}", inout(reg32) * value, options(nostack)) };
    }
}
