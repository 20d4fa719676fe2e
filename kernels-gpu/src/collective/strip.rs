//! A *strip*: one thread's share of a run of elements that may start and end anywhere.
//!
//! The run is cut into 16-byte packs, which the threads take in turn. With three threads:
//!
//! ```text
//! packs    | ..xx | xxxx | xxxx | xxxx | xxxx | xxxx | xxx. |      x: an element of the run
//! thread      0      1      2      0      1      2      0
//!           loose   held   held   held   held   held  loose
//! ```
//!
//! A thread keeps its whole, aligned packs in registers: those are *held*. The *loose* ones, which
//! are cut or unaligned, it reads an element at a time whenever it needs them. It always visits cut
//! packs before whole ones, so the order of a sum does not depend on the tensor's address.

use core::ops::Range;

use crate::abi::Divisor;
use crate::device::{afresh, opaque};

/// How much of a thread's packs lies in the run.
#[derive(Clone, Copy)]
pub struct Ends {
    /// The elements of the first pack that come before the run.
    pub head: u32,
    /// The packs that end inside it.
    pub whole_packs: u32,
    /// The elements of the next pack that are inside it.
    pub tail: u32,
}

/// `PACKS` packs, `step` elements apart.
#[derive(Clone, Copy)]
pub struct Strip<const N: usize, const PACKS: usize> {
    first: u64,
    step: u64,
    /// A bit for each pack that is whole and aligned.
    held: u32,
    /// All that describes the loose packs, in one register. From the lowest bit up: a bit for each
    /// pack that is cut, a bit for each that is whole but unaligned, and then from bit [`Self::ENDS`]
    /// the fields of [`Ends`], in four bits each. With `None`, no code for loose packs is compiled.
    loose: Option<u32>,
}

impl<const N: usize, const PACKS: usize> Strip<N, PACKS> {
    const ENDS: u32 = 2 * PACKS as u32;

    /// The packs from element `first` on. If they are `aligned`, it and `step` are multiples of `N`.
    #[cfg_attr(gpu, inline(always))]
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

    /// Thread `rank`'s share of a run that `threads` threads take in turn. `run` counts from element
    /// `first`, and starts within the pack there.
    #[cfg_attr(gpu, inline(always))]
    pub fn along(first: u64, run: Range<u32>, rank: u32, threads: Divisor, aligned: bool) -> Self {
        let (turns, last_rank) = threads.divide(run.end / N as u32);
        let ends = Ends {
            head: if rank == 0 { run.start } else { 0 },
            whole_packs: turns + u32::from(rank < last_rank),
            tail: if rank == last_rank { run.end % N as u32 } else { 0 },
        };
        let first = first + u64::from(rank * N as u32);
        Self::new(first, u64::from(threads.value * N as u32), ends, aligned)
    }

    /// The same as [`Self::along`] in far fewer instructions, for a run of whole, aligned packs.
    #[cfg_attr(gpu, inline(always))]
    pub fn along_packs(start: u64, len: u32, rank: u32, threads: u32) -> Self {
        let (offset, step, mut held) = (rank * N as u32, threads * N as u32, 0);
        for pack in 0..PACKS as u32 {
            held |= u32::from(offset + pack * step < len) << pack;
        }
        Self { first: start + u64::from(offset), step: step.into(), held, loose: None }
    }

    /// The same strip, with its origin hidden from the compiler. That then works out each pack's
    /// address again, instead of keeping them all in registers since their last use.
    #[cfg_attr(gpu, inline(always))]
    #[allow(clippy::map_identity, reason = "only the emulator's `opaque` is the identity")]
    pub fn afresh(self) -> Self {
        let first = u64::from(afresh(self.first as u32)) | (self.first >> 32 << 32);
        Self { first, held: afresh(self.held), loose: self.loose.map(opaque), ..self }
    }

    /// Without its loose packs.
    #[cfg_attr(gpu, inline(always))]
    pub fn only_held(self) -> Self {
        Self { loose: None, ..self }
    }

    #[cfg_attr(gpu, inline(always))]
    pub fn holds(&self, pack: usize) -> bool {
        self.held & 1 << pack != 0
    }

    /// Calls `visit` with the number and first element of each held pack. The numbers are constants.
    #[cfg_attr(gpu, inline(always))]
    pub fn for_held(&self, mut visit: impl FnMut(usize, u64)) {
        let mut index = self.first;
        for pack in 0..PACKS {
            if self.holds(pack) {
                visit(pack, index);
            }
            index += self.step;
        }
    }

    /// Calls `visit` with the number, first element and elements of each loose pack.
    #[cfg_attr(gpu, inline(always))]
    pub fn for_loose(&self, mut visit: impl FnMut(u32, u64, Range<u32>)) {
        let Some(loose) = self.loose else { return };
        let mut left = opaque(loose) & ((1 << Self::ENDS) - 1);
        while opaque(left) != 0 {
            let pack = left.trailing_zeros() % PACKS as u32;
            let [head, tail_pack, tail] =
                [0, 4, 8].map(|shift| loose >> (Self::ENDS + shift) & 0xf);
            let elements = (if pack == 0 { head } else { 0 })..(if pack == tail_pack {
                tail
            } else {
                N as u32
            });
            visit(pack, self.first + u64::from(pack) * self.step, elements);
            left &= left - 1;
        }
    }
}
