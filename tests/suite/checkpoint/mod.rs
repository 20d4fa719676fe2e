//! Saving and loading optimizers and scalers.

mod changes;
pub mod file;
mod format;
mod partly_loaded;
mod refusals;
mod resume;
mod run;
mod saving;
mod version_1;
