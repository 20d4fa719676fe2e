//! GEMMs in `f32` and `f64` of which one extent fits in a vector.
//!
//! They are bound by memory, and a square tile would multiply mostly zeros. So no operand goes
//! through shared memory: threads read vectors of the large operand directly.

use core::array::from_fn;

use super::epilogue::Epilogue;
use crate::abi::{GemmArgs, Layout, Matrix, NN, NT, TN, VECTOR_BYTES};
use crate::collective::matrix::job::Job;
use crate::collective::matrix::tile::{Tile, moved};
use crate::collective::matrix::vector::{Values, Vector};
use crate::collective::reduce::lanes_of_each;
use crate::device::{WARP_SIZE, matrix, opaque, thread, warp};
use crate::rules::Real;
use crate::shapes::{THIN_ROWS, THIN_TEAM, THREADS, thin};

/// The teams in a block of [`small_m`].
const TEAMS: u32 = THREADS / THIN_TEAM;

/// For a small `n`. Each row of `C` has a warp, whose lanes each have `IN_FLIGHT` loads under way. For
/// `TF32`, it rounds the operands as the tensor cores' kernels do.
pub unsafe fn small_n<R: Real, E: Epilogue, const IN_FLIGHT: usize, const TF32: bool>(
    args: &GemmArgs<NT, E>,
) {
    let ((job, [a, b]), len) = (start::<R, NT, E>(args), Vector::<R>::LEN);
    let row = job.corner[0] + thread::thread_idx_x() / WARP_SIZE;
    let mut sums = [R::ZERO; 8];
    let operand = |vector: Vector<R>| match TF32 {
        true => Vector::<R>::from_words(vector.words().map(matrix::round_to_tf32)).values(),
        false => vector.values(),
    };
    // SAFETY: the contract. Every lane shuffles, and the first has the row.
    unsafe {
        let load = |k| [Vector::<R>::load(&a, [row, k])];
        each_k::<R, 1, IN_FLIGHT>(
            &job,
            [warp::lane_id() * len, WARP_SIZE * len],
            load,
            |k, [of_a]| {
                let of_a = operand(of_a);
                for n in 0..len as usize {
                    if (n as u32) < b.rows {
                        let of_b = operand(Vector::<R>::load(&b, [n as u32, k]));
                        sums[n] =
                            (0..len as usize).fold(sums[n], |sum, i| of_a[i].mul_add(of_b[i], sum));
                    }
                }
            },
        );
        let sums = lanes_of_each(sums, len as usize, WARP_SIZE);
        if warp::lane_id() == 0 {
            deliver::<R, _, _>(args, &job, [row, 0], sums);
        }
    }
}

/// For a small `k`. A thread keeps its columns of `B`, and goes down some rows of `C`.
pub unsafe fn small_k<R: Real, E: Epilogue>(args: &GemmArgs<NN, E>) {
    let ((job, [a, b]), len) = (start::<R, NN, E>(args), Vector::<R>::LEN);
    let first = [thread::thread_idx_x() / WARP_SIZE * THIN_ROWS, warp::lane_id() * len];
    let [top, column] = moved(job.corner, first);
    // SAFETY: the contract, and each vector has one thread.
    unsafe {
        let of_b: [_; 4] = from_fn(|k| Vector::<R>::load(&b, [k as u32, column]));
        let mut row = top;
        while opaque(row) < top + THIN_ROWS {
            let (of_a, mut sums) = (Vector::<R>::load(&a, [row, 0]).values(), [R::ZERO; 8]);
            for k in 0..len as usize {
                add_multiple(&mut sums, of_a[k], of_b[k].values());
            }
            deliver::<R, _, _>(args, &job, [row, column], sums);
            row += 1;
        }
    }
}

