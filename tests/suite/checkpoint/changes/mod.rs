//! Resuming a run that differs from the one that was saved.

mod params;
mod precision;
mod ranks;
mod run;
mod settings;
mod version_2;
mod weights;
