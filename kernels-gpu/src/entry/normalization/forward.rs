//! The forward pass.

use core::array::from_fn;
use core::marker::PhantomData;

use super::columns::{gains, packing};
use crate::abi::{NORM_FORWARD_LIMITS, NormForwardArgs};
use crate::collective::held::{Operands, Place, Values};
use crate::collective::pack::Pack;
use crate::collective::rows::{Row, RowRule, Team, reduce_and_map};
use crate::device::thread;
use crate::rules::Stored;
use crate::rules::normalization::{Moments, Statistics};
use crate::rules::special::fast_reciprocal;

/// Normalizes `x`, or with two `INPUTS` the sum of `x` and the residual.
#[cfg_attr(gpu, inline(always))]
pub unsafe fn forward<
    S: Stored<Real = f32>,
    const N: usize,
    const CENTRED: bool,
    const INPUTS: usize,
    const WHOLE: bool,
>(
    args: &NormForwardArgs,
) {
    let mut team = Team::of_thread(args.rows.geometry.team);
    let packing = packing::<WHOLE>(args.aligned);
    let row = Row::new(&args.rows, &team, thread::block_idx_x().into(), packing);
    let tensors = Operands::<INPUTS> { inputs: [args.x, args.residual], output: args.y };
    let rule = Forward::<S, CENTRED, INPUTS> { args, row: &row, stored: PhantomData };
    // SAFETY: the contract, and every thread makes the call.
    unsafe {
        reduce_and_map::<S, N, { NORM_FORWARD_LIMITS.packs }>(&tensors, &row, &mut team, &rule);
    }
}

struct Forward<'a, S, const CENTRED: bool, const INPUTS: usize> {
    args: &'a NormForwardArgs,
    row: &'a Row,
    stored: PhantomData<S>,
}

impl<S: Stored<Real = f32>, const CENTRED: bool, const INPUTS: usize>
    Forward<'_, S, CENTRED, INPUTS>
{
    /// The sum is rounded before it is normalized, as it would be by two separate operations.
    #[cfg_attr(gpu, inline(always))]
    fn sum<const N: usize>([x, residual]: Values<f32, N>) -> Pack<N> {
        Pack::encode(S::STORED_AS, from_fn(|i| x[i] + residual[i]))
    }

    /// What is normalized.
    #[cfg_attr(gpu, inline(always))]
    fn input<const N: usize>(values: Values<f32, N>) -> [f32; N] {
        if INPUTS == 1 { values[0] } else { Self::sum(values).decode(S::STORED_AS) }
    }
}

impl<S: Stored<Real = f32>, const N: usize, const CENTRED: bool, const INPUTS: usize>
    RowRule<f32, N> for Forward<'_, S, CENTRED, INPUTS>
{
    type Sums = Moments;
    type Extra = ();
    type Factors = Statistics;

    #[cfg_attr(gpu, inline(always))]
    fn start(&self) -> Moments {
        Moments::default()
    }

    #[cfg_attr(gpu, inline(always))]
    unsafe fn load_extra(&self) {}

    #[cfg_attr(gpu, inline(always))]
    unsafe fn absorb(&self, moments: &mut Moments, place: &Place<N>, values: Values<f32, N>) {
        let (x, count) = (Self::input(values), place.elements.end);
        *moments =
            if CENTRED { moments.absorb_centred(x, count) } else { moments.absorb(x, count) };
        if INPUTS == 2 {
            // SAFETY: the contract, and the pack is this thread's.
            unsafe { place.write(self.args.sum, Self::sum(values), 0..N as u32) };
        }
    }

    #[cfg_attr(gpu, inline(always))]
    unsafe fn settle(&self, team: &mut Team, own: Moments, (): ()) -> Statistics {
        let count = self.args.rows.geometry.len as f32;
        // SAFETY: the contract, and the trait's conditions. One thread writes the row's statistics.
        unsafe {
            let moments = if CENTRED {
                // The threads' sums can be added only about one centre, which must be near the mean.
                let [centre] = team.sum([own.centre * (own.count * fast_reciprocal(count))]);
                let own = own.about(centre);
                let [sum, squares] = team.sum([own.sum, own.squares]);
                Moments { count, centre, sum, squares }.about_mean()
            } else {
                Moments { count, squares: team.sum([own.squares])[0], ..Moments::default() }
            };
            let statistics = moments.statistics(self.args.epsilon);
            if let Some((saved, index)) = self.args.statistics.zip(self.row.index_for_leader(team))
            {
                match CENTRED {
                    true => {
                        saved.cast().at(index as usize).write(0, [statistics.mean, statistics.rstd])
                    }
                    false => saved.at(index as usize).write(0, statistics.rstd),
                }
            }
            statistics
        }
    }

    #[cfg_attr(gpu, inline(always))]
    unsafe fn results(
        &self,
        statistics: &Statistics,
        place: &Place<N>,
        values: Values<f32, N>,
    ) -> [f32; N] {
        let (x, column) = (Self::input(values), self.row.column_of(place));
        // SAFETY: the contract gives the weight and the bias an element for each column.
        let (gains, biases) = unsafe {
            (
                gains::<S, N>(&self.args.gain, self.row, place),
                place.read::<S>(self.args.bias, column.into()),
            )
        };
        from_fn(|i| statistics.output(x[i], gains[i], biases[i]))
    }
}
