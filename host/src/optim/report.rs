//! How the host learns what steps did, without waiting for them.

use std::sync::atomic::{AtomicU64, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use fusedstep_kernels::abi::{Message, Outcome, Ptr};

use super::Optimizer;
use crate::backend::Space;
use crate::memory::Array;
use crate::{Algorithm, Device, Error, Result, Stream};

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
    /// Whether the step overflowed with the scale already at its floor. Scaling cannot cure that:
    /// the model has diverged or its data is bad.
    pub overflow_at_floor: bool,
}

impl<A: Algorithm> Optimizer<A> {
    /// The report of the latest finished step, if there is a new one. It never waits, and it sees
    /// graph replays too. Reports that were not collected in time are overwritten.
    pub fn poll_report(&mut self) -> Option<Report> {
        let outcome = self.mailbox.read().filter(|outcome| steps(outcome) != self.mailbox.seen)?;
        Some(self.mailbox.collect(outcome))
    }

    /// Waits for `stream`, and returns the report of the latest step. Before any step since
    /// building or loading, only its counts and scale mean anything.
    ///
    /// # Errors
    /// [`Error::TornReport`] if replays on other streams ran at once and mixed their reports.
    pub fn wait_report(&mut self, stream: &Stream) -> Result<Report> {
        self.plan.in_sequence(stream, "waiting for a report", |queue| queue.synchronize())?;
        let start = Instant::now();
        loop {
            // Before the read, so that a thread that was descheduled still gets a last look.
            let late = start.elapsed() > TORN_REPORT_PATIENCE;
            match self.mailbox.read() {
                Some(outcome) => return Ok(self.mailbox.collect(outcome)),
                None if late => return Err(Error::TornReport),
                // A graph on another stream may be writing it.
                None => thread::yield_now(),
            }
        }
    }
}

fn steps(outcome: &Outcome) -> u64 {
    outcome.applied.wrapping_add(outcome.skipped)
}

/// Host memory that the deciding kernel writes.
pub struct Mailbox {
    message: Array<Message>,
    /// The steps, applied or skipped, in the last report that was collected.
    seen: u64,
}

impl Mailbox {
    pub fn new(device: &Device, scale: f32) -> Result<Self> {
        let message = Array::uninit_in(Space::Mapped, device, "the optimizer's report", 1)?;
        // SAFETY: this is host memory for one message, which nothing else knows of yet.
        unsafe { (message.address() as *mut Message).write(Message::default()) };
        let mut mailbox = Self { message, seen: 0 };
        mailbox.reset(0, 0, scale);
        Ok(mailbox)
    }

    /// Posts these counts as if they had been collected already.
    pub fn reset(&mut self, applied: u64, skipped: u64, scale: f32) {
        let outcome = Outcome {
            applied,
            skipped,
            grad_norm: 0.0,
            scale,
            was_skipped: false,
            stuck_at_floor: false,
        };
        for (slot, word) in self.words().iter().zip(outcome.to_message()) {
            slot.store(word, Ordering::Relaxed);
        }
        self.seen = steps(&outcome);
    }

    pub fn ptr(&self, stream: &Stream) -> Ptr<u64> {
        self.message.ptr(stream).cast()
    }

    fn words(&self) -> &[AtomicU64; size_of::<Message>() / 8] {
        // SAFETY: mapped memory is host memory; it is aligned, initialised, lives as long as
        // `self`, and kernels write it only atomically.
        unsafe { &*(self.message.address() as *const _) }
    }

    fn read(&self) -> Option<Outcome> {
        Outcome::from_message(self.words().each_ref().map(|word| word.load(Ordering::Relaxed)))
    }

    fn collect(&mut self, outcome: Outcome) -> Report {
        self.seen = steps(&outcome);
        Report {
            step: outcome.applied,
            skipped: outcome.was_skipped,
            skipped_steps: outcome.skipped,
            grad_norm: outcome.grad_norm,
            loss_scale: outcome.scale,
            overflow_at_floor: outcome.stuck_at_floor,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Buffer, Sgd, Update};

    #[test]
    fn a_report_that_stays_torn_is_an_error_until_the_next_step() -> Result<()> {
        let stream = Stream::new(&Device::emulator())?;
        let mut param = Buffer::<f32>::zeroed(&stream, 1)?;
        let mut sgd =
            Optimizer::builder(&stream).group("all", Sgd::new(0.1), [("p", &param)]).build()?;
        sgd.mailbox.words()[1].fetch_xor(1 << 32, Ordering::Relaxed);
        assert!(matches!(sgd.wait_report(&stream), Err(Error::TornReport)));

        sgd.step(&stream, [Update::without_grad(&mut param)])?;
        assert_eq!(sgd.wait_report(&stream)?.step, 1);
        Ok(())
    }
}
