//! Hopper's own instructions on the CPU. Loads end at once, and stores and `wgmma`s only when they
//! are waited for.

use super::pending::Pending;
use crate::abi::{Format, Matrix, TensorMap};

std::thread_local! {
    /// Each store's offset, map and corner.
    pub(super) static STORES: Pending<(u32, u64, [u32; 3])> = const { Pending::new() };
    /// Each `wgmma`'s format, and its operands' offsets and whether they are MN-major.
    pub(super) static WGMMAS: Pending<(Format, [u32; 2], [bool; 2])> = const { Pending::new() };
}

/// What the emulator keeps in a [`TensorMap`].
pub fn tensor_map(matrix: Matrix, batch: u32, box_rows: u32) -> TensorMap {
    let Matrix { address, pitch, batch_stride, rows, columns } = matrix;
    let fields =
        [address, pitch, batch_stride, batch.into(), rows.into(), columns.into(), box_rows.into()];
    TensorMap(core::array::from_fn(|i| fields.get(i).copied().unwrap_or(0)))
}

/// The hardware's 128-byte swizzle: bits 7 to 9 of an offset flip bits 4 to 6.
fn swizzled(offset: u32) -> u32 {
    offset ^ (offset >> 3 & 0x70)
}

pub unsafe fn is_leader() -> bool {
    super::warp::lane_id() == 0
}

pub mod dependent_launch {
    pub fn wait_for_earlier() {}

    pub fn let_next_start() {}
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
    use super::{STORES, TensorMap, mbarrier, swizzled};
    use crate::device::Mbarrier;
    use crate::device::emulated::scheduler::{self, Fault};

    /// Calls `copy` with each vector of a box, with the address and the bytes of it that the matrix has.
    /// Returns the box's bytes.
    unsafe fn each_vector(
        offset: u32,
        map: u64,
        [matrix, top, left]: [u32; 3],
        copy: impl Fn(*mut u8, *mut u8, usize),
    ) -> u32 {
        // SAFETY: the module's condition.
        let TensorMap([first, pitch, batch_stride, batch, rows, columns, box_rows, ..]) =
            unsafe { (map as *const TensorMap).read() };
        let address = first + u64::from(matrix) * batch_stride;
        let rows = if u64::from(matrix) < batch { rows } else { 0 };
        if !offset.is_multiple_of(1024) {
            scheduler::fail(Fault::SharedAccess { offset });
        }
        if !(address | pitch | batch_stride).is_multiple_of(16) {
            scheduler::fail(Fault::Misaligned { address: address + pitch, bytes: 16 });
        }
        for vector in 0..8 * box_rows as u32 {
            let (row, column) = (u64::from(top + vector / 8), u64::from(left + vector % 8 * 8));
            let inside = if row < rows { columns.saturating_sub(column).min(8) } else { 0 };
            let global = (address + row * pitch + 2 * column) as *mut u8;
            scheduler::with_shared(swizzled(offset + 16 * vector), |words: &mut [u32; 4]| {
                copy(words.as_mut_ptr().cast(), global, 2 * inside as usize);
            });
        }
        128 * box_rows as u32
    }

    pub unsafe fn prefetch_map(_: u64) {}

    pub unsafe fn load(offset: u32, map: u64, corner: [u32; 3], barrier: Mbarrier) {
        // SAFETY: the module's condition, and a vector has 16 bytes.
        let bytes = unsafe {
            each_vector(offset, map, corner, |vector, global, bytes| {
                vector.write_bytes(0, 16);
                vector.copy_from_nonoverlapping(global, bytes);
            })
        };
        mbarrier::deliver(barrier.0, bytes);
    }

    pub fn fence() {}

    pub unsafe fn store(offset: u32, map: u64, corner: [u32; 3]) {
        STORES.with(|stores| {
            stores.start((offset, map, corner));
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
        corner: [u32; 3],
        barrier: Mbarrier,
        _reader: u32,
    ) {
        // SAFETY: the conditions of `tma`.
        unsafe { tma::load(offset, map, corner, barrier) }
    }
}

pub mod wgmma {
    use core::array::from_fn;

    use super::{Pending, WGMMAS, swizzled};
    use crate::abi::{Format, Layout};
    use crate::device::emulated::{matrix, scheduler};
    use crate::device::{PANEL_BYTES, WARP_SIZE};

    /// The 16 values of `k` in one row of the operand at `offset`.
    fn row_of(format: Format, offset: u32, mn_major: bool, row: u32) -> [f32; 16] {
        scheduler::with_all_shared(|words| {
            let pair_at = |byte: u32| matrix::decode(format, words[swizzled(byte) as usize / 4]);
            if mn_major {
                let top = offset + row / 64 * PANEL_BYTES + row % 64 * 2;
                return from_fn(|k| pair_at(top + 128 * k as u32)[row as usize % 2]);
            }
            let pairs: [_; 8] = from_fn(|pair| pair_at(offset + 128 * row + 4 * pair as u32));
            from_fn(|k| pairs[k / 2][k % 2])
        })
    }

    fn add_product(c: &mut [[f32; 4]], (format, [a, b], mn_major): (Format, [u32; 2], [bool; 2])) {
        let thread = scheduler::position().thread;
        let (warp, lane) = (thread / WARP_SIZE % 4, thread % WARP_SIZE);
        let a = [0, 8].map(|down| row_of(format, a, mn_major[0], 16 * warp + lane / 4 + down));
        for (n, c) in (0..).zip(c) {
            let b = [0, 1].map(|next| row_of(format, b, mn_major[1], 8 * n + lane % 4 * 2 + next));
            for i in 0..4 {
                c[i] = (0..16).fold(c[i], |sum, k| sum + a[i / 2][k] * b[i % 2][k]);
            }
        }
    }

    pub unsafe fn fence() {}

    pub unsafe fn multiply<L: Layout, const N: usize>(
        format: Format,
        operands: [u32; 2],
        _: &mut [[f32; 4]; N],
    ) {
        WGMMAS.with(|products| products.start((format, operands, L::MN_MAJOR)));
    }

    pub unsafe fn commit() {
        WGMMAS.with(Pending::commit);
    }

    pub unsafe fn wait<const PENDING: u32>(c: &mut [[f32; 4]]) {
        WGMMAS.with(|products| products.finish(PENDING, |product| add_product(c, product)));
    }
}
