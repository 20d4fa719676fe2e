//! The `wgmma`s of one step of the main loop.

use core::array::from_fn;

use crate::abi::Layout;
use crate::collective::matrix::accumulator::load_operand;
use crate::collective::matrix::tile::Tile;
use crate::device::hopper::wgmma;
use crate::device::{PANEL_BYTES, SharedOperand, afresh};
use crate::rules::Stored;
use crate::shapes::{STEP_BYTES, TileShape};

/// Starts multiplying a stage's tiles into the `fragments` of consumer number `warp`, and calls
/// `release` once the step before has ended.
///
/// # Safety
/// As for [`wgmma::multiply`].
#[cfg_attr(gpu, inline(always))]
pub unsafe fn start_step<T: Stored, L: Layout, const N: usize>(
    (shape, warp): (TileShape, u32),
    [a, b]: [&Tile<T>; 2],
    fragments: &mut [[f32; 4]; N],
    release: impl Fn(),
) {
    if !T::STORED_AS.is_half() {
        // SAFETY: the caller's conditions.
        return unsafe { start_tf32_step::<T, L, N>(warp, [a, b], fragments, release) };
    }
    // A cluster has few stages, which both of its blocks must release. So it waits for the step before
    // as soon as the tensor cores have anything else to do.
    let release_after = if shape.cluster == 1 { 3 } else { 0 };
    let starts = [a.start() + warp / 4 * PANEL_BYTES, b.start()];
    for k_block in 0..4 {
        let operands = from_fn(|which| operand(starts[which], L::MN_MAJOR[which], k_block));
        // SAFETY: the caller's conditions.
        unsafe {
            if k_block == 0 || k_block == release_after + 1 {
                wgmma::fence();
            }
            wgmma::multiply::<L, N>(T::STORED_AS, operands, fragments);
            if k_block == release_after || k_block == 3 {
                wgmma::commit();
            }
            if k_block == release_after {
                wgmma::wait::<1>(fragments);
                release();
            }
        }
    }
}

/// `wgmma` cannot transpose TF32, and truncates where it should round. So `A` passes through
/// registers, where both are done, and `B` is a [copy](super::tf32) that needs neither.
///
/// Each half of the step is a group. One half's registers are loaded while the other is multiplied.
///
/// # Safety
/// As for [`start_step`].
#[cfg_attr(gpu, inline(always))]
unsafe fn start_tf32_step<T: Stored, L: Layout, const N: usize>(
    warp: u32,
    [a, b]: [&Tile<T>; 2],
    fragments: &mut [[f32; 4]; N],
    release: impl Fn(),
) {
    for first in [0, 2] {
        // SAFETY: the caller's conditions. The group that last read these registers has ended.
        unsafe {
            let of_a: [[u32; 4]; 2] = from_fn(|next| {
                let [words] = load_operand::<T, L, 1>(a, 16 * warp, first + next as u32);
                // This keeps the compiler from moving the rounding below the fence.
                words.map(afresh)
            });
            wgmma::fence();
            for next in 0..2 {
                let of_b = operand(b.start(), false, first + next as u32);
                wgmma::multiply_tf32(of_a[next], of_b, fragments);
            }
            wgmma::commit();
            wgmma::wait::<1>(fragments);
        }
        if first == 0 {
            release();
        }
    }
}

/// A k-block is 16 rows of an MN-major operand, or 32 bytes of a K-major one's rows.
#[cfg_attr(gpu, inline(always))]
fn operand(tile: u32, mn_major: bool, k_block: u32) -> SharedOperand {
    let stride = if mn_major { 16 * STEP_BYTES } else { 32 };
    SharedOperand { tile, skip: k_block * stride, panel_bytes: PANEL_BYTES }
}
