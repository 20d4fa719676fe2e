//! Division by a number that the host knows.

/// Division by multiplication, exact while the dividend times the divisor is below 2³¹.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Divisor {
    /// The divisor, at least 1.
    pub value: u32,
    reciprocal: u32,
}

impl Divisor {
    /// A divisor of at least 1.
    pub const fn new(value: u32) -> Self {
        Self { value, reciprocal: (1 << 31) / value + 1 }
    }

    /// The quotient and the remainder.
    #[inline(always)]
    pub fn divide(self, dividend: u32) -> (u32, u32) {
        let quotient = crate::device::math::mul_hi(2 * dividend, self.reciprocal);
        (quotient, dividend - quotient * self.value)
    }
}

/// Like [`Divisor`], for any dividend below 2³¹. It takes three more instructions, where a division
/// takes about twenty.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct WideDivisor {
    /// The divisor, at least 1.
    pub value: u32,
    reciprocal: u32,
}

impl WideDivisor {
    /// A divisor of at least 1.
    pub const fn new(value: u32) -> Self {
        Self { value, reciprocal: u32::MAX / value }
    }

    /// The quotient and the remainder.
    #[inline(always)]
    pub fn divide(self, dividend: u32) -> (u32, u32) {
        // The reciprocal was rounded down, so this quotient is right or one too small.
        let quotient = crate::device::math::mul_hi(dividend, self.reciprocal);
        let remainder = dividend - quotient * self.value;
        match remainder >= self.value {
            true => (quotient + 1, remainder - self.value),
            false => (quotient, remainder),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_wide_divisor_is_exact_around_its_first_and_last_multiples() {
        const MAX: u32 = i32::MAX as u32;
        for value in (1..300).chain([65_535, 65_537, 1 << 30, MAX - 1, MAX]) {
            let last = MAX / value * value;
            for dividend in [0, value - 1, value, last - 1, last, MAX] {
                let exact = (dividend / value, dividend % value);
                assert_eq!(WideDivisor::new(value).divide(dividend), exact);
            }
        }
    }

    #[test]
    fn a_divisor_is_exact_over_a_block_of_elements() {
        for value in (1..=8192).step_by(37).chain([2, 1024, 8191, 8192]) {
            for dividend in 0..8200 {
                assert_eq!(
                    Divisor::new(value).divide(dividend),
                    (dividend / value, dividend % value)
                );
            }
        }
    }
}
