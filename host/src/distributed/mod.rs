//! Training on several devices, with one *rank*, a thread or a process, for each.
//!
//! Every rank has all the parameters and its own gradients, and builds the same optimizer with
//! [`data_parallel`](crate::OptimizerBuilder::data_parallel) or
//! [`sharded`](crate::OptimizerBuilder::sharded). All ranks must then call `step`, `save` and
//! `load` in the same order, and change settings alike.
//!
//! GPUs talk through `Nccl`, with the `nccl` feature. [`InProcess`] is for tests:
//!
//! ```
//! use fusedstep::distributed::{Communicator, InProcess};
//! use fusedstep::{Buffer, Device, Optimizer, Sgd, Stream, Update};
//!
//! fn train(ranks: impl Communicator) -> fusedstep::Result<Vec<f32>> {
//!     let stream = Stream::new(&Device::emulator())?;
//!     let mut weight = Buffer::from_slice(&stream, &[1.0_f32])?;
//!     let grad = Buffer::from_slice(&stream, &[ranks.rank() as f32])?;
//!     let builder = Optimizer::builder(&stream).group("all", Sgd::new(0.5), [("w", &weight)]);
//!     let mut sgd = builder.sharded(ranks).build()?;
//!     sgd.step(&stream, [Update::new(&mut weight, &grad)])?;
//!     weight.to_vec(&stream)
//! }
//!
//! let threads = InProcess::group(2).into_iter().map(|ranks| std::thread::spawn(|| train(ranks)));
//! for thread in threads.collect::<Vec<_>>() {
//!     assert_eq!(thread.join().unwrap()?, [0.75]);
//! }
//! # Ok::<(), fusedstep::Error>(())
//! ```

mod exchange;
mod in_process;
#[cfg(feature = "nccl")]
mod nccl;
mod peers;
mod shares;

pub(crate) use self::exchange::Exchange;
pub use self::in_process::InProcess;
#[cfg(feature = "nccl")]
pub use self::nccl::{Nccl, NcclId};
pub(crate) use self::peers::{Fingerprint, Peers};
pub(crate) use self::shares::{Mode, Shares};
use crate::plan::collect_tensors;
use crate::{Error, Result, Stream, TensorMut, ViewMut, settings};

/// The collective operations, as one rank calls them.
///
/// All ranks make the same calls in the same order, with the same lengths and roots. A call takes
/// effect in the order of `stream`, and need not wait for it. A view may be refused on any other
/// stream.
pub trait Communicator: Send + Sync + 'static {
    /// This rank's number, from 0.
    fn rank(&self) -> usize;

    /// The number of ranks.
    fn size(&self) -> usize;

    /// Replaces `values` by their sum over all ranks: on `root` alone or, without one, with the
    /// same bits on every rank.
    fn sum(&self, stream: &Stream, values: ViewMut<'_, f32>, root: Option<usize>) -> Result<()>;

    /// Replaces each view's bytes by those on the rank that it is paired with.
    fn broadcast(
        &self,
        stream: &Stream,
        views: &mut dyn Iterator<Item = (usize, ViewMut<'_, u8>)>,
    ) -> Result<()>;
}

/// Gives every rank the `tensors` of rank 0, so that all can start from the same parameters.
/// Waits for all ranks, and for the copy.
///
/// # Errors
/// It fails on all ranks or none: [`Error::RanksDiffer`] unless the tensors' lengths and types
/// match, and [`Error::RankFailed`] for another's error.
pub fn copy_from_first<'t>(
    stream: &Stream,
    ranks: &impl Communicator,
    tensors: impl IntoIterator<Item = impl Into<TensorMut<'t>>>,
) -> Result<()> {
    let tensors = collect_tensors(tensors.into_iter().map(|tensor| tensor.into().0));
    let checked = tensors.and_then(|tensors| {
        for (index, given) in tensors.iter().enumerate() {
            let tensor = format!("tensor {index}");
            given.region.require_suits(stream, &tensor)?;
            if !given.contiguous {
                return Err(Error::NotContiguous { tensor });
            }
        }
        let kinds: Vec<_> = tensors.iter().map(|tensor| (tensor.dtype(), tensor.len())).collect();
        Ok((tensors, vec![Fingerprint::of("its tensors' order, lengths or types", kinds)]))
    });
    let ranks: &dyn Communicator = ranks;
    let peers = Peers::new(stream, ranks)?;
    let tensors = peers.agree(stream, "copy_from_first", checked)?;

    let mut views = tensors.iter().map(|tensor| (0, ViewMut::new(tensor.region.as_bytes())));
    ranks.broadcast(stream, &mut views)?;
    // Dropping `peers` frees memory. With a thread for each GPU, a free between two ranks' launches
    // of one collective can deadlock NCCL, so it comes only once the broadcast has finished.
    stream.synchronize()
}

fn check_rank(setting: &str, rank: usize, size: usize) -> Result<usize> {
    settings::require(setting, rank, rank < size, "less than the number of ranks")
}
