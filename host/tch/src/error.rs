//! What can go wrong.

use tch::{Device, Kind, TchError};

/// The result of every fallible call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call was refused. Bad input is reported before anything is written.
///
/// It converts to tch's error, so `?` works in a function that returns that.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum Error {
    /// fusedstep refused the call.
    #[error(transparent)]
    Fusedstep(#[from] fusedstep::Error),

    /// One of libtorch's operations failed.
    #[error(transparent)]
    Tch(#[from] TchError),

    /// fusedstep does not run on this device.
    #[error("cannot run on {device:?}; {remedy}")]
    #[non_exhaustive]
    UnsupportedDevice { device: Device, remedy: &'static str },

    /// A tensor is not on the device that the `VarStore` had when the optimizer was built.
    #[error(
        "{tensor} is on {found:?} but the optimizer is on {expected:?}; move the variables before \
         building the optimizer"
    )]
    #[non_exhaustive]
    WrongDevice { tensor: String, found: Device, expected: Device },

    /// An optimizer cannot take a tensor of this type.
    #[error("{tensor} is {found:?}; pass Float, Half or BFloat16")]
    #[non_exhaustive]
    WrongType { tensor: String, found: Kind },

    /// A tensor is neither contiguous nor channels-last, or is a view that negates its memory.
    #[error(
        "{tensor} is neither contiguous nor channels-last, or is a negated view; pass a contiguous copy"
    )]
    #[non_exhaustive]
    NotDense { tensor: String },

    /// A variable's type, shape or layout is not the one that its state was made for.
    #[error(
        "variable `{name}` is now {found} but was {expected}; change it back, or build a new optimizer"
    )]
    #[non_exhaustive]
    VariableChanged { name: String, found: String, expected: String },

    /// A gradient's shape or layout is not its variable's, because it is older than a change to that.
    #[error(
        "the gradient of `{name}` is {found} but the variable is {expected}; call `drop_grad`, and \
         run the backward pass again"
    )]
    #[non_exhaustive]
    GradientDiffers { name: String, found: String, expected: String },

    /// A variable requires a gradient, but would never be trained.
    #[error(
        "variable `{name}` is in no group; select it in `group` or `add_group`, or freeze it with \
         `set_requires_grad(false)`"
    )]
    #[non_exhaustive]
    Ungrouped { name: String },

    /// None of the optimizer's variables has this name.
    #[error("no group has a variable named `{name}`; use its name in the `VarStore`")]
    #[non_exhaustive]
    UnknownName { name: String },

    /// A group selected nothing.
    #[error("group `{group}` has no variables; select some that no earlier group has")]
    #[non_exhaustive]
    EmptyGroup { group: String },
}

impl From<Error> for TchError {
    fn from(error: Error) -> Self {
        match error {
            Error::Tch(error) => error,
            other => Self::Torch(other.to_string()),
        }
    }
}
