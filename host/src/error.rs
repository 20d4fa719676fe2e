//! The errors of every call.

use std::path::PathBuf;

use crate::{DType, State};

/// The result of every fallible call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call was refused. Bad input is reported before anything is written.
///
/// A `tensor` field says which tensor is meant, as in "`grad` of `head.weight`".
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum Error {
    /// There is no GPU to open.
    #[error("cannot open GPU {ordinal}: {reason}; or use `Device::emulator()`")]
    #[non_exhaustive]
    NoGpu { ordinal: u32, reason: String },

    /// The GPU is older than Ampere.
    #[error("{name} has compute capability {major}.{minor}; use a GPU with 8.0 or later")]
    #[non_exhaustive]
    GpuTooOld { name: String, major: i32, minor: i32 },

    /// The driver cannot compile the kernels.
    #[error("the NVIDIA driver supports CUDA {found}; upgrade it to one for {needed} or later")]
    #[non_exhaustive]
    DriverTooOld { found: String, needed: String },

    /// An allocation failed.
    #[error("out of memory on {device} for {what} ({bytes} bytes); free some, or use less")]
    #[non_exhaustive]
    OutOfMemory { what: &'static str, bytes: u128, device: String },

    /// The CUDA driver refused a call, or reported a fault in earlier work.
    #[error("{call} failed with {name} ({code}): {detail}")]
    #[non_exhaustive]
    Driver { call: &'static str, code: i32, name: String, detail: String },

    /// The emulator caught a fault in a kernel.
    #[error("kernel {kernel} failed on the emulator: {detail}; please report this as a bug")]
    #[non_exhaustive]
    Emulator { kernel: &'static str, detail: String },

    /// A hyperparameter is NaN or out of range.
    #[error("{setting} is {value}; set it to {expected}")]
    #[non_exhaustive]
    InvalidSetting { setting: String, value: String, expected: &'static str },

    /// A tensor has the wrong number of elements.
    #[error("{tensor} has {found} elements; pass one with {expected}")]
    #[non_exhaustive]
    LengthMismatch { tensor: String, found: usize, expected: usize },

    /// A tensor's length is not a multiple of the width of its rows.
    #[error("{tensor} has {len} elements; pass a whole number of rows of {width}")]
    #[non_exhaustive]
    NotWholeRows { tensor: String, len: usize, width: usize },

    /// A list has the wrong number of tensors.
    #[error("the list has {found} tensors; pass all {expected}, in their original order")]
    #[non_exhaustive]
    CountMismatch { found: usize, expected: usize },

    /// A tensor's type does not suit the operation or the other tensors.
    #[error("{tensor} is {found}; pass {expected}")]
    #[non_exhaustive]
    WrongType { tensor: String, found: DType, expected: &'static str },

    /// A tensor or an object is on another device than the stream.
    #[error("{tensor} is on {found} but the stream is on {expected}; keep them on one device")]
    #[non_exhaustive]
    WrongDevice { tensor: String, found: String, expected: String },

    /// Another library lent a tensor for one stream, and it was used on another.
    #[error(
        "{tensor} was lent for work on another stream; use it on that stream, and outside any graph"
    )]
    #[non_exhaustive]
    WrongStream { tensor: String },

    /// Two tensors share memory, and one of them would be written.
    #[error(
        "{first} and {second} overlap; list tied weights once, and give each output its own memory"
    )]
    #[non_exhaustive]
    Overlap { first: String, second: String },

    /// A tensor's [layout](crate::TensorRef::with_layout) is not dense and row-major.
    #[error("{tensor} is not contiguous; pass a dense, row-major copy")]
    #[non_exhaustive]
    NotContiguous { tensor: String },

    /// A parameter is not the one that the optimizer has at that position.
    #[error(
        "{tensor} is not at the address it was registered with; pass parameters in their \
         original order, and call `rebind_params` after moving them"
    )]
    #[non_exhaustive]
    ParameterMoved { tensor: String },

    /// An operation lacks a tensor that it needs.
    #[error("{tensor} is missing; these settings need it")]
    #[non_exhaustive]
    MissingTensor { tensor: String },

    /// An operation was given a tensor that its settings do not use.
    #[error("{tensor} has no place in {operation}; leave it out")]
    #[non_exhaustive]
    UnexpectedTensor { tensor: String, operation: &'static str },

    /// Two parameters, groups or layers have one name.
    #[error("there are two {kind}s named `{name}`; give each its own name")]
    #[non_exhaustive]
    DuplicateName { kind: &'static str, name: String },

    /// No parameter, group or layer has this name.
    #[error("there is no {kind} named `{name}`; use a name that was given to the builder")]
    #[non_exhaustive]
    UnknownName { kind: &'static str, name: String },

    /// The optimizer does not keep this state for this parameter.
    #[error("`{param}` has no {state:?}; ask for a state that its settings and type call for")]
    #[non_exhaustive]
    NoSuchState { param: String, state: State },

    /// A weight has no such axis.
    #[error("axis {axis} is out of range for a weight with {rank} axes; count them from 0")]
    #[non_exhaustive]
    BadAxis { axis: usize, rank: usize },

    /// Muon cannot find matrices in a parameter of its group.
    #[error("Muon cannot take `{param}`: {problem}; {remedy}")]
    #[non_exhaustive]
    NoMatrix { param: String, problem: String, remedy: &'static str },

    /// A layer's inputs are not the outputs of the one before.
    #[error("layer {layer} has {inputs} inputs; give it the {outputs} outputs of the one before")]
    #[non_exhaustive]
    LayersDoNotChain { layer: usize, inputs: usize, outputs: usize },

    /// A backward pass was asked for before any forward pass, whose results it needs.
    #[error("there has been no forward pass; call `forward` before `backward`")]
    BackwardBeforeForward,

    /// A backward pass was not given the input of the last forward one.
    #[error("`x` is not the input of the last forward pass; call `forward` on it first")]
    InputChanged,

    /// A range of elements goes past the end of its view.
    #[error("elements {start}..{end} are not within a view of {len}; choose a range inside it")]
    #[non_exhaustive]
    OutOfRange { start: usize, end: usize, len: usize },

    /// A raw address is null or misaligned, or its elements would run past the end of memory.
    #[error("{address:#x} cannot hold {len} {dtype}; pass a valid address aligned to the element")]
    #[non_exhaustive]
    BadAddress { address: u64, len: usize, dtype: DType },

    /// A size is past the limit of the call.
    #[error("{what} exceeds {limit}; split the work into several calls")]
    #[non_exhaustive]
    TooLarge { what: &'static str, limit: u64 },

    /// An operation's limit on its scratch leaves no room for the work.
    #[error(
        "`max_scratch_bytes` is {limit}, but these sizes need at least {least}; raise it, or pass fewer rows"
    )]
    #[non_exhaustive]
    ScratchTooSmall { limit: usize, least: usize },

    /// The call cannot be part of a graph.
    #[error("{action} is not possible while a graph is being captured; do it before or after")]
    #[non_exhaustive]
    Capturing { action: &'static str },

    /// Gradients would be unscaled twice.
    #[error(
        "the gradients would be unscaled twice; call `unscale` once for each `update`, with all \
         of them, and not at all if an optimizer shares the scaler, since `step` unscales"
    )]
    UnscaledTwice,

    /// A checkpoint could not be saved or loaded.
    #[error("checkpoint {}: {problem}", path.display())]
    #[non_exhaustive]
    Checkpoint { path: PathBuf, problem: CheckpointProblem },

    /// A load failed after its checks had passed, so only some of the state is the file's.
    #[error("an earlier `load` was interrupted part way; load a checkpoint again")]
    PartlyLoaded,

    /// The state that was loaded belongs to other values of `count` parameters, as when the model
    /// and the optimizer were saved at different steps.
    #[error(
        "the loaded state was saved with other values of {count} parameter(s), such as `{param}`; \
         restore the model from the same step as the optimizer, or call `refresh_params` (in candle, \
         `reload_vars`) if you changed them on purpose"
    )]
    #[non_exhaustive]
    StateForOtherWeights { param: String, count: usize },

    /// Steps that ran at the same time left a mixture of their reports.
    #[error(
        "several steps ran at once, so the report is a mixture of theirs; order the streams that \
         step this optimizer or replay its graphs, and step again"
    )]
    TornReport,

    /// The ranks of a [distributed](crate::distributed) run are not doing the same thing.
    #[error("rank {rank} differs from rank 0 in {what}; make all ranks alike")]
    #[non_exhaustive]
    RanksDiffer { rank: usize, what: &'static str },

    /// A collective call failed on another rank, or that rank has been dropped.
    #[error("rank {rank} failed or has gone; see its own error")]
    #[non_exhaustive]
    RankFailed { rank: usize },

    /// A sharded optimizer keeps this parameter's state on another rank.
    #[error("the state of `{param}` is on rank {rank}; ask there")]
    #[non_exhaustive]
    OnOtherRank { param: String, rank: usize },

    /// NCCL could not be loaded, or refused a call.
    #[error("{call} failed: {detail}")]
    #[non_exhaustive]
    Nccl { call: &'static str, detail: String },

    /// The call needs an option that the optimizer was built without.
    #[error("`{call}` needs an optimizer that was built with `{option}`; add that to the builder")]
    #[non_exhaustive]
    NotBuiltWith { call: &'static str, option: &'static str },

    /// The parameters hold their moving averages, not the weights that are being trained.
    #[error("the moving average is swapped in; call `swap_out_average` first")]
    AverageSwappedIn,

    /// A graph holds a step from before its optimizer gained a group or a momentum buffer.
    #[error("the optimizer has gained state since this graph captured its step; capture it again")]
    GraphOutdated,

    /// The call would make a graph wrong that fusedstep cannot stop from replaying.
    #[error(
        "{action} is not possible once another library's graph has captured a step; do it before \
         the capture, or load a checkpoint into a new optimizer"
    )]
    #[non_exhaustive]
    CapturedElsewhere { action: &'static str },

    /// Your own error, from a closure given to [`Graph::capture`](crate::Graph::capture) or
    /// [`Stream::time`](crate::Stream::time).
    #[error(transparent)]
    External(Box<dyn std::error::Error + Send + Sync>),
}

impl Error {
    /// Wraps your own error or message, as in `.map_err(Error::external)`.
    pub fn external(error: impl Into<Box<dyn std::error::Error + Send + Sync>>) -> Self {
        Self::External(error.into())
    }
}

/// What is wrong with a checkpoint.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum CheckpointProblem {
    /// The file could not be read or written.
    #[error("{0}")]
    Io(#[from] std::io::Error),
    /// It is truncated or corrupt.
    #[error("it is damaged ({0}); use another copy")]
    Damaged(String),
    /// It is some other kind of file.
    #[error("it is not a {0} file; check the path")]
    Foreign(&'static str),
    /// A later release wrote it.
    #[error("its format version, {0}, is newer than this release reads; upgrade fusedstep")]
    Newer(u64),
    /// It was saved from something built differently.
    #[error("{0}; build the optimizer or model as it was when the file was saved")]
    Mismatch(String),
    /// Its list of tensors would be too long for any reader of safetensors.
    #[error(
        "its header would have {bytes} bytes, and safetensors allows {limit}; use fewer parameters \
         or shorter names"
    )]
    #[non_exhaustive]
    #[allow(missing_docs)]
    HeaderTooLarge { bytes: u64, limit: u64 },
}
