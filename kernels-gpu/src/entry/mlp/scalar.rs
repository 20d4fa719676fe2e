//! Products in true `f32` and in `f64`, by fused multiply-adds.
//!
//! A thread has two cells' worth of rows and of columns: 8 × 8 of `f32`, or 4 × 4 of `f64`. In
//! `f32` a quarter of the block then covers the tile, so each quarter takes a slice of every step.

use super::epilogue::{bias_of, finish_rows, store_bias_grad, sums_bias_grad};
use crate::abi::{Product, ProductArgs, transposed};
use crate::collective::matrix::cell::Cell;
use crate::collective::matrix::column_sums::ColumnSums;
use crate::collective::matrix::job::Job;
use crate::collective::matrix::pipeline::each_step;
use crate::collective::matrix::tile::{Team, Tile, moved, swapped_if};
use crate::device::{Reuse, WARP_SIZE, shared, thread};
use crate::rules::Real;
use crate::shapes::{SCALAR, THREADS};

const EXTENT: u32 = SCALAR.rows;
const _: () = assert!(SCALAR.columns == EXTENT);

/// The `SIDE` values of `m` or of `n` that a thread has.
#[derive(Clone, Copy)]
struct Side<const SIDE: usize> {
    /// Which of the threads along that side of the tile it is.
    rank: u32,
    transposed: bool,
}

impl<const SIDE: usize> Side<SIDE> {
    const THREADS: u32 = EXTENT / SIDE as u32;
    const LANES: usize = SIDE / 2;

    /// Where the first value is in the tile, and how far on value `i` is. Either way, neighbouring
    /// threads read different banks.
    #[inline(always)]
    fn position(self, i: usize) -> [u32; 2] {
        let (half, lane) = ((i / Self::LANES) as u32, (i % Self::LANES) as u32);
        if self.transposed {
            [self.rank * Self::LANES as u32, half * EXTENT / 2 + lane]
        } else {
            [self.rank, i as u32 * Self::THREADS]
        }
    }

    /// Shows `visit` the operand's `i`, `k` and value, for a cell's worth of `k` that starts
    /// `k_by` on from `first_k`.
    ///
    /// # Safety
    /// The tile is filled, and nothing is writing it.
    #[inline(always)]
    unsafe fn each<R: Real>(
        self,
        tile: &Tile<R>,
        [first_k, k_by]: [u32; 2],
        mut visit: impl FnMut(usize, usize, R),
    ) {
        for cell in 0..SIDE {
            let (i, k) =
                if self.transposed { (cell % 2 * Self::LANES, cell / 2) } else { (cell, 0) };
            let [first, by] = self.position(i);
            let [first, by] =
                [[first, first_k], [by, k_by + k as u32]].map(|at| swapped_if(self.transposed, at));
            // SAFETY: the caller's conditions.
            let values = unsafe { Cell::<R>::load_shared(tile.at_from(first, by)) }.values();
            for lane in 0..Self::LANES {
                let (i, k) = if self.transposed { (i + lane, k) } else { (i, lane) };
                visit(i, k, values[lane]);
            }
        }
    }
}

/// `SIDE` is twice the elements in a cell.
pub unsafe fn product<R: Real, const SIDE: usize, const PRODUCT: Product>(args: &ProductArgs) {
    let ProductArgs { epilogue, partials, schedule, .. } = args;
    let (rank, job) = (thread::thread_idx_x(), Job::new(schedule, SCALAR, thread::block_idx_x()));
    let along = Side::<SIDE>::THREADS;
    // Each four lanes make a square, since a 16-byte read is twice as fast when pairs of lanes share.
    let rows = Side::<SIDE> {
        rank: rank / (2 * along) * 2 % along + rank % 2,
        transposed: transposed(PRODUCT)[0],
    };
    let columns = Side::<SIDE> { rank: rank / 2 % along, transposed: transposed(PRODUCT)[1] };
    let (slice, slices) = (rank / (along * along), THREADS / (along * along));
    let depth = Tile::<R>::STEP / slices;
    let mut sums = [[R::ZERO; SIDE]; SIDE];
    let share = EXTENT / (THREADS / WARP_SIZE);
    let mut bias_grad = ColumnSums::new(rank / WARP_SIZE * share, share);
    let of_slice = |slice| Tile::<R>::new(slice * EXTENT * EXTENT * Cell::<R>::SIZE, [EXTENT; 2]);

    // SAFETY: the contract. Every branch is the same for the whole block. Each thread stages its
    // own results, and after the barrier has the same cells in both passes over them.
    unsafe {
        each_step::<R, PRODUCT, { SCALAR.stages - 2 }>(args, SCALAR, &job, |a, b| {
            for cell in 0..depth / Cell::<R>::LANES {
                let k = [slice * depth, cell * Cell::<R>::LANES];
                let mut of_a = [[R::ZERO; SIDE]; SIDE];
                rows.each(a, k, |m, k, value| of_a[m][k] = value);
                columns.each(b, k, |n, k, of_b| {
                    for m in 0..SIDE {
                        sums[m][n] = of_a[m][k].mul_add(of_b, sums[m][n]);
                    }
                });
            }
            if sums_bias_grad::<PRODUCT>(epilogue, &job) {
                bias_grad.add(a);
            }
        });
        if sums_bias_grad::<PRODUCT>(epilogue, &job) {
            store_bias_grad(&bias_grad, (epilogue, partials), &job);
        }

        for m in 0..SIDE {
            for n in 0..SIDE {
                let ([top, down], [left, across]) = (rows.position(m), columns.position(n));
                let offset = of_slice(slice).at_from([top, left], [down, across]);
                let bits = sums[m][n].to_word();
                for word in 0..Cell::<R>::SIZE / 4 {
                    shared::store(offset + 4 * word, (bits >> (32 * word)) as u32);
                }
            }
        }
        thread::sync_threads();
        let (results, team) = (of_slice(0), Team::block(rank, EXTENT));
        let bias = bias_of::<PRODUCT>(epilogue, &job);
        team.each_cell::<R>(results.columns_in(&epilogue.out, job.corner), |at| {
            let mut total = Cell::<R>::load(&bias, [0, moved(job.corner, at)[1]]);
            for slice in 0..slices {
                let (so_far, more) =
                    (total.values(), Cell::<R>::load_shared(of_slice(slice).at(at)).values());
                total = Cell::from_fn(|lane| so_far[lane] + more[lane]);
            }
            total.store_shared(results.at(at));
        });
        if partials.is_present() {
            results.drain(team, &partials.part(job.part)[0], job.corner, Reuse::Soon);
        } else {
            finish_rows::<R, PRODUCT>(epilogue, (&results, team), job.corner);
        }
    }
}
