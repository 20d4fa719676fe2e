//! The backward pass.
//!
//! A block takes tiles of [`SIDE`] rows. It computes each layer's input again into shared memory, and
//! then takes the gradient down through the layers. Each warpgroup has [`SIDE`] of a tile's columns, and
//! the same rows of every layer's `dW`.
//!
//! Those sums leave registers for at most eight warps on a multiprocessor, so every instruction's latency
//! counts. The loops over the layers are therefore unrolled, which makes most addresses constants.

use core::array::from_fn;
use core::marker::PhantomData;
use core::mem::offset_of;

use super::cores::{Cores, Fragments, fragment_offsets, pack, wait_for_copies};
use super::gradients::Gradients;
use super::parameters::Parameters;
use super::tiles::{Tiles, anew, prefetch};
use crate::abi::{Layout, Matrix, NN, NT, NarrowBackwardArgs, NarrowBackwardLayer};
use crate::collective::matrix::accumulator::Accumulator;
use crate::collective::matrix::tile::{Tile, moved};
use crate::collective::matrix::vector::Vector;
use crate::device::{Reuse, WARP_SIZE, afresh, argument, convert, matrix, thread, warp};
use crate::entry::gemm::Epilogue;
use crate::rules::Stored;
use crate::rules::activation::Activation::{self, Relu};
use crate::shapes::narrow::SIDE;

/// The kernel is `8·N` wide, and has room for `LAYERS`.
pub unsafe fn backward<T: Stored<Real = f32>, C: Cores, const N: usize, const LAYERS: usize>(
    args: &NarrowBackwardArgs,
) {
    let (mut top, stride) = (thread::block_idx_x() * SIDE, thread::grid_dim_x() * SIDE);
    let has = |layer: usize| layer == 0 || (layer as u32) < args.depth;

    C::begin();
    // SAFETY: the contract, and every branch around a barrier is the same for the whole block.
    unsafe {
        let mut block = Block::<T, C, N>::new(args, LAYERS);
        let tops = [block.corner[1], block.corner[1] + block.corner[0]];
        let mut gradients: [Gradients<N>; LAYERS] = from_fn(|_| Gradients::zero(tops));
        Tiles::<T, N>::fill(&block.tiles.input(0), &args.x, top);
        wait_for_copies();
        C::publish();
        while top < args.x.rows {
            block.load(top, stride);
            let mut input = [[0; 4]; 4];
            for layer in 1..LAYERS {
                if has(layer) {
                    input = block.compute_input(layer, top, input);
                }
            }
            // The loads have had all those products to arrive in.
            wait_for_copies();
            if args.last.activation != Activation::None {
                warp::sync_warp();
                block.compute_last_dz(top);
            }
            let mut dz = [[0; 4]; 4];
            if Block::<T, C, N>::HOLDS_ROWS {
                warp::sync_warp();
                dz = block.fragments(&block.tiles.gradient(args.depth));
            }
            for layer in (0..LAYERS).rev() {
                if has(layer) {
                    dz = block.go_down(layer, &mut gradients[layer], dz);
                }
            }
            C::publish();
            if args.dx.is_present() {
                let rows = Tiles::<T, N>::own_rows();
                block.tiles.gradient(0).drain(rows, &anew(&args.dx), [top, 0], Reuse::Soon);
                // The warp's next loads go to the same rows.
                warp::sync_warp();
            }
            block.tiles = block.tiles.next_turn();
            top += stride;
        }
        for layer in 0..LAYERS {
            if has(layer) {
                gradients[layer].store(&args.layers[layer].partials.of(thread::block_idx_x(), 0));
            }
        }
    }
}

/// A warp's share of a tile.
type Sums = Accumulator<1, 8>;

/// What a block has in shared memory, and a warp's place in it.
///
/// Every thread of the block makes each unsafe call, under the launch contract. A barrier separates
/// two warps' uses of the same elements if either writes, and a warp barrier two lanes'. Products read
/// only published tiles: the methods that start one publish its operands, except `x` and the parameters.
struct Block<'a, T, C, const N: usize> {
    args: &'a NarrowBackwardArgs,
    tiles: Tiles<T, N>,
    parameters: Parameters<T>,
    /// Where the warp's [`Sums`] start in a tile.
    corner: [u32; 2],
    cores: PhantomData<C>,
}

