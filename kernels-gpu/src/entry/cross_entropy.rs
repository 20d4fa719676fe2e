//! Softmax cross-entropy: the row engine finds each row's loss and gradient, and one block adds up
//! the losses.

use core::array::from_fn;
use core::marker::PhantomData;

use super::tuning::WIDE_BLOCK;
use crate::abi::{CrossEntropyArgs, TotalLossArgs};
use crate::collective::held::{Operands, Place, Values};
use crate::collective::pack::Pack;
use crate::collective::reduce;
use crate::collective::rows::{Packing, Row, RowRule, Team, reduce_and_map};
use crate::device::{opaque, thread};
use crate::rules::cross_entropy::{RowGradient, RowSummary, soft_cap};
use crate::rules::softmax::{OnlineSum, weight};
use crate::rules::{Real, Stored};

/// Each row's loss and gradient. `CAPPED` says whether the logits have a soft cap.
#[cfg_attr(gpu, inline(always))]
pub unsafe fn rows<S: Stored, const N: usize, const PACKS: usize, const CAPPED: bool>(
    args: &CrossEntropyArgs,
) {
    let mut team = Team::of_thread(args.rows.geometry.team);
    let packing = Packing::FromTensor { aligned: args.aligned };
    let row = Row::new(&args.rows, &team, thread::block_idx_x().into(), packing);
    let tensors = Operands::<1> { inputs: [args.logits; 2], output: args.grad };
    // SAFETY: the contract, and every thread makes the call. The padding after a row is its team's.
    unsafe {
        let label = row.index.map_or(0, |index| args.labels.values.read(index as u32));
        let rule = Loss::<S, CAPPED> { args, row: &row, label, stored: PhantomData };
        reduce_and_map::<S, N, PACKS>(&tensors, &row, &mut team, &rule);

        let (grad, mut column) =
            (args.grad.known_as(S::STORED_AS), args.rows.geometry.len + team.rank);
        while u64::from(opaque(column)) < args.rows.pitch && row.index.is_some() {
            Pack::store(grad, row.start + u64::from(column), [S::Real::ZERO]);
            column += team.size.value;
        }
    }
}

struct Loss<'a, S, const CAPPED: bool> {
    args: &'a CrossEntropyArgs,
    row: &'a Row,
    label: i32,
    stored: PhantomData<S>,
}

/// A thread's part of a [`RowSummary`].
struct Sums<R> {
    rest: OnlineSum<R>,
    /// 0 in all threads but the one that has the label's class.
    labelled: R,
    total: R,
}

impl<S: Stored, const CAPPED: bool> Loss<'_, S, CAPPED> {
    /// `z` and `∂z/∂x`.
    #[cfg_attr(gpu, inline(always))]
    fn cap(&self, logit: S::Real) -> (S::Real, S::Real) {
        let cap = S::Real::from_f32(self.args.settings.cap);
        if CAPPED { soft_cap(logit, cap, S::Real::ONE / cap) } else { (logit, S::Real::ONE) }
    }

    /// Which element of the pack has the label's class. Mostly none has, and this is beyond them.
    #[cfg_attr(gpu, inline(always))]
    fn label_in<const N: usize>(&self, place: &Place<N>) -> u32 {
        (self.label as u32).wrapping_sub(self.row.column_of(place))
    }

    #[cfg_attr(gpu, inline(always))]
    fn is_ignored(&self) -> bool {
        i64::from(self.label) == self.args.labels.ignored
    }
}

