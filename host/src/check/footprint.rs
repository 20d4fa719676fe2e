//! The bytes that one call reads and writes, and the test that its writes overlap nothing.

use super::label::Label;
use crate::memory::host_vec;
use crate::{Error, Result};

#[derive(Clone, Copy, PartialEq)]
pub enum Access {
    Read,
    Write,
}

/// The bytes of one tensor.
#[derive(Clone, Copy)]
struct Span {
    /// The first address, and the one after the last.
    bytes: (u64, u64),
    label: Label,
}

/// The memory that one call uses. It is cleared and reused, so that calls do not allocate.
pub struct Footprint {
    reads: Vec<Span>,
    writes: Vec<Span>,
    /// The writes of the last call that had no overlap among them, in the call's order and sorted
    /// by address. An optimizer writes the same parameters on every step, so it sorts them once.
    known_writes: Vec<(u64, u64)>,
    sorted_writes: Vec<(u64, u64)>,
    /// False while every tensor is a safe borrow, since the compiler keeps those apart.
    may_overlap: bool,
}

impl Footprint {
    pub fn with_capacity(tensors: usize) -> Self {
        let (reads, writes) = (Vec::with_capacity(tensors), Vec::with_capacity(tensors));
        let (known_writes, sorted_writes) =
            (Vec::with_capacity(tensors), Vec::with_capacity(tensors));
        Self { reads, writes, known_writes, sorted_writes, may_overlap: false }
    }

    /// Like [`Self::with_capacity`], for a list so long that the host may have no room.
    pub fn try_with_capacity(tensors: usize) -> Result<Self> {
        const WHAT: &str = "the checks on a list of tensors";
        Ok(Self {
            reads: host_vec(WHAT, tensors)?,
            writes: host_vec(WHAT, tensors)?,
            known_writes: host_vec(WHAT, tensors)?,
            sorted_writes: host_vec(WHAT, tensors)?,
            may_overlap: false,
        })
    }

    pub fn clear(&mut self) {
        self.reads.clear();
        self.writes.clear();
        self.may_overlap = false;
    }

    /// Turns the overlap test on for this call. It is needed for raw and lent views, and when a
    /// kernel writes memory that was only borrowed for reading.
    #[inline(always)]
    pub fn distrust_borrows(&mut self) {
        self.may_overlap = true;
    }

    #[inline(always)]
    pub(super) fn add(&mut self, label: Label, address: u64, bytes: usize, access: Access) {
        if bytes != 0 {
            let spans = if access == Access::Write { &mut self.writes } else { &mut self.reads };
            spans.push(Span { bytes: (address, address + bytes as u64), label });
        }
    }

    /// Drops one read of exactly the bytes of the write that starts at `address`. The write still
    /// stands for those bytes, so a third tensor that touches them is found.
    pub(super) fn forget_read_under_write(&mut self, address: u64) {
        let Some(write) = self.writes.iter().rfind(|write| write.bytes.0 == address) else {
            return;
        };
        if let Some(position) = self.reads.iter().position(|read| read.bytes == write.bytes) {
            self.reads.remove(position);
        }
    }

    /// Fails if anything that is written overlaps anything else.
    pub(super) fn check_overlap(&mut self, names: &[String]) -> Result<()> {
        if !self.may_overlap {
            return Ok(());
        }
        let writes = || self.writes.iter().map(|span| span.bytes);
        if !writes().eq(self.known_writes.iter().copied()) {
            self.known_writes.clear();
            self.sorted_writes.clear();
            self.sorted_writes.extend(writes());
            self.sorted_writes.sort_unstable();
            if let Some(pair) = self.sorted_writes.windows(2).find(|pair| overlap(pair[0], pair[1]))
            {
                let error = self.describe_overlap(pair[0], names);
                self.sorted_writes.clear();
                return Err(error);
            }
            self.known_writes.extend(writes());
        }
        for read in &self.reads {
            let next = self.sorted_writes.partition_point(|write| write.1 <= read.bytes.0);
            if let Some(&write) =
                self.sorted_writes.get(next).filter(|&&write| overlap(write, read.bytes))
            {
                return Err(self.describe_overlap(write, names));
            }
        }
        Ok(())
    }

    /// Names the write that covers `bytes` and the first other span that touches them.
    #[cold]
    fn describe_overlap(&self, bytes: (u64, u64), names: &[String]) -> Error {
        let spans = || self.writes.iter().chain(&self.reads).enumerate();
        let write = spans().find(|(_, span)| span.bytes == bytes);
        let other = spans().find(|&(at, span)| {
            overlap(span.bytes, bytes) && write.is_none_or(|write| write.0 != at)
        });
        let mut labels = [write, other].map(|found| found.map(|(_, span)| span.label));
        labels.sort_by_key(|label| label.and_then(|label| label.index).unwrap_or(usize::MAX));
        let [first, second] =
            labels.map(|label| label.map(|label| label.describe(names)).unwrap_or_default());
        Error::Overlap { first, second }
    }
}

fn overlap(a: (u64, u64), b: (u64, u64)) -> bool {
    a.0 < b.1 && b.0 < a.1
}
