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

#[cfg(test)]
mod tests {
    use super::*;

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
