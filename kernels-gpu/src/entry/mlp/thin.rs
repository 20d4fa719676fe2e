//! Products in `f32` and `f64` for a layer whose outputs fit in one cell.
//!
//! They are bound by memory, and a square tile would multiply mostly zeros. So there is no tile:
//! threads read cells of the layer's input directly.

use core::array::from_fn;

use super::epilogue::{bias_of, finish, sums_bias_grad};
use crate::abi::{FORWARD, INPUT_GRAD, Product, ProductArgs, WEIGHT_GRAD};
use crate::collective::matrix::cell::{Cell, Values};
use crate::collective::matrix::job::Job;
use crate::collective::matrix::tile::{Tile, moved};
use crate::collective::reduce::lanes_of_each;
use crate::device::{WARP_SIZE, opaque, thread, warp};
use crate::rules::Real;
use crate::shapes::{THIN_TEAM, thin};

/// A warp for each row.
pub unsafe fn forward<R: Real>(args: &ProductArgs) {
    let (job, lanes) = (job::<R, FORWARD>(args), Cell::<R>::LANES);
    let row = job.corner[0] + thread::thread_idx_x() / WARP_SIZE;
    let mut sums = [R::ZERO; 8];
    // SAFETY: the contract. Every lane shuffles, and the first has the row.
    unsafe {
        let load = |k| [Cell::<R>::load(&args.a, [row, k])];
        each_k::<R, 1, 8>(&job, [warp::lane_id() * lanes, WARP_SIZE * lanes], load, |k, [x]| {
            for n in 0..lanes as usize {
                if (n as u32) < args.b.rows {
                    let w = Cell::<R>::load(&args.b, [n as u32, k]).values();
                    sums[n] = (0..lanes as usize).fold(sums[n], |sum, i| x[i].mul_add(w[i], sum));
                }
            }
        });
        let sums = lanes_of_each(sums, lanes as usize, WARP_SIZE);
        if warp::lane_id() == 0 {
            let bias = Cell::<R>::load(&bias_of::<FORWARD>(&args.epilogue, &job), [0, 0]).values();
            deliver::<R, FORWARD>(args, &job, [row, 0], Cell::from_fn(|n| sums[n] + bias[n]));
        }
    }
}

/// A thread for each cell of the results.
pub unsafe fn input_grad<R: Real>(args: &ProductArgs) {
    let (job, lanes) = (job::<R, INPUT_GRAD>(args), Cell::<R>::LANES);
    let at = moved(job.corner, [thread::thread_idx_x() / WARP_SIZE, warp::lane_id() * lanes]);
    let mut sums = [R::ZERO; 8];
    // SAFETY: the contract, and each cell has one thread.
    unsafe {
        let dz = Cell::<R>::load(&args.a, [at[0], 0]).values();
        for k in 0..lanes as usize {
            if (k as u32) < args.b.rows {
                add_multiple(
                    &mut sums,
                    dz[k],
                    Cell::<R>::load(&args.b, [k as u32, at[1]]).values(),
                );
            }
        }
        deliver::<R, INPUT_GRAD>(args, &job, at, Cell::from_fn(|i| sums[i]));
    }
}

/// A team of lanes goes down the batch for each cell's worth of inputs.
pub unsafe fn weight_grad<R: Real>(args: &ProductArgs) {
    let (job, lanes) = (job::<R, WEIGHT_GRAD>(args), Cell::<R>::LANES as usize);
    let (team, rank) = (thread::thread_idx_x() / THIN_TEAM, thread::thread_idx_x() % THIN_TEAM);
    let column = job.corner[1] + team * lanes as u32;
    let (mut sums, mut bias_grad) = ([[R::ZERO; 8]; 4], [R::ZERO; 8]);
    // SAFETY: the contract. Every lane shuffles, and the first of a team has its columns.
    unsafe {
        let load = |k| [Cell::<R>::load(&args.a, [k, 0]), Cell::load(&args.b, [k, column])];
        each_k::<R, 2, 4>(&job, [rank, THIN_TEAM], load, |_, [dz, x]| {
            add_multiple(&mut bias_grad, R::ONE, dz);
            for m in 0..lanes {
                add_multiple(&mut sums[m], dz[m], x);
            }
        });
        for m in 0..lanes {
            let total = lanes_of_each(sums[m], lanes, THIN_TEAM);
            if rank == 0 {
                deliver::<R, WEIGHT_GRAD>(
                    args,
                    &job,
                    [m as u32, column],
                    Cell::from_fn(|i| total[i]),
                );
            }
        }
        let total = lanes_of_each(bias_grad, lanes, THIN_TEAM);
        if sums_bias_grad::<WEIGHT_GRAD>(&args.epilogue, &job) && thread::thread_idx_x() == 0 {
            let cell = Cell::<R>::from_fn(|m| total[m]);
            match args.partials.is_present() {
                true => cell.store(&args.partials.part(job.part)[1], [0, 0]),
                false => cell.store(&args.epilogue.bias, [0, 0]),
            }
        }
    }
}

#[inline(always)]
fn job<R: Real, const PRODUCT: Product>(args: &ProductArgs) -> Job {
    Job::new(&args.schedule, thin(PRODUCT, Cell::<R>::LANES), thread::block_idx_x())
}

#[inline(always)]
fn add_multiple<R: Real>(sums: &mut Values<R>, factor: R, values: Values<R>) {
    for i in 0..Cell::<R>::LANES as usize {
        sums[i] = factor.mul_add(values[i], sums[i]);
    }
}

/// Shows `visit` every `stride`-th value of the job's `k` from `rank` on, and what `load` gave for it.
/// It starts `IN_FLIGHT` rounds of loads before it waits for the first.
#[inline(always)]
fn each_k<R: Real, const CELLS: usize, const IN_FLIGHT: usize>(
    job: &Job,
    [rank, stride]: [u32; 2],
    load: impl Fn(u32) -> [Cell<R>; CELLS],
    mut visit: impl FnMut(u32, [Values<R>; CELLS]),
) {
    let (mut first, end) =
        (job.steps.start * Tile::<R>::STEP + rank, job.steps.end * Tile::<R>::STEP);
    while opaque(first) < end {
        let k = |i: usize| first + i as u32 * stride;
        let cells: [_; IN_FLIGHT] =
            from_fn(|i| if k(i) < end { load(k(i)) } else { [Cell::ZERO; CELLS] });
        for i in 0..IN_FLIGHT {
            if k(i) < end {
                visit(k(i), cells[i].map(Cell::values));
            }
        }
        first = k(IN_FLIGHT);
    }
}

/// # Safety
/// The contract, and this thread alone has the cell.
#[inline(always)]
unsafe fn deliver<R: Real, const PRODUCT: Product>(
    args: &ProductArgs,
    job: &Job,
    at: [u32; 2],
    cell: Cell<R>,
) {
    // SAFETY: the caller's conditions.
    unsafe {
        match args.partials.is_present() {
            true => cell.store(&args.partials.part(job.part)[0], at),
            false => finish::<R, PRODUCT>(&args.epilogue, at, cell),
        }
    }
}