/// For a small `m`. A team of threads goes along `k` for each vector's worth of `C`'s columns.
///
/// While they read, neighbouring lanes are in different teams, so that a warp reads long runs of `B`.
/// Then they [`regroup`], and each team adds up its sums by shuffles.
pub unsafe fn small_m<R: Real, E: Epilogue>(args: &GemmArgs<TN, E>) {
    let ((job, [a, b]), len) = (start::<R, TN, E>(args), Vector::<R>::LEN as usize);
    let (thread, column_of) = (thread::thread_idx_x(), |team| job.corner[1] + team * len as u32);
    let (mut sums, mut sums_of_a) = ([[R::ZERO; 8]; 4], [R::ZERO; 8]);
    // SAFETY: the contract. Every thread regroups and shuffles, and the first of a team has its columns.
    unsafe {
        let (team, rank) = (thread % TEAMS, thread / TEAMS);
        let load = |k| [Vector::<R>::load(&a, [k, 0]), Vector::load(&b, [k, column_of(team)])];
        each_k::<R, 2, 4>(&job, [rank, THIN_TEAM], load, |_, vectors| {
            let [of_a, of_b] = vectors.map(Vector::values);
            add_multiple(&mut sums_of_a, R::ONE, of_a);
            for m in 0..len {
                add_multiple(&mut sums[m], of_a[m], of_b);
            }
        });

        let (team, rank) = (thread / THIN_TEAM, thread % THIN_TEAM);
        let total = |sums| lanes_of_each(regroup::<R>(sums, rank * TEAMS + team), len, THIN_TEAM);
        for m in 0..len {
            let totals = total(sums[m]);
            if rank == 0 {
                deliver::<R, _, _>(args, &job, [m as u32, column_of(team)], totals);
            }
        }
        let totals = total(sums_of_a);
        if args.sums_a(&job) && thread == 0 {
            Vector::<R>::from_fn(|m| totals[m]).store(&args.sums_of_a(&job), [0, 0]);
        }
    }
}

/// The `values` of thread `source`.
///
/// # Safety
/// Every thread of the block makes this call, and shared memory has a vector for each.
#[cfg_attr(gpu, inline(always))]
unsafe fn regroup<R: Real>(values: Values<R>, source: u32) -> Values<R> {
    // SAFETY: the caller's conditions, and barriers lie on both sides of the writes.
    unsafe {
        thread::sync_threads();
        Vector::<R>::from_fn(|i| values[i]).store_shared(thread::thread_idx_x() * VECTOR_BYTES);
        thread::sync_threads();
        Vector::<R>::load_shared(source * VECTOR_BYTES).values()
    }
}

/// This block's job, and its matrices `A` and `B`.
#[cfg_attr(gpu, inline(always))]
fn start<R: Real, L: Layout, E>(args: &GemmArgs<L, E>) -> (Job, [Matrix; 2]) {
    let job = Job::new(&args.schedule, thin::<L>(Vector::<R>::LEN), thread::block_idx_x());
    let operands = [args.a.in_batch(job.batch_index), args.b.in_batch(job.batch_index)];
    (job, operands)
}

#[cfg_attr(gpu, inline(always))]
fn add_multiple<R: Real>(sums: &mut Values<R>, factor: R, values: Values<R>) {
    for i in 0..Vector::<R>::LEN as usize {
        sums[i] = factor.mul_add(values[i], sums[i]);
    }
}

/// Calls `visit` with every `stride`-th value of the job's `k` from `rank` on, and with what `load`
/// gave for it. It starts `IN_FLIGHT` rounds of loads before it waits for the first.
#[cfg_attr(gpu, inline(always))]
fn each_k<R: Real, const VECTORS: usize, const IN_FLIGHT: usize>(
    job: &Job,
    [rank, stride]: [u32; 2],
    load: impl Fn(u32) -> [Vector<R>; VECTORS],
    mut visit: impl FnMut(u32, [Vector<R>; VECTORS]),
) {
    let (mut first, end) =
        (job.steps.start * Tile::<R>::STEP + rank, job.steps.end * Tile::<R>::STEP);
    while opaque(first) < end {
        let k = |i: usize| first + i as u32 * stride;
        let vectors: [_; IN_FLIGHT] =
            from_fn(|i| if k(i) < end { load(k(i)) } else { [Vector::ZERO; VECTORS] });
        for i in 0..IN_FLIGHT {
            if k(i) < end {
                visit(k(i), vectors[i]);
            }
        }
        first = k(IN_FLIGHT);
    }
}

/// Sends a vector's sums to the job's split-K slice, or through the epilogue to `C`.
///
/// # Safety
/// The contract, and this thread alone has the vector.
#[cfg_attr(gpu, inline(always))]
unsafe fn deliver<R: Real, L: Layout, E: Epilogue>(
    args: &GemmArgs<L, E>,
    job: &Job,
    at: [u32; 2],
    mut sums: Values<R>,
) {
    // SAFETY: the caller's conditions.
    unsafe {
        if E::MAY_ADD_ROW {
            add_multiple(
                &mut sums,
                R::ONE,
                Vector::<R>::load(&args.added_row(job), [0, at[1]]).values(),
            );
        }
        let vector = Vector::<R>::from_fn(|i| sums[i]);
        match args.partials.is_present() {
            true => vector.store(&args.partial_c(job), at),
            false => args.output.finish(job.batch_index, at, vector),
        }
    }
}
