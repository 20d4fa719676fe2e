//! Gathers and checks one call's tensors. Nothing is queued until all of them have passed.

use fusedstep_kernels::abi::{Flag, Operand, Ptr};

use super::layout::Layout;
use super::table::Table;
use super::{Launcher, Slot};
use crate::check::{Access, Checker, Footprint, Label, Types, each_of};
use crate::stream::Sequencer;
use crate::{Element, Result, Stream, TensorRef, View, ViewMut};

/// A list of tensors whose lengths are fixed and whose addresses come with each call.
pub struct Roster {
    pub lengths: Vec<usize>,
    /// What errors call the tensors. Without names they give indices.
    pub names: Vec<String>,
    /// What errors call the object that holds it.
    owner: &'static str,
    pub(super) table: Table,
    footprint: Footprint,
    pub(super) sequencer: Sequencer,
}

impl Roster {
    pub fn new(
        stream: &Stream,
        owner: &'static str,
        lengths: Vec<usize>,
        names: Vec<String>,
        scratch_bytes: usize,
    ) -> Result<Self> {
        Ok(Self {
            footprint: Footprint::try_with_capacity(lengths.len() * Slot::COUNT + 16)?,
            table: Table::new(stream, lengths.len(), scratch_bytes)?,
            sequencer: Sequencer::new(stream.device())?,
            lengths,
            names,
            owner,
        })
    }

    pub(super) fn check_device(&self, stream: &Stream) -> Result<()> {
        self.table.device().require_same(stream.device(), self.owner)
    }

    /// Starts a call. `layout` is whatever its launches need that follows from the lengths.
    pub fn call<'a, L>(&'a mut self, stream: &'a Stream, layout: &'a L) -> Result<Call<'a, L>> {
        self.check_device(stream)?;
        self.footprint.clear();
        Ok(Call { roster: self, layout, stream, index: 0 })
    }
}

/// A call under construction. Every column that its kernels read must be set for every tensor.
pub struct Call<'a, L = Layout> {
    roster: &'a mut Roster,
    layout: &'a L,
    stream: &'a Stream,
    /// The position in the list that [`Self::each`] has reached.
    index: usize,
}

impl<L> Call<'_, L> {
    pub fn tensors(&self) -> usize {
        self.roster.lengths.len()
    }

    pub fn index(&self) -> usize {
        self.index
    }

    /// The checker, for tensors that are not part of the list.
    #[inline(always)]
    pub fn checker(&mut self) -> Checker<'_> {
        Checker::new(self.stream, &mut self.roster.footprint, &self.roster.names)
    }

    /// What an error calls `role` of the current tensor.
    #[cold]
    pub fn describe(&self, role: &'static str) -> String {
        Label::from((role, self.index)).describe(&self.roster.names)
    }

    /// See [`Footprint::distrust_borrows`].
    pub fn distrust_borrows(&mut self) {
        self.roster.footprint.distrust_borrows();
    }

    /// Calls `bind` for each item, of which there must be one for each tensor of the plan.
    pub fn each<T>(
        &mut self,
        items: impl IntoIterator<Item = T>,
        mut bind: impl FnMut(&mut Self, T) -> Result<()>,
    ) -> Result<()> {
        each_of(items, self.tensors(), |index, item| {
            self.index = index;
            bind(self, item)
        })
    }

    /// Checks one role of the current tensor.
    #[inline(always)]
    pub fn check(
        &mut self,
        role: &'static str,
        tensor: TensorRef<'_>,
        types: Types,
        access: Access,
    ) -> Result<Operand> {
        self.check_sized(role, tensor, self.roster.lengths[self.index], types, access)
    }

    /// Like [`Self::check`], for a role that has `len` elements.
    #[inline(always)]
    pub fn check_sized(
        &mut self,
        role: &'static str,
        tensor: TensorRef<'_>,
        len: usize,
        types: Types,
        access: Access,
    ) -> Result<Operand> {
        let label = (role, self.index).into();
        self.checker().tensor(label, tensor, types, len.into(), access)
    }

    /// Puts an operand of the current tensor in the table.
    #[inline]
    pub fn set(&mut self, slot: Slot, operand: Operand) {
        self.roster.table.set(slot, self.index, operand);
    }

    /// Marks the current tensor as absent from these columns, whatever an earlier call left there.
    pub fn leave_out(&mut self, slots: &[Slot]) -> Result<()> {
        slots.iter().for_each(|&slot| self.set(slot, Operand::ABSENT));
        Ok(())
    }

    /// Checks an input of the current tensor and puts it in the table.
    #[inline]
    pub fn read(
        &mut self,
        slot: Slot,
        role: &'static str,
        tensor: TensorRef<'_>,
        types: Types,
    ) -> Result<()> {
        self.check(role, tensor, types, Access::Read).map(|operand| self.set(slot, operand))
    }

    /// Checks an output of the current tensor and puts it in the table.
    #[inline]
    pub fn write(
        &mut self,
        slot: Slot,
        role: &'static str,
        tensor: TensorRef<'_>,
        types: Types,
    ) -> Result<()> {
        self.check(role, tensor, types, Access::Write).map(|operand| self.set(slot, operand))
    }

    /// Like [`Self::read`], for an input that `out` may be exactly: then the check of `out` covers it.
    pub fn read_or_alias(
        &mut self,
        slot: Slot,
        role: &'static str,
        (input, out): (TensorRef<'_>, TensorRef<'_>),
        types: Types,
    ) -> Result<()> {
        let key = |tensor: TensorRef<'_>| (tensor.region.address, tensor.len(), tensor.dtype());
        let same = key(input) == key(out) && input.region.device() == out.region.device();
        match input.dtype().format().filter(|_| same && input.contiguous) {
            Some(format) => self.set(slot, Operand::new(Ptr::new(input.region.address), format)),
            None => self.read(slot, role, input, types)?,
        }
        Ok(())
    }

    /// Checks an input of `len` elements that is not part of the list.
    pub fn input<T: Element>(
        &mut self,
        role: &'static str,
        view: View<'_, T>,
        len: usize,
    ) -> Result<Ptr<T>> {
        self.checker().input(role, view, len)
    }

    /// Checks an output of `len` elements that is not part of the list.
    pub fn output<T: Element>(
        &mut self,
        role: &'static str,
        view: ViewMut<'_, T>,
        len: usize,
    ) -> Result<Ptr<T>> {
        self.checker().output(role, view, len)
    }

    /// Checks a flag that the call may raise.
    pub fn flag(&mut self, flag: Option<ViewMut<'_, i32>>) -> Result<Flag> {
        flag.map(|flag| self.output("flag", flag, 1)).transpose().map(Flag)
    }

    /// Fails if anything that is written overlaps anything else. [`Self::finish`] does this too.
    pub fn check_overlap(&mut self) -> Result<()> {
        self.checker().finish()
    }

    /// Checks for overlap, puts the table on the device, and has `launch` queue the kernels.
    pub fn finish(mut self, launch: impl FnOnce(&Launcher<'_, L>) -> Result<()>) -> Result<()> {
        self.check_overlap()?;
        let Self { roster: Roster { table, sequencer, .. }, layout, stream, .. } = self;
        let queue = stream.queue()?;
        if queue.is_capturing()? {
            let binding = &table.freeze(stream)?;
            return launch(&Launcher { stream, layout, table, binding });
        }
        sequencer.run(stream, || {
            // SAFETY: the device was checked, and the sequencer has put this after earlier uses.
            unsafe { table.upload(queue) }?;
            launch(&Launcher { stream, layout, table, binding: table.live() })
        })
    }
}
