//! Launches over a plan's tensors, once a call has checked them.

use fusedstep_kernels::abi::{
    Chunk, Column, CombineArgs, Flag, NormArgs, NormJob, Operand, Ptr, Scalar,
};
use fusedstep_kernels::kernel::Kernel;
use fusedstep_kernels::list;
use fusedstep_kernels::rules::norm::NormKind;

use super::Slot;
use super::layout::Layout;
use super::table::{Binding, Table};
use crate::{Result, Stream};

/// A checked call. Its table meets the launch contract for the columns that the call set.
pub struct Launcher<'a, L = Layout> {
    pub stream: &'a Stream,
    pub layout: &'a L,
    pub(super) table: &'a Table,
    pub(super) binding: &'a Binding,
}

impl<L> Launcher<'_, L> {
    pub fn column(&self, slot: Slot) -> Column {
        self.binding.column(self.stream, slot)
    }

    /// One entry of a column, for passing by value.
    pub fn operand(&self, slot: Slot, tensor: usize) -> Operand {
        self.table.get(slot, tensor)
    }

    /// The table's own scratch. A plan's starts with some bytes for each tensor.
    pub fn scratch<T>(&self) -> Ptr<T> {
        self.binding.scratch(self.stream)
    }
}

impl<'a> Launcher<'a> {
    /// A launcher for only the chunks in `layout`. It shares this one's table and scratch.
    ///
    /// # Safety
    /// `layout` is on the same device, and has as many tensors, each of the same length or empty.
    pub unsafe fn narrowed(&self, layout: &'a Layout) -> Self {
        Self { layout, ..*self }
    }

    pub fn tensors(&self) -> u32 {
        self.layout.first_chunks.len() as u32 - 1
    }

    pub fn chunk_count(&self) -> u32 {
        self.layout.chunks.len() as u32
    }

    pub fn chunks(&self) -> Ptr<Chunk> {
        self.layout.chunks.ptr(self.stream)
    }

    /// Scratch for two norms' partial results.
    pub fn partials(&self) -> [Ptr<f32>; 2] {
        self.layout.scratch.partials.map(|offset| self.scratch::<u8>().field(offset))
    }

    /// Scratch for two norms of each tensor.
    pub fn norms(&self) -> [Ptr<f32>; 2] {
        self.layout.scratch.norms.map(|offset| self.scratch::<u8>().field(offset))
    }

    /// Launches a multi-tensor kernel over every chunk.
    ///
    /// # Safety
    /// `args` holds only this launcher's addresses and ones that its call checked, and the call
    /// set the columns that the kernel reads to types that it takes.
    pub unsafe fn over_chunks<A>(&self, kernel: &'static Kernel<A>, args: A) -> Result<()> {
        let blocks = self.chunk_count() * kernel.entry.bounds.blocks_per_chunk;
        // SAFETY: the caller's conditions, and this is the grid that the contract asks for.
        unsafe { self.stream.launch(kernel, blocks, args) }
    }

    /// The first pass of a norm of `x·factor`. Leaves sums of squares in the first
    /// [`Self::partials`] and, with `maxima`, largest magnitudes in the second.
    ///
    /// # Safety
    /// As for [`Self::over_chunks`], and column `x` holds no `f64`.
    pub unsafe fn norm_partials(
        &self,
        x: Slot,
        factor: Scalar,
        skip: Flag,
        maxima: bool,
    ) -> Result<()> {
        let kernel = if maxima { &list::both_norms::partials } else { &list::l2_norm::partials };
        let (chunks, chunk_count, [squares, maxima]) =
            (self.chunks(), self.chunk_count(), self.partials());
        let args =
            NormArgs { chunks, chunk_count, x: self.column(x), factor, skip, squares, maxima };
        // SAFETY: the caller's conditions, and the scratch has room for each chunk.
        unsafe { self.over_chunks(kernel, args) }
    }

    /// The job that finishes what [`Self::norm_partials`] began, into the matching scratch of
    /// [`Self::norms`].
    pub fn norm_job(&self, kind: NormKind) -> NormJob {
        let which = usize::from(kind == NormKind::Max);
        NormJob {
            kind,
            partials: self.partials()[which],
            total: None,
            per_tensor: Some(self.norms()[which]),
        }
    }

    /// The second pass of one or two norms.
    ///
    /// # Safety
    /// Earlier launches wrote `partials_per_chunk` values a chunk for each job, and the outputs
    /// are this launcher's or were checked by its call.
    pub unsafe fn combine(
        &self,
        first: NormJob,
        second: Option<NormJob>,
        partials_per_chunk: u32,
        overflow: Flag,
    ) -> Result<()> {
        let args = CombineArgs {
            jobs: [first, second.unwrap_or(first)],
            partials_per_chunk,
            tensors: self.tensors(),
            first_chunks: self.layout.first_chunks.ptr(self.stream),
            long_tensors: self.layout.long_tensors.ptr(self.stream),
            long_count: self.layout.long_tensors.len() as u32,
            overflow,
        };
        let blocks = args.blocks_per_job() * (1 + u32::from(second.is_some()));
        // SAFETY: the caller's conditions, and the rest comes from the layout.
        unsafe { self.stream.launch(&list::norm::combine, blocks, args) }
    }
}
