//! Saving and loading optimizers and scalers.

pub mod file;
mod format;
mod refusals;
mod resume;
mod run;
mod saving;
mod version_1;
