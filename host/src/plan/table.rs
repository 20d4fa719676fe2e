//! The tensors' addresses, mirrored on the host so that only changes are uploaded.

use std::ops::Range;

use fusedstep_kernels::abi::{Column, Operand, Ptr};

use crate::backend::Queue;
use crate::memory::Array;
use crate::{Device, Result, Stream};

/// Which column of the table. Operations never run at once on a plan, so each names the columns
/// as it likes, and sets those that it reads.
#[derive(Clone, Copy)]
pub struct Slot(usize);

impl Slot {
    pub const COUNT: usize = 8;

    /// The columns of an operation of the form `out = f(x, y)`.
    pub const X: Self = Self::nth(0);
    pub const OUT: Self = Self::nth(1);
    pub const Y: Self = Self::nth(2);

    pub const fn nth(index: usize) -> Self {
        assert!(index < Self::COUNT);
        Self(index)
    }

    /// Where a tensor's entry is in a table of `len` entries.
    #[inline]
    fn index(self, len: usize, tensor: usize) -> usize {
        self.0 * (len / Self::COUNT) + tensor
    }
}

/// A table on the device, with scratch that no graph or other call shares, so that kernels can
/// trust what they left in it.
#[derive(Clone)]
pub struct Binding {
    operands: Array<Operand>,
    scratch: Array<u8>,
}

impl Binding {
    /// Ready on every stream, with the scratch zeroed. `queue` is not capturing.
    fn new(
        device: &Device,
        queue: &dyn Queue,
        operands: &[Operand],
        scratch_bytes: usize,
    ) -> Result<Self> {
        const WHAT: &str = "a table of tensors";
        let binding = Self {
            operands: Array::uninit(device, WHAT, operands.len())?,
            scratch: Array::uninit(device, WHAT, scratch_bytes)?,
        };
        // SAFETY: the queue is this device's and not capturing, and the ranges are the arrays'.
        unsafe {
            binding.operands.write(queue, 0, operands)?;
            if scratch_bytes != 0 {
                queue.zero(binding.scratch.address(), scratch_bytes)?;
            }
        }
        queue.synchronize()?;
        Ok(binding)
    }

    pub fn column(&self, stream: &Stream, slot: Slot) -> Column {
        self.operands.ptr(stream).at(slot.index(self.operands.len(), 0))
    }

    pub fn scratch<T>(&self, stream: &Stream) -> Ptr<T> {
        self.scratch.ptr(stream).cast()
    }
}

pub struct Table {
    /// Column after column.
    mirror: Vec<Operand>,
    /// Where the device's copy may differ.
    stale: Option<Range<usize>>,
    live: Binding,
    /// Another library's graph may replay at any time, so the tables that such graphs use are kept
    /// until the plan is dropped.
    lent: Vec<Binding>,
}

impl Table {
    pub fn new(stream: &Stream, tensors: usize, scratch_bytes: usize) -> Result<Self> {
        let mirror = vec![Operand::ABSENT; tensors * Slot::COUNT];
        let live =
            Binding::new(stream.device(), stream.eager("allocating")?, &mirror, scratch_bytes)?;
        Ok(Self { mirror, stale: None, live, lent: Vec::new() })
    }

    #[inline]
    pub fn set(&mut self, slot: Slot, tensor: usize, operand: Operand) {
        let index = slot.index(self.mirror.len(), tensor);
        if self.mirror[index] != operand {
            self.mirror[index] = operand;
            let stale = self.stale.get_or_insert(index..index);
            *stale = stale.start.min(index)..stale.end.max(index + 1);
        }
    }

    pub fn get(&self, slot: Slot, tensor: usize) -> Operand {
        self.mirror[slot.index(self.mirror.len(), tensor)]
    }

    pub fn device(&self) -> &Device {
        self.live.operands.device()
    }

    /// The device's copy, which is current after [`Self::upload`].
    pub fn live(&self) -> &Binding {
        &self.live
    }

    /// Queues an upload of what has changed.
    ///
    /// # Safety
    /// `queue` is of the table's device, is not capturing, and follows the table's earlier uses.
    pub unsafe fn upload(&mut self, queue: &dyn Queue) -> Result<()> {
        if let Some(stale) = self.stale.clone() {
            // SAFETY: the caller's conditions, and the mirror is ordinary memory.
            unsafe { self.live.operands.write(queue, stale.start, &self.mirror[stale]) }?;
            self.stale = None;
        }
        Ok(())
    }

    /// A copy for the graph that `stream` is capturing, which later calls cannot change. It is
    /// uploaded now, so replays pay nothing for it.
    pub fn freeze(&mut self, stream: &Stream) -> Result<Binding> {
        let device = stream.device();
        let queue = device.backend().new_queue()?;
        let binding = Binding::new(device, &*queue, &self.mirror, self.live.scratch.len())?;
        if !stream.retains() {
            self.lent.push(binding.clone());
        }
        Ok(binding)
    }
}
