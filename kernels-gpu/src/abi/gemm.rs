//! The arguments of the GEMM's kernels. `L` is a [`Layout`](super::Layout), and `E` an epilogue.

use super::{Matrix, TensorMap, WideDivisor};

/// What the host must know of an epilogue: the work between a GEMM's accumulators and memory.
/// `entry::gemm::Epilogue` has the kernels' side.
pub trait EpilogueArgs: Copy + 'static {
    /// Whether every tensor-core kernel can do all of it on the accumulators.
    #[inline(always)]
    fn works_in_registers(&self) -> bool {
        true
    }

    /// Whether Hopper's kernel can. TMA then stores the results while the next tile is multiplied.
    #[inline(always)]
    fn suits_tma(&self) -> bool {
        self.works_in_registers()
    }

    /// A matrix shaped like `C` that it reads when it works in registers, or an absent one.
    #[inline(always)]
    fn source(&self) -> Matrix {
        Matrix::ABSENT
    }
}

/// The epilogue that only rounds and stores.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Identity;

impl EpilogueArgs for Identity {}

/// Where a GEMM's results go.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Output<E> {
    /// Receives `C`, after the epilogue. It is `m` × `n`, or absent. TMA stores whole vectors, so if
    /// it [is aligned](Matrix::is_aligned), the rest of each row's last vector must be its own padding.
    pub c: Matrix,
    /// One row, or absent. It receives `Σₖ A(m, k)` for each `m`, and needs an MN-major `A`.
    pub sums_of_a: Matrix,
    /// What is done to `C` on its way.
    pub epilogue: E,
}

impl<E> Output<E> {
    /// One without the sums of `A`.
    #[inline(always)]
    pub const fn new(c: Matrix, epilogue: E) -> Self {
        Self { c, sums_of_a: Matrix::ABSENT, epilogue }
    }
}

/// The results of a split-K GEMM's slices, in the type that the kernel computes in. Both matrices
/// are aligned.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Partials {
    /// The first slice's `C`, which includes any row that the epilogue adds.
    pub c: Matrix,
    /// The first slice's [`Output::sums_of_a`].
    pub sums_of_a: Matrix,
    /// The bytes from one slice to the next.
    pub slice_bytes: u64,
}

impl Partials {
    /// For a GEMM that is not split.
    pub const ABSENT: Self = Self { c: Matrix::ABSENT, sums_of_a: Matrix::ABSENT, slice_bytes: 0 };

    /// Whether the GEMM is split, and so writes here instead of running its epilogue.
    #[inline(always)]
    pub fn is_present(&self) -> bool {
        self.c.is_present()
    }

    /// One slice's `C` and sums of `A`, for one matrix of the batch.
    #[inline(always)]
    pub fn of(&self, slice: u32, batch_index: u32) -> [Matrix; 2] {
        let moved = |first: Matrix| {
            let address = first.address + u64::from(slice) * self.slice_bytes;
            Matrix { address, ..first }.in_batch(batch_index)
        };
        [moved(self.c), moved(self.sums_of_a)]
    }
}

/// Tiles are numbered down one band of this many columns at a time, so that the jobs that run
/// together share most of their operands in the L2 cache.
const BAND_TILES: u32 = 8;

/// The order of a rectangle of tiles: all of `C`, or the folded [`Triangle`](super::Triangle) of a
/// symmetric one. A tile here is a whole cluster's.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct TileSet {
    count: WideDivisor,
    /// The tiles in a whole band.
    band: WideDivisor,
    whole_bands: u32,
    /// The columns after those bands, or 1 if there are none.
    last_columns: WideDivisor,
}

impl TileSet {
    /// All of `down` × `across` tiles, which are at least 1 and below 2³¹.
    pub fn rectangle(down: u32, across: u32) -> Self {
        Self {
            count: WideDivisor::new(down * across),
            band: WideDivisor::new(down * BAND_TILES),
            whole_bands: across / BAND_TILES,
            last_columns: WideDivisor::new((across % BAND_TILES).max(1)),
        }
    }

    /// The number of tiles.
    #[inline(always)]
    pub fn count(self) -> WideDivisor {
        self.count
    }

