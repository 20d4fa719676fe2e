//! Saving and loading an optimizer. `docs/checkpoints.md` defines the format.
//!
//! A load has two halves. `check` reads the whole file, pairs its parameters with the optimizer's
//! (`matching`) and chooses between the two sets of settings (`settings`). Only then does `restore`
//! write anything. What must wait until the parameters have been restored too is left to
//! [`Resumption`](super::resumption::Resumption).

mod check;
mod contents;
mod load;
mod matching;
mod options;
mod record;
mod restore;
mod save;
mod settings;

pub use self::options::{LoadOptions, LoadReport};
