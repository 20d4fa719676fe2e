//! From a caller's tensors to a launch: the checks, the tables and the scratch.

mod call;
mod claims;
mod launcher;
mod layout;
mod table;

use std::fmt;

pub(crate) use self::call::{Call, Types};
pub(crate) use self::claims::{Access, Claims, Label};
pub(crate) use self::launcher::Launcher;
use self::layout::Layout;
pub(crate) use self::table::Slot;
use self::table::Table;
use crate::stream::Sequencer;
use crate::{Result, Stream};

/// The tables and scratch for running [operations](crate::ops) on tensors of given lengths.
///
/// Make one for each list of lengths, and use it for any operation on any tensors that have them.
/// Operations then allocate nothing, and upload only the addresses that have changed. It takes
/// 48 bytes for each 8,192 elements and under 200 for each tensor.
pub struct Plan {
    layout: Layout,
    table: Table,
    claims: Claims,
    sequencer: Sequencer,
    /// What errors call the tensors. Without names they give indices.
    names: Vec<String>,
}

impl Plan {
    /// A plan for tensors with these numbers of elements, any of which may be 0. Waits for `stream`.
    pub fn new(stream: &Stream, lengths: impl IntoIterator<Item = usize>) -> Result<Self> {
        Self::named(stream, lengths.into_iter().collect(), Vec::new())
    }

    pub(crate) fn named(stream: &Stream, lengths: Vec<usize>, names: Vec<String>) -> Result<Self> {
        let tensors = lengths.len();
        Ok(Self {
            layout: Layout::new(stream, lengths)?,
            table: Table::new(stream, tensors)?,
            claims: Claims::with_capacity(tensors * Slot::COUNT + 16),
            sequencer: Sequencer::new(stream.device())?,
            names,
        })
    }

    /// The lengths that it was made for.
    pub fn lengths(&self) -> &[usize] {
        &self.layout.lengths
    }

    pub(crate) fn names(&self) -> &[String] {
        &self.names
    }

    /// Queues `work`, which a graph cannot hold, after the plan's earlier work on any stream.
    pub(crate) fn in_sequence<T>(
        &mut self,
        stream: &Stream,
        action: &'static str,
        work: impl FnOnce(&dyn crate::backend::Queue) -> Result<T>,
    ) -> Result<T> {
        self.check_device(stream)?;
        let queue = stream.eager(action)?;
        self.sequencer.run(stream, || work(queue))
    }

    fn check_device(&self, stream: &Stream) -> Result<()> {
        let what = if self.names.is_empty() { "the plan" } else { "the optimizer" };
        self.layout.chunks.device().require_same(stream.device(), what)
    }
}

impl fmt::Debug for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Plan").field("tensors", &self.lengths().len()).finish_non_exhaustive()
    }
}
