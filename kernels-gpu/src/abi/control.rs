//! The state that steers a mixed-precision step. It lives on the device, so graphs advance it.

use super::{Column, Flag, Ptr};
use crate::rules::loss_scale::{ScalePolicy, ScaleState};

/// A loss scaler.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
#[allow(missing_docs)]
pub struct Scaler {
    pub policy: ScalePolicy,
    pub state: ScaleState,
    /// `1 / state.scale`.
    pub inv_scale: f32,
    /// Non-zero if an overflow was found since the last update.
    pub overflow: i32,
    /// Non-zero if the last update met an overflow with the scale already at its floor.
    pub stuck_at_floor: i32,
}

impl Scaler {
    /// The [`Self::overflow`] field of the scaler at `this`.
    #[inline(always)]
    pub fn overflow_flag(this: Ptr<Self>) -> Flag {
        Flag(Some(this.field(core::mem::offset_of!(Self, overflow))))
    }
}

/// An optimizer's counters, and the verdict on the current step for the kernels that follow.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct Progress {
    /// Steps applied.
    pub applied: u64,
    /// Steps skipped.
    pub skipped: u64,
    /// Steps skipped since the last one that was applied.
    pub skipped_in_a_row: u32,
    /// What unscales this step's gradients. The scaler may already have moved on.
    pub inv_scale: f32,
    /// The norm of the unscaled gradients. If it is not finite, the step is skipped.
    pub grad_norm: f32,
}

/// An optimizer's settings that belong to no group. Only the host writes them.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Steering {
    /// Multiplies every group's learning rate.
    pub lr_multiplier: f64,
    /// The clipping limit, or infinity.
    pub max_norm: f32,
    /// 1 minus the decay of the moving average.
    pub average_rate: f32,
}

/// What the host is told about a step.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[allow(missing_docs)]
pub struct Outcome {
    pub applied: u64,
    pub skipped: u64,
    pub skipped_in_a_row: u32,
    pub grad_norm: f32,
    pub scale: f32,
    pub was_skipped: bool,
    pub stuck_at_floor: bool,
}

/// An [`Outcome`] as the device writes it to host memory while the host may be reading.
///
/// Each word is stored atomically and carries the step's number in its upper half, so a reader
/// can tell a torn message without the device paying for a fence.
pub type Message = [u64; 8];

/// One word for the host: `payload`, under the low half of the number of steps so far.
#[inline(always)]
pub fn tagged(steps: u64, payload: u32) -> u64 {
    steps << 32 | u64::from(payload)
}

impl Outcome {
    /// The message that carries this outcome.
    #[inline(always)]
    pub fn to_message(&self) -> Message {
        let word = |payload| tagged(self.applied.wrapping_add(self.skipped), payload);
        [
            word(self.applied as u32),
            word((self.applied >> 32) as u32),
            word(self.skipped as u32),
            word((self.skipped >> 32) as u32),
            word(self.grad_norm.to_bits()),
            word(self.scale.to_bits()),
            word(u32::from(self.was_skipped) | u32::from(self.stuck_at_floor) << 1),
            word(self.skipped_in_a_row),
        ]
    }

    /// The outcome in `message`, unless its words belong to different steps.
    pub fn from_message(message: Message) -> Option<Self> {
        let payload = message.map(|word| word as u32);
        let wide = |low: usize| u64::from(payload[low]) | u64::from(payload[low + 1]) << 32;
        message.iter().all(|word| word >> 32 == message[0] >> 32).then(|| Self {
            applied: wide(0),
            skipped: wide(2),
            grad_norm: f32::from_bits(payload[4]),
            scale: f32::from_bits(payload[5]),
            was_skipped: payload[6] & 1 != 0,
            stuck_at_floor: payload[6] & 2 != 0,
            skipped_in_a_row: payload[7],
        })
    }
}

/// Decides whether a step happens. Launched with one block.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
#[allow(missing_docs)]
pub struct DecideArgs {
    /// `count` sums of squares of the unscaled gradients.
    pub squares: Ptr<f32>,
    pub count: u32,
    pub scaler: Ptr<Scaler>,
    /// False for a shared scaler, which only collects the overflow.
    pub update_scaler: bool,
    pub progress: Ptr<Progress>,
    /// A [`Message`] in host memory.
    pub mailbox: Ptr<u64>,
}

/// What [`WatchArgs`] posts in place of the norm of a gradient that is missing.
pub const NO_GRADIENT: f32 = -1.0;

/// Posts each tensor's gradient norm to the host. Launched after `decide`, with a thread a tensor.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
#[allow(missing_docs)]
pub struct WatchArgs {
    pub tensors: u32,
    pub grad: Column,
    /// For each tensor, how many ranks had a gradient.
    pub votes: Option<Ptr<f32>>,
    /// The norm of each unscaled gradient.
    pub norms: Ptr<f32>,
    pub progress: Ptr<Progress>,
    /// Host memory that receives each norm as a [`tagged`] word.
    pub latest: Ptr<u64>,
    /// Like `latest`, but written only by a step that is skipped.
    pub last_skipped: Ptr<u64>,
}

/// Updates a loss scale whose state the caller holds. Launched with one block.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
#[allow(missing_docs)]
pub struct UpdateScaleArgs {
    pub policy: ScalePolicy,
    pub scale: Ptr<f32>,
    pub growth_tracker: Ptr<i32>,
    /// Without it, every overflow backs off.
    pub hysteresis_tracker: Option<Ptr<i32>>,
    pub overflow: Flag,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_message_mixing_two_steps_is_rejected() {
        let first = Outcome {
            applied: (1 << 40) + 3,
            skipped: (1 << 33) + 1,
            skipped_in_a_row: 2,
            grad_norm: 2.5,
            scale: 1024.0,
            was_skipped: false,
            stuck_at_floor: true,
        };
        let second = Outcome { skipped: first.skipped + 1, was_skipped: true, ..first };
        assert_eq!(Outcome::from_message(first.to_message()), Some(first));
        for word in 0..first.to_message().len() {
            let mut torn = first.to_message();
            torn[word] = second.to_message()[word];
            assert_eq!(Outcome::from_message(torn), None);
        }
    }
}
