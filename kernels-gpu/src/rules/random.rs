//! Random bits for rounding. They are a hash of where and when, so nothing is kept between steps.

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

/// The bits of one tensor's step.
#[derive(Clone, Copy)]
pub struct Generator(u32);

impl Generator {
    /// `key` stands for the seed and the tensor.
    #[inline(always)]
    pub fn new(key: u32, step: u64) -> Self {
        Self(mix(key.wrapping_add((step as u32).wrapping_mul(GOLDEN))))
    }

    /// Uniform noise for each element of run number `run`, of `N` elements. The run shares one
    /// hash, so its roundings are not independent, but each is unbiased and fresh on every step.
    #[inline(always)]
    pub fn noise<const N: usize>(self, run: u64) -> [u32; N] {
        let hash = mix(self.0 ^ run as u32);
        core::array::from_fn(|lane| hash.wrapping_add(GOLDEN.wrapping_mul(lane as u32)))
    }
}
