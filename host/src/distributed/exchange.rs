//! The traffic of a step: gradients, then the decision, then parameters. None of it waits.

use std::ops::Range;

use fusedstep_kernels::abi::{CHUNK_LEN, ContributeArgs, Format, Operand, Ptr, TallyArgs};
use fusedstep_kernels::list;

use super::{Communicator, Mode, Shares};
use crate::memory::{Array, LINE_BYTES};
use crate::plan::{Launcher, Slot};
use crate::{Result, Stream, View, ViewMut};

/// Where one share's gradients are summed.
struct Bucket {
    owner: Option<usize>,
    chunks: Range<u32>,
    /// Its elements in [`Exchange::sums`].
    elements: Range<usize>,
}

/// The memory that ranks sum. Gradients are copied into it as `f32`, so the calls are few, and the
/// same on every rank whatever types its gradients have and whichever it lacks.
pub struct Exchange {
    pub shares: Shares,
    /// This rank's own buckets, and then one more, which is reused for each other rank's share.
    sums: Array<f32>,
    buckets: Vec<Bucket>,
    /// Where each tensor starts in `sums`.
    starts: Vec<usize>,
    /// The squared norm, and then each tensor's votes: the number of ranks that had its gradient.
    tally: Array<f32>,
    /// Whether this rank adds its squared norm to the tally. Without sharding every rank has the
    /// whole norm, so only rank 0 does.
    adds_norm: bool,
    /// One over the number of ranks.
    weight: f32,
}

impl Exchange {
    pub fn new(
        stream: &Stream,
        (mode, shares): (Mode, Shares),
        lengths: &[usize],
        rank: usize,
        size: usize,
    ) -> Result<Self> {
        const WHAT: &str = "the gradients that ranks sum";
        let room = |len: &usize| len.next_multiple_of(LINE_BYTES / size_of::<f32>());
        let ours = shares.list.iter().filter(|share| shares.is_ours(share.owner));
        let own_len = ours.flat_map(|share| &lengths[share.tensors.clone()]).map(room).sum();

        let (mut buckets, mut starts, mut chunk) = (Vec::new(), Vec::new(), 0);
        let mut own_end = 0;
        for share in &shares.list {
            let first = if shares.is_ours(share.owner) { own_end } else { own_len };
            let (first_chunk, mut end) = (chunk, first);
            for len in &lengths[share.tensors.clone()] {
                starts.push(end);
                end += room(len);
                chunk += len.div_ceil(CHUNK_LEN as usize) as u32;
            }
            if shares.is_ours(share.owner) {
                own_end = end;
            }
            let (chunks, elements) = (first_chunk..chunk, first..end);
            buckets.push(Bucket { owner: share.owner, chunks, elements });
        }
        let len = buckets.iter().map(|bucket| bucket.elements.end).max().unwrap_or(0);
        for kernel in [&list::ranks::contribute.entry, &list::ranks::tally.entry] {
            stream.device().backend().load(kernel)?;
        }
        Ok(Self {
            sums: Array::zeroed(stream, WHAT, len)?,
            tally: Array::zeroed(stream, WHAT, 1 + lengths.len())?,
            adds_norm: mode == Mode::Sharded || rank == 0,
            weight: 1.0 / size as f32,
            shares,
            buckets,
            starts,
        })
    }

    /// Where a tensor's gradient is summed. On the rank that updates it, the average stays there.
    pub fn average(&self, tensor: usize) -> Operand {
        let start = self.starts[tensor];
        Operand::new(Ptr::new(self.sums.view(start..start).address()), Format::F32)
    }

    /// For each tensor, the ranks that had a gradient, once [`Self::sum_norms`] has run.
    pub fn votes(&self, stream: &Stream) -> Ptr<f32> {
        self.tally.ptr(stream).at(1)
    }

    /// Queues the averaging of the gradients.
    ///
    /// # Safety
    /// `given` is for the lengths that this was made for. Its call set [`Slot::X`], without
    /// `f64`, and [`Slot::OUT`] holds each tensor's [`Self::average`].
    pub unsafe fn average_grads(
        &self,
        ranks: &dyn Communicator,
        given: &Launcher<'_>,
    ) -> Result<()> {
        let (stream, kernel) = (given.stream, &list::ranks::contribute);
        stream.retain(self.sums.allocation());
        for bucket in self.buckets.iter().filter(|bucket| !bucket.chunks.is_empty()) {
            let args = ContributeArgs {
                chunks: given.chunks().at(bucket.chunks.start as usize),
                grad: given.column(Slot::X),
                out: given.column(Slot::OUT),
                weight: self.weight,
            };
            let blocks = bucket.chunks.len() as u32 * kernel.entry.bounds.blocks_per_chunk;
            // SAFETY: the caller's conditions, and one share's outputs do not overlap.
            unsafe { stream.launch(kernel, blocks, args) }?;
            ranks.sum(
                stream,
                ViewMut::new(self.sums.view(bucket.elements.clone())),
                bucket.owner,
            )?;
        }
        Ok(())
    }

    /// Queues the sums of the votes and of the squared norms, and returns where the second is.
    /// An overflow anywhere makes it infinite or NaN everywhere.
    ///
    /// # Safety
    /// `given` is as for [`Self::average_grads`], and an earlier launch left a sum of squares for
    /// each of `own`'s chunks in its first partials.
    pub unsafe fn sum_norms(
        &self,
        ranks: &dyn Communicator,
        given: &Launcher<'_>,
        own: &Launcher<'_>,
    ) -> Result<Ptr<f32>> {
        let stream = given.stream;
        let args = TallyArgs {
            squares: own.partials()[0],
            count: if self.adds_norm { own.chunk_count() } else { 0 },
            total: self.tally.ptr(stream),
            tensors: given.tensors(),
            grad: given.column(Slot::X),
            votes: self.votes(stream),
        };
        // SAFETY: the caller's conditions, and the tally has room for a vote on each tensor.
        unsafe { stream.launch(&list::ranks::tally, 1, args) }?;
        ranks.sum(stream, ViewMut::new(self.tally.view(0..self.tally.len())), None)?;
        Ok(args.total)
    }

    /// Queues a copy of each sharded parameter from its owner to the other ranks. `param` gives
    /// one's bytes, which the caller has borrowed for writing.
    pub fn gather_params<'t>(
        &self,
        ranks: &dyn Communicator,
        stream: &Stream,
        param: impl Fn(usize) -> View<'t, u8>,
    ) -> Result<()> {
        let owned = self.shares.list.iter().flat_map(|share| {
            share.tensors.clone().filter_map(|tensor| Some((share.owner?, param(tensor))))
        });
        let mut views = owned
            .filter(|(_, bytes)| !bytes.is_empty())
            .map(|(owner, bytes)| (owner, ViewMut::new(bytes)))
            .peekable();
        if views.peek().is_some() { ranks.broadcast(stream, &mut views) } else { Ok(()) }
    }
}
