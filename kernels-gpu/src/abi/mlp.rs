//! The arguments of the MLP's kernels.

use super::{Matrix, TensorMap};
use crate::rules::activation::Activation;

/// One of a layer's three matrix products. Each is `C[m, n] = Σₖ A(m, k)·B(n, k)`.
///
/// | Product | `A` | `B` | `C` | Fused with |
/// | --- | --- | --- | --- | --- |
/// | [`FORWARD`] | `X` | `W` | `Y` | the bias and the activation |
/// | [`INPUT_GRAD`] | `dZ` | `W`, transposed | the layer below's `dZ` | that layer's derivative |
/// | [`WEIGHT_GRAD`] | `dZ`, transposed | `X`, transposed | `dW` | `db`: the sums of `A`'s rows |
pub type Product = u8;
/// See [`Product`].
pub const FORWARD: Product = 0;
/// See [`Product`].
pub const INPUT_GRAD: Product = 1;
/// See [`Product`].
pub const WEIGHT_GRAD: Product = 2;

/// Whether `A` and `B` are transposed: stored with a row for each `k`.
#[inline(always)]
pub const fn transposed(product: Product) -> [bool; 2] {
    [product == WEIGHT_GRAD, product != FORWARD]
}

/// What becomes of a product.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Epilogue {
    /// Receives `C`.
    pub out: Matrix,
    /// One row, or absent. [`FORWARD`] reads the bias here, and [`WEIGHT_GRAD`] writes `db`.
    pub bias: Matrix,
    /// What the derivative is taken from, shaped like `out`: the slopes if the activation saves
    /// them, and otherwise its output. [`FORWARD`] writes the slopes, and [`INPUT_GRAD`] reads.
    pub saved: Matrix,
    /// `None` for [`WEIGHT_GRAD`].
    pub activation: Activation,
}

impl Epilogue {
    /// One that only writes `out`.
    #[inline(always)]
    pub const fn plain(out: Matrix) -> Self {
        Self { out, bias: Matrix::ABSENT, saved: Matrix::ABSENT, activation: Activation::None }
    }
}

/// A product summed over part of `k`, once for each part, in the type that the kernel computes in.
/// Both matrices are aligned.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Partials {
    /// The first part's `C`. For [`FORWARD`], that part includes the bias.
    pub results: Matrix,
    /// The first part's `db`: one row, or absent.
    pub bias: Matrix,
    /// The bytes from one part to the next.
    pub part_bytes: u64,
}

impl Partials {
    /// For a product that is not split.
    pub const ABSENT: Self = Self { results: Matrix::ABSENT, bias: Matrix::ABSENT, part_bytes: 0 };

    /// Whether the product is split, and so comes here instead of going through its epilogue.
    #[inline(always)]
    pub fn is_present(&self) -> bool {
        self.results.is_present()
    }

    /// One part's `C` and `db`.
    #[inline(always)]
    pub fn part(&self, part: u32) -> [Matrix; 2] {
        let offset = u64::from(part) * self.part_bytes;
        let moved = |first: Matrix| Matrix { address: first.address + offset, ..first };
        [moved(self.results), moved(self.bias)]
    }
}

/// How a product is cut into jobs: tiles of `C`, times parts of the range of `k`.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Schedule {
    /// Jobs down and across `C`. A job has a tile for each block of its cluster.
    pub tiles: [u32; 2],
    /// The steps that cover `k`, each of 128 bytes' worth of elements.
    pub steps: u32,
    /// Steps in each part but the last, which is not empty unless all of `k` is.
    pub steps_per_part: u32,
    /// Parts. If there are several, the product writes [`Partials`] instead of `C`.
    pub parts: u32,
}

impl Schedule {
    /// The number of jobs: below 2³¹.
    #[inline(always)]
    pub fn jobs(&self) -> u32 {
        self.tiles[0] * self.tiles[1] * self.parts
    }
}

/// A product with a block for each job.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
#[allow(missing_docs)]
pub struct ProductArgs {
    pub a: Matrix,
    pub b: Matrix,
    pub epilogue: Epilogue,
    pub partials: Partials,
    pub schedule: Schedule,
}

/// A product on Hopper. It has from one cluster to one for each job, and they share out the jobs.
/// `k` is not empty.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct HopperArgs {
    /// `A`, in boxes of [`Self::OPERAND_BOX_ROWS`].
    pub a: TensorMap,
    /// `B`, likewise.
    pub b: TensorMap,
    /// The epilogue's `out`, in boxes of [`Self::RESULT_BOX_ROWS`], if `bulk_epilogue`.
    pub out: TensorMap,
    /// Likewise its `saved`, if it reads that.
    pub saved: TensorMap,
    /// What becomes of the product.
    pub epilogue: Epilogue,
    /// Where it goes instead if it is split.
    pub partials: Partials,
    /// Its jobs.
    pub schedule: Schedule,
    /// Whether the copy engine moves the epilogue's matrices. The activation is then none or ReLU,
    /// and the product is not split.
    pub bulk_epilogue: bool,
    /// Whether it may run beside the kernel before it. That must be a product which is not itself
    /// independent, and so lets this one start only once all earlier kernels have ended. Neither may
    /// write what the other uses.
    pub is_independent: bool,
}

impl HopperArgs {
    /// What one warpgroup multiplies.
    pub const OPERAND_BOX_ROWS: u32 = 64;
    /// What one warp holds.
    pub const RESULT_BOX_ROWS: u32 = 16;
}

/// `dZ = dY ⊙ φ′` for the last layer, with a thread for each cell of `out`.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct OutputGradArgs {
    /// `dY`.
    pub dy: Matrix,
    /// As for [`INPUT_GRAD`].
    pub epilogue: Epilogue,
    /// A block covers 2 to this power cells of a row, and as many rows as it then has threads for.
    pub log2_cells_across: u32,
    /// Blocks across a row.
    pub blocks_across: u32,
}

/// The parts of one matrix, and what becomes of their sum.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Addends {
    /// The first part.
    pub first: Matrix,
    /// Its `bias` plays no part.
    pub epilogue: Epilogue,
}

/// Adds up [`Partials`], with a team of threads for each cell of `C` and then of `db`.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct SumPartsArgs {
    /// `C`, and `db`.
    pub addends: [Addends; 2],
    /// Which product was split.
    pub product: Product,
    /// The bytes from one part to the next.
    pub part_bytes: u64,
    /// How many parts.
    pub parts: u32,
    /// Threads in a team: a power of two, at most a warp.
    pub team: u32,
}

/// The most layers that one kernel runs, so that they fit in its argument.
pub const MAX_NARROW_LAYERS: usize = 16;

/// A layer of a narrow network.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct NarrowLayer {
    /// `W`.
    pub weight: Matrix,
    /// The epilogue of its [`FORWARD`] product, which the backward pass reads too.
    pub epilogue: Epilogue,
    /// Going backward, a part for each block. Each `dW` has room for a square of the kernel's width.
    pub partials: Partials,
}

/// A pass over all the layers of a network that is no wider than its kernel allows. Going forward,
/// there is a block for each tile of rows. Going backward, from 1 to that many share them out.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct NarrowArgs {
    /// `X`.
    pub x: Matrix,
    /// Going backward, `dY`.
    pub dy: Matrix,
    /// Going backward, `dX`, or absent.
    pub dx: Matrix,
    /// How many of `layers` there are: at least 1.
    pub depth: u32,
    /// The layers.
    pub layers: [NarrowLayer; MAX_NARROW_LAYERS],
}
