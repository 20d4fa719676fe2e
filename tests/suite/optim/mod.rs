//! The optimizer object.

mod average;
mod growing;
mod known_answers;
mod masters;
mod mixed;
mod refusals;
mod report;
mod settings;
mod steering;
mod step;
mod watching;
