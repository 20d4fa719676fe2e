//! The two types that kernels compute in.

use core::ops::{Add, Div, Mul, Neg, Sub};

use crate::abi::Format;
use crate::device::math;

/// `f32` or `f64`. Every operation is IEEE and none is fused implicitly, so both back ends give
/// the same bits.
#[allow(missing_docs)]
pub trait Real:
    Copy
    + Default
    + 'static
    + PartialOrd
    + Add<Output = Self>
    + Sub<Output = Self>
    + Mul<Output = Self>
    + Div<Output = Self>
    + Neg<Output = Self>
{
    const ZERO: Self;
    const ONE: Self;
    /// The format that stores it exactly.
    const FORMAT: Format;

    fn from_f32(value: f32) -> Self;
    fn from_f64(value: f64) -> Self;
    fn to_f32(self) -> f32;
    /// From the low bits of `bits`.
    fn from_word(bits: u64) -> Self;
    fn to_word(self) -> u64;
    fn abs(self) -> Self;
    /// The larger of the two, or the one that is not NaN.
    fn max(self, other: Self) -> Self;
    fn sqrt(self) -> Self;
    /// `self·a + b`, rounded once.
    fn mul_add(self, a: Self, b: Self) -> Self;

    /// Whether the value is still finite once it is stored in `format`.
    #[inline(always)]
    fn fits(self, format: Format) -> bool {
        self.abs() < Self::from_f32(format.overflow_threshold())
    }
}

macro_rules! real {
    ($real:ty, $format:expr, $sqrt:path, $fma:path) => {
        impl Real for $real {
            const ZERO: Self = 0.0;
            const ONE: Self = 1.0;
            const FORMAT: Format = $format;

            #[inline(always)]
            fn from_f32(value: f32) -> Self {
                value as Self
            }
            #[inline(always)]
            fn from_f64(value: f64) -> Self {
                value as Self
            }
            #[inline(always)]
            fn to_f32(self) -> f32 {
                self as f32
            }
            #[inline(always)]
            fn from_word(bits: u64) -> Self {
                Self::from_bits(bits as _)
            }
            #[inline(always)]
            fn to_word(self) -> u64 {
                self.to_bits() as u64
            }
            #[inline(always)]
            fn abs(self) -> Self {
                <$real>::abs(self)
            }
            #[inline(always)]
            fn max(self, other: Self) -> Self {
                <$real>::max(self, other)
            }
            #[inline(always)]
            fn sqrt(self) -> Self {
                $sqrt(self)
            }
            #[inline(always)]
            fn mul_add(self, a: Self, b: Self) -> Self {
                $fma(self, a, b)
            }
        }
    };
}

real!(f32, Format::F32, math::sqrt_f32, math::fma_f32);
real!(f64, Format::F64, math::sqrt_f64, math::fma_f64);

/// A storage format as a type, for kernels that are compiled for each.
pub trait Stored {
    /// What it is computed in.
    type Real: Real;
    /// The format.
    const STORED_AS: Format;
}

/// [`Format::F16`].
pub enum F16 {}

/// [`Format::Bf16`].
pub enum Bf16 {}

impl<R: Real> Stored for R {
    type Real = R;
    const STORED_AS: Format = <R as Real>::FORMAT;
}

impl Stored for F16 {
    type Real = f32;
    const STORED_AS: Format = Format::F16;
}

impl Stored for Bf16 {
    type Real = f32;
    const STORED_AS: Format = Format::Bf16;
}
