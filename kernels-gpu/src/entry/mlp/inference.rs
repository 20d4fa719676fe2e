//! Several layers of a narrow network, keeping nothing for a backward pass.
//!
//! A block loads all the weights into shared memory once. After that its warps never meet: each takes
//! [`INFERENCE_ROWS`] rows at a time through all the layers, in registers. That works because
//! `mma.sync` leaves its results in the layout in which it takes `A`.
//!
//! The sums have the order of [`narrow::forward`](super::narrow::forward), and so the same bits.
//! Columns go in groups of [`GROUP`], and a layer computes only the groups that its outputs reach.
//! Whatever lies past those must be finite: a NaN would spoil every sum, even through a zero weight.

use core::mem::replace;

use super::narrow::{finish_filling, layer, rank};
use crate::abi::{Activate, Matrix, NT, NarrowArgs, NarrowLayer};
use crate::collective::matrix::accumulator::Accumulator;
use crate::collective::matrix::row_broadcast::RowBroadcast;
use crate::collective::matrix::tile::Tile;
use crate::collective::matrix::vector::Vector;
use crate::collective::pack::Pack;
use crate::device::{Reuse, WARP_SIZE, convert, global, opaque, thread, warp};
use crate::entry::gemm::Epilogue;
use crate::rules::Stored;
use crate::rules::activation::Activation;
use crate::shapes::{INFERENCE_ROWS, STEP_BYTES, THREADS};

/// The columns that the four lanes of a row move with one vector each.
const GROUP: u32 = 32;

/// A lane's share of a group, as pairs of neighbours. In lane `l`, word `[i][n]` is in row
/// `8·i + l / 4`, from column `8·n + 2·(l % 4)` on.
type Group = [[u32; 4]; 4];

/// The kernel is `GROUPS` groups wide.
pub unsafe fn infer<T: Stored<Real = f32>, const GROUPS: usize>(args: &NarrowArgs) {
    let width = GROUP * GROUPS as u32;
    let weights = |index: u32| Tile::<T>::new(index * 2 * width * width, [width; 2]);
    let blocks = thread::grid_dim_x();
    let stride = blocks * (THREADS / WARP_SIZE) * INFERENCE_ROWS;

    // SAFETY: the contract. Shared memory is written only before the barrier, and each tile of rows
    // has one warp. The shuffle tells the compiler that all lanes of a warp take the same branches.
    unsafe {
        for index in 0..args.depth {
            weights(index).fill(rank(), &layer(args, index).weight, [0, 0]);
        }
        // Neighbouring tiles go to different blocks, so that a small batch uses every multiprocessor.
        let warp = warp::shuffle(thread::thread_idx_x() / WARP_SIZE, 0);
        let mut top = (warp * blocks + thread::block_idx_x()) * INFERENCE_ROWS;
        prefetch_rows(&args.x, top);
        finish_filling();
        while top < args.x.rows {
            let mut held = load_rows::<T, GROUPS>(&args.x, top);
            prefetch_rows(&args.x, top + stride);
            for index in 0..args.depth {
                through_layer(&mut held, &layer(args, index), &weights(index));
            }
            store_rows::<T, GROUPS>(held, &layer(args, args.depth - 1).y, top);
            top += stride;
        }
    }
}

