//! `ldmatrix` and `mma.sync` on the CPU.

use core::array::from_fn;

use half::f16;
use half::slice::HalfFloatSliceExt;

use super::{scheduler, shared, warp};
use crate::abi::Format;

/// # Safety
/// Every lane of the warp makes this call.
pub unsafe fn load(offset: u32, transpose: bool) -> [u32; 4] {
    let (row, word) = (warp::lane_id() as usize / 4, warp::lane_id() as usize % 4);
    // SAFETY: the emulator checks the offset.
    scheduler::exchange(unsafe { shared::load_wide(offset) }, |rows| {
        from_fn(|fragment| {
            let rows = &rows[8 * fragment..];
            let half = |from: usize| rows[from][row / 2] >> (16 * (row % 2)) & 0xffff;
            if transpose { half(2 * word) | half(2 * word + 1) << 16 } else { rows[row][word] }
        })
    })
}

pub fn gated(word: u32, gate: u32) -> u32 {
    let half = |shift: u32| if gate >> shift & 0x7fff == 0 { 0 } else { 0xffff << shift };
    word & (half(0) | half(16))
}

/// The numbers in eight words. A word of TF32 has only one, which a zero follows.
pub(super) fn decode(format: Format, words: [u32; 8]) -> [f32; 16] {
    let (half, mut numbers) = (|i: usize| (words[i / 2] >> (16 * (i % 2))) as u16, [0.0; 16]);
    match format {
        Format::F16 => {
            from_fn::<_, 16, _>(|i| f16::from_bits(half(i))).convert_to_f32_slice(&mut numbers)
        }
        Format::Bf16 => numbers = from_fn(|i| f32::from_bits(u32::from(half(i)) << 16)),
        _ => (0..8).for_each(|i| numbers[2 * i] = f32::from_bits(words[i] & TF32_BITS)),
    }
    numbers
}

const TF32_BITS: u32 = 0xffff_e000;

/// # Safety
/// Every lane of the warp makes this call.
pub unsafe fn multiply(format: Format, a: [u32; 4], b: [u32; 2], c: [f32; 4]) -> [f32; 4] {
    let (row, column) = (warp::lane_id() as usize / 4, warp::lane_id() as usize % 4 * 2);
    // Four numbers of each of three rows: the upper one of `A`, the lower, and `B`'s.
    let numbers = decode(format, [a[0], a[2], a[1], a[3], b[0], b[1], 0, 0]);
    let offer: [u32; 12] = from_fn(|i| numbers[i].to_bits());
    scheduler::exchange(offer, |lanes| {
        from_fn(|i| {
            let mut sum = c[i];
            for word in 0..4 {
                let a = &lanes[4 * row + word][4 * (i / 2)..][..4];
                let b = &lanes[4 * (column + i % 2) + word][8..];
                for k in 0..4 {
                    sum += f32::from_bits(a[k]) * f32::from_bits(b[k]);
                }
            }
            sum
        })
    })
}

pub fn round_to_tf32(word: u32) -> u32 {
    let rounded = if f32::from_bits(word).is_nan() { word | 1 << 22 } else { word + (1 << 12) };
    rounded & TF32_BITS
}
