//! What the ranks' hosts tell each other. Every call here waits for the stream and for all ranks.

use std::fmt::Debug;
use std::ops::{Deref, Range};
use std::sync::Arc;

use super::{Communicator, check_rank};
use crate::memory::Array;
use crate::{Error, Result, Stream, ViewMut};

/// The most that passes between hosts at once.
const POSTBOX_BYTES: usize = 1 << 20;

/// Something that must be the same on all ranks, and what an error calls it.
pub struct Fingerprint(&'static str, u32);

impl Fingerprint {
    /// A checksum of the value's text, which gives floats exactly.
    pub fn of(what: &'static str, value: impl Debug) -> Self {
        Self(what, crc32fast::hash(format!("{value:?}").as_bytes()))
    }
}

/// A rank's word for its own success, and then its fingerprints. The size is fixed, so that ranks
/// that have failed or are in different calls still make the same transfer.
type Verdict = [u32; 8];

pub struct Peers<C = Arc<dyn Communicator>> {
    pub communicator: C,
    pub rank: usize,
    pub size: usize,
    postbox: Array<u8>,
}

impl<C: Deref<Target = dyn Communicator>> Peers<C> {
    pub fn new(stream: &Stream, communicator: C) -> Result<Self> {
        let size = communicator.size();
        let rank = check_rank("rank", communicator.rank(), size)?;
        let bytes = POSTBOX_BYTES.max(size.saturating_mul(size_of::<Verdict>()));
        let postbox = Array::zeroed(stream, "messages between ranks", bytes)?;
        Ok(Self { communicator, rank, size, postbox })
    }

    /// Replaces `bytes` by those of `root`.
    pub fn copy_from(&self, stream: &Stream, root: usize, bytes: &mut [u8]) -> Result<()> {
        for piece in bytes.chunks_mut(POSTBOX_BYTES) {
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
        let mut postbox = ViewMut::new(self.postbox.view(0..bytes.len()));
        postbox.copy_from(stream, bytes)?;
        let parts = postbox.view_mut().split(vec![bytes.len() / roots.len(); roots.len()])?;
        self.communicator.broadcast(stream, &mut roots.zip(parts))?;
        bytes.copy_from_slice(&postbox.view().to_vec(stream)?);
        Ok(())
    }
}