impl<R: Real, S: Stored<Real = R>, const N: usize, const CAPPED: bool> RowRule<R, N>
    for Loss<'_, S, CAPPED>
{
    type Sums = Sums<R>;
    type Extra = ();
    /// `max z`, and the gradient.
    type Factors = (R, RowGradient<R>);

    #[cfg_attr(gpu, inline(always))]
    fn start(&self) -> Sums<R> {
        Sums { rest: OnlineSum::empty(), labelled: R::ZERO, total: R::ZERO }
    }

    #[cfg_attr(gpu, inline(always))]
    unsafe fn load_extra(&self) {}

    #[cfg_attr(gpu, inline(always))]
    unsafe fn absorb(&self, sums: &mut Sums<R>, place: &Place<N>, [logits, _]: Values<R, N>) {
        let (label, mut z) = (self.label_in(place), logits);
        for i in 0..N {
            z[i] = self.cap(z[i]).0;
            sums.total = sums.total + z[i];
            sums.labelled = if i as u32 == label { z[i] } else { sums.labelled };
            z[i] = if place.has(i) { z[i] } else { R::from_f32(f32::NEG_INFINITY) };
        }
        sums.rest = sums.rest.absorb::<S, N>(z, |i| i as u32 != label);
    }

    #[cfg_attr(gpu, inline(always))]
    unsafe fn settle(&self, team: &mut Team, sums: Sums<R>, (): ()) -> Self::Factors {
        let (args, classes) = (self.args, self.args.rows.geometry.len);
        // SAFETY: the contract, and the trait's conditions. One thread writes the row's loss.
        unsafe {
            let scale = args.loss_scale.get::<R>() / args.divisor.get();
            let largest = team.max(sums.rest.largest);
            let [rest, labelled, total] =
                team.sum([sums.rest.sum_under::<S>(largest), sums.labelled, sums.total]);
            // As a `u32`, a negative label is too large as well.
            let labelled =
                if (self.label as u32) < classes { labelled } else { R::from_f32(f32::NAN) };
            let classes = R::from_f64(classes.into());
            let summary = RowSummary { largest, labelled, rest, total, classes };
            let (loss, gradient) = summary.loss_and_gradient(&args.settings, scale);
            if let Some(index) = self.row.index_for_leader(team) {
                let loss = if self.is_ignored() { R::ZERO } else { loss };
                args.row_losses.cast().write(index as u32, loss);
            }
            (largest, gradient)
        }
    }

    #[cfg_attr(gpu, inline(always))]
    unsafe fn results(
        &self,
        &(largest, gradient): &Self::Factors,
        place: &Place<N>,
        [logits, _]: Values<R, N>,
    ) -> [R; N] {
        // An ignored row may hold NaN, so its zeros are written rather than multiplied in.
        if self.is_ignored() {
            return [R::ZERO; N];
        }
        let label = self.label_in(place);
        from_fn(|i| {
            let (z, slope) = self.cap(logits[i]);
            gradient.of_class(weight::<S>(z, largest), i as u32 == label) * slope
        })
    }
}

/// The loads that each thread starts at once. A lone block's time is mostly its waits for them.
const IN_FLIGHT: usize = 16;

/// Adds up the rows' losses.
#[cfg_attr(gpu, inline(always))]
pub unsafe fn total<R: Real>(args: &TotalLossArgs) {
    let (thread, threads, add) = (thread::thread_idx_x(), WIDE_BLOCK.threads, |a, b| a + b);
    // SAFETY: the contract. Every thread reaches the reduction, and one writes.
    unsafe {
        let losses = args.row_losses.cast();
        let own = reduce::strided::<R, IN_FLIGHT>(losses, 0..args.rows, thread, threads, add);
        let [sum] = reduce::block([own], threads, |_, a, b| add(a, b));
        if thread == 0 {
            args.loss.cast().write(0, sum / args.divisor.get());
        }
    }
}

/// Finds the divisor of a mean, on the device so that the host need not wait for the labels.
#[cfg(feature = "layers")]
#[cfg_attr(gpu, inline(always))]
pub unsafe fn count_labels(args: &crate::abi::CountLabelsArgs) {
    let (thread, threads, add) = (thread::thread_idx_x(), WIDE_BLOCK.threads, |a, b| a + b);
    // SAFETY: the contract, and `row` is in range. Every thread reaches the reduction, and one writes.
    unsafe {
        let counts =
            |row| f32::from(i64::from(args.labels.values.read(row)) != args.labels.ignored);
        let own =
            reduce::strided_terms::<f32, IN_FLIGHT>(counts, 0..args.rows, thread, threads, add);
        let [count] = reduce::block([own], threads, |_, a, b| add(a, b));
        if thread == 0 {
            args.divisor.write(0, count.max(1.0));
        }
    }
}
