//! What the fused output layer needs besides GEMMs and the cross-entropy: the sum of `dW` over the
//! chunks of a batch, and the scaling of finished gradients.

use core::array::from_fn;

use super::gemm::Epilogue;
use crate::abi::{Accumulate, RescaleArgs};
use crate::collective::chunk::Tiling;
use crate::collective::matrix::accumulator::Accumulator;
use crate::collective::matrix::tile::moved;
use crate::collective::matrix::vector::Vector;
use crate::device::{Reuse, global};
use crate::rules::Stored;

impl Epilogue for Accumulate {
    /// For `f32`, whose running sums are `C`.
    #[cfg_attr(gpu, inline(always))]
    unsafe fn apply<T: Stored>(&self, _: u32, at: [u32; 2], vector: Vector<T>) -> Vector<T> {
        if T::STORED_AS.is_half() || self.is_first {
            return vector;
        }
        // SAFETY: the caller's conditions.
        let (old, new) =
            (unsafe { Vector::<T>::load(&self.sums[0], at) }.values(), vector.values());
        Vector::from_fn(|i| old[i] + new[i])
    }

    /// For half types, the accumulator starts from the running sums. Every load goes straight into
    /// its registers, so all can be in flight at once. Prefetching them gains nothing on an H100.
    #[cfg_attr(gpu, inline(always))]
    unsafe fn resume<const M: usize, const N: usize>(
        &self,
        accumulator: &mut Accumulator<M, N>,
        tile_corner: [u32; 2],
    ) {
        if !self.is_first {
            self.each_fragment(accumulator, tile_corner, |fragment, address| {
                // SAFETY: the contract. The vector is inside its matrix, and is this lane's.
                *fragment = unsafe { global::load(address, 16, Reuse::Never) }.map(f32::from_bits);
            });
        }
    }

    #[cfg_attr(gpu, inline(always))]
    unsafe fn suspend<const M: usize, const N: usize>(
        &self,
        accumulator: &mut Accumulator<M, N>,
        tile_corner: [u32; 2],
    ) -> bool {
        if !self.is_last {
            self.each_fragment(accumulator, tile_corner, |fragment, address| {
                // SAFETY: as in `resume`.
                unsafe { global::store(address, 16, fragment.map(f32::to_bits)) };
            });
        }
        !self.is_last
    }
}

impl Accumulate {
    /// Calls `visit` with each of this lane's fragments that the matrices reach, and its address.
    ///
    /// A lane's four sums in a fragment are one vector. A patch's first two fragments fill its upper
    /// and lower eight rows in the first matrix, and the other two do the same in the second.
    #[cfg_attr(gpu, inline(always))]
    fn each_fragment<const M: usize, const N: usize>(
        &self,
        accumulator: &mut Accumulator<M, N>,
        tile_corner: [u32; 2],
        visit: impl Fn(&mut [f32; 4], u64),
    ) {
        let [top, pair_column] = moved(tile_corner, accumulator.first_pair());
        // The lane's pair of sums is 2·(lane % 4) columns into the patch, and its vector 8·(lane % 4).
        let left = pair_column + 3 * (pair_column % 8);
        for m in 0..M {
            let row = top + Self::PATCH[0] * m as u32;
            let starts: [u64; 4] =
                from_fn(|n| self.sums[n / 2].address_of(row + 8 * (n as u32 % 2), left, 2));
            for patch in 0..N / 4 {
                let by = Self::PATCH[1] * patch as u32;
                if row < self.sums[0].rows && left + by < self.sums[0].columns {
                    for n in 0..4 {
                        visit(
                            &mut accumulator.fragments[m][4 * patch + n],
                            starts[n] + u64::from(2 * by),
                        );
                    }
                }
            }
        }
    }
}

/// A whole chunk for each block, because with a factor of 1 the time is that of starting the blocks.
pub type RescaleTiling = Tiling<256, 4, 8>;

pub unsafe fn rescale(args: &RescaleArgs) {
    // SAFETY: the contract, and the span is this block's alone.
    unsafe {
        let factor: f32 = args.factor.get();
        if factor != 1.0 {
            let span = RescaleTiling::span_of_single(args.len);
            RescaleTiling::map(span, [args.tensor], [args.tensor], |[x]: [f32; 1]| [x * factor]);
        }
    }
}
