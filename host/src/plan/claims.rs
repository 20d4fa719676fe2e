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
#[derive(Clone, Copy)]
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
    start: u64,
    end: u64,
    /// An index into `labels`, which keeps what is sorted small.
    label: u32,
    access: Access,
}

/// The memory of one call. It is reused, so that calls do not allocate.
#[derive(Default)]
pub struct Claims {
    claims: Vec<Claim>,
    labels: Vec<Label>,
    /// Whether overlap is possible at all. Among safe borrows, the compiler has ruled it out.
    unproven: bool,
}

impl Claims {
    pub fn with_capacity(claims: usize) -> Self {
        Self {
            claims: Vec::with_capacity(claims),
            labels: Vec::with_capacity(claims),
            unproven: false,
        }
    }

    pub fn clear(&mut self) {
        self.claims.clear();
        self.labels.clear();
        self.unproven = false;
    }

    /// For writes that will be made through memory that was only borrowed for reading.
    pub fn distrust_borrows(&mut self) {
        self.unproven = true;
    }

    /// Checks that `region` has `len` elements on the stream's device, and notes it.
    #[inline]
    pub fn claim<T>(
        &mut self,
        stream: &Stream,
        (label, names): (Label, &[String]),
        region: Region<'_>,
        len: usize,
        access: Access,
    ) -> Result<Ptr<T>> {
        region.device().require_same(stream.device(), label.describe(names))?;
        if region.len != len {
            let tensor = label.describe(names).to_string();
            return Err(Error::LengthMismatch { tensor, found: region.len, expected: len });
        }
        match region.owner {
            Owner::Library(allocation) => stream.retain(allocation),
            Owner::Foreign(_) => self.unproven = true,
        }
        if len != 0 {
            let (start, end) = (region.address, region.address + region.bytes() as u64);
            self.claims.push(Claim { start, end, label: self.labels.len() as u32, access });
            self.labels.push(label);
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
        self.claims.sort_unstable_by_key(|claim| claim.start);
        // Of the claims so far, those that reach furthest: of any kind, and among the writes.
        let (mut any, mut write) = (None::<Claim>, None::<Claim>);
        for &claim in &self.claims {
            let rival = if claim.access == Access::Write { any } else { write };
            if let Some(rival) = rival.filter(|rival| rival.end > claim.start) {
                let [first, second] = [rival.label.min(claim.label), rival.label.max(claim.label)]
                    .map(|label| self.labels[label as usize].describe(names).to_string());
                return Err(Error::Overlap { first, second });
            }
            if any.is_none_or(|any| claim.end > any.end) {
                any = Some(claim);
            }
            if claim.access == Access::Write {
                write = Some(claim);
            }
        }
        Ok(())
    }
}
