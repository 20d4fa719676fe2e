//! All the layers of a narrow network in one kernel. A tile of rows stays in shared memory from the
//! first layer to the last, and each layer's weights are loaded in turn.
//!
//! The kernels are `8·N` wide, and each warp has `16·M` rows. `mma.sync` reads a layer's columns in
//! k-blocks of 16. The rest of a last k-block must hold zeros: a stale infinity there would meet a
//! zero weight and make a NaN.

use core::mem::offset_of;

use crate::abi::{ActivationGrad, Matrix, NN, NT, NarrowArgs, NarrowLayer, TN};
use crate::collective::matrix::accumulator::Accumulator;
use crate::collective::matrix::row_broadcast::RowBroadcast;
use crate::collective::matrix::tile::{Team, Tile, moved};
use crate::collective::matrix::vector::Vector;
use crate::collective::pack::Pack;
use crate::device::{
    Reuse, WARP_SIZE, afresh, argument, copy, global, matrix, opaque, thread, warp,
};
use crate::entry::gemm::Epilogue;
use crate::rules::Stored;
use crate::rules::activation::{Activation, relu_backward};
use crate::shapes::{STEP_BYTES, THREADS};

const WARPS: u32 = THREADS / WARP_SIZE;

pub unsafe fn forward<T: Stored<Real = f32>, const M: usize, const N: usize>(args: &NarrowArgs) {
    let (rows, width) = (16 * M as u32 * WARPS, 8 * N as u32);
    let corner = [thread::block_idx_x() * rows, 0];
    let activations = Tile::<T>::new(0, [rows, width]);
    let weights =
        |index: u32| Tile::<T>::new(activations.end() + index % 2 * 2 * width * width, [width; 2]);

    // SAFETY: the contract. A round's barrier makes the layer's inputs and weights visible, and
    // ends the reads of the weights that it then replaces. Each warp rewrites only its own rows.
    unsafe {
        activations.fill(rank(), &args.x, corner);
        weights(0).fill(rank(), &args.layers[0].weight, [0, 0]);
        for index in 0..args.depth {
            let (NarrowLayer { weight, y, activate, .. }, team) =
                (layer(args, index), own_rows::<M>());
            let bias = RowBroadcast::load::<T>(&activate.bias, 0, N);
            finish_filling();
            if index + 1 < args.depth {
                weights(index + 1).fill(rank(), &layer(args, index + 1).weight, [0, 0]);
            }
            let mut z = Accumulator::<M, N>::zero([team.top, 0]);
            each_k_block(weight.columns, |k_block| {
                z.multiply::<T, NT>([&activations, &weights(index)], k_block);
            });
            bias.add_to::<T, M, N>(&mut z);
            warp::sync_warp();
            activate.stage(&mut z, &activations, true);
            warp::sync_warp();
            if !is_done_in_registers(activate.activation, &y) {
                map_vectors(&activations, team, (&y, corner), |at, z| activate.apply(0, at, z));
            }
            activations.drain(team, &y, corner, Reuse::Soon);
        }
    }
}

/// A block stays for many tiles, and adds each one's `dW` and `db` to its own partial sums, which
/// stay in the L2 cache. A warp has 16 × `8·GRAD_N` of `dW`.
pub unsafe fn backward<
    T: Stored<Real = f32>,
    const M: usize,
    const N: usize,
    const GRAD_N: usize,
