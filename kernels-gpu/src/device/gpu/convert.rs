//! Pairs of half-precision numbers, and the bytes of words.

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

/// Rounds a pair to `f16` or else to `bf16`, with zero in place of a negative number. A NaN stays.
#[inline(always)]
pub fn pack_non_negative(format: crate::abi::Format, [low, high]: [f32; 2]) -> u32 {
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
