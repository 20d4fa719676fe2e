//! How a launch finds its tensors: a list of chunks, and a column of operands for each role.
//!
//! The chunks depend only on lengths and are uploaded once. A column is eight bytes a tensor and
//! is uploaded when an address changes. Both live in device memory, because an argument indexed at
//! run time is copied whole into every thread's local memory.

use super::Ptr;

/// The most elements in a [`Chunk`]: what one block of a norm reads. Kernels that want less work
/// in a block put several blocks on a chunk, so one list serves them all.
pub const CHUNK_LEN: u32 = 8192;

/// The most blocks that a kernel puts on one chunk.
pub const MAX_BLOCKS_PER_CHUNK: u32 = 8;

/// A run of 1 to [`CHUNK_LEN`] elements of one tensor.
#[derive(Clone, Copy, Debug)]
#[repr(C, align(16))]
pub struct Chunk {
    /// The first element: a multiple of [`CHUNK_LEN`].
    pub start: u64,
    /// The tensor's index in every column.
    pub tensor: u32,
    /// How many elements.
    pub len: u32,
}

/// How a tensor's elements are stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u32)]
#[allow(missing_docs)]
pub enum Format {
    F32,
    F64,
    F16,
    Bf16,
}

impl Format {
    /// Whether an element takes two bytes.
    #[inline(always)]
    pub const fn is_half(self) -> bool {
        matches!(self, Self::F16 | Self::Bf16)
    }

    /// The bytes of an element.
    #[inline(always)]
    pub const fn size(self) -> u32 {
        match self {
            Self::F16 | Self::Bf16 => 2,
            Self::F32 => 4,
            Self::F64 => 8,
        }
    }

    /// The least magnitude that becomes infinite when it is stored.
    #[inline(always)]
    pub const fn overflow_threshold(self) -> f32 {
        match self {
            Self::F32 | Self::F64 => f32::INFINITY,
            Self::F16 => 65_520.0,
            Self::Bf16 => f32::from_bits(0x7f7f_8000),
        }
    }
}

/// A tensor's address and [`Format`] in one word, or [`Operand::ABSENT`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(transparent)]
pub struct Operand(u64);

impl Operand {
    /// No tensor: reading it gives zeros, and writing it does nothing.
    pub const ABSENT: Self = Self(0);
    /// Addresses must be below this, to leave room for the format.
    pub const ADDRESS_LIMIT: u64 = 1 << 62;

    /// Packs an address below [`Self::ADDRESS_LIMIT`].
    #[inline(always)]
    pub fn new(data: Ptr<u8>, format: Format) -> Self {
        Self(data.address()).known_as(format)
    }

    /// Whether there is a tensor.
    #[inline(always)]
    pub fn is_present(self) -> bool {
        self.address() != 0
    }

    /// The first element's address.
    #[inline(always)]
    pub fn address(self) -> u64 {
        self.0 % Self::ADDRESS_LIMIT
    }

    /// How the elements are stored.
    #[inline(always)]
    pub fn format(self) -> Format {
        match self.0 / Self::ADDRESS_LIMIT {
            0 => Format::F32,
            1 => Format::F64,
            2 => Format::F16,
            _ => Format::Bf16,
        }
    }

    /// The tensor without its first `count` elements. An absent one stays absent.
    #[cfg(feature = "muon")]
    #[inline(always)]
    pub(crate) fn skip(self, count: u64) -> Self {
        let (format, count) = (self.format(), if self.is_present() { count } else { 0 });
        Self(self.address() + count * u64::from(format.size())).known_as(format)
    }

    /// The same tensor with its format stated, which lets the compiler drop the other formats.
    #[inline(always)]
    pub(crate) fn known_as(self, format: Format) -> Self {
        Self(self.address() | (format as u64 * Self::ADDRESS_LIMIT))
    }
}

/// One [`Operand`] for each tensor.
pub type Column = Ptr<Operand>;
