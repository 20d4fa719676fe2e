//! What can go wrong.

use candle_core::{DType, Shape};

/// The result of every fallible call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call was refused. Bad input is reported before anything is written.
///
/// It converts to candle's error, so `?` works in a function that returns that.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum Error {
    /// fusedstep refused the call.
    #[error(transparent)]
    Fusedstep(#[from] fusedstep::Error),

    /// One of candle's operations failed.
    #[error(transparent)]
    Candle(#[from] candle_core::Error),

    /// fusedstep does not run on this device.
    #[error("cannot run on {device}; {remedy}")]
    #[non_exhaustive]
    UnsupportedDevice { device: String, remedy: &'static str },

    /// A tensor is on another of candle's devices. Two that were opened separately differ even on
    /// one GPU.
    #[error(
        "{tensor} is on {found} but the optimizer is on {expected}; use clones of one `Device`"
    )]
    #[non_exhaustive]
    WrongDevice { tensor: String, found: String, expected: String },

    /// An optimizer cannot take a tensor of this type.
    #[error("{tensor} is {}; pass f32, f16 or bf16", found.as_str())]
    #[non_exhaustive]
    WrongType { tensor: String, found: DType },

    /// A gradient's shape is not its variable's.
    #[error("{tensor} has shape {found:?}; pass one with its variable's, {expected:?}")]
    #[non_exhaustive]
    WrongShape { tensor: String, found: Shape, expected: Shape },

    /// A layer's argument has the wrong shape.
    #[error("{tensor} has shape {found:?}; pass one with {expected}")]
    #[non_exhaustive]
    ArgumentShape { tensor: String, found: Shape, expected: String },

    /// A layer's argument has the wrong type.
    #[error("{tensor} is {}; pass {expected}", found.as_str())]
    #[non_exhaustive]
    ArgumentType { tensor: String, found: DType, expected: String },

    /// A layer's argument is on another device than its first.
    #[error("{tensor} is on {found} but {expected}; use clones of one `Device`")]
    #[non_exhaustive]
    ArgumentDevice { tensor: String, found: String, expected: String },

    /// An id or a label names no row or class. On an NVIDIA GPU it gives NaN instead.
    #[error("element {position} of {tensor} is {id}; pass numbers from 0 to {}", limit - 1)]
    #[non_exhaustive]
    IdOutOfRange { tensor: String, position: usize, id: i64, limit: usize },

    /// A layer's setting is NaN or out of range.
    #[error("`{setting}` is {value}; set it to {expected}")]
    #[non_exhaustive]
    LayerSetting { setting: &'static str, value: String, expected: &'static str },

    /// A tensor was assembled from a storage that does not suit it.
    #[error("{tensor} {problem}; make it with one of candle's constructors")]
    #[non_exhaustive]
    BadStorage { tensor: String, problem: &'static str },

    /// No variable has this name.
    #[error("there is no variable named `{name}`; use a name that was given to the builder")]
    #[non_exhaustive]
    UnknownName { name: String },

    /// In strict mode, the variables `names` have no gradient. The optimizer has `total` variables.
    #[error(
        "no gradient reached {} of {total} variables: {}. The usual cause is an operation with no \
         backward pass between them and the loss, such as candle's fused `RmsNorm`, `LayerNorm`, \
         `softmax_last_dim`, `rope` or `sdpa`; use `fusedstep_candle::layers`, or candle's slow forms \
         (`rms_norm_slow`, `layer_norm_slow`, `softmax`, `rope_slow`). If it is on purpose, name them \
         in `freeze` or `allow_unused`",
        names.len(),
        first_few(names)
    )]
    #[non_exhaustive]
    MissingGradients { names: Vec<String>, total: usize },

    /// A graph would hold the addresses of tensors that candle goes on to free.
    #[error(
        "candle's stream is being captured in a graph; use the optimizer and the layers before or after"
    )]
    Capturing,

    /// Gradients have been accumulated, and the call would lose them or leave them for a later step.
    #[error(
        "accumulated gradients are pending; `accumulate` any others, then call `step_accumulated`"
    )]
    PendingSums,

    /// A checkpoint cannot tell unnamed variables apart, and a `VarMap` lists them in a different
    /// order in each run.
    #[error("a checkpoint needs the variables' names; use `Optimizer::builder` instead of `new`")]
    Unnamed,
}

/// The start of a list of names that may be very long.
fn first_few(names: &[String]) -> String {
    const LISTED: usize = 8;
    let listed: Vec<_> = names.iter().take(LISTED).map(|name| format!("`{name}`")).collect();
    match names.len() - listed.len() {
        0 => listed.join(", "),
        others => format!("{} and {others} more", listed.join(", ")),
    }
}

impl From<Error> for candle_core::Error {
    fn from(error: Error) -> Self {
        match error {
            Error::Candle(error) => error,
            other => Self::wrap(other),
        }
    }
}
