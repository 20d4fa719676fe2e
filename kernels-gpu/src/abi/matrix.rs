//! Matrices in device memory.

/// The most rows or columns in a [`Matrix`], which leaves room to round them up in an `i32`.
pub const MAX_EXTENT: u32 = 1 << 30;

/// The widest access of the hardware, and so the unit in which matrices move.
pub const CELL_BYTES: u32 = 16;

/// A row-major matrix. Under the launch contract its elements are live and aligned, and have the
/// kernel's type unless the field says otherwise.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
#[allow(missing_docs)]
pub struct Matrix {
    pub address: u64,
    /// The bytes from one row to the next.
    pub pitch: u64,
    pub rows: u32,
    pub columns: u32,
}

impl Matrix {
    /// No matrix. It has no elements, so reading it gives zeros, and writing it does nothing.
    pub const ABSENT: Self = Self { address: 0, pitch: 0, rows: 0, columns: 0 };

    /// Whether there is a matrix, even one with no rows.
    #[inline(always)]
    pub fn is_present(&self) -> bool {
        self.columns != 0
    }

    /// Whether every row starts on a multiple of [`CELL_BYTES`].
    #[inline(always)]
    pub fn is_aligned(&self) -> bool {
        (self.address | self.pitch).is_multiple_of(CELL_BYTES as u64)
    }

    /// The address of an element of `size` bytes, whether or not the matrix reaches it.
    #[inline(always)]
    pub fn address_of(&self, row: u32, column: u32, size: u32) -> u64 {
        self.address + u64::from(row) * self.pitch + u64::from(column) * u64::from(size)
    }
}

/// A [`Matrix`] of half precision as Hopper's copy engine knows it: the driver's `CUtensorMap`.
/// The engine moves boxes of 64 columns, swizzled in shared memory as a `Tile` is.
///
/// It must lie at a multiple of 64. rustc cannot align an argument past 16, so maps come first in
/// theirs, and `cargo xtask build-ptx` aligns that.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct TensorMap(pub [u64; 16]);

impl TensorMap {
    /// For a map that the launch does not use.
    pub const UNUSED: Self = Self([0; 16]);

    /// The columns of a box: 128 bytes, the span of the swizzle.
    pub const BOX_COLUMNS: u32 = 64;
}