>(
    args: &NarrowArgs,
) {
    let (rows, width) = (16 * M as u32 * WARPS, 8 * N as u32);
    let dz = Tile::<T>::new(0, [rows, width]);
    let inputs = Tile::<T>::new(dz.end(), [rows, width]);
    let weights = Tile::<T>::new(inputs.end(), [width; 2]);
    let (first_top, stride) = (thread::block_idx_x() * rows, thread::grid_dim_x() * rows);

    // SAFETY: the contract. Every branch with a barrier is the same for the whole block. Tiles are
    // written before the barrier in `add_grads`, each warp's rows of `dz` by that warp alone, and
    // read from then until the round's last barrier.
    unsafe {
        let mut top = first_top;
        while top < args.x.rows {
            for index in (0..args.depth).rev() {
                let (NarrowLayer { weight, y, activate, saved, partials }, team) =
                    (layer(args, index), own_rows::<M>());
                let is_last = index + 1 == args.depth;
                inputs.fill(rank(), &input(args, index), [top, 0]);
                weights.fill(rank(), &weight, [0, 0]);
                prefetch_next(args, index, [top, top + stride], rows);
                if is_last || !is_done_in_registers(activate.activation, &y) {
                    map_vectors(&dz, team, (&y, [top, 0]), |at, staged| {
                        let dy = if is_last { Vector::load(&args.dy, at) } else { staged };
                        ActivationGrad { saved, activation: activate.activation }.apply(0, at, dy)
                    });
                }
                let turn =
                    Turn { is_first: top == first_top, is_last: top + stride >= args.x.rows };
                add_grads::<T, GRAD_N>(
                    [&dz, &inputs],
                    &partials.of(thread::block_idx_x(), 0),
                    turn,
                );

                let mut dy = Accumulator::<M, N>::zero([team.top, 0]);
                let is_wanted = index != 0 || args.dx.is_present();
                each_k_block(if is_wanted { weight.rows } else { 0 }, |k_block| {
                    dy.multiply::<T, NN>([&dz, &weights], k_block);
                });
                if index != 0 && layer(args, index - 1).activate.activation == Activation::Relu {
                    dy.combine_with(&inputs, relu_backward);
                }
                thread::sync_threads();
                dy.stage(&dz);
                warp::sync_warp();
            }
            dz.drain(own_rows::<M>(), &args.dx, [top, 0], Reuse::Never);
            warp::sync_warp();
            top += stride;
        }
    }
}

/// # Safety
/// `index` is below [`NarrowArgs::depth`], and `args` is the kernel's argument.
#[inline(always)]
pub(super) unsafe fn layer(args: &NarrowArgs, index: u32) -> NarrowLayer {
    let offset = offset_of!(NarrowArgs, layers) + index as usize * size_of::<NarrowLayer>();
    // SAFETY: the caller's conditions.
    unsafe { argument::read(args, offset) }
}

/// # Safety
/// As for [`layer`].
#[inline(always)]
unsafe fn input(args: &NarrowArgs, index: u32) -> Matrix {
    // SAFETY: the caller's conditions.
    if index == 0 { args.x } else { unsafe { layer(args, index - 1) }.y }
}

/// The thread's index, hidden from the optimiser so that addresses derived from it are computed again
/// for each layer. Kept in registers, they would spill.
#[inline(always)]
pub(super) fn rank() -> u32 {
    afresh(thread::thread_idx_x())
}

#[inline(always)]
fn own_rows<const M: usize>() -> Team {
    let (rank, rows) = (rank(), 16 * M as u32);
    Team::warp(rank % WARP_SIZE, rank / WARP_SIZE * rows, rows)
}

/// Whether a layer needs no second pass over its staged results, for its activation or for the zeros
/// of a last k-block. That pass may repeat a ReLU or its derivative, which changes nothing.
#[inline(always)]
fn is_done_in_registers(activation: Activation, y: &Matrix) -> bool {
    activation.is_piecewise_linear() && y.columns.is_multiple_of(16)
}

/// Calls `multiply` with the index of each k-block that `depth` values of `k` take.
#[inline(always)]
fn each_k_block(depth: u32, mut multiply: impl FnMut(u32)) {
    let mut k_block = 0;
    while opaque(16 * k_block) < depth {
        multiply(k_block);
        k_block += 1;
    }
}

/// Replaces a warp's vectors in the k-blocks that `matrix` has, given their positions in it. Whatever
/// is outside it becomes zero.
///
/// # Safety
/// Every lane makes this call, after a barrier, and no other warp is using those rows.
#[inline(always)]
unsafe fn map_vectors<T: Stored>(
    tile: &Tile<T>,
    team: Team,
    (matrix, corner): (&Matrix, [u32; 2]),
    change: impl Fn([u32; 2], Vector<T>) -> Vector<T>,
) {
    // SAFETY: the caller's conditions, and each vector falls to one lane.
    unsafe {
        team.each_vector::<T>(tile.columns_in(matrix, corner), |at| {
            let changed = match Vector::<T>::len_in(matrix, moved(corner, at)) {
                0 => Vector::ZERO,
                len => change(moved(corner, at), Vector::load_shared(tile.at(at))).first(len),
            };
            changed.store_shared(tile.at(at));
        });
        warp::sync_warp();
    }
}

