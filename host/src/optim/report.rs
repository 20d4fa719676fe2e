//! How the host learns what steps did, without waiting for them.

use std::time::{Duration, Instant};
use std::{fmt, thread};

use fusedstep_kernels::abi::{NO_GRADIENT, Outcome};

use super::mailbox::{NormMailbox, Words, read_norms};
use super::object::Optimizer;
use super::registry::Registry;
use crate::{Error, GroupSettings, Result, Stream};

/// How long a torn report may take to become whole. Not measured: a kernel writes one in a few
/// stores, so this is generous even if the device is shared with another process.
const TORN_REPORT_PATIENCE: Duration = Duration::from_millis(100);

/// What the latest finished step did.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Report {
    /// The steps applied so far. Skipped ones do not count.
    pub step: u64,
    /// Whether the latest step was skipped, because its gradient norm was not finite.
    pub skipped: bool,
    /// The steps skipped so far.
    pub skipped_steps: u64,
    /// The L2 norm of all gradients, after unscaling and before clipping.
    pub grad_norm: f32,
    /// The loss scale after the step. A shared scaler has yet to be updated.
    pub loss_scale: f32,
    /// Whether the step overflowed with a loss scale that cannot fall: one that is at its floor,
    /// fixed or absent. Scaling cannot cure that: the model has diverged or its data is bad.
    pub overflow_at_floor: bool,
    /// The steps skipped since the last one that was applied.
    pub skipped_in_a_row: u64,
}

impl Report {
    fn of(outcome: Outcome) -> Self {
        Self {
            step: outcome.applied,
            skipped: outcome.was_skipped,
            skipped_steps: outcome.skipped,
            grad_norm: outcome.grad_norm,
            loss_scale: outcome.scale,
            overflow_at_floor: outcome.stuck_at_floor,
            skipped_in_a_row: outcome.skipped_in_a_row.into(),
        }
    }
}

/// The L2 norm of each parameter's gradient in one step, after unscaling and before clipping.
#[derive(Clone)]
pub struct GradNorms<'a> {
    registry: &'a Registry,
    attempt: u64,
    norms: Vec<f32>,
}

impl<'a> GradNorms<'a> {
    /// Which step these are from, counting from 1 and counting skipped steps too. In that step's
    /// [`Report`], it is `step + skipped_steps`, modulo 2³².
    pub fn attempt(&self) -> u64 {
        self.attempt
    }

    /// One parameter's norm, or `None` if it had no gradient.
    ///
    /// # Errors
    /// [`Error::UnknownName`].
    pub fn get(&self, param: &str) -> Result<Option<f32>> {
        let norm = self.norms[self.registry.param_index(param)?];
        Ok((norm != NO_GRADIENT).then_some(norm))
    }

    /// The name and norm of each parameter that had a gradient, in order.
    pub fn iter(&self) -> impl Iterator<Item = (&'a str, f32)> {
        let names = self.registry.names.iter().map(String::as_str);
        names.zip(self.norms.iter().copied()).filter(|&(_, norm)| norm != NO_GRADIENT)
    }

    /// The parameters that made the step overflow: those whose norm is not finite. If only the sum
    /// of all squares overflowed, they are those with more than an equal share of `f32::MAX`.
    pub fn overflowed(&self) -> Vec<&'a str> {
        let square = |norm: f32| f64::from(norm).powi(2);
        let total: f64 = self.iter().map(|(_, norm)| square(norm)).sum();
        let share = f64::from(f32::MAX) / self.norms.len() as f64;
        let is_to_blame = |norm: f32| match total.is_finite() {
            true => total > f32::MAX.into() && square(norm) > share,
            false => !norm.is_finite(),
        };
        self.iter().filter(|&(_, norm)| is_to_blame(norm)).map(|(name, _)| name).collect()
    }
}

impl fmt::Debug for GradNorms<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_map().entries(self.iter()).finish()
    }
}

impl<A: GroupSettings> Optimizer<A> {
    /// The report of the latest finished step, if there is a new one. It never waits, and it sees
    /// graph replays too. Reports that were not collected in time are overwritten.
    pub fn poll_report(&mut self) -> Option<Report> {
        let outcome = self.control.mailbox.read()?;
        self.control.mailbox.collect(&outcome).then(|| Report::of(outcome))
    }

    /// Waits for `stream`, and returns the report of the latest step. Before any step since
    /// building or loading, only its counts and scale mean anything.
    ///
    /// # Errors
    /// [`Error::TornReport`] if replays on other streams ran at once and mixed their reports.
    pub fn wait_report(&mut self, stream: &Stream) -> Result<Report> {
        self.model.plan.in_sequence(stream, "waiting for a report", |queue| queue.synchronize())?;
        let start = Instant::now();
        loop {
            // The clock is read first, so that a thread that was descheduled for the whole wait
            // still reads the mailbox once more before it gives up.
            let late = start.elapsed() > TORN_REPORT_PATIENCE;
            match self.control.mailbox.read() {
                Some(outcome) => {
                    self.control.mailbox.collect(&outcome);
                    return Ok(Report::of(outcome));
                }
                None if late => return Err(Error::TornReport),
                // A graph on another stream may be writing it.
                None => thread::yield_now(),
            }
        }
    }

    /// Each parameter's gradient norm in the latest step that has posted them. It never waits, and
    /// it sees graph replays too.
    ///
    /// It is `None` before any step since building, loading or adding a group, and while a step is
    /// in the middle of posting. Just after [`wait_report`](Self::wait_report), it matches the report.
    ///
    /// # Errors
    /// [`Error::NotBuiltWith`] without [`watch_gradients`](crate::OptimizerBuilder::watch_gradients).
    pub fn grad_norms(&self) -> Result<Option<GradNorms<'_>>> {
        Ok(self.posted(&self.norm_mailbox("grad_norms")?.latest))
    }

    /// Like [`grad_norms`](Self::grad_norms), for the last step that was skipped, however many have
    /// been applied since. [`GradNorms::overflowed`] names the parameters that caused the skip.
    pub fn last_skipped_norms(&self) -> Result<Option<GradNorms<'_>>> {
        Ok(self.posted(&self.norm_mailbox("last_skipped_norms")?.last_skipped))
    }

    fn norm_mailbox(&self, call: &'static str) -> Result<&NormMailbox> {
        self.model
            .norm_mailbox
            .as_ref()
            .ok_or(Error::NotBuiltWith { call, option: "watch_gradients" })
    }

    fn posted(&self, words: &Words) -> Option<GradNorms<'_>> {
        let (attempt, norms) = read_norms(words)?;
        Some(GradNorms { registry: &self.model.registry, attempt: attempt.into(), norms })
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::Ordering;

    use super::*;
    use crate::{Buffer, Device, Sgd, Update};

    #[test]
    fn a_report_that_stays_torn_is_an_error_until_the_next_step() -> Result<()> {
        let stream = Stream::new(&Device::emulator())?;
        let mut param = Buffer::<f32>::zeroed(&stream, 1)?;
        let mut sgd =
            Optimizer::builder(&stream).group("all", Sgd::new(0.1), [("p", &param)]).build()?;
        sgd.control.mailbox.words.atomics()[1].fetch_xor(1 << 32, Ordering::Relaxed);
        assert!(matches!(sgd.wait_report(&stream), Err(Error::TornReport)));

        sgd.step(&stream, [Update::without_grad(&mut param)])?;
        assert_eq!(sgd.wait_report(&stream)?.step, 1);
        Ok(())
    }
}
