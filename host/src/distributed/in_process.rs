//! Collectives between threads, through the host's memory.

use std::collections::BTreeMap;
use std::iter::zip;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::{fmt, mem};

use super::{Communicator, check_rank};
use crate::{Error, Result, Stream, ViewMut, settings};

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
    seat: Arc<Seat>,
}

/// The most ranks in a group. Each is a thread, and reads every other's message in each call.
const MAX_RANKS: usize = 4096;

/// One rank's place in a group. Dropping it tells the others that the rank has gone.
struct Seat {
    rank: usize,
    group: Arc<Group>,
    /// Held for a whole call, in case two threads use clones of one rank.
    in_call: Mutex<()>,
}

struct Group {
    round: Mutex<Round>,
    changed: Condvar,
}

/// One collective call, as the ranks arrive at it.
#[derive(Default)]
struct Round {
    number: u64,
    /// By rank.
    posted: BTreeMap<usize, Message>,
    /// The messages of the round before. No rank can be two rounds behind, so those are all it needs.
    finished: Arc<Vec<Message>>,
    /// The first rank that was dropped. No round can finish after that.
    gone: Option<usize>,
}

impl Drop for Seat {
    fn drop(&mut self) {
        lock(&self.group.round).gone.get_or_insert(self.rank);
        self.group.changed.notify_all();
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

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
    /// One handle for each of `size` ranks, in order. Give each to its own thread.
    ///
    /// # Panics
    /// If there are more than 4,096 ranks. [`try_group`](Self::try_group) returns an error instead.
    pub fn group(size: usize) -> Vec<Self> {
        Self::try_group(size).unwrap_or_else(|error| panic!("{error}"))
    }

    /// Like [`group`](Self::group), for a `size` that comes from outside the program.
    ///
    /// # Errors
    /// [`Error::InvalidSetting`] if there are more than 4,096 ranks.
    pub fn try_group(size: usize) -> Result<Vec<Self>> {
        settings::require("size", size, size <= MAX_RANKS, "at most 4096, the limit on ranks")?;
        let group = Arc::new(Group { round: Mutex::default(), changed: Condvar::new() });
        let seat = |rank| Arc::new(Seat { rank, group: group.clone(), in_call: Mutex::default() });
        Ok((0..size).map(|rank| Self { rank, size, seat: seat(rank) }).collect())
    }

    /// Waits for all ranks, and returns every rank's message, in order.
    fn meet(&self, message: Message) -> Result<Arc<Vec<Message>>> {
        let (_in_call, group) = (lock(&self.seat.in_call), &self.seat.group);
        let mut round = lock(&group.round);
        let number = round.number;
        round.posted.insert(self.rank, message);
        if round.posted.len() == self.size && round.gone.is_none() {
            round.finished = Arc::new(mem::take(&mut round.posted).into_values().collect());
            round.number += 1;
            group.changed.notify_all();
        }
        let waiting = |round: &mut Round| round.number == number && round.gone.is_none();
        let round =
            group.changed.wait_while(round, waiting).unwrap_or_else(PoisonError::into_inner);
        if let Some(rank) = round.gone.filter(|_| round.number == number) {
            return Err(Error::RankFailed { rank });
        }
        let all = round.finished.clone();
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