/// # Safety
/// Every thread of the block makes this call.
#[inline(always)]
pub(super) unsafe fn finish_filling() {
    copy::commit();
    copy::wait::<0>();
    // SAFETY: the caller's condition.
    unsafe { thread::sync_threads() };
}

/// Whether a tile is the first or the last that its block takes.
#[derive(Clone, Copy)]
struct Turn {
    is_first: bool,
    is_last: bool,
}

/// Finishes filling the tiles, and adds their `dW` and `db` to the block's partial sums. Between
/// turns, `dW` is parked in the order of its registers, which is the fastest to move.
///
/// # Safety
/// The contract. Every thread makes this call, and has finished writing `dz`.
#[inline(always)]
unsafe fn add_grads<T: Stored<Real = f32>, const GRAD_N: usize>(
    [dz, inputs]: [&Tile<T>; 2],
    [weight, bias]: &[Matrix; 2],
    turn: Turn,
) {
    let (warp, down) = (rank() / WARP_SIZE, dz.columns / 16);
    let corner = [warp % down * 16, warp / down * 8 * GRAD_N as u32];
    let has_share = corner[0] < weight.rows && corner[1] < weight.columns;
    let mut weight_grad = Accumulator::<1, GRAD_N>::zero(corner);
    // `db` is the `dW` of an input that is always 1. Of the lanes that get each sum, one keeps it.
    let (ones, mut bias_grad) = (Pack::encode(T::STORED_AS, [1.0_f32; 2]).words()[0], [0.0; 4]);
    let kept = [0, 8].map(|below| {
        let output = corner[0] + below + warp::lane_id() / 4;
        let is_keeper =
            corner[1] == 0 && warp::lane_id().is_multiple_of(4) && output < bias.columns;
        (is_keeper, bias.address_of(0, output, 4))
    });
    // SAFETY: the caller's conditions. The slice is the block's, and the barrier ends every read of
    // what is parked before anything replaces it.
    unsafe {
        if has_share && !turn.is_first {
            weight_grad.unpark(weight.address);
            for (i, (is_keeper, address)) in kept.into_iter().enumerate() {
                if is_keeper {
                    bias_grad[2 * i] = f32::from_bits(global::load(address, 4, Reuse::Soon)[0]);
                }
            }
        }
        finish_filling();
        if !has_share {
            return;
        }
        each_k_block(dz.rows / 4, |four| {
            for k_block in 0..4 {
                let [of_dz] = weight_grad.multiply::<T, TN>([dz, inputs], 4 * four + k_block);
                bias_grad = matrix::multiply(T::STORED_AS, of_dz, [ones; 2], bias_grad);
            }
        });
        if turn.is_last {
            weight_grad.store(weight, [0, 0])
        } else {
            weight_grad.park(weight.address)
        }
        for (i, (is_keeper, address)) in kept.into_iter().enumerate() {
            if is_keeper {
                global::store(address, 4, [bias_grad[2 * i].to_bits(); 4]);
            }
        }
    }
}

/// Prefetches into the L2 cache what the next round reads. Each thread takes a line of each matrix.
///
/// # Safety
/// As for [`layer`].
#[inline(always)]
unsafe fn prefetch_next(args: &NarrowArgs, index: u32, [top, next_top]: [u32; 2], rows: u32) {
    let prefetch = |matrix: &Matrix, top: u32| {
        let bytes = rows.min(matrix.rows.saturating_sub(top)) * matrix.pitch as u32;
        let offset = thread::thread_idx_x() * STEP_BYTES;
        if offset < bytes {
            global::prefetch(matrix.address_of(top, offset, 1));
        }
    };
    // SAFETY: the caller's conditions.
    unsafe {
        if index != 0 {
            return prefetch(&input(args, index - 1), top);
        }
        prefetch(&args.dy, next_top);
        prefetch(&layer(args, args.depth - 1).saved, next_top);
        prefetch(&input(args, args.depth - 1), next_top);
    }
}