/// Replaces a layer's inputs by its outputs.
///
/// # Safety
/// The contract. `weights` is filled with the layer's, and every lane makes this call.
#[inline(always)]
unsafe fn through_layer<T: Stored<Real = f32>, const GROUPS: usize>(
    held: &mut [Group; GROUPS],
    &NarrowLayer { weight, activate, .. }: &NarrowLayer,
    weights: &Tile<T>,
) {
    let inputs = replace(held, [[[0; 4]; 4]; GROUPS]);
    each_group::<GROUPS>(weight.rows, |group| {
        let left = GROUP * group as u32;
        let mut z = Accumulator::<2, 4>::zero([0, left]);
        // SAFETY: the caller's conditions, and all lanes take the same branches.
        unsafe {
            let bias = RowBroadcast::load::<T>(&activate.bias, left, 4);
            // Zeros past the inputs are multiplied too: around a branch, ptxas copies the sums.
            for k_block in 0..2 * GROUPS {
                let of_a = as_operand(&inputs[k_block / 2], k_block % 2);
                z.multiply_held::<T, NT>(of_a, weights, k_block as u32);
            }
            bias.add_to::<T, 2, 4>(&mut z);
        }
        held[group] = match activate.activation == Activation::Relu {
            true => rounded(&z, |pair| convert::pack_non_negative(T::STORED_AS, pair)),
            false => rounded(&z, |pair| Pack::encode(T::STORED_AS, pair).words()[0]),
        };
        if weight.rows < left + GROUP {
            keep_columns(&mut held[group], weight.rows - left);
        }
    });
    if !activate.activation.is_piecewise_linear() {
        activate_each::<T>(held.as_flattened_mut(), activate.activation, weight.rows);
    }
}

/// Calls `visit` with each group that `columns` reach, which are at least 1.
#[inline(always)]
fn each_group<const GROUPS: usize>(columns: u32, mut visit: impl FnMut(usize)) {
    for group in 0..GROUPS {
        if group == 0 || (GROUP * group as u32) < columns {
            visit(group);
        }
    }
}

/// The fragments of `A` for the first or the second k-block of a group.
#[inline(always)]
fn as_operand(group: &Group, half: usize) -> [[u32; 4]; 2] {
    let (left, right) = (2 * half, 2 * half + 1);
    [0, 2].map(|i| [group[i][left], group[i + 1][left], group[i][right], group[i + 1][right]])
}

#[inline(always)]
fn rounded(z: &Accumulator<2, 4>, round: impl Fn([f32; 2]) -> u32) -> Group {
    let mut group = [[0; 4]; 4];
    for i in 0..4 {
        for n in 0..4 {
            let (four, first) = (z.fragments[i / 2][n], i % 2 * 2);
            group[i][n] = round([four[first], four[first + 1]]);
        }
    }
    group
}

/// Writes zeros to all but the first `columns`.
#[inline(always)]
fn keep_columns(group: &mut Group, columns: u32) {
    for n in 0..4 {
        let mask = match columns.saturating_sub(8 * n as u32 + rank() % 4 * 2) {
            0 => 0,
            1 => 0xffff,
            _ => u32::MAX,
        };
        for i in 0..4 {
            group[i][n] &= mask;
        }
    }
}

/// Applies `activation` to the rows of the groups that reach `columns`.
///
/// Unrolled, its code would overflow the instruction cache. A loop cannot index registers, so each
/// round works on the first row and then rotates them all.
#[inline(always)]
fn activate_each<T: Stored>(rows: &mut [[u32; 4]], activation: Activation, columns: u32) {
    let activate = Activate { activation, ..Activate::linear(Matrix::ABSENT) };
    let (count, mut round) = (rows.len(), 0);
    while opaque(round) < count as u32 {
        let mut first = rows[0];
        if round / 4 * GROUP < columns {
            // SAFETY: there is no matrix for the slopes, so this touches no memory.
            first = unsafe { activate.apply(0, [0, 0], Vector::<T>::from_words(first)) }.words();
        }
        for i in 1..count {
            rows[i - 1] = rows[i];
        }
        rows[count - 1] = first;
        round += 1;
    }
}

/// Reads the rows from `top` on, with zeros outside the matrix. Every load starts before the first
/// is used.
///
/// # Safety
/// The contract, and every lane makes this call.
#[inline(always)]
unsafe fn load_rows<T: Stored, const GROUPS: usize>(x: &Matrix, top: u32) -> [Group; GROUPS] {
    let mut held = [[[0; 4]; 4]; GROUPS];
    // SAFETY: the caller's conditions. A whole vector is aligned, and inside the matrix.
    unsafe {
        if has_whole_vectors(x, top) {
            each_vector::<GROUPS>(x, top, |[group, i], [row, column]| {
                held[group][i] = Vector::<T>::load_aligned(x.address_of(row, column, 2)).words();
            });
        } else {
            each_vector::<GROUPS>(x, top, |[group, i], at| {
                held[group][i] = Vector::<T>::load(x, at).words();
            });
        }
        transpose(&mut held, x.columns);
    }
    held
}

