//! A layer's `dW` and `db`, which a block sums in registers over all of its tiles.

use super::cores::{Cores, pack};
use crate::abi::{Matrix, TN};
use crate::collective::matrix::accumulator::{Accumulator, load_operand};
use crate::collective::matrix::tile::Tile;
use crate::device::{afresh, global, matrix, warp};
use crate::rules::Stored;
use crate::shapes::narrow::SIDE;

/// A warp's share: the gradients of 16 outputs, which have `8·N` inputs.
pub struct Gradients<const N: usize> {
    weight: Accumulator<1, N>,
    /// For the two rows that this lane has of those.
    bias: [f32; 2],
    /// The first of the warpgroup's outputs, and of the warp's.
    tops: [u32; 2],
}

impl<const N: usize> Gradients<N> {
    #[cfg_attr(gpu, inline(always))]
    pub fn zero(tops: [u32; 2]) -> Self {
        Self { weight: Accumulator::zero([tops[1], 0]), bias: [0.0; 2], tops }
    }

    /// Starts adding `dzᵀ·x`.
    ///
    /// # Safety
    /// As for [`Cores::start_weight_grad`].
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn start_adding<T: Stored, C: Cores>(&mut self, dz: &Tile<T>, x: &Tile<T>) {
        // SAFETY: the caller's conditions.
        unsafe { C::start_weight_grad(&mut self.weight, [dz, x], self.tops[0]) }
    }

    /// Adds the sums of `dz`'s columns, and waits for `dzᵀ·x`.
    ///
    /// # Safety
    /// As for [`Cores::finish`], and no later product has been started. `dz` is the tile that
    /// [`Self::start_adding`] was given, and nothing writes it before the next barrier.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn finish_adding<T: Stored, C: Cores>(&mut self, dz: &Tile<T>) {
        // `db` is the `dW` of an input that is always 1.
        let (ones, mut sums) = (pack::<T>([1.0; 2]), [0.0; 4]);
        // SAFETY: the caller's conditions.
        unsafe {
            let top = afresh(self.tops[1]);
            for k_block in 0..SIDE / 16 {
                let [of_dz] = load_operand::<T, TN, 1>(dz, top, k_block);
                sums = matrix::multiply(T::STORED_AS, of_dz, [ones; 2], sums);
            }
            C::finish::<0, N>(&mut self.weight);
        }
        self.bias = [self.bias[0] + sums[0], self.bias[1] + sums[2]];
    }

    /// Writes them to a block's partial sums.
    ///
    /// # Safety
    /// The matrices are live, aligned and of `f32`, and no other warp uses these outputs.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn store(&mut self, [weight, bias]: &[Matrix; 2]) {
        // SAFETY: the caller's conditions.
        unsafe { self.weight.store(weight, [0, 0]) };
        for half in 0..2 {
            let output = self.tops[1] + 8 * half as u32 + warp::lane_id() / 4;
            if warp::lane_id().is_multiple_of(4) && output < bias.columns {
                let words = [self.bias[half].to_bits(); 4];
                // SAFETY: the caller's conditions. Of the four lanes that have the sum, one writes it.
                unsafe { global::store(bias.address_of(0, output, 4), 4, words) };
            }
        }
    }
}
