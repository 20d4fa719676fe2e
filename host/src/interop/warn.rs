//! Warnings about a run that is probably not doing what its author meant.

use std::fmt::Display;
use std::io::{self, Write};
use std::sync::atomic::{AtomicBool, Ordering};

/// Gives a warning the first time that it is asked to, and is silent afterwards.
///
/// The warning goes to the [`log`] crate, with the target `fusedstep`. If logging is off, as it is
/// until a program sets a logger, the warning goes to standard error instead. Keep one in a field
/// to warn once for each object, or in a `static` to warn once for the process.
///
/// ```
/// let missing_gradients = fusedstep::interop::WarnOnce::new();
/// for step in 0..3 {
///     missing_gradients.warn(format_args!("`head.weight` has no gradient in step {step}"));
/// }
/// ```
#[derive(Debug, Default)]
pub struct WarnOnce(AtomicBool);

impl WarnOnce {
    /// One that has not warned yet.
    pub const fn new() -> Self {
        Self(AtomicBool::new(false))
    }

    /// Warns, unless this has already. `message` is formatted only if it is shown.
    pub fn warn(&self, message: impl Display) {
        if self.0.swap(true, Ordering::Relaxed) {
            return;
        }
        if log::max_level() == log::LevelFilter::Off {
            // Unlike `eprintln!`, this does not panic if standard error is closed.
            let _ = writeln!(io::stderr(), "fusedstep: warning: {message}");
        } else {
            log::warn!(target: "fusedstep", "{message}");
        }
    }
}
