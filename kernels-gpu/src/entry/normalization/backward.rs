//! The backward pass, which makes `dx` and each block's part of `dw` and `db` from one reading.

use core::array::from_fn;
use core::marker::PhantomData;

use super::columns::{gains, packing};
use crate::abi::{NormBackwardArgs, norm_backward_limits};
use crate::collective::held::{Operands, Place, StripTensors, Values};
use crate::collective::rows::column_sums::ColumnSums;
use crate::collective::rows::{Row, RowRule, Team, reduce_and_map};
use crate::device::thread;
use crate::rules::normalization::Statistics;
use crate::rules::{Real, Stored};

const PACKS: usize = norm_backward_limits(8).packs;

/// `SUMS` is 1 for `dw` alone, and 2 for `db` too. A block stays for many rows, because the fewer
/// blocks there are, the fewer partial sums are left to add up.
#[inline(always)]
pub unsafe fn backward<
    S: Stored<Real = f32>,
    const N: usize,
    const CENTRED: bool,
    const SUMS: usize,
    const WHOLE: bool,
>(
    args: &NormBackwardArgs,
) {
    let geometry = &args.rows.geometry;
    let mut team = Team::of_thread(geometry.team);
    let tensors = Operands::<2> { inputs: [args.x, args.dy], output: args.dx };
    let mut block = u64::from(thread::block_idx_x());
    // SAFETY: the contract. All threads of a block go round the loop equally often.
    unsafe {
        let columns = ColumnSums::start(&args.partials, geometry, norm_backward_limits(N));
        while block * u64::from(geometry.rows_per_block) < geometry.rows {
            let row = Row::new(&args.rows, &team, block, packing::<WHOLE>(args.aligned));
            let index = row.index.unwrap_or(0) as usize;
            let [mean, rstd] = match CENTRED {
                true => args.statistics.cast().at(index).read(0),
                false => [0.0, args.statistics.at(index).read(0)],
            };
            let rule = Backward::<S, N, CENTRED, SUMS> {
                args,
                row: &row,
                rank: team.rank,
                statistics: Statistics { mean, rstd },
                columns: &columns,
                stored: PhantomData,
            };
            reduce_and_map::<S, N, PACKS>(&tensors, &row, &mut team, &rule);
            block += u64::from(thread::grid_dim_x());
        }
        columns.finish();
    }
}

struct Backward<'a, S, const N: usize, const CENTRED: bool, const SUMS: usize> {
    args: &'a NormBackwardArgs,
    row: &'a Row,
    rank: u32,
    statistics: Statistics,
    columns: &'a ColumnSums<'a, N, SUMS>,
    stored: PhantomData<S>,
}

impl<S: Stored<Real = f32>, const N: usize, const CENTRED: bool, const SUMS: usize> RowRule<f32, N>
    for Backward<'_, S, N, CENTRED, SUMS>
{
    /// `Σ q` and `Σ q·x̂`.
    type Sums = [f32; 2];
    type Extra = ();
    /// Their means.
    type Factors = [f32; 2];

    #[inline(always)]
    fn start(&self) -> [f32; 2] {
        [0.0; 2]
    }

    /// There are no registers left for the sum's gradient, so it waits in the L2 cache.
    #[inline(always)]
    unsafe fn load_extra(&self) {
        if self.args.dsum.is_present() && self.row.index.is_some() {
            let dsum = Operands::<1> { inputs: [self.args.dsum; 2], output: self.args.dx };
            StripTensors::<S, N>::prefetch(
                &dsum,
                self.row.start,
                self.args.rows.geometry.len,
                self.rank,
            );
        }
    }

    #[inline(always)]
    unsafe fn absorb(&self, sums: &mut [f32; 2], place: &Place<N>, [x, dy]: Values<f32, N>) {
        // Beyond the row's end `x̂` could overflow, and so spoil the sums although `dy` is 0 there.
        let normalized: [f32; N] =
            from_fn(|i| if place.has(i) { self.statistics.normalize(x[i]) } else { 0.0 });
        // SAFETY: the contract gives the weight an element for each column.
        let gains = unsafe { gains::<S, N>(&self.args.gain, self.row, place) };
        for i in 0..N {
            let q = dy[i] * gains[i];
            *sums = [sums[0] + q, Real::mul_add(q, normalized[i], sums[1])];
        }
        let term = |sum: usize, i: usize| if sum == 0 { dy[i] * normalized[i] } else { dy[i] };
        // SAFETY: the contract, and the pack is this thread's.
        unsafe { self.columns.add(self.row, place, term) };
    }

    #[inline(always)]
    unsafe fn settle(&self, team: &mut Team, sums: [f32; 2], (): ()) -> [f32; 2] {
        // SAFETY: the trait's conditions.
        let [of_q, projection] =
            unsafe { if CENTRED { team.sum(sums) } else { [0.0, team.sum([sums[1]])[0]] } };
        let len = self.args.rows.geometry.len as f32;
        [if CENTRED { of_q / len } else { 0.0 }, projection / len]
    }

    #[inline(always)]
    unsafe fn results(
        &self,
        means: &[f32; 2],
        place: &Place<N>,
        [x, dy]: Values<f32, N>,
    ) -> [f32; N] {
        let dsum = self.args.dsum.known_as(S::STORED_AS);
        // SAFETY: the contract gives the weight an element for each column, and `dsum` the shape of `x`.
        let (gains, dsum) = unsafe {
            (gains::<S, N>(&self.args.gain, self.row, place), place.read::<S>(dsum, place.index))
        };
        from_fn(|i| self.statistics.input_grad(x[i], dy[i] * gains[i], *means) + dsum[i])
    }
}
