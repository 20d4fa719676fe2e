//! Checks the memory that one call uses: its device, its length, and that writes overlap nothing.

use std::fmt;

use fusedstep_kernels::abi::Ptr;

use crate::memory::{Owner, Region};
use crate::{Error, Result, Stream};

#[derive(Clone, Copy, PartialEq)]
pub enum Access {
    Read,
    Write,
}

/// What an error calls a piece of memory.
#[derive(Clone, Copy, Debug)]
pub struct Label {
    pub role: &'static str,
    /// Its position in the call's list, if it is in one.
    pub index: Option<usize>,
}

impl Label {
    pub fn describe(self, names: &[String]) -> impl fmt::Display {
        fmt::from_fn(move |f| match self.index.map(|index| (index, names.get(index))) {
            None => write!(f, "`{}`", self.role),
            Some((index, None)) => write!(f, "`{}` of tensor {index}", self.role),
            Some((_, Some(name))) => write!(f, "`{}` of `{name}`", self.role),
        })
    }
}

#[derive(Clone, Copy)]
struct Claim {
    bytes: (u64, u64),
    label: Label,
}

/// The memory of one call. It is reused, so that calls do not allocate.
#[derive(Default)]
pub struct Claims {
    reads: Vec<Claim>,
    writes: Vec<Claim>,
    /// The last writes that were found apart, as they came and in order of address. An optimizer
    /// writes the same parameters on every step, so it sorts them once.
    known_writes: Vec<(u64, u64)>,
    sorted_writes: Vec<(u64, u64)>,
    /// Whether overlap is possible at all. Among safe borrows, the compiler has ruled it out.
    unproven: bool,
}

impl Claims {
    pub fn with_capacity(claims: usize) -> Self {
        let (reads, writes) = (Vec::with_capacity(claims), Vec::with_capacity(claims));
        let (known_writes, sorted_writes) =
            (Vec::with_capacity(claims), Vec::with_capacity(claims));
        Self { reads, writes, known_writes, sorted_writes, unproven: false }
    }

    pub fn clear(&mut self) {
        self.reads.clear();
        self.writes.clear();
        self.unproven = false;
    }

    /// For writes that will be made through memory that was only borrowed for reading.
    pub fn distrust_borrows(&mut self) {
        self.unproven = true;
    }

    /// Checks that `region` has `len` elements on the stream's device, and notes it.
    #[inline(always)]
    pub fn claim<T>(
        &mut self,
        stream: &Stream,
        (label, names): (Label, &[String]),
        region: Region<'_>,
        len: usize,
        access: Access,
    ) -> Result<Ptr<T>> {
        if !region.suits(stream) || region.len != len {
            return Err(misfit(stream, (label, names), region, len));
        }
        match region.owner {
            Owner::Library(allocation) => stream.retain(allocation),
            Owner::Foreign(_) | Owner::Lent(_) => self.unproven = true,
        }
        if len != 0 {
            let claims = if access == Access::Write { &mut self.writes } else { &mut self.reads };
            claims.push(Claim {
                bytes: (region.address, region.address + region.bytes() as u64),
                label,
            });
        }
        Ok(Ptr::new(region.address))
    }

    /// Like [`Self::claim`], for memory that is not part of a list.
    pub fn claim_alone<T>(
        &mut self,
        stream: &Stream,
        role: &'static str,
        region: Region<'_>,
        len: usize,
        access: Access,
    ) -> Result<Ptr<T>> {
        self.claim(stream, (Label { role, index: None }, &[]), region, len, access)
    }

    /// Fails if anything that is written overlaps anything else.
    pub fn check_overlap(&mut self, names: &[String]) -> Result<()> {
        if !self.unproven {
            return Ok(());
        }
        let writes = || self.writes.iter().map(|claim| claim.bytes);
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

    /// Names the write that covers `bytes` and the first other claim that touches them.
    #[cold]
    fn describe_overlap(&self, bytes: (u64, u64), names: &[String]) -> Error {
        let claims = || self.writes.iter().chain(&self.reads).enumerate();
        let write = claims().find(|(_, claim)| claim.bytes == bytes);
        let other = claims().find(|&(at, claim)| {
            overlap(claim.bytes, bytes) && write.is_none_or(|write| write.0 != at)
        });
        let mut labels = [write, other].map(|found| found.map(|(_, claim)| claim.label));
        labels.sort_by_key(|label| label.and_then(|label| label.index).unwrap_or(usize::MAX));
        let [first, second] = labels
            .map(|label| label.map(|label| label.describe(names).to_string()).unwrap_or_default());
        Error::Overlap { first, second }
    }
}

/// Why `region` is not `len` elements on the stream's device.
#[cold]
fn misfit(
    stream: &Stream,
    (label, names): (Label, &[String]),
    region: Region<'_>,
    len: usize,
) -> Error {
    let tensor = label.describe(names).to_string();
    let place = region.require_suits(stream, &tensor);
    place.err().unwrap_or(Error::LengthMismatch { tensor, found: region.len, expected: len })
}

fn overlap(a: (u64, u64), b: (u64, u64)) -> bool {
    a.0 < b.1 && b.0 < a.1
}
