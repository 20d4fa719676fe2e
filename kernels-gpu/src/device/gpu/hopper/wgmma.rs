//! Asynchronous matrix instructions of a warpgroup (four warps), whose operands are in shared memory.
//! All 128 threads make each call.

use core::arch::asm;

use crate::abi::{Format, Layout};
use crate::device::PANEL_BYTES;
use crate::device::gpu::shared::address;

/// The matrix descriptor of an operand with the 128-byte swizzle, which repeats every 8 rows.
#[inline(always)]
fn descriptor(offset: u32) -> u64 {
    let in_sixteens = |bytes: u32| u64::from((bytes & 0x3ffff) >> 4);
    let (between_panels, between_eights, swizzle_128) = (PANEL_BYTES, 8 * 128, 1);
    in_sixteens(address(offset))
        | in_sixteens(between_panels) << 16
        | in_sixteens(between_eights) << 32
        | swizzle_128 << 62
}

/// Orders earlier writes of the accumulator's registers before the [`multiply`] calls that follow.
#[inline(always)]
pub unsafe fn fence() {
    // SAFETY: the module's condition.
    unsafe { asm!("wgmma.fence.sync.aligned;", options(nostack)) };
}

/// Starts `C += A·Bᵀ` over 16 values of `k`, where `C` is 64 × `8·N`, and `N` is 8, 16, 24 or 32.
/// Each warp holds 16 rows, and `c[n]` is as in [`matrix::multiply`](crate::device::matrix).
///
/// # Safety
/// `a` and `b` are the offsets of the operands' first elements, in panels of [`PANEL_BYTES`]
/// that are aligned to 1,024. They stay unchanged, and `c` unused, until [`wait`] covers this.
#[inline(always)]
pub unsafe fn multiply<L: Layout, const N: usize>(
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
                ta = const L::MN_MAJOR[0] as u32, tb = const L::MN_MAJOR[1] as u32,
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
            24 => wgmma!(192: 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15 16 17 18 19 20 21 22 23 24 25 26
                27 28 29 30 31 32 33 34 35 36 37 38 39 40 41 42 43 44 45 46 47 48 49
                50 51 52 53 54 55 56 57 58 59 60 61 62 63 64 65 66 67 68 69 70 71 72
                73 74 75 76 77 78 79 80 81 82 83 84 85 86 87 88 89 90 91 92 93 94 95),
            _ => wgmma!(256: 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15 16 17 18 19 20 21 22 23 24 25
                26 27 28 29 30 31 32 33 34 35 36 37 38 39 40 41 42 43 44 45 46 47 48 49 50 51 52
                53 54 55 56 57 58 59 60 61 62 63 64 65 66 67 68 69 70 71 72 73 74 75 76 77 78 79
                80 81 82 83 84 85 86 87 88 89 90 91 92 93 94 95 96 97 98 99 100 101 102 103 104
                105 106 107 108 109 110 111 112 113 114 115 116 117 118 119 120 121 122 123 124
                125 126 127),
        }
    }
}

/// Makes a group of the [`multiply`] calls since the last group.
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
