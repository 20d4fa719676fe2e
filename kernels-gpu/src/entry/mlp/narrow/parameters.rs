//! The weights and biases of a launch's layers, which a block keeps in shared memory.

use core::marker::PhantomData;

use super::held_rows::{GROUP, interleaved};
use crate::abi::Matrix;
use crate::collective::matrix::accumulator::Accumulator;
use crate::collective::matrix::tile::Tile;
use crate::collective::matrix::vector::Vector;
use crate::device::{Reuse, WARP_SIZE, global, lane_afresh, matrix, opaque, shared, thread, warp};
use crate::rules::Stored;
use crate::shapes::THREADS;

/// A square tile for each weight, and then a row of `f32` for each bias.
pub struct Parameters<T> {
    offset: u32,
    width: u32,
    layers: u32,
    element: PhantomData<T>,
}

impl<T: Stored<Real = f32>> Parameters<T> {
    /// With room for `layers` from `offset` on, which suits a [`Tile`].
    #[cfg_attr(gpu, inline(always))]
    pub fn new(offset: u32, width: u32, layers: usize) -> Self {
        Self { offset, width, layers: layers as u32, element: PhantomData }
    }

    #[cfg_attr(gpu, inline(always))]
    pub fn weight(&self, layer: u32) -> Tile<T> {
        Tile::new(self.offset + layer * 2 * self.width * self.width, [self.width; 2])
    }

    /// The offset of a bias's element. Within every 16 columns, the four that one lane of an
    /// accumulator needs lie together.
    #[cfg_attr(gpu, inline(always))]
    fn bias(&self, layer: u32, column: u32) -> u32 {
        let place = column / 16 * 16 + column % 8 / 2 * 4 + column % 16 / 8 * 2 + column % 2;
        self.weight(self.layers).start() + 4 * (layer * self.width + place)
    }

    /// Starts filling the first `depth` layers, like [`Tile::fill`]. `matrices` gives a layer's weight,
    /// its bias, and a row to which the first block copies that bias. The last two may be absent.
    ///
    /// # Safety
    /// All the block's `threads` make this call, under the launch contract.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn fill(&self, threads: u32, depth: u32, matrices: impl Fn(u32) -> [Matrix; 3]) {
        let rank = thread::thread_idx_x();
        for layer in 0..depth {
            let [weight, ..] = matrices(layer);
            // SAFETY: the caller's conditions.
            unsafe { self.weight(layer).fill_among((rank, threads), &weight, [0, 0], false) };
        }
        // One loop covers all the biases, so that it waits for memory fewer times.
        let mut element = rank;
        while opaque(element) < depth * self.width {
            let (layer, column) = (element / self.width, element % self.width);
            let ([_, bias, copy], mut words) = (matrices(layer), [0; 4]);
            // SAFETY: the caller's conditions. Each element falls to one thread of a block, and is
            // read or written only where a row has it.
            unsafe {
                if column < bias.columns {
                    words = global::load(bias.address_of(0, column, 2), 2, Reuse::Soon);
                }
                if column < copy.columns && thread::block_idx_x() == 0 {
                    global::store(copy.address_of(0, column, 2), 2, words);
                }
                let value = Vector::<T>::from_words(words).values()[0];
                shared::store(self.bias(layer, column), value.to_bits());
            }
            element += threads;
        }
    }

    /// [Interleaves](interleaved) the rows and columns of the first `depth` weights, and the columns of
    /// their biases.
    ///
    /// # Safety
    /// All [`THREADS`] make this call. Those layers are filled, and a barrier follows before any use.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn interleave(&self, depth: u32) {
        let (across, lane) = (self.width / GROUP, lane_afresh());
        let mut square = thread::thread_idx_x() / WARP_SIZE;
        while opaque(square) < depth * across * across {
            let (layer, index) = (square / (across * across), square % (across * across));
            let [top, left] = [index / across * GROUP, index % across * GROUP];
            let (weight, mut vectors) = (self.weight(layer), [[0; 4]; 4]);
            // SAFETY: the caller's conditions. Each square of a weight, and each group of a bias, has
            // one warp, which reads all of it before it writes.
            unsafe {
                // `ldmatrix` gives a lane the same word of each of a row's four vectors.
                for i in 0..4 {
                    let at = [top + 8 * i + lane % 8, left + lane / 8 * 8];
                    vectors[i as usize] = matrix::load(weight.at(at), false);
                }
                let bias = if top == 0 { shared::load(self.bias(layer, left + lane)) } else { 0 };
                warp::sync_warp();
                for i in 0..4 {
                    let at = [top + interleaved(8 * i + lane / 4), left + lane % 4 * 8];
                    shared::store_wide(weight.at(at), vectors[i as usize]);
                }
                if top == 0 {
                    shared::store(self.bias(layer, left + interleaved(lane)), bias);
                }
            }
            square += THREADS / WARP_SIZE;
        }
    }

    /// Adds a layer's bias, from column `left` on, to every row of `sums`.
    ///
    /// # Safety
    /// The layer is filled, and `left` is a multiple of 16.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn add_bias<const M: usize, const N: usize>(
        &self,
        layer: u32,
        left: u32,
        sums: &mut Accumulator<M, N>,
    ) {
        let first = self.bias(layer, lane_afresh() % 4 * 2) + 4 * left;
        for pair in 0..N / 2 {
            // SAFETY: the caller's conditions.
            let bias = unsafe { shared::load_wide(first + 64 * pair as u32) };
            for m in 0..M {
                for i in 0..8 {
                    let of_column = f32::from_bits(bias[i / 4 * 2 + i % 2]);
                    sums.fragments[m][2 * pair + i / 4][i % 4] += of_column;
                }
            }
        }
    }
}
