//! Saving and loading optimizers and scalers.

mod file;
mod format;
mod refusals;
mod resume;
mod run;
mod saving;
mod version_1;
