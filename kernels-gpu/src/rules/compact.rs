//! Compact forms of an optimizer's state.
//!
//! A float's bits, read as an integer, grow with its magnitude. So a float can be rounded by adding
//! an integer to its bits and dropping the low ones. That integer, `noise`, is a fraction of the
//! last place that is kept, in units of 2⁻³². Uniform noise rounds stochastically, without bias,
//! and [`HALF`] rounds to nearest.
//!
//! A *code* is the one, two or four bytes that are stored for a value. In registers it is the top
//! bytes of a `u32`: the other bytes must be zero for decoding, and are dropped after encoding.

use super::random::HALF;
use super::state::Sign;

/// How the state of a `bf16` parameter is stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Compact {
    /// A 16-bit remainder, and `f32` moments.
    Remainder,
    /// A 16-bit remainder, and `bf16` moments.
    Bf16Moments,
    /// An 8-bit remainder, and 8-bit moments with a [`Floor`] for each block.
    EightBit,
}

/// The elements that share a [`Floor`].
pub const BLOCK_LEN: usize = 32;

const SIGN: u32 = 1 << 31;

// The largest finite values that have codes. An average of squares saturates at them: rounded up
// to infinity, it would stay there and freeze its element. An average of gradients needs no such
// limit, because a step whose gradients pass 2⁶⁴ is skipped.
const LARGEST_BF16: f32 = f32::from_bits(0x7f7f_0000);
const LARGEST_EIGHT_BIT: f32 = f32::from_bits(0x7f70_0000);

/// Adds `noise` below the top `bytes` of `bits`, so that dropping the other bytes rounds.
#[inline(always)]
fn round(bits: u32, bytes: usize, noise: u32) -> u32 {
    bits.wrapping_add(noise.unbounded_shr(8 * bytes as u32))
}

impl Compact {
    /// The size of a remainder's code.
    #[inline(always)]
    pub const fn remainder_bytes(self) -> usize {
        if matches!(self, Self::EightBit) { 1 } else { 2 }
    }

    /// The size of a moment's code.
    #[inline(always)]
    pub const fn moment_bytes(self) -> usize {
        match self {
            Self::Remainder => 4,
            Self::Bf16Moments => 2,
            Self::EightBit => 1,
        }
    }

    /// A master weight as the codes of the nearest `bf16` and of a signed remainder.
    ///
    /// Ties go away from zero. With ties to even, an even `bf16` would own the ties on both of its
    /// sides, and so need 65,537 different remainders.
    #[inline(always)]
    pub fn split(self, master: f32, noise: u32) -> (u32, u32) {
        // A NaN's bits may be all ones, which rounding would carry out of.
        let bits = if master.is_nan() { f32::NAN.to_bits() } else { master.to_bits() };
        let bits = round(bits, 2 + self.remainder_bytes(), noise);
        (round(bits, 2, HALF), bits << 16)
    }

    /// Undoes [`Self::split`].
    #[inline(always)]
    pub fn join(param: u32, remainder: u32) -> f32 {
        let master = f32::from_bits(param.wrapping_add_signed(remainder as i32 >> 16));
        // The caller may have set the parameter to 0 or ∞. The old remainder can then carry the
        // bits into those of a NaN.
        if master.is_nan() { f32::from_bits(param) } else { master }
    }

    /// A moment's code. Only [`Self::EightBit`] uses `floor`, which must be its block's.
    #[inline(always)]
    pub fn encode(self, sign: Sign, value: f32, floor: Floor, noise: u32) -> u32 {
        let round = |bits| round(bits, self.moment_bytes(), noise);
        match (self, sign) {
            (Self::EightBit, Sign::Signed) => {
                round(floor.count_to(value.abs() + floor.0)) & !SIGN | value.to_bits() & SIGN
            }
            (Self::EightBit, Sign::NonNegative) => {
                round(floor.count_to(value.max(floor.0).min(LARGEST_EIGHT_BIT)))
            }
            (Self::Bf16Moments, Sign::NonNegative) => round(value.min(LARGEST_BF16).to_bits()),
            _ => round(value.to_bits()),
        }
    }

