//! A thread's share of a run of elements that may start and end anywhere.
//!
//! Packs are 16 bytes and lie at multiples of `N` elements from the tensor's start, whatever the
//! run does, so ragged rows still get wide accesses. A thread holds its whole packs in registers.
//! The *loose* ones, which the run's ends cut or which are unaligned, it reads each time it needs
//! them. Cut packs always come before whole ones, so sums do not depend on the address.

use core::ops::Range;

use crate::abi::Divisor;
use crate::device::opaque;

/// How much of a thread's packs lies in the run.
#[derive(Clone, Copy)]
pub struct Ends {
    /// The lanes of the first pack that come before the run.
    pub head: u32,
    /// The packs that end inside it.
    pub whole_packs: u32,
    /// The lanes of the next pack that are inside it.
    pub tail: u32,
}

/// `PACKS` packs, `step` elements apart.
#[derive(Clone, Copy)]
pub struct Strip<const N: usize, const PACKS: usize> {
    first: u64,
    step: u64,
    /// A bit for each pack that is whole and aligned.
    held: u32,
    /// All that loose packs need, in one register. There is a bit for each that is cut, and
    /// `PACKS` higher for each that is whole but unaligned. From [`Self::ENDS`] are [`Ends`]' fields,
    /// in four bits each. Where it is `None`, the code for loose packs is not compiled.
    loose: Option<u32>,
}

impl<const N: usize, const PACKS: usize> Strip<N, PACKS> {
    const ENDS: u32 = 2 * PACKS as u32;

    /// The packs from element `first` on. It and `step` are multiples of `N`.
    #[inline(always)]
    pub fn new(first: u64, step: u64, ends: Ends, aligned: bool) -> Self {
        const { assert!(N <= 8 && PACKS <= 10) };
        let Ends { head, whole_packs, tail } = ends;
        let tail_pack = whole_packs.min(PACKS as u32);
        let cut = (u32::from(head != 0) | u32::from(tail != 0) << tail_pack) & ((1 << PACKS) - 1);
        let whole = ((1 << tail_pack) - 1) & !cut;
        let (held, unaligned) = if aligned { (whole, 0) } else { (0, whole) };
        let ends = head | tail_pack << 4 | tail << 8;
        Self {
            first,
            step,
            held,
            loose: Some(opaque(cut | unaligned << PACKS | ends << Self::ENDS)),
        }
    }

    /// Thread `rank`'s share of the `len` elements from `start`, which `threads` threads take
    /// turns along.
    #[inline(always)]
    pub fn along(start: u64, len: u32, rank: u32, threads: Divisor, aligned: bool) -> Self {
        let phase = if len == 0 { 0 } else { start as u32 % N as u32 };
        let (turns, last_rank) = threads.divide((phase + len) / N as u32);
        let ends = Ends {
            head: if rank == 0 { phase } else { 0 },
            whole_packs: turns + u32::from(rank < last_rank),
            tail: if rank == last_rank { (phase + len) % N as u32 } else { 0 },
        };
        let first = start - u64::from(phase) + u64::from(rank * N as u32);
        Self::new(first, u64::from(threads.value * N as u32), ends, aligned)
    }

    /// The same as [`Self::along`] in far fewer instructions, for a run of whole, aligned packs.
    #[inline(always)]
    pub fn along_packs(start: u64, len: u32, rank: u32, threads: u32) -> Self {
        let (offset, step, mut held) = (rank * N as u32, threads * N as u32, 0);
        for pack in 0..PACKS as u32 {
            held |= u32::from(offset + pack * step < len) << pack;
        }
        Self { first: start + u64::from(offset), step: step.into(), held, loose: None }
    }

    /// The same strip, but not to the optimiser, which would otherwise keep every pack's address
    /// and each of the ends.
    #[inline(always)]
    #[allow(clippy::map_identity, reason = "only the emulator's `opaque` is the identity")]
    pub fn afresh(self) -> Self {
        let first = u64::from(opaque(self.first as u32)) | (self.first >> 32 << 32);
        Self { first, held: opaque(self.held), loose: self.loose.map(opaque), ..self }
    }

    #[inline(always)]
    pub fn holds(&self, pack: usize) -> bool {
        self.held & 1 << pack != 0
    }

    /// Calls `visit` with the number and first element of each held pack. The numbers are constants.
    #[inline(always)]
    pub fn for_held(&self, mut visit: impl FnMut(usize, u64)) {
        let mut index = self.first;
        for pack in 0..PACKS {
            if self.holds(pack) {
                visit(pack, index);
            }
            index += self.step;
        }
    }

    /// Calls `visit` with the number, first element and lanes of each loose pack.
    #[inline(always)]
    pub fn for_loose(&self, mut visit: impl FnMut(u32, u64, Range<u32>)) {
        let Some(loose) = self.loose else { return };
        let mut left = opaque(loose) & ((1 << Self::ENDS) - 1);
        while opaque(left) != 0 {
            let pack = left.trailing_zeros() % PACKS as u32;
            let [head, tail_pack, tail] =
                [0, 4, 8].map(|shift| loose >> (Self::ENDS + shift) & 0xf);
            let lanes = (if pack == 0 { head } else { 0 })..(if pack == tail_pack {
                tail
            } else {
                N as u32
            });
            visit(pack, self.first + u64::from(pack) * self.step, lanes);
            left &= left - 1;
        }
    }
}
