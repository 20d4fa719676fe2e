//! The warp that has TMA load the operands.

use core::mem::offset_of;

use super::jobs::{each_job, wait_for_inputs};
use crate::abi::{HopperArgs, Layout, TensorMap};
use crate::collective::matrix::job::Job;
use crate::collective::matrix::ring::Ring;
use crate::collective::matrix::tile::{Tile, swapped_if};
use crate::device::hopper::{cluster, dependent_launch, tma};
use crate::device::{Mbarrier, argument};
use crate::rules::Stored;
use crate::shapes::{STEP_BYTES, TileShape};

/// # Safety
/// The contract, and the conditions of [`Ring`].
#[cfg_attr(gpu, inline(always))]
pub unsafe fn produce<T: Stored, L: Layout, E>(
    args: &HopperArgs<L, E>,
    shape: TileShape,
    mut ring: Ring,
) {
    let wait = || {
        wait_for_inputs(args);
        // Only after the wait: an independent GEMM that comes next relies on this one having waited.
        dependent_launch::let_next_start();
    };
    each_job(args, shape, wait, |job, next| {
        for step in job.steps.clone() {
            let [a, b] = ring.operands::<T, L>(shape);
            // SAFETY: the caller's conditions. The tiles are the stage's, which is empty in every
            // block of the cluster.
            unsafe {
                ring.fill(|full| {
                    load_operand(args, shape, (job, step), (0, &a), full);
                    load_operand(args, shape, (job, step), (1, &b), full);
                });
            }
            ring.advance();
        }
        Job::new(&args.gemm.schedule, shape, next)
    });
}

/// Starts loading one step of operand `which`, a box at a time. In a cluster both blocks need the
/// same `B`, so each multicasts half of it.
///
/// # Safety
/// The contract, and nothing is using `tile` in any block of the cluster.
#[cfg_attr(gpu, inline(always))]
unsafe fn load_operand<T: Stored, L: Layout, E>(
    args: &HopperArgs<L, E>,
    shape: TileShape,
    (job, step): (&Job, u32),
    (which, tile): (usize, &Tile<T>),
    full: Mbarrier,
) {
    let mn_major = match L::IS_CHOSEN_AT_LAUNCH {
        true => step >= job.first_mn_major_step(&args.gemm.layout, shape, which),
        // TF32's `B` is a K-major copy.
        false => L::MN_MAJOR[which] && (which == 0 || T::STORED_AS.is_half()),
    };
    // A box has this many values of `m` or `n` either way, since an MN-major one is square.
    let box_rows = TensorMap::operand_box_rows(T::STORED_AS, mn_major);
    let field = [offset_of!(HopperArgs<L, E>, a), offset_of!(HopperArgs<L, E>, b)][which];
    for index in 0..[shape.rows, shape.columns][which] / box_rows {
        let first = job.corner[which] + index * box_rows;
        let corner = swapped_if(mn_major, [first, step * Tile::<T>::STEP]);
        let offset = tile.start() + index * box_rows * STEP_BYTES;
        let position = TensorMap::position(T::STORED_AS, job.batch_index, corner);
        let at = TensorMap::coordinates::<L>(&position);
        // SAFETY: the caller's conditions, and the box is part of the tile.
        unsafe {
            let map = argument::address(args, field);
            if which == 0 || shape.cluster == 1 {
                tma::load(offset, map, at, full);
            } else {
                cluster::multicast(offset, map, at, full, index % 2);
            }
        }
    }
}
