//! Random bits for rounding. They are a hash of the tensor, the step number and the element,
//! so no generator has state to save.

/// 2³² over the golden ratio, whose multiples spread evenly.
const GOLDEN: u32 = 0x9e37_79b9;

/// The noise that rounds to nearest.
pub const HALF: u32 = 1 << 31;

/// A bijection in which each input bit flips each output bit about half the time. The constants
/// are those of Chris Wellons's `lowbias32`.
#[inline(always)]
fn mix(mut x: u32) -> u32 {
    x = (x ^ x >> 16).wrapping_mul(0x7feb_352d);
    x = (x ^ x >> 15).wrapping_mul(0x846c_a68b);
    x ^ x >> 16
}

/// The source of random bits for one step of one tensor.
#[derive(Clone, Copy)]
pub struct Generator(u32);

impl Generator {
    /// `key` is a hash of the seed and the parameter's name.
    #[inline(always)]
    pub fn new(key: u32, step: u64) -> Self {
        Self(mix(key.wrapping_add((step as u32).wrapping_mul(GOLDEN))))
    }

    /// Uniform noise for the `N` elements of pack number `pack`. They share one hash, so their
    /// roundings are not independent, but each is unbiased and differs from step to step.
    #[inline(always)]
    pub fn noise<const N: usize>(self, pack: u64) -> [u32; N] {
        let hash = mix(self.0 ^ pack as u32);
        core::array::from_fn(|i| hash.wrapping_add(GOLDEN.wrapping_mul(i as u32)))
    }
}
