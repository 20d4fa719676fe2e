//! Recording work once and replaying it.

use std::fmt;
use std::sync::Arc;

use crate::backend::Recording;
use crate::stream::{CAPTURING, Retained};
use crate::{Device, Error, Result, Stream};

/// Captured work, which replays with one launch: a CUDA graph, or the emulator's equivalent.
///
/// A graph keeps alive every buffer and object that it uses, so it borrows nothing. Between
/// replays, change their contents or set a new learning rate. Step counts, the loss scale and skips
/// advance on the device, with the same bits as without a graph.
///
/// It holds addresses, not variables: after `grad = another_buffer` it still reads the old one.
/// Numbers that a stateless operation takes from the host are fixed at capture.
///
/// A graph is `Send` but not `Sync`: it can move to another thread, but two cannot share it.
///
/// ```
/// use fusedstep::{Buffer, Device, Graph, Optimizer, Sgd, Stream, Update};
///
/// let device = Device::emulator();
/// let stream = Stream::new(&device)?;
/// let mut weight = Buffer::from_slice(&stream, &[1.0_f32])?;
/// let grad = Buffer::from_slice(&stream, &[1.0_f32])?;
/// let mut sgd = Optimizer::builder(&stream).group("all", Sgd::new(0.0), [("w", &weight)]).build()?;
///
/// let graph = Graph::capture(&device, |stream| sgd.step(stream, [Update::new(&mut weight, &grad)]))?;
/// for lr in [0.5, 0.25] {
///     sgd.set_lr(&stream, lr)?;
///     graph.launch(&stream)?;
/// }
/// assert_eq!(weight.to_vec(&stream)?, [0.25]);
/// # Ok::<(), fusedstep::Error>(())
/// ```
pub struct Graph {
    recording: Box<dyn Recording>,
    _memory: Vec<Retained>,
    before_replay: Vec<Arc<BeforeReplay>>,
    device: Device,
}

/// What an object needs done before each replay of its work, on the stream that will replay it. An
/// error stops the replay. A capturing stream takes one through [`Stream::retain`].
pub(crate) struct BeforeReplay(pub Box<Hook>);

type Hook = dyn Fn(&Stream) -> Result<()> + Send + Sync;

impl Graph {
    /// Records what `work` queues on the stream that it is given, without running it.
    ///
    /// # Errors
    /// Whatever `work` returns, which may be its own [`Error::external`]. Inside it, allocating,
    /// copying to or from the host, changing settings and using another stream fail with
    /// [`Error::Capturing`].
    pub fn capture(device: &Device, work: impl FnOnce(&Stream) -> Result<()>) -> Result<Self> {
        if CAPTURING.get().is_some() {
            return Err(Error::Capturing { action: "starting another capture" });
        }
        let stream = Stream::for_capture(device)?;
        let mut capture = Capture::begin(&stream)?;
        work(&stream)?;
        let recording = capture.end()?;
        drop(capture);
        let memory = stream.into_retained();
        let before_replay = memory.iter().filter_map(|kept| kept.clone().downcast().ok()).collect();
        Ok(Self { recording, _memory: memory, before_replay, device: device.clone() })
    }

    /// Queues one replay.
    ///
    /// # Errors
    /// [`Error::GraphOutdated`], [`Error::AverageSwappedIn`], [`Error::PartlyLoaded`] or
    /// [`Error::StateForOtherWeights`] if it holds an optimizer's step that would now be wrong.
    pub fn launch(&self, stream: &Stream) -> Result<()> {
        self.device.require_same(stream.device(), "the graph")?;
        let queue = stream.eager("launching a graph")?;
        self.before_replay.iter().try_for_each(|hook| hook.0(stream))?;
        // SAFETY: the device is the same, and `_memory` holds all that the launches use, except
        // raw views, whose maker vouched for them.
        unsafe { self.recording.replay(queue) }
    }
}

impl fmt::Debug for Graph {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Graph").field("device", &self.device).finish_non_exhaustive()
    }
}

/// Ends a capture even if the work fails or panics.
struct Capture<'a> {
    stream: &'a Stream,
    ended: bool,
}

impl<'a> Capture<'a> {
    fn begin(stream: &'a Stream) -> Result<Self> {
        stream.queue()?.begin_capture()?;
        CAPTURING.set(Some(stream.id()));
        Ok(Self { stream, ended: false })
    }

    fn end(&mut self) -> Result<Box<dyn Recording>> {
        self.ended = true;
        CAPTURING.set(None);
        self.stream.queue()?.end_capture()
    }
}

impl Drop for Capture<'_> {
    fn drop(&mut self) {
        if !self.ended {
            let _ = self.end();
        }
    }
}
