//! The tensors' addresses, mirrored on the host so that only changes are uploaded.

use std::ops::Range;

use fusedstep_kernels::abi::{Column, Operand, Ptr, StepSlot};
use fusedstep_kernels::rules::MAX_STATES;

use crate::backend::Queue;
use crate::memory::Array;
use crate::{Device, Result, Stream};

/// Which column of the table. Operations never run at once on a plan, so they share columns.
#[derive(Clone, Copy)]
pub struct Slot(usize);

impl Slot {
    pub const GRAD: Self = Self(0);
    pub const WEIGHT: Self = Self(1);
    pub const COPY: Self = Self(2);
    pub const STATE: [Self; MAX_STATES] = [Self(3), Self(4), Self(5)];
    pub const COUNT: usize = 6;

    pub const X: Self = Self(0);
    pub const OUT: Self = Self(1);
    pub const Y: Self = Self(2);
}

/// A table on the device, and room for the steps that are prepared from it.
pub struct Binding {
    operands: Array<Operand>,
    steps: Array<StepSlot>,
}

impl Binding {
    /// Ready on every stream. `queue` is not capturing.
    fn new(device: &Device, queue: &dyn Queue, operands: &[Operand]) -> Result<Self> {
        const WHAT: &str = "a table of tensors";
        let tensors = operands.len() / Slot::COUNT;
        let binding = Self {
            operands: Array::uninit(device, WHAT, operands.len())?,
            steps: Array::uninit(device, WHAT, tensors)?,
        };
        if tensors != 0 {
            // SAFETY: the queue is this device's and not capturing, and the ranges are the arrays'.
            // Steps are zeroed because wide loads read their padding.
            unsafe {
                binding.operands.write(queue, 0, operands)?;
                queue.zero(binding.steps.address(), tensors * size_of::<StepSlot>())?;
            }
            queue.synchronize()?;
        }
        Ok(binding)
    }

    pub fn column(&self, stream: &Stream, slot: Slot) -> Column {
        self.operands.ptr(stream).at(slot.0 * self.steps.len())
    }

    pub fn steps(&self, stream: &Stream) -> Ptr<StepSlot> {
        self.steps.ptr(stream)
    }

    fn share(&self) -> Self {
        Self { operands: self.operands.clone(), steps: self.steps.clone() }
    }
}

pub struct Table {
    /// Column after column.
    mirror: Vec<Operand>,
    /// Where the device's copy may differ.
    stale: Option<Range<usize>>,
    live: Binding,
    /// Tables that other libraries' graphs use. Their ends are unknown, so they last as we do.
    lent: Vec<(Vec<Operand>, Binding)>,
}

impl Table {
    pub fn new(stream: &Stream, tensors: usize) -> Result<Self> {
        let mirror = vec![Operand::ABSENT; tensors * Slot::COUNT];
        let live = Binding::new(stream.device(), stream.eager("allocating")?, &mirror)?;
        Ok(Self { mirror, stale: None, live, lent: Vec::new() })
    }

    #[inline]
    pub fn set(&mut self, slot: Slot, tensor: usize, operand: Operand) {
        let index = slot.0 * self.live.steps.len() + tensor;
        if self.mirror[index] != operand {
            self.mirror[index] = operand;
            let stale = self.stale.get_or_insert(index..index);
            *stale = stale.start.min(index)..stale.end.max(index + 1);
        }
    }

    /// Queues an upload of what has changed.
    ///
    /// # Safety
    /// `queue` is of the table's device, is not capturing, and follows the table's earlier uses.
    pub unsafe fn upload(&mut self, queue: &dyn Queue) -> Result<&Binding> {
        if let Some(stale) = self.stale.clone() {
            // SAFETY: the caller's conditions, and the mirror is ordinary memory.
            unsafe { self.live.operands.write(queue, stale.start, &self.mirror[stale]) }?;
            self.stale = None;
        }
        Ok(&self.live)
    }

    /// A copy for the graph that `stream` is capturing, which later calls cannot change. It is
    /// uploaded now, so replays pay nothing for it.
    pub fn freeze(&mut self, stream: &Stream) -> Result<Binding> {
        let device = stream.device();
        let copy = || Binding::new(device, &*device.backend().new_queue()?, &self.mirror);
        if stream.retains() {
            return copy();
        }
        if let Some((_, binding)) = self.lent.iter().find(|(mirror, _)| *mirror == self.mirror) {
            return Ok(binding.share());
        }
        let binding = copy()?;
        self.lent.push((self.mirror.clone(), binding.share()));
        Ok(binding)
    }
}
