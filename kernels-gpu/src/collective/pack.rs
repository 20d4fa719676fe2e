//! Moves `N` neighbouring elements between memory and registers, in any storage format.
//!
//! Loading and decoding are separate, so that a thread can start all its loads before it waits
//! for the first. `N` is 1, 2, 4 or 8.

use core::ops::Range;

use crate::abi::{Format, Operand};
use crate::device::{Reuse, convert, global, opaque};
use crate::rules::Real;

/// The widest access of the hardware.
const ACCESS_BYTES: usize = 16;

/// `N` elements as they are stored. Words that a pack does not need cost no registers.
#[derive(Clone, Copy)]
pub struct Pack<const N: usize>([u32; 8]);

/// Whether a kernel that computes in `R` finds half precision in `format`.
#[cfg_attr(gpu, inline(always))]
fn is_half<R: Real>(format: Format) -> bool {
    R::FORMAT == Format::F32 && format.is_half()
}

impl<const N: usize> Pack<N> {
    /// Zeros, in every format.
    pub const ZERO: Self = Self([0; 8]);

    /// Whether packs that start at multiples of `N` are aligned in all of `operands`.
    #[cfg_attr(gpu, inline(always))]
    pub fn are_aligned<R: Real, const COUNT: usize>(operands: [Operand; COUNT]) -> bool {
        let mask = |size: usize| (N * size).min(ACCESS_BYTES) as u32 - 1;
        let mut stray_bits = 0;
        for i in 0..COUNT {
            let mask =
                if is_half::<R>(operands[i].format()) { mask(2) } else { mask(size_of::<R>()) };
            stray_bits |= operands[i].address() as u32 & mask;
        }
        stray_bits == 0
    }

    /// Starts reading elements `index..index + N`. An absent operand gives zeros.
    ///
    /// # Safety
    /// Those elements are live, no other thread is writing them, `index` is a multiple of `N`,
    /// and [`Self::are_aligned`] holds.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn load<R: Real>(operand: Operand, index: u64) -> Self {
        // SAFETY: the caller's conditions.
        unsafe {
            match (operand.is_present(), is_half::<R>(operand.format())) {
                (false, _) => Self::ZERO,
                (true, true) => Self::load_sized(operand, index, 2),
                (true, false) => Self::load_sized(operand, index, size_of::<R>()),
            }
        }
    }

    /// Like [`Self::load`], for elements of `size` bytes.
    ///
    /// # Safety
    /// As for that, and `operand` is present.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn load_sized(operand: Operand, index: u64, size: usize) -> Self {
        // SAFETY: the caller's conditions.
        unsafe { Self::load_reusing(operand, index, size, Reuse::Never) }
    }

    /// Like [`Self::load_sized`], with a hint to the cache.
    ///
    /// # Safety
    /// As for that.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn load_reusing(operand: Operand, index: u64, size: usize, reuse: Reuse) -> Self {
        let (address, bytes) = (operand.address() + index * size as u64, N * size);
        let mut words = [0; 8];
        for part in 0..bytes.div_ceil(ACCESS_BYTES) {
            let offset = (part * ACCESS_BYTES) as u64;
            // SAFETY: the caller's conditions cover all `bytes`.
            let loaded = unsafe { global::load(address + offset, bytes.min(ACCESS_BYTES), reuse) };
            for word in 0..4 {
                words[4 * part + word] = loaded[word];
            }
        }
        Self(words)
    }

    /// The values, given how they are stored.
    #[cfg_attr(gpu, inline(always))]
    pub fn decode<R: Real>(self, format: Format) -> [R; N] {
        let Self(words) = self;
        let halves = |unpack: fn(u32) -> [f32; 2]| {
            core::array::from_fn(|i| R::from_f32(unpack(words[i / 2])[i % 2]))
        };
        match (R::FORMAT, format) {
            (Format::F64, _) => core::array::from_fn(|i| {
                R::from_word(u64::from(words[2 * i % 8]) | u64::from(words[2 * i % 8 + 1]) << 32)
            }),
            (_, Format::F16) => halves(convert::unpack_f16),
            (_, Format::Bf16) => halves(convert::unpack_bf16),
            _ => core::array::from_fn(|i| R::from_word(u64::from(words[i]))),
        }
    }

    /// Each element, of `size` bytes, at the top of a word that is otherwise zero.
    #[cfg_attr(gpu, inline(always))]
    pub fn codes(self, size: usize) -> [u32; N] {
        core::array::from_fn(|i| match size {
            1 => convert::permute(self.0[i / 4], 0, (i as u32 % 4) << 12 | 0x444),
            2 if i % 2 == 0 => self.0[i / 2] << 16,
            2 => self.0[i / 2] & 0xffff_0000,
            _ => self.0[i],
        })
    }

    /// The pack of the top `size` bytes of each code.
    #[cfg_attr(gpu, inline(always))]
    pub fn of_codes(codes: [u32; N], size: usize) -> Self {
        let pair = |i: usize, bytes| convert::permute(codes[i % N], codes[(i + 1) % N], bytes);
        Self(core::array::from_fn(|word| match size {
            _ if 4 * word >= N * size => 0,
            1 => convert::permute(pair(4 * word, 0x73), pair(4 * word + 2, 0x73), 0x5410),
            2 => pair(2 * word, 0x7632),
            _ => codes[word],
        }))
    }

    /// Rounds `values` once, to `format`.
    #[cfg_attr(gpu, inline(always))]
    pub fn encode<R: Real>(format: Format, values: [R; N]) -> Self {
        const { assert!(N * size_of::<R>() <= size_of::<Self>()) };
        let mut words = [0; 8];
        if is_half::<R>(format) {
            for i in 0..N.div_ceil(2) {
                let pair = [values[2 * i].to_f32(), values[(2 * i + 1) % N].to_f32()];
                let is_f16 = format == Format::F16;
                words[i] = if is_f16 { convert::pack_f16(pair) } else { convert::pack_bf16(pair) };
            }
        } else {
            let per_value = size_of::<R>() / 4;
            for i in 0..N * per_value {
                words[i] = (values[i / per_value].to_word() >> (32 * (i % per_value))) as u32;
            }
        }
        Self(words)
    }

    /// Writes elements `index..index + N`, unless `operand` is absent.
    ///
    /// # Safety
    /// As for [`Self::load`], and no other thread is reading those elements.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn store<R: Real>(operand: Operand, index: u64, values: [R; N]) {
        // SAFETY: the caller's conditions.
        unsafe {
            match (operand.is_present(), is_half::<R>(operand.format())) {
                (false, _) => {}
                (true, true) => {
                    Self::encode(operand.format(), values).store_sized(operand, index, 2)
                }
                (true, false) => Self::encode(operand.format(), values).store_sized(
                    operand,
                    index,
                    size_of::<R>(),
                ),
            }
        }
    }

    /// Like [`Self::store`], for elements of `size` bytes.
    ///
    /// # Safety
    /// As for that, and `operand` is present.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn store_sized(self, operand: Operand, index: u64, size: usize) {
        let (address, bytes) = (operand.address() + index * size as u64, N * size);
        for part in 0..bytes.div_ceil(ACCESS_BYTES) {
            let words = core::array::from_fn(|word| self.0[4 * part + word]);
            let offset = (part * ACCESS_BYTES) as u64;
            // SAFETY: the caller's conditions cover all `bytes`.
            unsafe { global::store(address + offset, bytes.min(ACCESS_BYTES), words) };
        }
    }
}

