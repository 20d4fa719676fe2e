//! Hopper's own instructions on the CPU. Loads end at once, and stores and `wgmma`s only when they
//! are waited for.

pub mod wgmma;

use super::pending::Pending;
use crate::abi::{Batch, Matrix, TensorMap};

std::thread_local! {
    /// Each store's offset, map and corner.
    pub(super) static STORES: Pending<(u32, u64, Corner)> = const { Pending::new() };
}

/// What the emulator keeps in a [`TensorMap`].
///
/// # Panics
/// For a matrix that the driver would refuse.
pub fn tensor_map(matrix: Matrix, batch: Batch, box_rows: u32) -> TensorMap {
    let Matrix { address, pitch, batch_stride, rows, columns } = matrix;
    let Batch { rank, matrices, outer, outer_stride } = batch;
    let extents = [outer, matrices, rows, columns, box_rows, rank].map(u64::from);
    let strides = [pitch, batch_stride, outer_stride];
    let is_valid = |stride: u64| stride.is_multiple_of(16) && stride < 1 << 40;
    assert!(
        address.is_multiple_of(16) && strides.into_iter().all(is_valid) && !extents.contains(&0),
        "no tensor map can describe {matrix:?}"
    );
    let mut fields = [address].into_iter().chain(strides).chain(extents);
    TensorMap(core::array::from_fn(|_| fields.next().unwrap_or(0)))
}

/// Where a box starts in a tensor map.
#[derive(Clone, Copy)]
pub(super) struct Corner {
    rank: u64,
    /// With zeros for the indices that it was not given.
    coordinates: [u32; 4],
}

impl Corner {
    fn new(given: &[u32]) -> Self {
        let mut coordinates = [0; 4];
        coordinates[4 - given.len()..].copy_from_slice(given);
        Self { rank: given.len() as u64, coordinates }
    }
}

/// The hardware's 128-byte swizzle: bits 7 to 9 of an offset flip bits 4 to 6.
fn swizzled(offset: u32) -> u32 {
    offset ^ (offset >> 3 & 0x70)
}

pub unsafe fn is_leader() -> bool {
    super::warp::lane_id() == 0
}

/// Not inlined into the kernels' unrolled loops, which saves compile time.
#[inline(never)]
pub unsafe fn store_fragments(offset: u32, words: [u32; 4]) {
    let lane = super::warp::lane_id() as usize;
    let (fragment, row) = (lane / 8, lane % 8);
    let vector = super::scheduler::exchange(words, |lanes| {
        core::array::from_fn(|word| lanes[4 * row + word][fragment])
    });
    // SAFETY: the emulator checks the offset.
    unsafe { super::shared::store_wide(offset, vector) };
}

pub mod dependent_launch {
    pub fn wait_for_earlier() {}

    pub fn let_next_start() {}
}

pub mod registers {
    pub unsafe fn shrink_to<const COUNT: u32>() {}

    pub unsafe fn grow_to<const COUNT: u32>() {}
}

pub mod mbarrier {
    use crate::device::Mbarrier;
    use crate::device::emulated::scheduler::{self, Wait};

    /// A barrier's 8 bytes.
    struct State {
        arrivals: u8,
        arrived: u8,
        parity: u8,
        bytes_due: i32,
    }

    fn update<T>(barrier: u32, change: impl FnOnce(&mut State) -> T) -> T {
        scheduler::with_shared(barrier, |[counts, bytes]: &mut [u32; 2]| {
            let [arrivals, arrived, parity, _] = counts.to_le_bytes();
            let mut state = State { arrivals, arrived, parity, bytes_due: *bytes as i32 };
            let result = change(&mut state);
            if state.arrived == state.arrivals && state.bytes_due == 0 {
                (state.arrived, state.parity) = (0, state.parity ^ 1);
            }
            *counts = u32::from_le_bytes([state.arrivals, state.arrived, state.parity, 0]);
            *bytes = state.bytes_due as u32;
            result
        })
    }

    pub(in crate::device::emulated) fn parity(barrier: u32) -> u32 {
        update(barrier, |state| state.parity.into())
    }

    pub(super) fn deliver(barrier: u32, bytes: u32) {
        update(barrier, |state| state.bytes_due -= bytes as i32);
    }

    pub unsafe fn init(Mbarrier(barrier): Mbarrier, arrivals: u32) {
        let fresh = State { arrivals: arrivals as u8, arrived: 0, parity: 0, bytes_due: 0 };
        update(barrier, |state| *state = fresh);
    }

