//! Which rank updates which tensors.

use std::ops::Range;

/// How ranks divide an optimizer's work.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Mode {
    DataParallel,
    Sharded,
}

/// Neighbouring tensors whose gradients are summed in one call.
pub struct Share {
    pub tensors: Range<usize>,
    /// The rank that updates them, unless all do.
    pub owner: Option<usize>,
}

/// Every tensor's share, in order, as one rank sees them.
pub struct Shares {
    pub list: Vec<Share>,
    rank: usize,
}

impl Shares {
    /// Sharding lays the tensors' `work` end to end and cuts the total into `size` equal parts. A
    /// tensor goes whole to the part that holds its middle, so its norms and products need no other rank.
    ///
    /// The tensors were added in batches, which end at the indices in `additions`. Each batch is
    /// cut on its own, so adding one moves no earlier tensor's state. Each starts one rank further
    /// on, so that batches of a single tensor do not all go to the same rank.
    pub fn new(
        mode: Mode,
        (work, additions): (&[usize], &[usize]),
        rank: usize,
        size: usize,
    ) -> Self {
        let (mut list, mut first) = (Vec::<Share>::new(), 0);
        for (batch, &end) in additions.iter().enumerate() {
            let total = work[first..end].iter().map(|&own| own as u128).sum::<u128>().max(1);
            let mut start = 0;
            for (index, &own) in (first..).zip(&work[first..end]) {
                let part = ((start + own as u128 / 2) * size as u128 / total) as usize;
                let owner = (mode == Mode::Sharded).then_some((part.min(size - 1) + batch) % size);
                match list.last_mut().filter(|share| share.owner == owner) {
                    Some(share) => share.tensors.end += 1,
                    None => list.push(Share { tensors: index..index + 1, owner }),
                }
                start += own as u128;
            }
            first = end;
        }
        Self { list, rank }
    }

    /// The one rank that keeps a tensor's state, unless all do.
    pub fn owner(&self, tensor: usize) -> Option<usize> {
        self.list[self.list.partition_point(|share| share.tensors.end <= tensor)].owner
    }

    /// Sets the lengths of other ranks' tensors to 0.
    pub fn keep_ours(&self, lengths: &mut [usize]) {
        let theirs = self.list.iter().filter(|share| !self.is_ours(share.owner));
        theirs.for_each(|share| lengths[share.tensors.clone()].fill(0));
    }

    /// Whether this rank keeps the state of a share with this `owner`.
    pub fn is_ours(&self, owner: Option<usize>) -> bool {
        owner.is_none_or(|owner| owner == self.rank)
    }
}
