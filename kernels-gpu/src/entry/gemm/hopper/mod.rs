//! The GEMM of half types and TF32 on Hopper: persistent and warp-specialised.
//!
//! A block stays for many jobs. One warp is the producer, which has TMA fill a ring of stages and
//! runs ahead into the next job. The warps before it are consumers, with 16 rows of the tile each. A
//! consumer multiplies them with its warpgroup, and then stores them without waiting for any other warp.

mod consumer;
mod jobs;
mod producer;
mod results;
mod step;
pub mod tf32;

use core::mem::offset_of;

use self::consumer::Consumer;
use super::epilogue::Epilogue;
use crate::abi::{HopperArgs, Layout};
use crate::collective::matrix::ring::Ring;
use crate::device::hopper::{cluster, registers, tma};
use crate::device::{WARP_SIZE, argument, thread, warp};
use crate::rules::Stored;
use crate::shapes::TileShape;

/// If the tile [moves registers](TileShape::moves_registers), a block starts with 168 a thread.
const PRODUCER_REGISTERS: u32 = 40;
const CONSUMER_REGISTERS: u32 = 232;

/// `N` is [`TileShape::fragments_across`].
#[cfg_attr(gpu, inline(always))]
pub unsafe fn gemm<T: Stored<Real = f32>, L: Layout, E: Epilogue, const N: usize>(
    args: &HopperArgs<L, E>,
    shape: TileShape,
) {
    // SAFETY: the contract, and every lane shuffles. The shuffle tells the compiler that all lanes
    // of a warp take the same branches. The consumers are whole warpgroups.
    unsafe {
        let warp = warp::shuffle(thread::thread_idx_x() / WARP_SIZE, 0);
        let ring = Ring::of_gemm::<T>(shape);
        ring.init(thread::thread_idx_x());
        if thread::thread_idx_x() == shape.consumer_warps() * WARP_SIZE {
            prefetch_maps(args);
        }
        tma::fence();
        if shape.cluster == 1 {
            thread::sync_threads()
        } else {
            cluster::sync()
        }
        if warp >= shape.consumer_warps() {
            if shape.moves_registers() {
                registers::shrink_to::<PRODUCER_REGISTERS>();
            }
            if warp == shape.consumer_warps() {
                producer::produce::<T, L, E>(args, shape, ring);
            }
        } else {
            if shape.moves_registers() {
                registers::grow_to::<CONSUMER_REGISTERS>();
            }
            Consumer::<T, L, E, N>::new(args, shape, warp, ring).consume();
        }
        // A block must not exit while the other block may still arrive at its mbarriers.
        if shape.cluster != 1 {
            cluster::sync();
        }
    }
}

/// Otherwise the first load and the first store would each wait for their tensor map.
///
/// # Safety
/// The contract.
#[cfg_attr(gpu, inline(always))]
unsafe fn prefetch_maps<L: Layout, E: Epilogue>(args: &HopperArgs<L, E>) {
    // SAFETY: the contract, and only the maps that the launch uses are named.
    let prefetch = |field| unsafe { tma::prefetch_map(argument::address(args, field)) };
    prefetch(offset_of!(HopperArgs<L, E>, a));
    prefetch(offset_of!(HopperArgs<L, E>, b));
    if args.tma_epilogue {
        prefetch(offset_of!(HopperArgs<L, E>, c));
        if E::MAY_HAVE_SOURCE && args.gemm.output.epilogue.source().is_present() {
            prefetch(offset_of!(HopperArgs<L, E>, source));
        }
    }
}
