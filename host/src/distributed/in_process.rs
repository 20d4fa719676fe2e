//! Collectives between threads, through the host's memory.

use std::fmt;
use std::iter::zip;
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Mutex, PoisonError};

use super::{Communicator, check_rank};
use crate::{Error, Result, Stream, ViewMut};

/// A [`Communicator`] for testing, whose ranks are threads. They may use any devices, emulators
/// included, and may share one. Clones are handles to the same rank.
///
/// It is slow: each call waits for the stream and copies through the host, so with several ranks
/// a graph cannot hold it. Sums are in the order of ranks. Unlike NCCL, it gives an error rather
/// than a hang if the ranks' calls differ or a rank has been dropped.
#[derive(Clone)]
pub struct InProcess {
    rank: usize,
    size: usize,
    /// To and from each rank, this one included.
    links: Arc<Mutex<Vec<Link>>>,
}

type Link = (Sender<Arc<Message>>, Receiver<Arc<Message>>);

struct Message {
    call: Call,
    values: Vec<f32>,
    /// For each view of a broadcast, its bytes if the sender is its root.
    bytes: Vec<Vec<u8>>,
}

#[derive(PartialEq)]
enum Call {
    Sum { len: usize, root: Option<usize> },
    Broadcast { roots_and_lengths: Vec<(usize, usize)> },
}

impl InProcess {
    /// The ends of `size` ranks, in order. Give each to its own thread.
    pub fn group(size: usize) -> Vec<Self> {
        let mut receivers: Vec<Vec<_>> = (0..size).map(|_| Vec::new()).collect();
        let mut connect = |to: usize| {
            let (sender, receiver) = mpsc::channel();
            receivers[to].push(receiver);
            sender
        };
        let senders: Vec<Vec<_>> =
            (0..size).map(|_| (0..size).map(&mut connect).collect()).collect();
        let end = |(rank, (senders, receivers))| Self {
            rank,
            size,
            links: Arc::new(Mutex::new(zip(senders, receivers).collect())),
        };
        zip(senders, receivers).enumerate().map(end).collect()
    }

    /// Every rank's message, in order.
    fn meet(&self, message: Message) -> Result<Vec<Arc<Message>>> {
        let links = self.links.lock().unwrap_or_else(PoisonError::into_inner);
        let message = Arc::new(message);
        // A rank that has gone is noticed below.
        links.iter().for_each(|(sender, _)| drop(sender.send(message.clone())));
        let received: Vec<_> = links.iter().map(|(_, receiver)| receiver.recv()).collect();
        let all = received.into_iter().enumerate();
        let all = all.map(|(rank, message)| message.map_err(|_| Error::RankFailed { rank }));
        let all = all.collect::<Result<Vec<_>>>()?;
        match all.iter().position(|message| message.call != all[0].call) {
            Some(rank) => Err(Error::RanksDiffer { rank, what: "the call that it is making" }),
            None => Ok(all),
        }
    }
}

impl Communicator for InProcess {
    fn rank(&self) -> usize {
        self.rank
    }

    fn size(&self) -> usize {
        self.size
    }

    fn sum(&self, stream: &Stream, mut view: ViewMut<'_, f32>, root: Option<usize>) -> Result<()> {
        check_rank("root", root.unwrap_or(0), self.size)?;
        if self.size == 1 {
            return Ok(());
        }
        let (call, values) = (Call::Sum { len: view.len(), root }, view.view().to_vec(stream)?);
        let all = self.meet(Message { call, values, bytes: Vec::new() })?;
        if root.is_some_and(|root| root != self.rank) {
            return Ok(());
        }
        let mut sums = all[0].values.clone();
        for message in &all[1..] {
            zip(&mut sums, &message.values).for_each(|(sum, value)| *sum += value);
        }
        view.copy_from(stream, &sums)
    }

    fn broadcast(
        &self,
        stream: &Stream,
        views: &mut dyn Iterator<Item = (usize, ViewMut<'_, u8>)>,
    ) -> Result<()> {
        let views = views.map(|(root, view)| Ok((check_rank("root", root, self.size)?, view)));
        let views = views.collect::<Result<Vec<_>>>()?;
        if self.size == 1 {
            return Ok(());
        }
        let roots_and_lengths = views.iter().map(|(root, view)| (*root, view.len())).collect();
        let bytes = views.iter().map(|(root, view)| match *root == self.rank {
            true => view.view().to_vec(stream),
            false => Ok(Vec::new()),
        });
        let (call, bytes) = (Call::Broadcast { roots_and_lengths }, bytes.collect::<Result<_>>()?);
        let all = self.meet(Message { call, values: Vec::new(), bytes })?;
        let mut views = views.into_iter().enumerate();
        views.try_for_each(|(at, (root, mut view))| view.copy_from(stream, &all[root].bytes[at]))
    }
}

impl fmt::Debug for InProcess {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "InProcess(rank {} of {})", self.rank, self.size)
    }
}
