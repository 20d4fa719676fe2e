//! Contiguous slices that stay on chip between their sum and their result.

use core::array::from_fn;

use super::slice_table::SliceTable;
use super::tensors::{LayerTensors, SliceInputs};
use crate::abi::{
    Divisor, ROW_PACKS, RowArgs, RowGeometry, Rows, ShortRowArgs, ShortRowGeometry, TILE_THREADS,
};
use crate::collective::held::{Place, StripTensors, Values};
use crate::collective::pack::Pack;
use crate::collective::rows::{Packing, Row, RowRule, Team, reduce_and_map};
use crate::collective::strip::Strip;
use crate::device::{Reuse, afresh, thread};
use crate::rules::weight_norm::{Factors, Pass};
use crate::rules::{Real, Stored};

/// Slices that the row engine takes, in one round each.
#[cfg_attr(gpu, inline(always))]
pub unsafe fn rows<S: Stored, const N: usize, const PACKS: usize, const BACKWARD: bool>(
    args: &RowArgs,
) {
    let (first, block) = (&args.work.first, thread::block_idx_x());
    let anywhere =
        |layer: &LayerTensors<S, N, BACKWARD>| Packing::FromTensor { aligned: layer.is_aligned() };
    // SAFETY: the contract, and a block's threads all take one branch.
    unsafe {
        let layer = LayerTensors::in_argument(args, &first.tensors);
        if block >= first.blocks {
            let (layer, geometry, block) = LayerTensors::of_block(args, &args.work.all);
            run::<S, N, PACKS, BACKWARD>(&layer, geometry, block, anywhere(&layer));
        } else if layer.is_aligned() && first.geometry.len.is_multiple_of(N as u32) {
            // A small layer's time is mostly latency, so the usual case has its own short path.
            run::<S, N, PACKS, BACKWARD>(&layer, &first.geometry, block, Packing::Whole);
        } else {
            run::<S, N, PACKS, BACKWARD>(&layer, &first.geometry, block, anywhere(&layer));
        }
    }
}

/// # Safety
/// Every thread of the layer's block number `block` makes this call, and `packing` is true of it.
#[cfg_attr(gpu, inline(always))]
unsafe fn run<S: Stored, const N: usize, const PACKS: usize, const BACKWARD: bool>(
    layer: &LayerTensors<S, N, BACKWARD>,
    geometry: &RowGeometry,
    block: u32,
    packing: Packing,
) {
    let rows = Rows { geometry: *geometry, pitch: geometry.len.into(), rounds: 1 };
    let mut team = Team::of_thread(geometry.team);
    let row = Row::new(&rows, &team, block.into(), packing);
    // SAFETY: the caller's conditions.
    unsafe { reduce_and_map::<S, N, PACKS>(layer, &row, &mut team, &Slice { layer, row: &row }) }
}

/// Weight norm of a slice that is a row.
struct Slice<'a, S, const N: usize, const BACKWARD: bool> {
    layer: &'a LayerTensors<'a, S, N, BACKWARD>,
    row: &'a Row,
}

impl<R: Real, S: Stored<Real = R>, const N: usize, const BACKWARD: bool> RowRule<R, N>
    for Slice<'_, S, N, BACKWARD>
{
    /// Two chains of additions hide enough latency, and more would need registers.
    type Sums = [R; 2];
    type Extra = SliceInputs;
    type Factors = Factors<R>;

    #[cfg_attr(gpu, inline(always))]
    fn start(&self) -> [R; 2] {
        [R::ZERO; 2]
    }

    #[cfg_attr(gpu, inline(always))]
    unsafe fn load_extra(&self) -> SliceInputs {
        // SAFETY: the layer has a slice for each row.
        self.row.index.map_or([Pack::ZERO; 2], |slice| unsafe { self.layer.slice_loader()(slice) })
    }

    #[cfg_attr(gpu, inline(always))]
    unsafe fn absorb(&self, sums: &mut [R; 2], _: &Place<N>, [v, dw]: Values<R, N>) {
        for i in 0..N {
            sums[i % 2] = Pass::<BACKWARD>::absorb(sums[i % 2], v[i], dw[i]);
        }
    }

    #[cfg_attr(gpu, inline(always))]
    unsafe fn settle(&self, team: &mut Team, sums: [R; 2], inputs: SliceInputs) -> Factors<R> {
        // SAFETY: the trait's conditions, and one thread of the team writes the slice's result.
        unsafe {
            let [total] = team.sum([sums[0] + sums[1]]);
            let inputs = LayerTensors::<S, N, BACKWARD>::decode_slice(inputs);
            self.layer.settle(total, inputs, self.row.index_for_leader(team))
        }
    }

    #[cfg_attr(gpu, inline(always))]
    unsafe fn results(&self, factors: &Factors<R>, _: &Place<N>, [v, dw]: Values<R, N>) -> [R; N] {
        from_fn(|i| Pass::<BACKWARD>::apply(*factors, v[i], dw[i]))
    }
}

/// A block reads many rows as one run, and sorts out in shared memory which element is whose.
#[cfg_attr(gpu, inline(always))]
pub unsafe fn short_rows<S: Stored, const N: usize, const BACKWARD: bool>(args: &ShortRowArgs) {
    let (rank, threads) = (thread::thread_idx_x(), const { Divisor::new(TILE_THREADS) });
    // An element's place in the block's run, which starts on a pack.
    let position = |pack: u32, i: usize| (pack * TILE_THREADS + rank) * N as u32 + i as u32;
    // SAFETY: the contract. Blocks have different rows and threads different positions, every
    // thread reaches each barrier, and `total` gives a row to one thread.
    unsafe {
        let (layer, geometry, block) = LayerTensors::<S, N, BACKWARD>::of_block(args, &args.work);
        let ShortRowGeometry { rows, rows_per_block, ref segments } = *geometry;
        let (first_row, len) = (u64::from(block) * u64::from(rows_per_block), segments.inner);
        let count = (rows - first_row).min(rows_per_block.into()) as u32;
        let (start, run) = (first_row * u64::from(len.value), 0..count * len.value);
        let aligned = layer.is_aligned();
        // The backward pass works it out again for the results, since holding it spills on `sm_120`.
        let strip = || {
            let rank = if BACKWARD { afresh(rank) } else { rank };
            Strip::<N, ROW_PACKS>::along(start, run.clone(), rank, threads, aligned)
        };

        let post_inputs =
            || SliceTable::post_inputs(&layer, count, |row| first_row + u64::from(row));
        let (held, ()) = layer.scan(&strip(), Reuse::Never, post_inputs, |place, [v, dw]| {
            for i in 0..N {
                let term = Pass::<BACKWARD>::absorb(S::Real::ZERO, v[i], dw[i]);
                SliceTable::<_, BACKWARD>::post_sum(position(place.pack, i), term);
            }
        });
        SliceTable::<_, BACKWARD>::total(segments, count, |row, total| {
            SliceTable::settle(&layer, row, total, Some(first_row + u64::from(row)));
        });
        thread::sync_threads();
        layer.apply(&held, &strip(), 0..N as u32, |place, [v, dw]| {
            from_fn(|i| {
                let row = len.divide(position(place.pack, i)).0.min(count - 1);
                Pass::<BACKWARD>::apply(SliceTable::<_, BACKWARD>::factors(row), v[i], dw[i])
            })
        });
    }
}
