//! The embedding: a table's rows, looked up by id.

use std::num::NonZeroU64;

use fusedstep_kernels::abi::{
    FAN_IN_BITS, Format, GatherArgs, MAX_SORT_BLOCKS, Occurrence, Operand, Ptr, RADIX, RADIX_BITS,
    RunSumArgs, SortArgs, nodes_before_level, nodes_in_level,
};
use fusedstep_kernels::list::{embedding, embedding_grad};

use super::element_wise::{are_aligned, at_most, launch_over};
use crate::check::{self, Checker, Types};
use crate::settings::{self, settings};
use crate::{Result, Stream, TensorMut, TensorRef, View, ViewMut};

/// The most rows, columns and ids.
const MAX_EXTENT: u32 = 1 << 30;

/// The tensors of an [`Embedding`]'s forward pass.
#[derive(Debug)]
#[non_exhaustive]
pub struct EmbeddingForward<'a> {
    table: TensorRef<'a>,
    ids: View<'a, i32>,
    y: TensorMut<'a>,
}

impl<'a> EmbeddingForward<'a> {
    /// `y` has the table's type, and receives a row for each id.
    pub fn new(
        table: impl Into<TensorRef<'a>>,
        ids: impl Into<View<'a, i32>>,
        y: impl Into<TensorMut<'a>>,
    ) -> Self {
        Self { table: table.into(), ids: ids.into(), y: y.into() }
    }
}

/// The tensors of an [`Embedding`]'s backward pass.
#[derive(Debug)]
#[non_exhaustive]
pub struct EmbeddingBackward<'a> {
    ids: View<'a, i32>,
    dy: TensorRef<'a>,
    dtable: TensorMut<'a>,
    scratch: ViewMut<'a, u8>,
}

impl<'a> EmbeddingBackward<'a> {
    /// `dtable` has the type of `dy`, or `f32`. `scratch` has at least [`Embedding::scratch_bytes`].
    pub fn new(
        ids: impl Into<View<'a, i32>>,
        dy: impl Into<TensorRef<'a>>,
        dtable: impl Into<TensorMut<'a>>,
        scratch: impl Into<ViewMut<'a, u8>>,
    ) -> Self {
        Self { ids: ids.into(), dy: dy.into(), dtable: dtable.into(), scratch: scratch.into() }
    }
}

settings! {
    /// Looks up a table's rows, as `torch.nn.Embedding` does.
    ///
    /// ```text
    /// y[i] = table[ids[i]]       dtable[r] = Σ dy[i], over the i with ids[i] = r
    /// ```
    ///
    /// The sums are made in `f32`, in an order that depends only on the ids, and take little longer when
    /// one id is most of the batch. A row that no id names gets zeros. An id out of range makes its
    /// row of `y` NaN, and all of `dtable`, so that an optimizer skips the step.
    ///
    /// ```
    /// use fusedstep::layers::{Embedding, EmbeddingBackward, EmbeddingForward};
    /// use fusedstep::{Buffer, Device, Stream};
    ///
    /// let stream = Stream::new(&Device::emulator())?;
    /// let tensor = |values: &[f32]| Buffer::from_slice(&stream, values);
    /// let (embedding, table) = (Embedding::new(3, 1), tensor(&[10.0, 20.0, 30.0])?);
    /// let ids = Buffer::from_slice(&stream, &[2, 0, 2])?;
    /// let (mut y, mut dtable) = (tensor(&[0.0; 3])?, tensor(&[0.0; 3])?);
    ///
    /// embedding.forward(&stream, EmbeddingForward::new(&table, &ids, &mut y))?;
    /// assert_eq!(y.to_vec(&stream)?, [30.0, 10.0, 30.0]);
    ///
    /// let dy = tensor(&[1.0, 2.0, 4.0])?;
    /// let mut scratch = Buffer::zeroed(&stream, embedding.scratch_bytes(ids.len())?)?;
    /// embedding.backward(&stream, EmbeddingBackward::new(&ids, &dy, &mut dtable, &mut scratch))?;
    /// assert_eq!(dtable.to_vec(&stream)?, [2.0, 0.0, 5.0]);
    /// # Ok::<(), fusedstep::Error>(())
    /// ```
    pub struct Embedding {
        /// The table's rows, up to 2³⁰. An id is from 0 to one less.
        rows: usize,
        /// The elements in a row, from 1 to 2³⁰. A multiple of 8 is much the fastest.
        width: usize,
    }
}

impl Embedding {
    /// For a table of `rows` × `width`.
    pub fn new(rows: usize, width: usize) -> Self {
        Self { rows, width }
    }

    /// The scratch that a backward pass over up to 2³⁰ `ids` needs: about an eighth of a byte for each
    /// element of `dy`, 17 bytes for each id, and 4 for each row of the table.
    pub fn scratch_bytes(&self, ids: usize) -> Result<usize> {
        Ok(check::scratch_bytes(self.sizes(ids)?.scratch().end))
    }

    /// Queues the forward pass.
    pub fn forward(&self, stream: &Stream, tensors: EmbeddingForward<'_>) -> Result<()> {
        let EmbeddingForward { table, ids, y } = tensors;
        let (Sizes { rows, width, .. }, dtype, len) =
            (self.sizes(ids.len())?, table.dtype(), ids.len() * self.width);
        // The kernel copies two-byte elements, whatever they are part of.
        let parts = NonZeroU64::new(dtype.size() as u64 / 2).unwrap_or(NonZeroU64::MIN);
        let args = Checker::run(stream, |check| {
            Ok(GatherArgs {
                table: check.read("table", table, Types::UpToF32, self.rows * self.width)?,
                ids: check.input("ids", ids, ids.len())?,
                y: check.write("y", y, dtype, len)?,
                len: len as u64 * parts.get(),
                width: width.saturating_mul(parts),
                rows,
            })
        })?;
        let is_wide = args.width.get().is_multiple_of(8) && are_aligned([args.table, args.y]);
        let kernel = if is_wide { &embedding::wide } else { &embedding::narrow };
        // SAFETY: the checker found the types and lengths right and the output apart, and a wide
        // kernel's alignment was just checked.
        unsafe { launch_over(stream, kernel, args.len, args) }
    }

