//! What the ranks' hosts tell each other. Every call here waits for the stream and for all ranks.

use std::fmt::Debug;
use std::ops::{Deref, Range};
use std::sync::Arc;

use super::{Communicator, check_rank};
use crate::memory::Array;
use crate::{Error, Result, Stream, TensorRef, ViewMut};

/// The most that passes between hosts at once.
const MESSAGE_BYTES: usize = 1 << 20;

/// How much of a tensor is on the host at once while its checksum is taken.
const CHECKSUM_PIECE_BYTES: usize = 4 << 20;

/// Something that must be the same on all ranks, and what an error calls it.
pub struct Fingerprint(&'static str, u32);

impl Fingerprint {
    /// A checksum of the value's text, which gives floats exactly.
    pub fn of(what: &'static str, value: impl Debug) -> Self {
        Self(what, crc32fast::hash(format!("{value:?}").as_bytes()))
    }

    /// A checksum of every bit of `tensors`, which are copied to the host a piece at a time.
    /// A summary such as a norm would miss weights that differ only in their order or signs.
    pub fn of_bits(what: &'static str, stream: &Stream, tensors: &[TensorRef<'_>]) -> Result<Self> {
        let mut hasher = crc32fast::Hasher::new();
        for bytes in tensors.iter().map(|tensor| tensor.region.as_bytes()) {
            for start in (0..bytes.len()).step_by(CHECKSUM_PIECE_BYTES) {
                let end = bytes.len().min(start + CHECKSUM_PIECE_BYTES);
                hasher.update(&bytes.slice(start..end)?.to_vec(stream)?);
            }
        }
        Ok(Self(what, hasher.finalize()))
    }
}

/// Whether a rank succeeded, as 1 or 0, and then its fingerprints. The size is fixed, so that ranks
/// that have failed or are in different calls still make the same transfer.
type Verdict = [u32; 8];

/// A communicator, with the memory for the hosts' messages.
pub struct Peers<C = Arc<dyn Communicator>> {
    pub communicator: C,
    pub rank: usize,
    pub size: usize,
    /// A communicator moves only device memory, so messages pass through this.
    buffer: Array<u8>,
}

impl<C: Deref<Target = dyn Communicator>> Peers<C> {
    pub fn new(stream: &Stream, communicator: C) -> Result<Self> {
        let size = communicator.size();
        let rank = check_rank("rank", communicator.rank(), size)?;
        let bytes = MESSAGE_BYTES.max(size.saturating_mul(size_of::<Verdict>()));
        let buffer = Array::zeroed(stream, "messages between ranks", bytes)?;
        Ok(Self { communicator, rank, size, buffer })
    }

    /// Replaces `bytes` by those of `root`.
    pub fn copy_from(&self, stream: &Stream, root: usize, bytes: &mut [u8]) -> Result<()> {
        for piece in bytes.chunks_mut(MESSAGE_BYTES) {
            self.deliver(stream, root..root + 1, piece)?;
        }
        Ok(())
    }

    /// Returns `outcome` if it is `Ok` on every rank with the same fingerprints. Otherwise every
    /// rank gets an error, and none is left waiting for another.
    pub fn agree<T>(
        &self,
        stream: &Stream,
        call: &'static str,
        outcome: Result<(T, Vec<Fingerprint>)>,
    ) -> Result<T> {
        let call = Fingerprint::of("the call that it is making", call);
        let prints: Vec<_> =
            [&call].into_iter().chain(outcome.iter().flat_map(|(_, prints)| prints)).collect();
        let mut verdicts = vec![Verdict::default(); self.size];
        let [succeeded, sums @ ..] = &mut verdicts[self.rank];
        *succeeded = outcome.is_ok().into();
        prints.iter().enumerate().for_each(|(index, print)| sums[index] = print.1);
        let delivered = self.deliver(stream, 0..self.size, bytemuck::cast_slice_mut(&mut verdicts));

        let objection = |(rank, verdict): (usize, &Verdict)| {
            if verdict[0] == 0 {
                return Some(Error::RankFailed { rank });
            }
            let differs = (1..).zip(&prints).find(|&(at, _)| verdict[at] != verdicts[0][at]);
            differs.map(|(_, print)| Error::RanksDiffer { rank, what: print.0 })
        };
        let objection = verdicts.iter().enumerate().find_map(objection);
        let (value, _) = outcome?;
        delivered?;
        objection.map_or(Ok(value), Err)
    }

    /// Cuts `bytes` into an equal part for each of `roots`, and replaces each by that rank's.
    fn deliver(&self, stream: &Stream, roots: Range<usize>, bytes: &mut [u8]) -> Result<()> {
        let mut buffer = ViewMut::new(self.buffer.view(0..bytes.len()));
        buffer.copy_from(stream, bytes)?;
        let parts = buffer.view_mut().split(vec![bytes.len() / roots.len(); roots.len()])?;
        self.communicator.broadcast(stream, &mut roots.zip(parts))?;
        bytes.copy_from_slice(&buffer.view().to_vec(stream)?);
        Ok(())
    }
}