    pub unsafe fn arrive(Mbarrier(barrier): Mbarrier) {
        update(barrier, |state| state.arrived += 1);
    }

    pub unsafe fn arrive_expecting(Mbarrier(barrier): Mbarrier, bytes: u32) {
        update(barrier, |state| {
            state.arrived += 1;
            state.bytes_due += bytes as i32;
        });
    }

    pub unsafe fn wait(Mbarrier(barrier): Mbarrier, parity: u32) {
        scheduler::wait(Wait::Phase { barrier, parity });
    }
}

/// For every function here, `map` points to a [`tensor_map`] of a live matrix.
pub mod tma {
    use super::{Corner, STORES, TensorMap, mbarrier, swizzled};
    use crate::device::Mbarrier;
    use crate::device::emulated::scheduler::{self, Fault};

    /// Calls `copy` with each vector of a box, with the address and the bytes of it that the matrix has.
    /// Returns the box's bytes.
    unsafe fn each_vector(
        offset: u32,
        map: u64,
        corner: Corner,
        copy: impl Fn(*mut u8, *mut u8, usize),
    ) -> u32 {
        // SAFETY: the module's condition.
        let TensorMap([first, pitch, batch_stride, outer_stride, extents @ ..]) =
            unsafe { (map as *const TensorMap).read() };
        let [batches, batch, rows, columns, box_rows, rank, ..] = extents;
        assert_eq!(corner.rank, rank, "a corner needs a coordinate for each dimension of its map");
        let [outer, matrix, top, left] = corner.coordinates;
        let address = first + u64::from(outer) * outer_stride + u64::from(matrix) * batch_stride;
        let rows = if u64::from(outer) < batches && u64::from(matrix) < batch { rows } else { 0 };
        if !offset.is_multiple_of(1024) {
            scheduler::fail(Fault::SharedAccess { offset });
        }
        if !(address | pitch | batch_stride | outer_stride).is_multiple_of(16) {
            scheduler::fail(Fault::Misaligned { address: address + pitch, bytes: 16 });
        }
        for vector in 0..8 * box_rows as u32 {
            // A negative row wraps around to one that no matrix has.
            let row = u64::from(top.wrapping_add(vector / 8));
            let column = u64::from(left + vector % 8 * 8);
            let inside = if row < rows { columns.saturating_sub(column).min(8) } else { 0 };
            let global = (address + row.min(rows) * pitch + 2 * column) as *mut u8;
            scheduler::with_shared(swizzled(offset + 16 * vector), |words: &mut [u32; 4]| {
                copy(words.as_mut_ptr().cast(), global, 2 * inside as usize);
            });
        }
        128 * box_rows as u32
    }

    pub unsafe fn prefetch_map(_: u64) {}

    pub unsafe fn load(offset: u32, map: u64, corner: &[u32], barrier: Mbarrier) {
        // SAFETY: the module's condition, and a vector has 16 bytes.
        let bytes = unsafe {
            each_vector(offset, map, Corner::new(corner), |vector, global, bytes| {
                vector.write_bytes(0, 16);
                vector.copy_from_nonoverlapping(global, bytes);
            })
        };
        mbarrier::deliver(barrier.0, bytes);
    }

    pub fn fence() {}

    pub unsafe fn store(offset: u32, map: u64, corner: &[u32]) {
        STORES.with(|stores| {
            stores.start((offset, map, Corner::new(corner)));
            stores.commit();
        });
    }

    pub fn wait_for_stores() {
        // SAFETY: the conditions under which `store` was called, and a vector has 16 bytes.
        let perform = |(offset, map, corner)| unsafe {
            each_vector(offset, map, corner, |vector, global, bytes| {
                // The hardware stores all of a vector that the matrix has any of.
                vector.copy_to_nonoverlapping(global, bytes.next_multiple_of(16))
            });
        };
        STORES.with(|stores| stores.finish(0, perform));
    }
}

/// Blocks run one after another, so each does for itself what its partner would do for it.
pub mod cluster {
    use super::{mbarrier, tma};
    use crate::device::Mbarrier;
    pub use crate::device::emulated::thread::sync_threads as sync;

    pub unsafe fn arrive(barrier: Mbarrier) {
        // SAFETY: the conditions of `mbarrier`.
        (0..2).for_each(|_| unsafe { mbarrier::arrive(barrier) });
    }

    pub unsafe fn multicast(
        offset: u32,
        map: u64,
        corner: &[u32],
        barrier: Mbarrier,
        _reader: u32,
    ) {
        // SAFETY: the conditions of `tma`.
        unsafe { tma::load(offset, map, corner, barrier) }
    }
}