    /// Undoes [`Self::encode`].
    #[inline(always)]
    pub fn decode(self, sign: Sign, code: u32, floor: Floor) -> f32 {
        match (self, sign) {
            (Self::EightBit, Sign::Signed) => {
                (floor.count_up(code & !SIGN) - floor.0).copysign(f32::from_bits(code))
            }
            (Self::EightBit, Sign::NonNegative) => floor.count_up(code),
            _ => f32::from_bits(code),
        }
    }
}

/// The scale of a block of 8-bit moments. It has three mantissa bits, so a `bf16` holds it.
///
/// A code counts up from the floor through the floats that have three mantissa bits, so it is
/// nearly a logarithm, with eight steps for each doubling.
///
/// ```text
/// m:  a sign, and 7 bits for |m| + floor         floor ≈ 2⁻¹⁶·max|m|
/// v:  8 bits for max(v, floor)                   floor ≈ 2⁻³²·max v
/// ```
///
/// So `m` can decay to exactly 0, but `v` cannot, which would make `m/√v` huge. The values that `v`
/// can take are the same for every floor, so it gains no error when its block's floor moves.
#[derive(Clone, Copy)]
pub struct Floor(pub f32);

impl Floor {
    /// The bit of an `f32` that one step adds: its third mantissa bit.
    const PLACE: u32 = 20;

    /// For a block whose largest magnitude is `largest`.
    #[inline(always)]
    pub fn under(largest: f32, sign: Sign) -> Self {
        // The top code is left free for `largest` to round up to. A signed moment leaves one more,
        // because its code counts to `|m| + floor`.
        let counts = if sign == Sign::Signed { 0x7f - 2 } else { 0xff - 1 };
        Self(f32::from_bits(
            (largest.to_bits() >> Self::PLACE).saturating_sub(counts) << Self::PLACE,
        ))
    }

    /// The steps from the floor up to `value`: whole ones in the top byte, and the fraction below.
    #[inline(always)]
    fn count_to(self, value: f32) -> u32 {
        let align = |float: f32| float.to_bits() << (24 - Self::PLACE);
        align(value).wrapping_sub(align(self.0))
    }

    /// The value that is `code` steps above the floor.
    #[inline(always)]
    fn count_up(self, code: u32) -> f32 {
        f32::from_bits(self.0.to_bits().wrapping_add(code >> (24 - Self::PLACE)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_finite_f32_splits_and_rejoins_exactly() {
        let wrong = |&bits: &u32| {
            let master = f32::from_bits(bits);
            let (param, remainder) = Compact::Remainder.split(master, HALF);
            let joined = Compact::join(param & 0xffff_0000, remainder);
            !master.is_nan() & (joined.to_bits() != bits)
        };
        let wrong_under =
            |high: u32| (0..1 << 16).map(|low| high << 16 | low).filter(wrong).count();
        assert_eq!((0..1 << 16).map(wrong_under).sum::<usize>(), 0);
    }

    #[test]
    fn the_parameter_is_the_nearest_bf16_with_ties_away_from_zero() {
        for (bits, expected) in [
            (0x3f80_7fff, 0x3f80),
            (0x3f80_8000, 0x3f81),
            (0x3f81_8000, 0x3f82),
            (0xbf80_8000, 0xbf81),
            (0x7f7f_8000, 0x7f80),
            (0x7fff_ffff, 0x7fc0),
            (0xffff_ffff, 0x7fc0),
        ] {
            assert_eq!(Compact::Remainder.split(f32::from_bits(bits), HALF).0 >> 16, expected);
        }
    }

    #[test]
    fn a_blocks_largest_moment_has_a_code_at_every_size() {
        let format = Compact::EightBit;
        for bits in (1 << 23..0x7f60_0000_u32).step_by(1 << 19).flat_map(|bits| [bits, bits - 1]) {
            let value = f32::from_bits(bits);
            let signs = [Sign::Signed, Sign::NonNegative];
            for (sign, noise) in signs.into_iter().flat_map(|sign| [(sign, 0), (sign, u32::MAX)]) {
                let floor = Floor::under(value, sign);
                let code = format.encode(sign, value, floor, noise) & 0xff00_0000;
                let ratio = format.decode(sign, code, floor) / value;
                assert!((0.87..1.15).contains(&ratio), "{value:e} became {ratio} times that");
            }
        }
    }
}
