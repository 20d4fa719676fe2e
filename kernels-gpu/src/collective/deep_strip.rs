//! A strip of whole packs that is too long for a thread's registers, and goes on in shared memory.
//!
//! ```text
//! pack    0 .. PACKS     PACKS .. packs
//!         registers      the thread's own slots in shared memory, filled by cp.async
//! ```
//!
//! No other thread uses those slots, so they need no barriers. Unaligned tensors are not kept at all:
//! they are read again, an element at a time and in the same order.

use super::held::{Held, StripTensors, Values, decode};
use super::pack::Pack;
use super::strip::{Ends, Strip};
use crate::abi::{GROUP_THREADS, Operand};
use crate::device::{Reuse, copy, global, shared, thread};
use crate::rules::Stored;

/// The shared memory for one slot in each thread of a block.
pub const SLOT_BYTES: u32 = 16 * GROUP_THREADS;

/// For every unsafe method: the conditions of [`StripTensors`] hold, and from offset `slots` the launch
/// has [`SLOT_BYTES`] for each input of each pack after the first `PACKS`.
#[derive(Clone, Copy)]
pub struct DeepStrip<const N: usize, const PACKS: usize> {
    /// The index of its first element.
    pub first: u64,
    /// The elements from one pack to the next.
    pub step: u64,
    pub packs: u32,
    pub is_aligned: bool,
    pub slots: u32,
}

impl<const N: usize, const PACKS: usize> DeepStrip<N, PACKS> {
    /// The packs that are kept on chip.
    #[cfg_attr(gpu, inline(always))]
    fn kept(&self) -> u32 {
        if self.is_aligned { self.packs } else { 0 }
    }

    #[cfg_attr(gpu, inline(always))]
    fn in_registers(&self) -> Strip<N, PACKS> {
        let ends = Ends { head: 0, whole_packs: self.kept(), tail: 0 };
        Strip::new(self.first, self.step, ends, true).only_held()
    }

    /// Calls `visit` with the first element of each pack in shared memory, and its first input's slot.
    #[cfg_attr(gpu, inline(always))]
    fn for_slots(&self, inputs: usize, mut visit: impl FnMut(u64, u32)) {
        let mut index = self.first + PACKS as u64 * self.step;
        let mut slot = self.slots + 16 * thread::thread_idx_x();
        for _ in PACKS as u32..self.kept() {
            visit(index, slot);
            (index, slot) = (index + self.step, slot + inputs as u32 * SLOT_BYTES);
        }
    }

    /// Reads each pack of unaligned tensors, and shows `visit` its first element's index and its values.
    #[cfg_attr(gpu, inline(always))]
    unsafe fn for_unaligned<S: Stored, T: StripTensors<S, N>>(
        &self,
        tensors: &T,
        mut visit: impl FnMut(u64, Values<S::Real, N>),
    ) {
        for pack in self.kept()..self.packs {
            let (index, mut packs) = (self.first + u64::from(pack) * self.step, [Pack::ZERO; 2]);
            for input in 0..T::INPUTS {
                // SAFETY: the type's conditions.
                packs[input] =
                    unsafe { Pack::load_elements(tensors.inputs()[input], index, 0..N as u32) };
            }
            visit(index, decode::<S, N>(packs));
        }
    }

    /// Starts reading it. The thread has finished with its slots.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn load<S: Stored, T: StripTensors<S, N>>(&self, tensors: &T) -> Held<N, PACKS> {
        // SAFETY: the type's conditions.
        unsafe {
            let held = tensors.load(&self.in_registers(), Reuse::Never);
            self.for_slots(T::INPUTS, |index, slot| fill(tensors, slot, index));
            held
        }
    }

    /// Starts bringing the packs that its registers will hold into the L2 cache.
    #[cfg_attr(gpu, inline(always))]
    pub fn prefetch<S: Stored, T: StripTensors<S, N>>(&self, tensors: &T) {
        self.in_registers().for_held(|_, index| {
            for input in 0..T::INPUTS {
                global::prefetch(address::<N>(tensors.inputs()[input], index));
            }
        });
    }

    /// Shows `absorb` each pack in order. `once_read` runs as soon as the loads have ended.
    ///
    /// # Safety
    /// Also, `held` is from the last load, which was of this strip.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn scan<S: Stored, T: StripTensors<S, N>>(
        &self,
        tensors: &T,
        held: &Held<N, PACKS>,
        once_read: impl FnOnce(),
        mut absorb: impl FnMut(Values<S::Real, N>),
    ) {
        self.in_registers().afresh().for_held(|pack, _| absorb(decode::<S, N>(held[pack])));
        copy::commit();
        copy::wait::<0>();
        once_read();
        // SAFETY: the caller's conditions, and the slots have been waited for.
        unsafe {
            self.for_slots(T::INPUTS, |_, slot| absorb(read::<S, N, T>(slot)));
            self.for_unaligned(tensors, |_, values| absorb(values));
        }
    }

    /// Writes the `results` of each pack to the output, and loads `next` into the room that this frees.
    ///
    /// # Safety
    /// Also, the strip has been scanned, and no other thread uses its part of the output. `next` has
    /// no packs, or differs only in `first`.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn apply_and_load<S: Stored, T: StripTensors<S, N>>(
        &self,
        tensors: &T,
        held: &Held<N, PACKS>,
        next: &Self,
        results: impl Fn(Values<S::Real, N>) -> [S::Real; N],
    ) -> Held<N, PACKS> {
        let (output, all) = (tensors.output(), 0..N as u32);
        let encoded = |values| Pack::encode(S::STORED_AS, results(values));
        // SAFETY: the caller's conditions. A slot is read before it is filled again.
        unsafe {
            if output.is_present() {
                self.for_unaligned(tensors, |index, values| {
                    encoded(values).store_elements(output, index, all.clone())
                });
            }
            tensors.apply(held, &self.in_registers(), all, |_, values| results(values));
            let held = tensors.load(&next.in_registers(), Reuse::Never);
            self.for_slots(T::INPUTS, |index, slot| {
                if output.is_present() {
                    encoded(read::<S, N, T>(slot)).store_wide(output, index);
                }
                if next.packs != 0 {
                    fill(tensors, slot, index - self.first + next.first);
                }
            });
            held
        }
    }
}

#[cfg_attr(gpu, inline(always))]
fn address<const N: usize>(tensor: Operand, index: u64) -> u64 {
    tensor.address() + index * (16 / N) as u64
}

/// Starts copying each input's pack at `index` to the slots from `slot` on.
///
/// # Safety
/// As for [`copy::start`].
#[cfg_attr(gpu, inline(always))]
unsafe fn fill<S: Stored, const N: usize, T: StripTensors<S, N>>(
    tensors: &T,
    slot: u32,
    index: u64,
) {
    for input in 0..T::INPUTS {
        let source = address::<N>(tensors.inputs()[input], index);
        // SAFETY: the caller's conditions.
        unsafe { copy::start(slot + input as u32 * SLOT_BYTES, source, 16) };
    }
}

/// # Safety
/// This thread has [`fill`]ed the slots from `slot` on, and waited for them.
#[cfg_attr(gpu, inline(always))]
unsafe fn read<S: Stored, const N: usize, T: StripTensors<S, N>>(slot: u32) -> Values<S::Real, N> {
    let mut packs = [Pack::ZERO; 2];
    for input in 0..T::INPUTS {
        // SAFETY: the caller's conditions.
        packs[input] =
            Pack::from_words(unsafe { shared::load_wide(slot + input as u32 * SLOT_BYTES) });
    }
    decode::<S, N>(packs)
}
