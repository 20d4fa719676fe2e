//! Where a team's row lies, and how it is cut into each thread's strips.

use super::team::Team;
use crate::abi::{RowGeometry, Rows};
use crate::collective::held::Place;
use crate::collective::strip::Strip;
use crate::device::{Reuse, afresh};

/// Where the packs of a row start.
#[derive(Clone, Copy)]
pub enum Packing {
    /// The row is whole, aligned packs, and has one round. This takes the fewest instructions.
    Whole,
    /// At multiples of their length from the tensor's start, so that a row of any length gets
    /// 16-byte accesses if the tensors are aligned.
    FromTensor { aligned: bool },
    /// At multiples of their length from the row's start, so that a thread has the same columns in
    /// every row. They are aligned only if every row is.
    #[cfg(feature = "layers")]
    FromRow { aligned: bool },
}

/// One team's row. A team beyond the last row gets an empty one, and still joins the reductions.
pub struct Row {
    /// Its number, unless the team has no row.
    pub index: Option<u64>,
    /// The index of its first element.
    pub start: u64,
    pub(super) len: u32,
    pub(super) rounds: u32,
    /// The start of a row to prefetch.
    pub(super) start_ahead: Option<u64>,
    pub(super) reuse: Reuse,
    packing: Packing,
}

impl Row {
    /// The row of `team` among those of block number `block`.
    #[cfg_attr(gpu, inline(always))]
    pub fn new(rows: &Rows, team: &Team, block: u64, packing: Packing) -> Self {
        let RowGeometry { rows: count, len, rows_per_block, rows_ahead, streaming, .. } =
            rows.geometry;
        let index = block * u64::from(rows_per_block) + u64::from(team.slot);
        let (exists, ahead) = (
            team.slot < rows_per_block && index < count,
            index.wrapping_add_signed(rows_ahead.into()),
        );
        Self {
            index: exists.then_some(index),
            start: index * rows.pitch,
            len: if exists { len } else { 0 },
            rounds: if matches!(packing, Packing::Whole) { 1 } else { rows.rounds },
            start_ahead: (rows_ahead != 0 && ahead < count).then(|| ahead * rows.pitch),
            reuse: if streaming { Reuse::Never } else { Reuse::Nearby },
            packing,
        }
    }

    /// Its number, but only for the one thread of the team that writes the row's own results.
    #[cfg_attr(gpu, inline(always))]
    pub fn index_for_leader(&self, team: &Team) -> Option<u64> {
        self.index.filter(|_| team.rank == 0)
    }

    /// Whether `column` is in the first round. For a whole row this is a constant.
    #[cfg(feature = "layers")]
    #[cfg_attr(gpu, inline(always))]
    pub(super) fn holds(&self, column: u32, round_len: u32) -> bool {
        self.rounds == 1 || column < round_len
    }

    /// The column of a pack's first element. It wraps below 0 if the pack starts in the row before.
    #[cfg_attr(gpu, inline(always))]
    pub fn column_of<const N: usize>(&self, place: &Place<N>) -> u32 {
        (place.index as u32).wrapping_sub(self.start as u32)
    }

    /// This thread's share of one round.
    #[cfg_attr(gpu, inline(always))]
    pub(super) fn strip<const N: usize, const PACKS: usize>(
        &self,
        team: &Team,
        round: u32,
    ) -> Strip<N, PACKS> {
        // What follows from the rank must not be worked out before the rounds, and wait in registers.
        let rank = afresh(team.rank);
        let (head, aligned) = match self.packing {
            Packing::Whole => {
                return Strip::along_packs(self.start, self.len, rank, team.size.value);
            }
            Packing::FromTensor { aligned } if self.len != 0 => {
                (self.start as u32 % N as u32, aligned)
            }
            Packing::FromTensor { aligned } => (0, aligned),
            #[cfg(feature = "layers")]
            Packing::FromRow { aligned } => (0, aligned),
        };
        let first = self.start - u64::from(head);
        if self.rounds == 1 {
            return Strip::along(first, head..head + self.len, rank, team.size, aligned);
        }
        let round_len = team.size.value * (N * PACKS) as u32;
        let before = round * round_len;
        let elements =
            head.saturating_sub(before)..(head + self.len).saturating_sub(before).min(round_len);
        Strip::along(first + u64::from(before), elements, rank, team.size, aligned)
    }
}
