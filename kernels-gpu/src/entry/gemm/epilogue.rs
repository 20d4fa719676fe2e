//! What an operation may do to a GEMM's results before they are stored.

use crate::abi::{Blend, EpilogueArgs, Identity, Matrix};
use crate::collective::matrix::accumulator::Accumulator;
use crate::collective::matrix::tile::Tile;
use crate::collective::matrix::vector::Vector;
use crate::collective::pack::Pack;
use crate::rules::Stored;

/// The kernels' side of an epilogue. Every method has a default that does nothing.
///
/// Any kernel computes `apply(round(A·B + added_row))`, a vector at a time. If the epilogue
/// [works in registers](EpilogueArgs::works_in_registers), a kernel may instead call
/// [`Self::combine`] and [`Self::stage`], which must give the same results.
pub trait Epilogue: EpilogueArgs {
    /// Whether [`Self::added_row`] can be present. If not, kernels leave out the code for it.
    const MAY_ADD_ROW: bool = false;
    /// Likewise for the [source](EpilogueArgs::source).
    const MAY_HAVE_SOURCE: bool = false;
    /// Whether [`Self::apply`] can take long enough to be worth overlapping with the next tile's main
    /// loop. Such an epilogue has no source, and also offers [`Self::compute`].
    const MAY_BE_SLOW: bool = false;
    /// Whether it is a [`Blend`], for which the tensor cores' kernels use [`Self::weights`].
    const BLENDS: bool = false;

    /// The weights of the product and of the source, in matrix `batch_index`.
    ///
    /// # Safety
    /// The contract.
    #[cfg_attr(gpu, inline(always))]
    unsafe fn weights(&self, _batch_index: u32) -> [f32; 2] {
        [1.0, 0.0]
    }

    /// A row that is added to every row of `C` before rounding, or an absent one.
    #[cfg_attr(gpu, inline(always))]
    fn added_row(&self) -> Matrix {
        Matrix::ABSENT
    }

    /// The final value of the vector of `C` at `at`, in matrix `batch_index`.
    ///
    /// # Safety
    /// The contract, and this thread alone has the vector.
    #[cfg_attr(gpu, inline(always))]
    unsafe fn apply<T: Stored>(
        &self,
        _batch_index: u32,
        _at: [u32; 2],
        vector: Vector<T>,
    ) -> Vector<T> {
        vector
    }

    /// A second result shaped like `C`, or an absent one. It is padded as [`Output::c`] is.
    ///
    /// [`Output::c`]: crate::abi::Output::c
    #[cfg_attr(gpu, inline(always))]
    fn by_product(&self) -> Matrix {
        Matrix::ABSENT
    }

    /// [`Self::apply`] without its access to memory. It gives `save` any vector of the by-product.
    #[cfg_attr(gpu, inline(always))]
    fn compute<T: Stored>(&self, vector: Vector<T>, _save: impl FnOnce(Vector<T>)) -> Vector<T> {
        vector
    }

    /// May replace the zeros that a tensor-core kernel's accumulator starts from. Its tile starts at
    /// `tile_corner` of `C`.
    ///
    /// # Safety
    /// The contract. Every lane makes this call, and the warp alone has these results.
    #[cfg_attr(gpu, inline(always))]
    unsafe fn resume<const M: usize, const N: usize>(
        &self,
        _accumulator: &mut Accumulator<M, N>,
        _tile_corner: [u32; 2],
    ) {
    }

    /// May store that accumulator, unrounded, for a later GEMM to [resume](Self::resume) from. It
    /// then returns true, in the whole launch, and `C` is not written.
    ///
    /// # Safety
    /// As for [`Self::resume`].
    #[cfg_attr(gpu, inline(always))]
    unsafe fn suspend<const M: usize, const N: usize>(
        &self,
        _accumulator: &mut Accumulator<M, N>,
        _tile_corner: [u32; 2],
    ) -> bool {
        false
    }

    /// In registers: the new value of a sum, given the source's element at the same place.
    #[cfg_attr(gpu, inline(always))]
    fn combine<T: Stored>(sum: f32, _source: f32) -> f32 {
        sum
    }

    /// [`Self::combine`] for all of a Hopper warp's sums, whenever it [suits TMA](EpilogueArgs::suits_tma).
    ///
    /// # Safety
    /// As for [`Accumulator::combine_rows`].
    #[cfg_attr(gpu, inline(always))]
    unsafe fn combine_rows<T: Stored<Real = f32>, const N: usize>(
        &self,
        accumulator: &mut Accumulator<1, N>,
        source: &Tile<T>,
    ) {
        // SAFETY: the caller's conditions.
        unsafe { accumulator.combine_rows(source, Self::combine::<T>) }
    }

    /// Calls `stage` once, with what turns a pair of sums into the words that store it. If `is_final`,
    /// no [`Self::apply`] follows.
    #[cfg_attr(gpu, inline(always))]
    fn with_encoding<T: Stored>(&self, _is_final: bool, mut stage: impl FnMut(Encoding)) {
        stage(encode::<T>)
    }

    /// Rounds an accumulator into `tile`, [with that encoding](Self::with_encoding).
    ///
    /// # Safety
    /// As for [`Accumulator::stage`].
    #[cfg_attr(gpu, inline(always))]
    unsafe fn stage<T: Stored, const M: usize, const N: usize>(
        &self,
        accumulator: &mut Accumulator<M, N>,
        tile: &Tile<T>,
        is_final: bool,
    ) {
        // SAFETY: the caller's conditions.
        self.with_encoding::<T>(is_final, |encode| unsafe { accumulator.stage_with(tile, encode) })
    }
}

pub type Encoding = fn([f32; 2]) -> [u32; 4];

/// The words that store a pair of sums as `T`.
#[cfg_attr(gpu, inline(always))]
pub fn encode<T: Stored>(pair: [f32; 2]) -> [u32; 4] {
    Pack::encode(T::STORED_AS, pair).words()
}

/// A sum as [`Epilogue::apply`] would see it. The GPU rounds a pair faster than one number.
#[cfg_attr(gpu, inline(always))]
pub fn rounded<T: Stored>(sum: f32) -> f32 {
    let [_, rounded]: [f32; 2] = Pack::encode(T::STORED_AS, [0.0, sum]).decode(T::STORED_AS);
    rounded
}

impl Epilogue for Identity {}

impl Epilogue for Blend {
    const MAY_HAVE_SOURCE: bool = true;
    const BLENDS: bool = true;

    #[cfg_attr(gpu, inline(always))]
    unsafe fn weights(&self, batch_index: u32) -> [f32; 2] {
        // SAFETY: the contract, under which there is a factor for each matrix.
        let factor = self.factors.map_or(1.0, |factors| unsafe { factors.read(batch_index) });
        let factor = if self.squares_factor { factor * factor } else { factor };
        [self.weights[0] * factor, self.weights[1] * factor]
    }
}