/// Writes the rows from `top` on, as far as the matrix reaches.
///
/// # Safety
/// As for [`load_rows`], and the warp alone has these rows.
#[inline(always)]
unsafe fn store_rows<T: Stored, const GROUPS: usize>(
    mut held: [Group; GROUPS],
    y: &Matrix,
    top: u32,
) {
    // SAFETY: as for the loads, and each vector falls to one lane.
    unsafe {
        transpose(&mut held, y.columns);
        let vector = |[group, i]: [usize; 2]| Vector::<T>::from_words(held[group][i]);
        if has_whole_vectors(y, top) {
            each_vector::<GROUPS>(y, top, |which, [row, column]| {
                vector(which).store_aligned(y.address_of(row, column, 2), Reuse::Soon);
            });
        } else {
            each_vector::<GROUPS>(y, top, |which, at| vector(which).store(y, at));
        }
    }
}

/// Whether the matrix has all the rows from `top` on, and they are whole, aligned vectors.
#[inline(always)]
fn has_whole_vectors(matrix: &Matrix, top: u32) -> bool {
    matrix.is_aligned() & matrix.columns.is_multiple_of(8) & (top + INFERENCE_ROWS <= matrix.rows)
}

/// Calls `visit` for each of this lane's vectors whose first column the matrix has, with its group
/// and its row there, and its place in the matrix.
#[inline(always)]
fn each_vector<const GROUPS: usize>(
    matrix: &Matrix,
    top: u32,
    mut visit: impl FnMut([usize; 2], [u32; 2]),
) {
    let lane = rank() % WARP_SIZE;
    for group in 0..GROUPS {
        let column = GROUP * group as u32 + lane % 4 * 8;
        if column < matrix.columns {
            for i in 0..4 {
                visit([group, i], [top + 8 * i as u32 + lane / 4, column]);
            }
        }
    }
}

/// Turns the lanes' vectors into groups, or back, as far as `columns` reach.
///
/// # Safety
/// Every lane makes this call, with the same `columns`.
#[inline(always)]
unsafe fn transpose<const GROUPS: usize>(held: &mut [Group; GROUPS], columns: u32) {
    each_group::<GROUPS>(columns, |group| {
        for i in 0..4 {
            // SAFETY: the caller's condition.
            held[group][i] = unsafe { transposed(held[group][i]) };
        }
    });
}

/// Transposes the 4 × 4 words of four neighbouring lanes.
///
/// # Safety
/// Every lane makes this call.
#[inline(always)]
unsafe fn transposed(mut words: [u32; 4]) -> [u32; 4] {
    for round in 0..4 {
        // The first two rounds exchange words that are 1 apart, and the others words that are 2 apart.
        let (distance, low) = if round < 2 { (1, 2 * round) } else { (2, round - 2) };
        // With an `if` here, the optimiser would copy each shuffle into both arms of a branch.
        let high_lanes = opaque(0_u32.wrapping_sub(warp::lane_id() / distance as u32 % 2));
        let choose = |if_high: u32, if_low: u32| if_high & high_lanes | if_low & !high_lanes;
        let [first, second] = [words[low], words[low + distance]];
        // SAFETY: the caller's condition.
        let taken = unsafe { warp::shuffle_xor(choose(first, second), distance as u32) };
        (words[low], words[low + distance]) = (choose(taken, first), choose(second, taken));
    }
    words
}

/// Starts bringing the rows from `top` on into the L2 cache. Each lane takes a row's one or two lines.
#[inline(always)]
fn prefetch_rows(x: &Matrix, top: u32) {
    let row = top + warp::lane_id();
    for line in 0..2 {
        let column = line * STEP_BYTES / 2;
        if row < x.rows && column < x.columns {
            global::prefetch(x.address_of(row, column, 2));
        }
    }
}