    /// Queues the backward pass, which overwrites all of `dtable`.
    pub fn backward(&self, stream: &Stream, tensors: EmbeddingBackward<'_>) -> Result<()> {
        let EmbeddingBackward { ids, dy, dtable, scratch } = tensors;
        let sizes = self.sizes(ids.len())?;
        let (Sizes { rows, width, len }, layout) = (sizes, sizes.scratch());
        let (ids, dy, dtable, scratch) = Checker::run(stream, |check| {
            Ok((
                check.input("ids", ids, ids.len())?,
                check.read("dy", dy, Types::UpToF32, ids.len() * self.width)?,
                check.write("dtable", dtable, Types::OrF32(dy.dtype()), self.rows * self.width)?,
                check.scratch(scratch, layout.end)?,
            ))
        })?;
        let (sum_nodes, sum_rows) = if self.width.is_multiple_of(8) && are_aligned([dy, dtable]) {
            (&embedding_grad::wide_nodes, &embedding_grad::wide_rows)
        } else {
            (&embedding_grad::narrow_nodes, &embedding_grad::narrow_rows)
        };

        // SAFETY: the checker found the types and lengths right and the outputs apart, and a wide
        // kernel's alignment was just checked. Each launch reads only scratch that earlier ones wrote.
        unsafe {
            let lists = layout.lists.map(|list| scratch.field(list));
            let sorted = sizes.sort(stream, ids, lists, scratch.field(layout.counts))?;
            let (starts, nodes) =
                (scratch.field(layout.starts), Operand::new(scratch, Format::F32));
            let args = RunSumArgs { dy, dtable, sorted, starts, nodes, width, len, rows, level: 0 };
            launch_over(stream, &embedding_grad::starts, u64::from(rows) + 1, args)?;
            for level in 1..sizes.levels() {
                let sums = u64::from(nodes_in_level(len, level)) * width.get();
                launch_over(stream, sum_nodes, sums, RunSumArgs { level, ..args })?;
            }
            launch_over(stream, sum_rows, u64::from(rows) * width.get(), args)
        }
    }

    fn sizes(&self, ids: usize) -> Result<Sizes> {
        let in_range = (1..=MAX_EXTENT as usize).contains(&self.width);
        settings::require("width", self.width, in_range, "a number from 1 to 2^30")?;
        Ok(Sizes {
            rows: at_most("the number of rows", self.rows, MAX_EXTENT)?,
            width: NonZeroU64::new(self.width as u64).unwrap_or(NonZeroU64::MIN),
            len: at_most("the number of ids", ids, MAX_EXTENT)?,
        })
    }
}

/// A call's sizes, each at most [`MAX_EXTENT`].
#[derive(Clone, Copy)]
struct Sizes {
    rows: u32,
    width: NonZeroU64,
    /// The number of ids.
    len: u32,
}

/// Byte offsets in the scratch, which starts with the tree of partial sums.
struct ScratchLayout {
    /// The sort's passes write these two in turn.
    lists: [usize; 2],
    counts: usize,
    starts: usize,
    end: usize,
}

impl Sizes {
    /// The levels of the tree that have any nodes, with level 0.
    fn levels(self) -> u32 {
        self.len.max(1).ilog2() / FAN_IN_BITS + 1
    }

    fn scratch(self) -> ScratchLayout {
        let nodes = nodes_before_level(self.len, self.levels()) as usize;
        let first =
            (4 * nodes * self.width.get() as usize).next_multiple_of(size_of::<Occurrence>());
        let list_bytes = self.len as usize * size_of::<Occurrence>();
        let counts = first + 2 * list_bytes;
        let starts = counts + 4 * (self.len.div_ceil(RADIX).min(MAX_SORT_BLOCKS) * RADIX) as usize;
        let end = starts + 4 * (self.rows as usize + 1);
        ScratchLayout { lists: [first, first + list_bytes], counts, starts, end }
    }

    /// Queues the sort, and returns the one of `lists` that will hold its result.
    ///
    /// # Safety
    /// `ids` has been checked, and the others are those parts of checked scratch.
    unsafe fn sort(
        self,
        stream: &Stream,
        ids: Ptr<i32>,
        mut lists: [Ptr<Occurrence>; 2],
        counts: Ptr<u32>,
    ) -> Result<Ptr<Occurrence>> {
        let Self { rows: largest_id, len, .. } = self;
        let ids_per_block = len.div_ceil(MAX_SORT_BLOCKS).max(1).next_multiple_of(RADIX);
        for shift in (0..=largest_id.max(1).ilog2()).step_by(RADIX_BITS as usize) {
            lists.swap(0, 1);
            let (from, to) = ((shift != 0).then_some(lists[1]), lists[0]);
            let args = SortArgs { ids, from, to, counts, len, ids_per_block, largest_id, shift };
            for kernel in [&embedding_grad::count, &embedding_grad::scatter] {
                // SAFETY: the caller's conditions, and the pass before wrote all of `from`.
                unsafe { stream.launch(kernel, len.div_ceil(ids_per_block), args) }?;
            }
        }
        Ok(lists[0])
    }
}
