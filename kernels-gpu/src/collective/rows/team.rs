//! The threads that share a row, and their reductions.

use crate::abi::Divisor;
use crate::collective::reduce;
use crate::device::{WARP_SIZE, thread};
use crate::rules::Real;

/// The most values that one reduction takes.
const MAX_VALUES: u32 = 3;

/// Neighbouring threads of a block: part of a warp, or several warps.
///
/// Every thread of the block makes each unsafe call, and the launch has [`Self::SHARED_BYTES`].
pub struct Team {
    /// How many threads.
    pub size: Divisor,
    /// Its number in the block.
    pub slot: u32,
    /// This thread's number in it.
    pub rank: u32,
    /// Reductions take turns in two areas of shared memory, so each needs only one barrier.
    area: u32,
}

impl Team {
    /// Two areas, with room for each value of each warp in `f64`.
    pub const SHARED_BYTES: u32 = 2 * MAX_VALUES * WARP_SIZE * 8;

    /// This thread's team, when teams have `size` threads.
    #[cfg_attr(gpu, inline(always))]
    pub fn of_thread(size: Divisor) -> Self {
        let (slot, rank) = size.divide(thread::thread_idx_x());
        Self { size, slot, rank, area: 0 }
    }

    /// Sums each of `values` over the team.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn sum<R: Real, const COUNT: usize>(&mut self, values: [R; COUNT]) -> [R; COUNT] {
        // SAFETY: the type's conditions.
        unsafe { self.reduce(values, R::ZERO, |a, b| a + b) }
    }

    /// The largest `value` in the team. NaNs are passed over.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn max<R: Real>(&mut self, value: R) -> R {
        // SAFETY: the type's conditions.
        unsafe { self.reduce([value], R::from_f32(f32::NEG_INFINITY), R::max)[0] }
    }

    #[cfg_attr(gpu, inline(always))]
    unsafe fn reduce<R: Real, const COUNT: usize>(
        &mut self,
        values: [R; COUNT],
        neutral: R,
        merge: impl Fn(R, R) -> R,
    ) -> [R; COUNT] {
        const { assert!(COUNT <= MAX_VALUES as usize) };
        let first = self.area * MAX_VALUES * WARP_SIZE;
        self.area ^= 1;
        // SAFETY: the type's conditions. The last reduction's barrier came after every read of this
        // area by the one before it.
        unsafe { reduce::team(values, (self.size.value, self.slot), first, neutral, merge) }
    }
}
