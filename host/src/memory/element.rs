//! The types that device memory can hold.

use std::fmt;

use fusedstep_kernels::abi::Format;
use half::{bf16, f16};

/// An element type, as a value.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum DType {
    /// [`f32`].
    F32,
    /// [`f64`].
    F64,
    /// [`half::f16`].
    F16,
    /// [`half::bf16`].
    Bf16,
    /// [`i32`], for flags and counters.
    I32,
    /// [`u8`], for bytes whose meaning does not matter.
    U8,
}

impl DType {
    /// The bytes in one element.
    pub const fn size(self) -> usize {
        match self {
            Self::U8 => 1,
            Self::F16 | Self::Bf16 => 2,
            Self::F32 | Self::I32 => 4,
            Self::F64 => 8,
        }
    }

    pub(crate) const fn name(self) -> &'static str {
        match self {
            Self::F32 => "f32",
            Self::F64 => "f64",
            Self::F16 => "f16",
            Self::Bf16 => "bf16",
            Self::I32 => "i32",
            Self::U8 => "u8",
        }
    }

    /// The kernels' tag for this type, if it is a floating-point one.
    #[inline]
    pub(crate) const fn format(self) -> Option<Format> {
        match self {
            Self::F32 => Some(Format::F32),
            Self::F64 => Some(Format::F64),
            Self::F16 => Some(Format::F16),
            Self::Bf16 => Some(Format::Bf16),
            Self::I32 | Self::U8 => None,
        }
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

mod sealed {
    pub trait Sealed {}
}

/// A type that a [`Buffer`](crate::Buffer) can hold. Every bit pattern is a valid value.
pub trait Element: bytemuck::Pod + fmt::Debug + Send + Sync + sealed::Sealed {
    /// The type, as a value.
    const DTYPE: DType;
}

/// An [`Element`] that tensors can have.
pub trait Float: Element {}

macro_rules! elements {
    ($($type:ty => $dtype:ident $(, $marker:ident)?;)+) => {$(
        impl sealed::Sealed for $type {}
        impl Element for $type {
            const DTYPE: DType = DType::$dtype;
        }
        $(impl $marker for $type {})?
    )+};
}

elements! {
    f32 => F32, Float;
    f64 => F64, Float;
    f16 => F16, Float;
    bf16 => Bf16, Float;
    i32 => I32;
    u8 => U8;
}