/// For packs of exactly 16 bytes, which can be moved in part.
impl<const N: usize> Pack<N> {
    const SIZE: usize = ACCESS_BYTES / N;

    #[cfg_attr(gpu, inline(always))]
    pub fn from_words([a, b, c, d]: [u32; 4]) -> Self {
        Self([a, b, c, d, 0, 0, 0, 0])
    }

    #[cfg_attr(gpu, inline(always))]
    pub fn words(self) -> [u32; 4] {
        core::array::from_fn(|word| self.0[word])
    }

    /// The word that an element starts in, and its first bit there.
    #[cfg_attr(gpu, inline(always))]
    fn place(element: usize) -> (usize, usize) {
        (element * Self::SIZE / 4, element * Self::SIZE % 4 * 8)
    }

    /// The same pack, with its origin hidden from the compiler. That then decodes it again, instead
    /// of keeping an earlier decoding in twice the registers.
    #[cfg_attr(gpu, inline(always))]
    pub fn afresh(self) -> Self {
        Self(core::array::from_fn(|word| if word < 4 { opaque(self.0[word]) } else { 0 }))
    }

    /// # Safety
    /// As for [`Self::load`], and `operand` is present.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn load_wide(operand: Operand, index: u64, reuse: Reuse) -> Self {
        // SAFETY: the caller's conditions.
        let [a, b, c, d] = unsafe {
            global::load(operand.address() + index * Self::SIZE as u64, ACCESS_BYTES, reuse)
        };
        Self([a, b, c, d, 0, 0, 0, 0])
    }

    /// # Safety
    /// As for [`Self::store`], and `operand` is present.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn store_wide(self, operand: Operand, index: u64) {
        // SAFETY: the caller's conditions.
        unsafe { self.store_sized(operand, index, Self::SIZE) }
    }

    /// Reads `elements` one at a time. The others are zero.
    ///
    /// # Safety
    /// Those elements are live, and no other thread is writing them.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn load_elements(operand: Operand, index: u64, elements: Range<u32>) -> Self {
        let mut words = [0; 8];
        for element in 0..N {
            if elements.contains(&(element as u32)) {
                // SAFETY: the caller's conditions; single elements are always aligned.
                let one =
                    unsafe { Pack::<1>::load_sized(operand, index + element as u64, Self::SIZE) };
                let (word, bit) = Self::place(element);
                words[word] |= one.0[0] << bit;
                words[word + 1] |= one.0[1];
            }
        }
        Self(words)
    }

    /// Writes `elements` one at a time.
    ///
    /// # Safety
    /// Those elements are live, and no other thread is using them.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn store_elements(self, operand: Operand, index: u64, elements: Range<u32>) {
        for element in 0..N {
            if elements.contains(&(element as u32)) {
                let (word, bit) = Self::place(element);
                let one = Pack::<1>([self.0[word] >> bit, self.0[word + 1], 0, 0, 0, 0, 0, 0]);
                // SAFETY: the caller's conditions; single elements are always aligned.
                unsafe { one.store_sized(operand, index + element as u64, Self::SIZE) };
            }
        }
    }
}
