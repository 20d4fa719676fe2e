//! The row engine: reduces each row of a matrix to a few numbers, and then maps its elements.
//!
//! A [`Team`] of threads takes each row, and a [`RowRule`] says what to sum and what to write. A row
//! that fits in the team's registers is read once. A longer one is cut into *rounds* that fit:
//!
//! ```text
//! row      | round 0 | round 1 | round 2 | 3 |
//! reduce   <----------------------------------    round 0 stays in registers
//! map      ---------------------------------->    the others come again, from the L2 cache
//! ```
//!
//! The two passes go opposite ways, so the second starts with what the cache saw last.

#[cfg(feature = "layers")]
pub mod column_sums;
mod row;
mod team;

pub use row::{Packing, Row};
pub use team::Team;

use super::held::{Place, StripTensors, Values};
use crate::abi::RowLimits;
use crate::device::Reuse;
use crate::kernel::Bounds;
use crate::rules::Stored;

/// The bounds of a row kernel, of whose largest blocks `min_blocks` must fit on a multiprocessor.
pub const fn bounds(limits: RowLimits, min_blocks: u32) -> Bounds {
    Bounds::new(limits.max_threads, min_blocks, Team::SHARED_BYTES)
}

/// An operation on one row, as one thread of its team sees it.
///
/// The unsafe methods may touch memory that belongs to the row. They are called only by
/// [`reduce_and_map`], under its conditions.
pub trait RowRule<R, const N: usize> {
    /// A thread's sums over its part of the row.
    type Sums;
    /// Numbers from memory that only [`Self::settle`] needs.
    type Extra;
    /// What the results need to know about the whole row.
    type Factors;

    /// The sums of no elements.
    fn start(&self) -> Self::Sums;

    /// Called while the row's loads are in flight, so that these add no wait of their own.
    unsafe fn load_extra(&self) -> Self::Extra;

    /// Adds one pack to the sums.
    unsafe fn absorb(&self, sums: &mut Self::Sums, place: &Place<N>, values: Values<R, N>);

    /// Reduces the sums over the team, and writes whatever there is one of for each row. Every
    /// thread of the block calls it, even in a team without a row.
    unsafe fn settle(&self, team: &mut Team, sums: Self::Sums, extra: Self::Extra)
    -> Self::Factors;

    /// One pack of the output.
    unsafe fn results(
        &self,
        factors: &Self::Factors,
        place: &Place<N>,
        values: Values<R, N>,
    ) -> [R; N];
}

/// Runs `rule` on `row`, of which a thread holds `PACKS` packs at once.
///
/// # Safety
/// Every thread of the block makes this call, in a launch with [`Team::SHARED_BYTES`]. `row` is this
/// `team`'s alone, and lies within `tensors`, whose output is exactly an input or overlaps none.
#[cfg_attr(gpu, inline(always))]
pub unsafe fn reduce_and_map<S: Stored, const N: usize, const PACKS: usize>(
    tensors: &impl StripTensors<S, N>,
    row: &Row,
    team: &mut Team,
    rule: &impl RowRule<S::Real, N>,
) {
    if let Some(start) = row.start_ahead {
        tensors.prefetch(start, row.len, team.rank);
    }
    let (mut sums, mut round) = (rule.start(), row.rounds - 1);
    // SAFETY: the caller's conditions. A team's strips do not overlap, and each element is read for
    // the last time before its result is written.
    unsafe {
        let (mut strip, mut held, extra) = loop {
            let strip = row.strip::<N, PACKS>(team, round);
            let reuse = if round == 0 { row.reuse } else { Reuse::Soon };
            let absorb = |place: &Place<N>, values| rule.absorb(&mut sums, place, values);
            let (held, extra) = tensors.scan(&strip, reuse, || rule.load_extra(), absorb);
            if round == 0 {
                break (strip, held, extra);
            }
            round -= 1;
        };
        let factors = rule.settle(team, sums, extra);
        loop {
            let results = |place: &Place<N>, values| rule.results(&factors, place, values);
            tensors.apply(&held, &strip, 0..N as u32, results);
            round += 1;
            if round == row.rounds || !tensors.output().is_present() {
                return;
            }
            strip = row.strip(team, round);
            held = tensors.load(&strip, Reuse::Never);
        }
    }
}
