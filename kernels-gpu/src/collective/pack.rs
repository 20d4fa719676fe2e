//! Moves `N` neighbouring elements between memory and registers, in any storage format.
//!
//! Loading and decoding are separate, so that a thread can start all its loads before it waits
//! for the first. `N` is 1, 2, 4 or 8.

use crate::abi::{Format, Operand};
use crate::device::{Reuse, convert, global};
use crate::rules::Real;

/// The widest access of the hardware.
const ACCESS_BYTES: usize = 16;

/// `N` elements as they are stored. Words that a pack does not need cost no registers.
#[derive(Clone, Copy)]
pub struct Pack<const N: usize>([u32; 8]);

/// Whether a kernel that computes in `R` finds half precision in `operand`.
#[inline(always)]
fn is_half<R: Real>(operand: Operand) -> bool {
    R::FORMAT == Format::F32 && operand.format().is_half()
}

impl<const N: usize> Pack<N> {
    /// Zeros, in every format.
    pub const ZERO: Self = Self([0; 8]);

    /// Whether packs that start at multiples of `N` are aligned in all of `operands`.
    #[inline(always)]
    pub fn are_aligned<R: Real, const COUNT: usize>(operands: [Operand; COUNT]) -> bool {
        let mask = |size: usize| (N * size).min(ACCESS_BYTES) as u32 - 1;
        let mut stray_bits = 0;
        for i in 0..COUNT {
            let mask = if is_half::<R>(operands[i]) { mask(2) } else { mask(size_of::<R>()) };
            stray_bits |= operands[i].address() as u32 & mask;
        }
        stray_bits == 0
    }

    /// Starts reading elements `index..index + N`. An absent operand gives zeros.
    ///
    /// # Safety
    /// Those elements are live, no other thread is writing them, `index` is a multiple of `N`,
    /// and [`Self::are_aligned`] holds.
    #[inline(always)]
    pub unsafe fn load<R: Real>(operand: Operand, index: u64) -> Self {
        // SAFETY: the caller's conditions.
        unsafe {
            match (operand.is_present(), is_half::<R>(operand)) {
                (false, _) => Self::ZERO,
                (true, true) => Self::load_sized(operand, index, 2),
                (true, false) => Self::load_sized(operand, index, size_of::<R>()),
            }
        }
    }

    /// # Safety
    /// As for [`Self::load`], and elements take `size` bytes.
    #[inline(always)]
    unsafe fn load_sized(operand: Operand, index: u64, size: usize) -> Self {
        let (address, bytes) = (operand.address() + index * size as u64, N * size);
        let mut words = [0; 8];
        for part in 0..bytes.div_ceil(ACCESS_BYTES) {
            let offset = (part * ACCESS_BYTES) as u64;
            // SAFETY: the caller's conditions cover all `bytes`.
            let loaded =
                unsafe { global::load(address + offset, bytes.min(ACCESS_BYTES), Reuse::Never) };
            for word in 0..4 {
                words[4 * part + word] = loaded[word];
            }
        }
        Self(words)
    }

    /// The values, given the operand that the pack came from.
    #[inline(always)]
    pub fn decode<R: Real>(self, operand: Operand) -> [R; N] {
        let Self(words) = self;
        let halves = |unpack: fn(u32) -> [f32; 2]| {
            core::array::from_fn(|i| R::from_f32(unpack(words[i / 2])[i % 2]))
        };
        match (R::FORMAT, operand.format()) {
            (Format::F64, _) => core::array::from_fn(|i| {
                R::from_word(u64::from(words[2 * i % 8]) | u64::from(words[2 * i % 8 + 1]) << 32)
            }),
            (_, Format::F16) => halves(convert::unpack_f16),
            (_, Format::Bf16) => halves(convert::unpack_bf16),
            _ => core::array::from_fn(|i| R::from_word(u64::from(words[i]))),
        }
    }

    /// Rounds `values` once and writes elements `index..index + N`, unless `operand` is absent.
    ///
    /// # Safety
    /// As for [`Self::load`], and no other thread is reading those elements.
    #[inline(always)]
    pub unsafe fn store<R: Real>(operand: Operand, index: u64, values: [R; N]) {
        const { assert!(N * size_of::<R>() <= size_of::<Self>()) };
        if !operand.is_present() {
            return;
        }
        let mut words = [0; 8];
        if is_half::<R>(operand) {
            for i in 0..N.div_ceil(2) {
                let pair = [values[2 * i].to_f32(), values[(2 * i + 1) % N].to_f32()];
                let is_f16 = operand.format() == Format::F16;
                words[i] = if is_f16 { convert::pack_f16(pair) } else { convert::pack_bf16(pair) };
            }
            // SAFETY: the caller's conditions.
            unsafe { Self(words).store_sized(operand, index, 2) }
        } else {
            let per_value = size_of::<R>() / 4;
            for i in 0..N * per_value {
                words[i] = (values[i / per_value].to_word() >> (32 * (i % per_value))) as u32;
            }
            // SAFETY: the caller's conditions.
            unsafe { Self(words).store_sized(operand, index, size_of::<R>()) }
        }
    }

    /// # Safety
    /// As for [`Self::store`], and elements take `size` bytes.
    #[inline(always)]
    unsafe fn store_sized(self, operand: Operand, index: u64, size: usize) {
        let (address, bytes) = (operand.address() + index * size as u64, N * size);
        for part in 0..bytes.div_ceil(ACCESS_BYTES) {
            let words = core::array::from_fn(|word| self.0[4 * part + word]);
            let offset = (part * ACCESS_BYTES) as u64;
            // SAFETY: the caller's conditions cover all `bytes`.
            unsafe { global::store(address + offset, bytes.min(ACCESS_BYTES), words) };
        }
    }
}
