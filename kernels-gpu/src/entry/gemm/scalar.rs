//! The GEMM in true `f32` and in `f64`, by fused multiply-adds.
//!
//! A thread has two vectors' worth of rows and of columns: 8 × 8 results in `f32`, or 4 × 4 in `f64`.
//! In `f32` a quarter of the block then covers the whole tile, so the block is four groups, each of
//! which takes a quarter of every step's `k`. Their sums meet in shared memory at the end.

use super::epilogue::Epilogue;
use crate::abi::{GemmArgs, Layout};
use crate::collective::matrix::column_sums::ColumnSums;
use crate::collective::matrix::job::Job;
use crate::collective::matrix::pipeline::each_step;
use crate::collective::matrix::tile::{Team, Tile, moved, swapped_if};
use crate::collective::matrix::vector::Vector;
use crate::device::{Reuse, WARP_SIZE, shared, thread};
use crate::rules::Real;
use crate::shapes::{SCALAR, THREADS};

const EXTENT: u32 = SCALAR.rows;
const _: () = assert!(SCALAR.columns == EXTENT);
const AHEAD: u32 = SCALAR.stages - 2;

/// The `SIDE` values of `m` or of `n` that a thread has.
#[derive(Clone, Copy)]
struct Side<const SIDE: usize> {
    /// Which of the threads along that side of the tile it is.
    rank: u32,
    mn_major: bool,
}

impl<const SIDE: usize> Side<SIDE> {
    const THREADS: u32 = EXTENT / SIDE as u32;
    const LEN: usize = SIDE / 2;

    /// Where the thread's first value is in the tile, and how far value `i` is from it. In both
    /// layouts, neighbouring threads read different banks.
    #[cfg_attr(gpu, inline(always))]
    fn position(self, i: usize) -> [u32; 2] {
        let (half, element) = ((i / Self::LEN) as u32, (i % Self::LEN) as u32);
        if self.mn_major {
            [self.rank * Self::LEN as u32, half * EXTENT / 2 + element]
        } else {
            [self.rank, i as u32 * Self::THREADS]
        }
    }

    /// Calls `visit(i, k, value)` for each of the thread's values of an operand, over a vector's
    /// worth of `k` from `first_k + k_by` on.
    ///
    /// # Safety
    /// The tile is filled, and nothing is writing it.
    #[cfg_attr(gpu, inline(always))]
    unsafe fn each<R: Real>(
        self,
        tile: &Tile<R>,
        [first_k, k_by]: [u32; 2],
        mut visit: impl FnMut(usize, usize, R),
    ) {
        for vector in 0..SIDE {
            let (i, k) =
                if self.mn_major { (vector % 2 * Self::LEN, vector / 2) } else { (vector, 0) };
            let [first, by] = self.position(i);
            let [first, by] =
                [[first, first_k], [by, k_by + k as u32]].map(|at| swapped_if(self.mn_major, at));
            // SAFETY: the caller's conditions.
            let values = unsafe { Vector::<R>::load_shared(tile.at_from(first, by)) }.values();
            for element in 0..Self::LEN {
                let (i, k) = if self.mn_major { (i + element, k) } else { (i, element) };
                visit(i, k, values[element]);
            }
        }
    }
}

/// `SIDE` is twice the elements in a vector.
pub unsafe fn gemm<R: Real, L: Layout, E: Epilogue, const SIDE: usize>(args: &GemmArgs<L, E>) {
    let GemmArgs { a, b, output, schedule, .. } = args;
    let (rank, job) = (thread::thread_idx_x(), Job::new(schedule, SCALAR, thread::block_idx_x()));
    let along = Side::<SIDE>::THREADS;
    // Each four lanes lie 2 × 2, because a 16-byte read is twice as fast when pairs of lanes share it.
    let rows =
        Side::<SIDE> { rank: rank / (2 * along) * 2 % along + rank % 2, mn_major: L::MN_MAJOR[0] };
    let columns = Side::<SIDE> { rank: rank / 2 % along, mn_major: L::MN_MAJOR[1] };
    let (group, groups) = (rank / (along * along), THREADS / (along * along));
    let depth = Tile::<R>::STEP / groups;
    let mut sums = [[R::ZERO; SIDE]; SIDE];
    let mut sums_of_a = ColumnSums::new(EXTENT / (THREADS / WARP_SIZE));
    let of_group = |group| Tile::<R>::new(group * EXTENT * EXTENT * Vector::<R>::SIZE, [EXTENT; 2]);

    // SAFETY: the contract. Every branch is the same for the whole block. Each thread stages its
    // own results, and after the barrier has the same vectors in both passes over them.
    unsafe {
        each_step::<R, L, AHEAD>([a, b], (SCALAR, THREADS), &job, |[a, b], copies| {
            copies.start_both();
            for vector in 0..depth / Vector::<R>::LEN {
                let k = [group * depth, vector * Vector::<R>::LEN];
                let mut of_a = [[R::ZERO; SIDE]; SIDE];
                rows.each(a, k, |m, k, value| of_a[m][k] = value);
                columns.each(b, k, |n, k, of_b| {
                    for m in 0..SIDE {
                        sums[m][n] = of_a[m][k].mul_add(of_b, sums[m][n]);
                    }
                });
            }
            if args.sums_a(&job) {
                sums_of_a.add(a);
            }
        });
        if args.sums_a(&job) {
            args.store_sums_of_a(&sums_of_a, &job);
        }

        for m in 0..SIDE {
            for n in 0..SIDE {
                let ([top, down], [left, across]) = (rows.position(m), columns.position(n));
                let offset = of_group(group).at_from([top, left], [down, across]);
                let bits = sums[m][n].to_word();
                for word in 0..Vector::<R>::SIZE / 4 {
                    shared::store(offset + 4 * word, (bits >> (32 * word)) as u32);
                }
            }
        }
        thread::sync_threads();
        let (results, team) = (of_group(0), Team::block(rank, EXTENT));
        let added_row = args.added_row(&job);
        let c = if args.partials.is_present() { &args.partials.c } else { &output.c };
        team.each_vector::<R>(results.columns_in(c, job.corner), |at| {
            let mut total = Vector::<R>::load(&added_row, [0, moved(job.corner, at)[1]]);
            for group in 0..groups {
                let (so_far, more) =
                    (total.values(), Vector::<R>::load_shared(of_group(group).at(at)).values());
                total = Vector::from_fn(|element| so_far[element] + more[element]);
            }
            total.store_shared(results.at(at));
        });
        if args.partials.is_present() {
            results.drain(team, &args.partial_c(&job), job.corner, Reuse::Soon);
        } else {
            output.finish_rows((&results, team), job.batch_index, job.corner);
        }
    }
}
