//! GEMMs whose operands or result are symmetric matrices.
//!
//! Such a matrix is cut into square tiles, the size of one job. Only the tiles on and below the
//! diagonal are computed and stored. A tile above the diagonal is read from its mirror image, as an
//! MN-major operand, so nothing is ever transposed or stored twice.
//!
//! ```text
//! ■ · · ·     The third row of tiles of `A` is read along `k` as a, b and c, K-major, and then d,
//! ■ ■ · ·     MN-major. The third column of `B` is a and b, K-major, and then c and d, MN-major.
//! a b c ·
//! ■ ■ d ■
//! ```
//!
//! So a diagonal tile is never read as its transpose. It is computed whole, and rounding leaves it
//! slightly asymmetric. Transposing it makes that error grow from one product to the next: Muon's
//! direction is then ten or more times further from exact.

use super::{EpilogueArgs, Layout, Matrix, NT, Ptr};

/// How one operand is stored.
#[derive(Clone, Copy, Debug, PartialEq)]
#[repr(u32)]
enum Storage {
    /// Whole, with a row for each `m` or `n`.
    KMajor,
    /// Whole, with a row for each `k`.
    MnMajor,
    /// Symmetric, in the tiles on and below the diagonal.
    Lower,
}

/// A [`Layout`] that is chosen at launch, and whose matrices may be symmetric. It is for half
/// types, and jobs with square tiles. All GEMMs that share a symmetric matrix must use one tile.
///
/// The kernels have no `Aᵀ·Bᵀ`, so only the constants below are offered. In each of them, `B` is
/// MN-major wherever `A` is.
#[derive(Clone, Copy, Debug, PartialEq)]
#[repr(C)]
pub struct Symmetry {
    operands: [Storage; 2],
    is_triangle: bool,
}

impl Symmetry {
    /// The symmetric `A·Bᵀ`, as in `X·Xᵀ`.
    pub const GRAM_OF_ROWS: Self = Self::new(Storage::KMajor, Storage::KMajor, true);
    /// The symmetric `Aᵀ·B`, as in `Xᵀ·X`.
    pub const GRAM_OF_COLUMNS: Self = Self::new(Storage::MnMajor, Storage::MnMajor, true);
    /// The symmetric product of two symmetric matrices that commute.
    pub const ALL: Self = Self::new(Storage::Lower, Storage::Lower, true);
    /// `A·B`, where only `A` is symmetric.
    pub const LEFT: Self = Self::new(Storage::Lower, Storage::MnMajor, false);
    /// `A·B`, where only `B` is symmetric.
    pub const RIGHT: Self = Self::new(Storage::KMajor, Storage::Lower, false);

    const fn new(a: Storage, b: Storage, is_triangle: bool) -> Self {
        Self { operands: [a, b], is_triangle }
    }
}

impl Layout for Symmetry {
    const MN_MAJOR: [bool; 2] = NT::MN_MAJOR;
    const IS_CHOSEN_AT_LAUNCH: bool = true;
    const IS_BATCHED_ON_HOPPER: bool = true;

    #[inline(always)]
    fn is_triangle(&self) -> bool {
        self.is_triangle
    }

    #[inline(always)]
    fn first_mn_major(&self, which: usize, first: u32, side: u32) -> u32 {
        match self.operands[which] {
            Storage::KMajor => u32::MAX,
            Storage::MnMajor => 0,
            // `A` turns after its diagonal tile, and `B` before it.
            Storage::Lower => (first / side + 1 - which as u32) * side,
        }
    }
}

/// The lower triangle of a square of this many tiles a side, numbered as a rectangle: its right
/// part is turned over and set on top of its left, as in LAPACK's rectangular full packed format.
#[derive(Clone, Copy)]
pub struct Triangle(pub u32);

impl Triangle {
    /// The rows and columns of that rectangle.
    pub fn folded(self) -> [u32; 2] {
        [self.0 + self.extra_row(), self.0.div_ceil(2)]
    }

    /// The triangle's tile for one of the rectangle's.
    #[inline(always)]
    pub fn unfold(self, [row, column]: [u32; 2]) -> [u32; 2] {
        let (side, extra) = (self.0, self.extra_row());
        match row >= column + extra {
            true => [row - extra, column],
            false => [side - 1 - row, side - extra - column],
        }
    }

    #[inline(always)]
    fn extra_row(self) -> u32 {
        1 - self.0 % 2
    }
}

/// The epilogue `α·(A·B) + β·source`, in `f32` with one rounding. It is for half types on tensor
/// cores, without split-K. On Hopper, `C` and the source must be [aligned](Matrix::is_aligned).
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Blend {
    /// Shaped like `C`, or absent.
    pub source: Matrix,
    /// α and β.
    pub weights: [f32; 2],
    /// A factor for each matrix of the batch, which multiplies both.
    pub factors: Option<Ptr<f32>>,
    /// Whether it is the factor's square that does, as when both operands lack the factor.
    pub squares_factor: bool,
}

impl EpilogueArgs for Blend {
    #[inline(always)]
    fn source(&self) -> Matrix {
        self.source
    }
}

#[cfg(test)]
mod tests {
    use std::vec::Vec;

    use super::Triangle;

    #[test]
    fn a_folded_triangle_has_each_tile_once() {
        let tiles = |rows, columns: fn(u32, u32) -> u32, width| {
            (0..rows).flat_map(move |row| (0..columns(row, width)).map(move |column| [row, column]))
        };
        for side in 1..20 {
            let [down, across] = Triangle(side).folded();
            let mut unfolded: Vec<_> =
                tiles(down, |_, all| all, across).map(|tile| Triangle(side).unfold(tile)).collect();
            unfolded.sort();
            assert_eq!(unfolded, tiles(side, |row, _| row + 1, side).collect::<Vec<_>>());
        }
    }
}