    /// The row and column of tile number `index`.
    #[inline(always)]
    pub fn position(self, index: u32) -> [u32; 2] {
        let (band, in_band) = self.band.divide(index);
        let (row, column) = match band < self.whole_bands {
            true => (in_band / BAND_TILES, in_band % BAND_TILES),
            false => self.last_columns.divide(in_band),
        };
        [row, band * BAND_TILES + column]
    }
}

/// How a GEMM is cut into jobs: one for each tile, split-K slice and matrix of the batch.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Schedule {
    /// The tiles of one matrix.
    pub tiles: TileSet,
    /// The main loop's steps that cover `k`, each of 128 bytes' worth of elements.
    pub steps: u32,
    /// Steps in each slice but the last, which is not empty unless all of `k` is.
    pub steps_per_slice: u32,
    /// Split-K slices. If there are several, the GEMM writes [`Partials`] instead of `C`.
    pub slices: WideDivisor,
    /// Matrices in the batch.
    pub batch: u32,
}

impl Schedule {
    /// The number of jobs: below 2³¹.
    #[inline(always)]
    pub fn jobs(&self) -> u32 {
        self.tiles.count().value * self.slices.value * self.batch
    }
}

/// A GEMM with a block for each job.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
#[allow(missing_docs)]
pub struct GemmArgs<L, E> {
    pub a: Matrix,
    pub b: Matrix,
    pub output: Output<E>,
    /// Where the results go instead if there are several slices.
    pub partials: Partials,
    pub schedule: Schedule,
    pub layout: L,
}

/// A GEMM on Hopper, whose `k` is not 0. The kernel is persistent: it has from one cluster to one
/// for each job, and they share out the jobs. Its batch is 1, unless the layout
/// [allows more](super::Layout::IS_BATCHED_ON_HOPPER).
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct HopperArgs<L, E> {
    /// `A`, in boxes of [`TensorMap::operand_box_rows`].
    pub a: TensorMap,
    /// `B`, likewise. For TF32 it is a [copy](Tf32CopyArgs), which is K-major whatever the layout.
    pub b: TensorMap,
    /// `C`, in boxes of [`TensorMap::RESULT_BOX_ROWS`], if `tma_epilogue`.
    pub c: TensorMap,
    /// Likewise the epilogue's [source](EpilogueArgs::source), if it has one.
    pub source: TensorMap,
    /// The rest.
    pub gemm: GemmArgs<L, E>,
    /// Whether TMA stores `C` and loads the source. The epilogue then
    /// [suits it](EpilogueArgs::suits_tma), and the GEMM is not split.
    pub tma_epilogue: bool,
    /// Whether it may run at the same time as the kernel before it on the stream. Neither may write
    /// what the other uses, and that kernel must not be independent too: it is what holds this one
    /// back until all earlier kernels have ended.
    pub is_independent: bool,
}

/// Copies the `B` of a GEMM in TF32 for Hopper's kernel, which needs it rounded and K-major. There is
/// a block for each [`Self::BLOCK`].
#[derive(Clone, Copy, Debug)]
#[repr(C)]
#[allow(missing_docs)]
pub struct Tf32CopyArgs {
    pub b: Matrix,
    /// `n` × `k`.
    pub copy: Matrix,
    /// Whether `B` is MN-major.
    pub transposes: bool,
    /// As for [`HopperArgs::is_independent`].
    pub is_independent: bool,
    pub blocks_across: WideDivisor,
}

impl Tf32CopyArgs {
    /// The rows and columns of `B` that a block takes, 16 elements to a thread.
    pub const BLOCK: [u32; 2] = [128, 32];
}

/// The end of a split-K GEMM. A team of threads adds up the slices of each vector of `C`, and then
/// of the sums of `A`.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
#[allow(missing_docs)]
pub struct ReduceArgs<E> {
    pub partials: Partials,
    pub output: Output<E>,
    pub slices: u32,
    /// A team has 2 to this power threads: at most a warp.
    pub log2_team: u32,
    /// Vectors of `C`'s type in a row.
    pub vectors_across: WideDivisor,
    /// Blocks for each matrix of the batch.
    pub blocks_per_matrix: WideDivisor,
}
