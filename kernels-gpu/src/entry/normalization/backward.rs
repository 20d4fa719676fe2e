//! The backward pass, which makes `dx` and each block's part of `dw` and `db` from one reading.

use core::array::from_fn;
use core::marker::PhantomData;

use super::columns::{gains, packing};
use crate::abi::{NormBackwardArgs, Ptr, norm_backward_limits};
use crate::collective::held::{Operands, Place, StripTensors, Values};
use crate::collective::rows::column_sums::ColumnSums;
use crate::collective::rows::{Row, RowRule, Team, reduce_and_map};
use crate::device::thread;
use crate::rules::normalization::Statistics;
use crate::rules::{Real, Stored};

const PACKS: usize = norm_backward_limits(8).packs;

/// `SUMS` is 1 for `dw` alone, and 2 for `db` too.
///
/// A block stays for many rows, because the fewer blocks there are, the fewer partial sums are left to
/// add up. It goes from the last row to the first, since the kernel that wrote `dy` left its end in
/// the L2 cache.
#[cfg_attr(gpu, inline(always))]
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
    // Below the first block, this wraps to beyond the last.
    let mut block = args.row_blocks.wrapping_sub(1 + u64::from(thread::block_idx_x()));
    // SAFETY: the contract. All threads of a block go round the loop equally often.
    unsafe {
        let columns = ColumnSums::start(&args.partials, geometry, norm_backward_limits(N));
        while block < args.row_blocks {
            let row = Row::new(&args.rows, &team, block, packing::<WHOLE>(args.aligned));
            let saved =
                args.statistics.address() + row.index.unwrap_or(0) * if CENTRED { 8 } else { 4 };
            let [mean, rstd] = match CENTRED {
                true => Ptr::new(saved).read(0),
                false => [0.0, Ptr::new(saved).read(0)],
            };
            let rule = Backward::<S, N, CENTRED, SUMS, WHOLE> {
                args,
                row: &row,
                rank: team.rank,
                statistics: Statistics { mean, rstd },
                columns: &columns,
                stored: PhantomData,
            };
            reduce_and_map::<S, N, PACKS>(&tensors, &row, &mut team, &rule);
            block = block.wrapping_sub(thread::grid_dim_x().into());
        }
        columns.finish();
    }
}

struct Backward<'a, S, const N: usize, const CENTRED: bool, const SUMS: usize, const WHOLE: bool> {
    args: &'a NormBackwardArgs,
    row: &'a Row,
    rank: u32,
    statistics: Statistics,
    columns: &'a ColumnSums<'a, N, SUMS>,
    stored: PhantomData<S>,
}

/// `x̂` and `q` of one pack.
type Terms<const N: usize> = [[f32; N]; 2];

struct RowState<const N: usize> {
    /// `Σ q` and `Σ q·x̂`, and once the row is settled their means.
    sums: [f32; 2],
    /// A whole row keeps these in place of `x` and `dy`, which saves a third of its instructions.
    kept: [Terms<N>; PACKS],
}

impl<
    S: Stored<Real = f32>,
    const N: usize,
    const CENTRED: bool,
    const SUMS: usize,
    const WHOLE: bool,
> Backward<'_, S, N, CENTRED, SUMS, WHOLE>
{
    /// # Safety
    /// The contract holds, and `place` is in this rule's row.
    #[cfg_attr(gpu, inline(always))]
    unsafe fn terms(&self, place: &Place<N>, [x, dy]: Values<f32, N>) -> Terms<N> {
        // SAFETY: the contract gives the weight an element for each column.
        let gains = unsafe { gains::<S, N>(&self.args.gain, self.row, place) };
        // Beyond the row's end `x̂` could overflow, and so spoil the sums although `dy` is 0 there.
        let normalized = |i| if place.has(i) { self.statistics.normalize(x[i]) } else { 0.0 };
        [from_fn(normalized), from_fn(|i| dy[i] * gains[i])]
    }
}

impl<
    S: Stored<Real = f32>,
    const N: usize,
    const CENTRED: bool,
    const SUMS: usize,
    const WHOLE: bool,
> RowRule<f32, N> for Backward<'_, S, N, CENTRED, SUMS, WHOLE>
{
    type Sums = RowState<N>;
    type Extra = ();
    type Factors = RowState<N>;

    #[cfg_attr(gpu, inline(always))]
    fn start(&self) -> RowState<N> {
        RowState { sums: [0.0; 2], kept: [[[0.0; N]; 2]; PACKS] }
    }

    /// There are no registers left for the sum's gradient, so it waits in the L2 cache.
    #[cfg_attr(gpu, inline(always))]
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

    #[cfg_attr(gpu, inline(always))]
    unsafe fn absorb(&self, state: &mut RowState<N>, place: &Place<N>, values: Values<f32, N>) {
        // SAFETY: the trait's conditions.
        let (terms @ [normalized, q], dy) = (unsafe { self.terms(place, values) }, values[1]);
        for i in 0..N {
            state.sums = [state.sums[0] + q[i], Real::mul_add(q[i], normalized[i], state.sums[1])];
        }
        if WHOLE {
            state.kept[place.pack as usize] = terms;
        }
        let term = |sum: usize, i: usize| if sum == 0 { dy[i] * normalized[i] } else { dy[i] };
        // SAFETY: the contract, and the pack is this thread's.
        unsafe { self.columns.add(self.row, place, term) };
    }

    #[cfg_attr(gpu, inline(always))]
    unsafe fn settle(&self, team: &mut Team, state: RowState<N>, (): ()) -> RowState<N> {
        let len = self.args.rows.geometry.len as f32;
        // SAFETY: the trait's conditions.
        let sums = unsafe {
            match CENTRED {
                true => team.sum(state.sums).map(|sum| sum / len),
                false => [0.0, team.sum([state.sums[1]])[0] / len],
            }
        };
        RowState { sums, ..state }
    }

    #[cfg_attr(gpu, inline(always))]
    unsafe fn results(
        &self,
        state: &RowState<N>,
        place: &Place<N>,
        values: Values<f32, N>,
    ) -> [f32; N] {
        let [normalized, q] = if WHOLE {
            state.kept[place.pack as usize]
        } else {
            // SAFETY: the trait's conditions.
            unsafe { self.terms(place, values) }
        };
        let dx = from_fn(|i| self.statistics.input_grad(normalized[i], q[i], state.sums));
        if !self.args.dsum.is_present() {
            return dx;
        }
        // SAFETY: the contract gives `dsum` the shape of `x`.
        let dsum = unsafe { place.read::<S>(self.args.dsum.known_as(S::STORED_AS), place.index) };
        from_fn(|i| dx[i] + dsum[i])
    }
}
