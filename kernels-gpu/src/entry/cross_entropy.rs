//! Softmax cross-entropy: a team of threads for each row, and then one block for the mean.

use super::tuning::WIDE_BLOCK;
use crate::abi::{CrossEntropyArgs, LOGITS_IN_FLIGHT, MeanLossArgs, Operand};
use crate::collective::pack::Pack;
use crate::collective::reduce;
use crate::device::{WARP_SIZE, thread};
use crate::rules::cross_entropy::{Row, weight};
use crate::rules::{Real, Stored};

/// One thread's part of a row: every `team`-th logit from `rank`.
struct Share {
    logits: Operand,
    row_start: u64,
    /// 0 for a row beyond the batch.
    classes: u32,
    rank: u32,
    team: u32,
}

impl Share {
    /// Starts reading a logit. A class beyond the row gives zero.
    ///
    /// # Safety
    /// The row's logits are live, and nothing is writing them.
    #[inline(always)]
    unsafe fn load<R: Real>(&self, class: u32) -> Pack<1> {
        if class >= self.classes {
            return Pack::ZERO;
        }
        // SAFETY: the caller's conditions, the class is in the row, and one element is aligned.
        unsafe { Pack::load::<R>(self.logits, self.row_start + u64::from(class)) }
    }

    /// Calls `visit` with each of the thread's classes and its logit.
    ///
    /// # Safety
    /// As for [`Self::load`].
    #[inline(always)]
    unsafe fn for_each<R: Real>(&self, mut visit: impl FnMut(u32, R)) {
        let mut first = self.rank;
        while first < self.classes {
            let class = |i: usize| first + i as u32 * self.team;
            // SAFETY: the caller's conditions.
            let packs: [_; LOGITS_IN_FLIGHT] =
                core::array::from_fn(|i| unsafe { self.load::<R>(class(i)) });
            for i in 0..LOGITS_IN_FLIGHT {
                if class(i) < self.classes {
                    visit(class(i), packs[i].decode(self.logits.format())[0]);
                }
            }
            first = class(LOGITS_IN_FLIGHT);
        }
    }

    /// Merges `value` over the team.
    ///
    /// # Safety
    /// Every thread of the block makes this call, and a team of more than a warp is the block.
    #[inline(always)]
    unsafe fn reduce<R: Real>(&self, value: R, merge: impl Fn(R, R) -> R) -> R {
        // SAFETY: the caller's conditions. All threads take one branch, and the barrier lets the
        // last reduction finish with shared memory.
        unsafe {
            if self.team <= WARP_SIZE {
                return reduce::lanes(value, self.team, merge);
            }
            thread::sync_threads();
            reduce::block([value], self.team, |_, a, b| merge(a, b))[0]
        }
    }
}

/// Reads each row three times: for its largest logit, for its sum and for its gradient.
#[inline(always)]
pub unsafe fn rows<S: Stored>(args: &CrossEntropyArgs) {
    let (team, thread) = (args.team(), thread::thread_idx_x());
    let teams_before = |threads: u32| threads >> team.trailing_zeros();
    let index = thread::block_idx_x() * teams_before(thread::block_dim_x()) + teams_before(thread);
    let share = Share {
        logits: args.logits.known_as(S::STORED_AS),
        row_start: u64::from(index) * u64::from(args.classes),
        classes: if index < args.batch { args.classes } else { 0 },
        rank: thread & (team - 1),
        team,
    };
    let larger = |a: S::Real, b| if b > a { b } else { a };

    // SAFETY: the contract. Every thread reaches both reductions, and a row beyond the batch
    // touches no memory. Each class and each row's loss is written by one thread.
    unsafe {
        // A negative label becomes a large one.
        let label = if index < args.batch { args.labels.read(index) as u32 } else { 0 };
        let [labelled] = share.load::<S::Real>(label).decode(S::STORED_AS);
        let labelled = if label < args.classes { labelled } else { Real::from_f32(f32::NAN) };

        let mut largest = Real::from_f32(f32::NEG_INFINITY);
        share.for_each(|_, logit| largest = larger(largest, logit));
        let largest = share.reduce(largest, larger);

        let mut rest = S::Real::ZERO;
        share.for_each(|class, logit| {
            rest = rest + if class == label { Real::ZERO } else { weight(logit, largest) };
        });
        let row = Row { largest, labelled, rest: share.reduce(rest, |a, b| a + b) };

        if index < args.batch && share.rank == 0 {
            args.row_losses.cast().write(index, row.loss());
        }
        if args.grad.is_present() {
            let scale = args.loss_scale.get::<S::Real>() / Real::from_f64(args.batch.into());
            let (grad, factor) = (args.grad.known_as(S::STORED_AS), row.factor(scale));
            share.for_each(|class, logit| {
                let value = row.gradient(factor, logit, class == label);
                Pack::store(grad, share.row_start + u64::from(class), [value]);
            });
        }
    }
}

/// Averages the rows' losses.
#[inline(always)]
pub unsafe fn mean<R: Real>(args: &MeanLossArgs) {
    let (thread, threads, add) = (thread::thread_idx_x(), WIDE_BLOCK.threads, |a, b| a + b);
    // SAFETY: the contract. Every thread reaches the reduction, and one writes.
    unsafe {
        let own =
            reduce::strided::<R, 8>(args.row_losses.cast(), 0..args.batch, thread, threads, add);
        let [sum] = reduce::block([own], threads, |_, a, b| add(a, b));
        if thread == 0 {
            args.loss.cast().write(0, sum / R::from_f64(args.batch.max(1).into()));
        }
    }
}
