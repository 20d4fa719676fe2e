//! From a caller's tensors to a launch: the checks, the tables and the scratch.

mod call;
mod launcher;
mod layout;
mod table;

use std::fmt;

use fusedstep_kernels::abi::Operand;

pub(crate) use self::call::{Call, Roster};
pub(crate) use self::launcher::Launcher;
pub(crate) use self::layout::{Layout, SCRATCH_BYTES_PER_TENSOR, collect_tensors, count_chunks};
pub(crate) use self::table::Slot;
use crate::backend::Queue;
pub(crate) use crate::check::{Access, Types};
use crate::{Result, Stream};

/// The tables and scratch for running [operations](crate::ops) on tensors of given lengths.
///
/// Make one for each list of lengths, and use it for any operation on any tensors that have them.
/// Operations then allocate nothing, and upload only the addresses that have changed. It takes
/// 48 bytes for each 8,192 elements and under 200 for each tensor. A call that is captured in a
/// graph gets its own table and scratch, of at most that size, so its replays disturb no other call.
pub struct Plan {
    layout: Layout,
    roster: Roster,
}

impl Plan {
    /// A plan for tensors with these numbers of elements, any of which may be 0. Waits for `stream`.
    ///
    /// # Errors
    /// [`Error::TooLarge`](crate::Error::TooLarge) for more than 2²² tensors, or 2³⁸ elements in all.
    pub fn new(stream: &Stream, lengths: impl IntoIterator<Item = usize>) -> Result<Self> {
        Self::named(stream, "the plan", collect_tensors(lengths)?, Vec::new())
    }

    /// A plan that errors call `owner`, for tensors that they call `names`.
    pub(crate) fn named(
        stream: &Stream,
        owner: &'static str,
        lengths: Vec<usize>,
        names: Vec<String>,
    ) -> Result<Self> {
        let layout = Layout::new(stream, &lengths)?;
        let roster = Roster::new(stream, owner, lengths, names, layout.scratch.bytes)?;
        Ok(Self { layout, roster })
    }

    /// The lengths that it was made for.
    pub fn lengths(&self) -> &[usize] {
        &self.roster.lengths
    }

    pub(crate) fn check_device(&self, stream: &Stream) -> Result<()> {
        self.roster.check_device(stream)
    }

    /// Puts an operand that the plan's owner vouches for in the table, for the calls that follow.
    pub(crate) fn set(&mut self, slot: Slot, tensor: usize, operand: Operand) {
        self.roster.table.set(slot, tensor, operand);
    }

    /// Makes `queue`, which is on the device of `stream`, wait for the plan's work so far.
    pub(crate) fn hold(&self, stream: &Stream, queue: &dyn Queue) -> Result<()> {
        self.check_device(stream)?;
        self.roster.sequencer.hold(queue)
    }

    /// Starts a call on its tensors.
    pub(crate) fn call<'a>(&'a mut self, stream: &'a Stream) -> Result<Call<'a>> {
        self.roster.call(stream, &self.layout)
    }

    /// Queues `work`, which a graph cannot hold, after the plan's earlier work on any stream.
    pub(crate) fn in_sequence<T>(
        &mut self,
        stream: &Stream,
        action: &'static str,
        work: impl FnOnce(&dyn Queue) -> Result<T>,
    ) -> Result<T> {
        self.roster.check_device(stream)?;
        let queue = stream.eager(action)?;
        self.roster.sequencer.run(stream, || work(queue))
    }
}

impl fmt::Debug for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Plan").field("tensors", &self.lengths().len()).finish_non_exhaustive()
    }
}
