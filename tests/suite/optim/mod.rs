//! The optimizer object.

mod known_answers;
mod refusals;
mod report;
mod settings;
mod step;
