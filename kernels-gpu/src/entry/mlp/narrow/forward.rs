//! The forward pass, which is also inference.
//!
//! A block loads all the parameters into shared memory once. After that it has no barrier: each warp
//! takes its rows through all the layers in registers, and stores only the outputs that are asked for.

use core::mem::offset_of;

use super::cores::{Cores, pack, wait_for_copies};
use super::held_rows::{GROUP, HeldRows, has_whole_vectors};
use super::parameters::Parameters;
use crate::abi::{Matrix, NarrowForwardArgs, NarrowForwardLayer};
use crate::device::{WARP_SIZE, argument, convert, global, thread, warp};
use crate::entry::gemm::Epilogue;
use crate::rules::Stored;
use crate::rules::activation::Activation;
use crate::shapes::narrow::{FORWARD_ROWS, NarrowShape, WARP_ROWS, WARPGROUP};
use crate::shapes::{STEP_BYTES, THREADS};

/// The kernel is `GROUPS` groups wide.
pub unsafe fn forward<T: Stored<Real = f32>, C: Cores, const GROUPS: usize>(
    args: &NarrowForwardArgs,
) {
    let shape = const { NarrowShape::holding(GROUP as usize * GROUPS).unwrap() };
    let parameters = Parameters::<T>::new(0, shape.width, shape.forward_layers);
    let blocks = thread::grid_dim_x();
    let stride = blocks * (THREADS / WARPGROUP) * FORWARD_ROWS;

    C::begin();
    // SAFETY: the contract. Shared memory is written only before the barriers, each row has one warp,
    // and a warpgroup's warps take the same number of turns. The shuffle tells the compiler that all
    // lanes of a warp take the same branches.
    unsafe {
        // Neighbouring tiles go to different blocks, so that a small batch uses every multiprocessor.
        let warp = warp::shuffle(thread::thread_idx_x() / WARP_SIZE, 0);
        let mut top = (warp / 4 * blocks + thread::block_idx_x()) * FORWARD_ROWS;
        top += warp % 4 * WARP_ROWS;
        prefetch_rows(&args.x, top);
        parameters.fill(THREADS, args.depth, |index| {
            let NarrowForwardLayer { weight, activate, bias_copy, .. } = layer(args, index);
            [weight, activate.bias, bias_copy]
        });
        wait_for_copies();
        C::publish();
        parameters.interleave(args.depth);
        C::publish();

        while top - top % FORWARD_ROWS < args.x.rows {
            let mut rows = HeldRows::<GROUPS>::load::<T>(&args.x, top);
            prefetch_rows(&args.x, top + stride);
            for index in 0..args.depth {
                let layer = layer(args, index);
                let is_last = index + 1 == args.depth;
                rows = through_linear::<T, C, GROUPS>(&rows, &layer, (&parameters, index), is_last);
                if layer.y.is_present() || !layer.activate.activation.is_piecewise_linear() {
                    activate_and_store::<T, GROUPS>(&mut rows, &layer, top);
                }
            }
            top += stride;
        }
    }
}

/// # Safety
/// `args` is the kernel's argument, and `index` is below its depth.
#[cfg_attr(gpu, inline(always))]
unsafe fn layer(args: &NarrowForwardArgs, index: u32) -> NarrowForwardLayer {
    let first = offset_of!(NarrowForwardArgs, layers);
    // SAFETY: the caller's conditions.
    unsafe { argument::read(args, first + index as usize * size_of::<NarrowForwardLayer>()) }
}

/// A layer's `z`, or its output if its activation is ReLU. The padding of the last is never used.
///
/// # Safety
/// As for [`Cores::multiply_held`], where the layer is number `index` of the `parameters`.
#[cfg_attr(gpu, inline(always))]
unsafe fn through_linear<T: Stored<Real = f32>, C: Cores, const GROUPS: usize>(
    inputs: &HeldRows<GROUPS>,
    layer: &NarrowForwardLayer,
    (parameters, index): (&Parameters<T>, u32),
    is_last: bool,
) -> HeldRows<GROUPS> {
    let (columns, mut outputs) = (layer.weight.rows, HeldRows::ZERO);
    // SAFETY: the caller's conditions.
    unsafe {
        C::multiply_held(inputs, &parameters.weight(index), columns, |group, mut z| {
            let left = GROUP * group as u32;
            parameters.add_bias(index, left, &mut z);
            match layer.activate.activation == Activation::Relu {
                true => outputs.set(group, &z, |z| convert::pack_non_negative(T::STORED_AS, z)),
                false => outputs.set(group, &z, pack::<T>),
            }
            if columns < left + GROUP && !is_last {
                outputs.keep_columns::<T>(group, columns - left);
            }
        });
    }
    outputs
}

/// Applies any activation, and stores what the layer has matrices for. It may repeat a
/// ReLU, which changes nothing.
///
/// # Safety
/// The contract, and the warp alone has the rows from `top` on.
#[cfg_attr(gpu, inline(always))]
unsafe fn activate_and_store<T: Stored, const GROUPS: usize>(
    rows: &mut HeldRows<GROUPS>,
    NarrowForwardLayer { weight, activate, y, .. }: &NarrowForwardLayer,
    top: u32,
) {
    // SAFETY: the caller's conditions, and each vector falls to one lane.
    unsafe {
        if activate.activation.is_piecewise_linear() && has_whole_vectors(y, top) {
            return rows.store_whole::<T>(y, top);
        }
        rows.map_vectors::<T>(top, weight.rows, |at, z| {
            let output = activate.apply(0, at, z);
            output.store(y, at);
            output
        });
    }
}

/// Starts bringing the rows from `top` on into the L2 cache. Each lane takes a row's one or two lines.
#[cfg_attr(gpu, inline(always))]
fn prefetch_rows(x: &Matrix, top: u32) {
    let row = top + warp::lane_id();
    for line in 0..2 {
        let column = line * STEP_BYTES / 2;
        if row < x.rows && column < x.columns {
            global::prefetch(x.address_of(row, column, 2));
        }
    }
}
