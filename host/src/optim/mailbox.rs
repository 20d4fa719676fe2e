//! Host memory that kernels write while the host may be reading it.
//!
//! Each word is stored atomically and carries its step's number. A reader that finds words of
//! different steps knows that the message is torn, so neither side ever waits for the other.

use std::slice;
use std::sync::atomic::{AtomicU64, Ordering};

use fusedstep_kernels::abi::{Message, Outcome, Progress, Ptr};

use crate::backend::Space;
use crate::memory::Array;
use crate::{Device, Result, Stream};

/// Atomic words in mapped host memory.
pub struct Words(Array<u64>);

impl Words {
    fn new(device: &Device, len: usize, value: u64) -> Result<Self> {
        let array = Array::uninit_in(Space::Mapped, device, "the optimizer's report", len)?;
        for index in 0..len {
            // SAFETY: this is host memory for `len` words, which nothing else knows of yet.
            unsafe { (array.address() as *mut u64).add(index).write(value) };
        }
        Ok(Self(array))
    }

    pub fn ptr(&self, stream: &Stream) -> Ptr<u64> {
        self.0.ptr(stream)
    }

    pub fn atomics(&self) -> &[AtomicU64] {
        // SAFETY: mapped memory is host memory. It is aligned and initialised, it lives as long as
        // `self`, and kernels write it only atomically.
        unsafe { slice::from_raw_parts(self.0.address() as *const _, self.0.len()) }
    }
}

/// Where each step posts its [`Outcome`].
pub struct Mailbox {
    pub words: Words,
    /// The steps, applied or skipped, in the last outcome that was collected.
    seen: u64,
}

impl Mailbox {
    pub fn new(device: &Device, scale: f32) -> Result<Self> {
        let mut mailbox = Self { words: Words::new(device, Message::default().len(), 0)?, seen: 0 };
        mailbox.reset(&Progress::default(), scale);
        Ok(mailbox)
    }

    /// Posts these counts as if they had been collected already.
    pub fn reset(&mut self, progress: &Progress, scale: f32) {
        let Progress { applied, skipped, skipped_in_a_row, .. } = *progress;
        let outcome = Outcome { applied, skipped, skipped_in_a_row, scale, ..Outcome::default() };
        for (slot, word) in self.words.atomics().iter().zip(outcome.to_message()) {
            slot.store(word, Ordering::Relaxed);
        }
        self.collect(&outcome);
    }

    /// The latest outcome, unless it is torn.
    pub fn read(&self) -> Option<Outcome> {
        let words = self.words.atomics();
        Outcome::from_message(std::array::from_fn(|index| words[index].load(Ordering::Relaxed)))
    }

    /// Marks `outcome` as seen, and returns whether it was new.
    pub fn collect(&mut self, outcome: &Outcome) -> bool {
        let steps = outcome.applied.wrapping_add(outcome.skipped);
        std::mem::replace(&mut self.seen, steps) != steps
    }
}

/// Where each step posts every gradient's norm.
pub struct NormMailbox {
    pub latest: Words,
    pub last_skipped: Words,
}

/// A word that no step has written. Its lower half is a NaN that no arithmetic produces.
const UNWRITTEN: u64 = u64::MAX;

impl NormMailbox {
    pub fn new(device: &Device, tensors: usize) -> Result<Self> {
        let words = || Words::new(device, tensors, UNWRITTEN);
        Ok(Self { latest: words()?, last_skipped: words()? })
    }

    /// Forgets the steps so far.
    pub fn reset(&self) {
        let words = self.latest.atomics().iter().chain(self.last_skipped.atomics());
        words.for_each(|word| word.store(UNWRITTEN, Ordering::Relaxed));
    }
}

/// The low half of the step's number and the norms in `words`, if one step wrote them all.
pub fn read_norms(words: &Words) -> Option<(u32, Vec<f32>)> {
    let words: Vec<_> = words.atomics().iter().map(|word| word.load(Ordering::Relaxed)).collect();
    let step = words.first()? >> 32;
    let is_whole = words.iter().all(|&word| word != UNWRITTEN && word >> 32 == step);
    is_whole.then(|| (step as u32, words.iter().map(|&word| f32::from_bits(word as u32)).collect()))
}