impl<'a, T: Stored<Real = f32>, C: Cores, const N: usize> Block<'a, T, C, N> {
    /// Whether a warp's [`Sums`] are whole rows. It then passes them on to the next layer in registers,
    /// which saves waiting for the other warps.
    const HOLDS_ROWS: bool = Tiles::<T, N>::WIDTH == SIDE;

    /// Starts filling the parameters. `args` is the kernel's argument.
    #[cfg_attr(gpu, inline(always))]
    unsafe fn new(args: &'a NarrowBackwardArgs, layers: usize) -> Self {
        let (width, tiles) = (Tiles::<T, N>::WIDTH, Tiles::FIRST_TURN);
        let parameters = Parameters::new(Tiles::<T, N>::end(layers), width, layers);
        // SAFETY: the type's conditions. The shuffle tells the compiler that a warp's lanes agree.
        unsafe {
            parameters.fill(Tiles::<T, N>::THREADS, args.depth, |layer| {
                let offset = offset_of!(NarrowBackwardArgs, layers)
                    + layer as usize * size_of::<NarrowBackwardLayer>();
                let NarrowBackwardLayer { weight, bias, .. } = argument::read(args, offset);
                [weight, bias, Matrix::ABSENT]
            });
            let warp = warp::shuffle(thread::thread_idx_x() / WARP_SIZE, 0);
            let corner = [warp % 4 * 16, warp / 4 * SIDE % width];
            Self { args, tiles, parameters, corner, cores: PhantomData }
        }
    }

    /// Starts loading this turn's `dy`, with its `y` if that came from ReLU, and the next turn's `x`.
    #[cfg_attr(gpu, inline(always))]
    unsafe fn load(&self, top: u32, stride: u32) {
        let Self { args, tiles, .. } = self;
        // SAFETY: the type's conditions.
        unsafe {
            Tiles::<T, N>::fill(&tiles.gradient(args.depth), &args.dy, top);
            if args.last.activation == Relu {
                Tiles::<T, N>::fill(&tiles.gradient(args.depth + 1), &args.last.saved, top);
            }
            Tiles::<T, N>::fill(&tiles.next_turn().input(0), &args.x, top + stride);
        }
        prefetch(&args.dy, top + stride);
        prefetch(&args.last.saved, top + stride);
        prefetch(&args.x, top + 2 * stride);
    }

    /// Computes, stages and returns the warp's share of a layer's input. `held` is its share of the input
    /// of the layer below, unless that is `x`. Rows past the batch become zeros, since the biases alone
    /// could make them infinite, and `dW` would then be NaN.
    #[cfg_attr(gpu, inline(always))]
    unsafe fn compute_input(&self, layer: usize, top: u32, held: Fragments) -> Fragments {
        let (below, weight) = (layer as u32 - 1, &self.args.layers[layer - 1].weight);
        // SAFETY: the type's conditions.
        unsafe {
            if below != 0 && !Self::HOLDS_ROWS {
                C::publish();
            }
            let held = (below != 0 && Self::HOLDS_ROWS).then_some(held);
            let mut z = self.start::<NT>(&self.tiles.input(below), held, below, weight.columns);
            C::finish::<0, 8>(&mut z);
            self.parameters.add_bias(below, self.corner[1], &mut z);
            keep_inside(&mut z, self.corner[1], [self.args.x.rows - afresh(top), weight.rows]);
            let y = match self.args.layers[layer].below == Relu {
                true => rounded(&z, |z| convert::pack_non_negative(T::STORED_AS, z)),
                false => rounded(&z, pack::<T>),
            };
            C::stage(&self.tiles.input(layer as u32), self.corner, y);
            y
        }
    }

    /// Turns the warp's own rows of `dy` into the last layer's `dZ`. They need only have arrived.
    #[cfg_attr(gpu, inline(always))]
    unsafe fn compute_last_dz(&self, top: u32) {
        let Self { args, tiles, .. } = self;
        let [dy, y] = [tiles.gradient(args.depth), tiles.gradient(args.depth + 1)];
        // SAFETY: the type's conditions, and each vector falls to one thread.
        unsafe {
            Tiles::<T, N>::own_rows().each_vector::<T>(
                dy.columns_in(&anew(&args.dy), [0, 0]),
                |at| {
                    let vector = Vector::<T>::load_shared(dy.at(at));
                    let dz = if args.last.activation == Relu {
                        let y = Vector::<T>::load_shared(y.at(at));
                        Vector::from_words(through_relu(vector.words(), y.words()))
                    } else {
                        args.last.apply(0, moved([top, 0], at), vector)
                    };
                    dz.store_shared(dy.at(at));
                },
            );
        }
    }

