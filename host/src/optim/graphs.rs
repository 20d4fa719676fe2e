//! Keeps the steps that graphs have captured in line with the optimizer.
//!
//! A change of settings stays on the host until just before the next step or replay, so that any
//! number of changes cost one upload. A [`Graph`](crate::Graph) calls back before each replay to
//! make that upload, and to refuse a replay that would be wrong. Another library's graph cannot,
//! so once one has captured a step, changes are uploaded at once.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use crate::backend::Queue;
use crate::graph::BeforeReplay;
use crate::memory::Upload;
use crate::{Error, Plan, Result, Stream};

/// What an optimizer knows of the graphs that hold its step.
pub struct Graphs {
    shared: Arc<Shared>,
    /// Whether another library's graph has captured a step.
    foreign: bool,
}

/// What the optimizer shares with the graphs that have been captured since it last gained state.
struct Shared {
    /// Every table of settings.
    tables: Vec<Arc<dyn Upload>>,
    outdated: AtomicBool,
    average_swapped_in: AtomicBool,
    partly_loaded: AtomicBool,
}

impl Graphs {
    pub fn new(tables: Vec<Arc<dyn Upload>>) -> Self {
        let (outdated, average_swapped_in, partly_loaded) = Default::default();
        Self {
            shared: Arc::new(Shared { tables, outdated, average_swapped_in, partly_loaded }),
            foreign: false,
        }
    }

    /// Prepares for a step of `plan` that `stream` is capturing.
    pub fn capture(&mut self, stream: &Stream, plan: &Plan) -> Result<()> {
        if stream.retains() {
            let shared = self.shared.clone();
            // SAFETY: a graph replays only on a queue of its own device that is not capturing.
            let before_replay =
                move |stream: &Stream| unsafe { shared.before_replay(stream.queue()?) };
            stream.retain(&Arc::new(BeforeReplay(Box::new(before_replay))));
        } else if !self.foreign {
            // `stream` would record the upload instead of making it, so it needs another queue.
            let queue = stream.device().backend().new_queue()?;
            plan.hold(stream, &*queue)?;
            // SAFETY: the queue is new, and `hold` checked its device.
            unsafe { self.upload(&*queue) }?;
            queue.synchronize()?;
            self.foreign = true;
        }
        Ok(())
    }

    /// Queues an upload of the settings that have changed.
    ///
    /// # Safety
    /// `queue` is of the optimizer's device, and is not capturing.
    pub unsafe fn upload(&self, queue: &dyn Queue) -> Result<()> {
        // SAFETY: the caller's conditions.
        unsafe { self.shared.upload(queue) }
    }

    /// Whether a step can run without a call to [`Self::upload`].
    pub fn replays_unseen(&self) -> bool {
        self.foreign
    }

    /// Fails if there is a graph that [`Self::outdate`] could not stop.
    pub fn require_none_foreign(&self, action: &'static str) -> Result<()> {
        if self.foreign { Err(Error::CapturedElsewhere { action }) } else { Ok(()) }
    }

    /// Stops the graphs so far from replaying, because their tables lack some of the state.
    pub fn outdate(&mut self, tables: Vec<Arc<dyn Upload>>) {
        self.shared.outdated.store(true, Ordering::Relaxed);
        *self = Self::new(tables);
    }

    pub fn set_partly_loaded(&self, partly_loaded: bool) {
        self.shared.partly_loaded.store(partly_loaded, Ordering::Relaxed);
    }

    pub fn set_average_swapped_in(&self, swapped_in: bool) {
        self.shared.average_swapped_in.store(swapped_in, Ordering::Relaxed);
    }
}

impl Shared {
    /// # Safety
    /// As for [`Graphs::upload`].
    unsafe fn upload(&self, queue: &dyn Queue) -> Result<()> {
        // SAFETY: the caller's conditions.
        self.tables.iter().try_for_each(|table| unsafe { table.upload(queue) })
    }

    /// # Safety
    /// As for [`Graphs::upload`].
    unsafe fn before_replay(&self, queue: &dyn Queue) -> Result<()> {
        if self.outdated.load(Ordering::Relaxed) {
            return Err(Error::GraphOutdated);
        }
        if self.partly_loaded.load(Ordering::Relaxed) {
            return Err(Error::PartlyLoaded);
        }
        if self.average_swapped_in.load(Ordering::Relaxed) {
            return Err(Error::AverageSwappedIn);
        }
        // SAFETY: the caller's conditions.
        unsafe { self.upload(queue) }
    }
}
