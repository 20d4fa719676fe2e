//! Matrices in device memory.

use super::Format;

/// The most rows or columns in a [`Matrix`], which leaves room to round them up in an `i32`.
pub const MAX_EXTENT: u32 = 1 << 30;

/// The widest load or store of one thread. Matrices move in vectors of this size.
pub const VECTOR_BYTES: u32 = 16;

/// A strided row-major matrix, or the first of a batch of them. Under the launch contract its
/// elements are live and aligned, and have the kernel's type unless the field says otherwise.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
#[allow(missing_docs)]
pub struct Matrix {
    pub address: u64,
    /// The bytes from one row to the next.
    pub pitch: u64,
    /// The bytes from one matrix of a batch to the next: 0 if the whole batch shares this one.
    pub batch_stride: u64,
    pub rows: u32,
    pub columns: u32,
}

impl Matrix {
    /// No matrix. It has no elements, so reading it gives zeros, and writing it does nothing.
    pub const ABSENT: Self = Self::new(0, [0, 0], 0);

    /// A single matrix.
    #[inline(always)]
    pub const fn new(address: u64, [rows, columns]: [u32; 2], pitch: u64) -> Self {
        Self { address, pitch, batch_stride: 0, rows, columns }
    }

    /// Whether there is a matrix, even one with no rows.
    #[inline(always)]
    pub fn is_present(&self) -> bool {
        self.columns != 0
    }

    /// Whether every row, in every matrix of the batch, starts on a multiple of [`VECTOR_BYTES`].
    #[inline(always)]
    pub fn is_aligned(&self) -> bool {
        (self.address | self.pitch | self.batch_stride).is_multiple_of(VECTOR_BYTES as u64)
    }

    /// Matrix number `index` of the batch.
    #[inline(always)]
    pub fn in_batch(&self, index: u32) -> Self {
        Self { address: self.address + u64::from(index) * self.batch_stride, ..*self }
    }

    /// Its `rows` from `top` on. An absent matrix stays absent.
    #[inline(always)]
    pub fn rows_from(&self, top: u32, rows: u32) -> Self {
        Self { address: self.address_of(top, 0, 0), rows, ..*self }
    }

    /// The address of an element of `size` bytes, whether or not the matrix reaches it.
    #[inline(always)]
    pub fn address_of(&self, row: u32, column: u32, size: u32) -> u64 {
        self.address + u64::from(row) * self.pitch + u64::from(column) * u64::from(size)
    }
}

/// The matrices that a [`TensorMap`] describes.
#[derive(Clone, Copy, Debug)]
pub struct Batch {
    /// The map's dimensions, with the rows and columns. Each one costs TMA time.
    pub rank: u32,
    /// How many lie [`Matrix::batch_stride`] apart.
    pub matrices: u32,
    /// How many such batches there are.
    pub outer: u32,
    /// The bytes from one of those to the next.
    pub outer_stride: u64,
}

impl Batch {
    /// One matrix, with no index.
    pub const LONE: Self = Self { rank: 2, matrices: 1, outer: 1, outer_stride: 0 };

    /// Matrices with one index.
    pub const fn of(matrices: u32) -> Self {
        Self { rank: 3, matrices, ..Self::LONE }
    }

    /// `outer` of these, with a second index.
    pub const fn repeated(self, outer: u32, outer_stride: u64) -> Self {
        Self { rank: 4, outer, outer_stride, ..self }
    }
}

/// A batch of half-precision [`Matrix`]es, described for TMA: the driver's `CUtensorMap`. TMA moves
/// boxes of 64 columns, with the 128-byte swizzle that a `Tile` has in shared memory. An `f32`
/// counts as two columns.
///
/// It must lie at a multiple of 64. rustc cannot align an argument past 16, so maps come first in
/// a kernel's argument, and `cargo xtask build-ptx` aligns that.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct TensorMap(pub [u64; 16]);

impl TensorMap {
    /// For a map that the launch does not use.
    pub const UNUSED: Self = Self([0; 16]);

    /// The columns of a box: 128 bytes, the span of the swizzle.
    pub const BOX_COLUMNS: u32 = 64;
    /// The rows of an operand's box: what one warpgroup multiplies.
    pub const OPERAND_BOX_ROWS: u32 = 64;
    /// The rows of a result's box: what one warp holds.
    pub const RESULT_BOX_ROWS: u32 = 16;

    /// The rows of a GEMM operand's box. If it is MN-major, they are one step's values of `k`.
    #[inline(always)]
    pub const fn operand_box_rows(format: Format, mn_major: bool) -> u32 {
        if mn_major { 2 * Self::BOX_COLUMNS / format.size() } else { Self::OPERAND_BOX_ROWS }
    }

    /// How a map names an element of `format`, in matrix `batch_index`.
    #[inline(always)]
    pub const fn position(format: Format, batch_index: u32, [row, column]: [u32; 2]) -> [u32; 3] {
        [batch_index, row, column * (format.size() / 2)]
    }

    /// The coordinates of that position which the maps of a GEMM with layout `L` have.
    #[inline(always)]
    pub fn coordinates<L: Layout>(position: &[u32; 3]) -> &[u32] {
        if L::IS_BATCHED_ON_HOPPER { position } else { &position[1..] }
    }

    /// The address of map number `index` in an array that starts at `first`.
    #[inline(always)]
    pub fn nth(first: u64, index: u32) -> u64 {
        first + u64::from(index) * size_of::<Self>() as u64
    }
}

/// How a GEMM's operands are stored. Every GEMM is `C[m, n] = Σₖ A(m, k)·B(n, k)`.
pub trait Layout: Copy + 'static {
    /// For `A` and for `B`: whether it is MN-major, with a row in memory for each `k`. Otherwise it
    /// is K-major, with a row for each `m` or `n`.
    const MN_MAJOR: [bool; 2];

    /// Whether only the methods below know that, as for a [`Symmetry`](super::Symmetry). If not,
    /// kernels leave out the code for them.
    const IS_CHOSEN_AT_LAUNCH: bool = false;

    /// Whether Hopper's kernels take a batch of several matrices. If not, their tensor maps have only two
    /// dimensions, which shortens TMA's latency.
    const IS_BATCHED_ON_HOPPER: bool = false;

    /// Whether `C` is symmetric, so that only its lower triangle of tiles is computed.
    #[inline(always)]
    fn is_triangle(&self) -> bool {
        false
    }

    /// The least `k` at which operand `which` is MN-major, in a job whose `m` or `n` starts at
    /// `first` and whose tile has this `side`.
    #[inline(always)]
    fn first_mn_major(&self, which: usize, _first: u32, _side: u32) -> u32 {
        if Self::MN_MAJOR[which] { 0 } else { u32::MAX }
    }
}

/// `C = A·Bᵀ`: `A` is stored `m` × `k`, and `B` is `n` × `k`.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct NT;

/// `C = A·B`: `A` is stored `m` × `k`, and `B` is `k` × `n`.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct NN;

/// `C = Aᵀ·B`: `A` is stored `k` × `m`, and `B` is `k` × `n`.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct TN;

impl Layout for NT {
    const MN_MAJOR: [bool; 2] = [false, false];
}

impl Layout for NN {
    const MN_MAJOR: [bool; 2] = [false, true];
}

impl Layout for TN {
    const MN_MAJOR: [bool; 2] = [true, true];
}