    /// Adds this tile's share of a layer's `dW` and `db`. `held` is the warp's share of `dZ`. Stages and
    /// returns its share of the input's gradient, unless that is `dx` and is not wanted.
    #[cfg_attr(gpu, inline(always))]
    unsafe fn go_down(
        &self,
        layer: usize,
        gradients: &mut Gradients<N>,
        held: Fragments,
    ) -> Fragments {
        let (index, NarrowBackwardLayer { weight, below, .. }) =
            (layer as u32, &self.args.layers[layer]);
        let (x, dz) = (self.tiles.input(index), self.tiles.gradient(index + 1));
        // SAFETY: the type's conditions.
        unsafe {
            if layer == 0 && !self.args.dx.is_present() {
                C::publish();
                gradients.start_adding::<T, C>(&dz, &x);
                gradients.finish_adding::<T, C>(&dz);
                return held;
            }
            // A product of rows that are in registers needs no other warp, so it starts ahead of the barrier.
            if !Self::HOLDS_ROWS {
                C::publish();
            }
            let mut dx =
                self.start::<NN>(&dz, Self::HOLDS_ROWS.then_some(held), index, weight.rows);
            if Self::HOLDS_ROWS {
                C::publish();
            }
            gradients.start_adding::<T, C>(&dz, &x);
            C::finish::<1, 8>(&mut dx);
            // The first layer's padding is never used.
            if layer != 0 {
                keep_inside(&mut dx, self.corner[1], [SIDE, weight.columns]);
            }
            let mut dx = rounded(&dx, pack::<T>);
            if *below == Relu {
                let y = self.fragments(&x);
                dx = from_fn(|i| through_relu(dx[i], y[i]));
            }
            C::stage(&self.tiles.gradient(index), self.corner, dx);
            gradients.finish_adding::<T, C>(&dz);
            dx
        }
    }

    /// The warp's share of a tile.
    #[cfg_attr(gpu, inline(always))]
    unsafe fn fragments(&self, tile: &Tile<T>) -> Fragments {
        // SAFETY: the type's conditions.
        fragment_offsets(tile, self.corner).map(|offset| unsafe { matrix::load(offset, false) })
    }

    /// Starts the warp's share of `rows` times a layer's weight, as in [`Cores::start_by_weight`].
    #[cfg_attr(gpu, inline(always))]
    unsafe fn start<L: Layout>(
        &self,
        rows: &Tile<T>,
        held: Option<Fragments>,
        layer: u32,
        k_len: u32,
    ) -> Sums {
        let (weight, mut sums) = (self.parameters.weight(layer), Sums::zero(self.corner));
        // SAFETY: the type's conditions.
        unsafe {
            C::start_by_weight::<T, L>(&mut sums, [rows, &weight], held, self.corner[1], k_len)
        };
        sums
    }
}

/// Writes zeros to the sums past a tile's first `rows` and `columns`. The sums start in column `left`.
#[cfg_attr(gpu, inline(always))]
fn keep_inside(sums: &mut Sums, left: u32, [rows, columns]: [u32; 2]) {
    let [left, columns] = [left, columns].map(afresh);
    if columns >= left + SIDE && rows >= SIDE {
        return;
    }
    let [row, column] = sums.first_pair();
    let across = |down| if row + down < rows { columns.saturating_sub(column) } else { 0 };
    let kept = [across(0), across(8)];
    for n in 0..8 {
        for i in 0..4 {
            let sum = &mut sums.fragments[0][n][i];
            *sum = if ((8 * n + i % 2) as u32) < kept[i / 2] { *sum } else { 0.0 };
        }
    }
}

/// The sums as fragments, where `round` turns a pair of them into a word.
#[cfg_attr(gpu, inline(always))]
fn rounded(sums: &Sums, round: impl Fn([f32; 2]) -> u32) -> Fragments {
    let mut fragments = [[0; 4]; 4];
    for word in 0..16 {
        let (four, i) = (sums.fragments[0][word / 2], word % 2 * 2);
        fragments[word / 4][word % 4] = round([four[i], four[i + 1]]);
    }
    fragments
}

/// ReLU's `dz` for pairs of a half type. Its output `y` is never negative.
#[cfg_attr(gpu, inline(always))]
fn through_relu(dy: [u32; 4], y: [u32; 4]) -> [u32; 4] {
    from_fn(|i| matrix::gated(dy[i], y[i]))
}
