//! The end of a split-K GEMM: adds up its slices in a fixed order, and runs the epilogue.

use super::epilogue::Epilogue;
use crate::abi::{Matrix, ReduceArgs, VECTOR_BYTES};
use crate::collective::matrix::vector::Vector;
use crate::collective::reduce;
use crate::device::hopper::dependent_launch;
use crate::device::thread;
use crate::rules::{Real, Stored};
use crate::shapes::THREADS;

/// Slices that a thread starts reading before it waits for the first.
const IN_FLIGHT: usize = 4;

/// For Hopper, where it starts up while the GEMM runs, and the next GEMM while it runs.
pub unsafe fn reduce_as_dependent<T: Stored, E: Epilogue>(args: &ReduceArgs<E>) {
    dependent_launch::wait_for_earlier();
    // Only after the wait: an independent kernel that comes next relies on the GEMM having ended.
    dependent_launch::let_next_start();
    // SAFETY: the contract.
    unsafe { reduce::<T, E>(args) }
}

#[cfg_attr(gpu, inline(always))]
pub unsafe fn reduce<T: Stored, E: Epilogue>(args: &ReduceArgs<E>) {
    let ReduceArgs { partials, output, slices, log2_team, vectors_across, blocks_per_matrix } =
        *args;
    let (batch_index, block) = blocks_per_matrix.divide(thread::block_idx_x());
    let (thread, team) = (block * THREADS + thread::thread_idx_x(), 1 << log2_team);
    let (index, rank) = (thread >> log2_team, thread & (team - 1));
    // A vector of a half type is two vectors of partial sums.
    let (len, wide_len) = (Vector::<T>::LEN, Vector::<T::Real>::LEN);
    let locate = |first: Matrix, (row, vector): (u32, u32)| {
        let at = [row, vector * len];
        let address = first.in_batch(batch_index).address_of(at[0], at[1], Vector::<T::Real>::SIZE);
        (at, address, Vector::<T>::len_in(&first, at))
    };
    // Both are worked out: choosing between two of the argument's matrices would copy them to the
    // stack.
    let (vectors_of_c, in_c) =
        (partials.c.rows * vectors_across.value, locate(partials.c, vectors_across.divide(index)));
    let in_sums = locate(partials.sums_of_a, (0, index.saturating_sub(vectors_of_c)));
    let is_of_c = index < vectors_of_c;
    let (at, address, inside) = if is_of_c { in_c } else { in_sums };

    let mut totals = [T::Real::ZERO; 8];
    let mut slice = rank;
    while slice < slices {
        let mut loaded = [[Vector::<T::Real>::ZERO; 2]; IN_FLIGHT];
        for vectors in &mut loaded {
            for half in 0..len / wide_len {
                if slice < slices && half * wide_len < inside {
                    let offset =
                        u64::from(slice) * partials.slice_bytes + u64::from(half * VECTOR_BYTES);
                    // SAFETY: the contract. The matrix has the vector's first element, and its
                    // rows are padded to whole vectors.
                    vectors[half as usize] = unsafe { Vector::load_aligned(address + offset) };
                }
            }
            slice += team;
        }
        for vectors in loaded {
            for i in 0..len as usize {
                let wide_len = wide_len as usize;
                totals[i] = totals[i] + vectors[i / wide_len].values()[i % wide_len];
            }
        }
    }
    // SAFETY: the contract. Every lane shuffles, and one of each team writes.
    unsafe {
        let totals = reduce::lanes_of_each(totals, len as usize, team);
        let vector = Vector::<T>::from_fn(|i| totals[i]);
        match (rank, is_of_c) {
            (0, true) => output.finish(batch_index, at, vector),
            (0, false) => vector.store(&output.sums_of_a.in_batch(batch_index), at),
            _ => {}
        }
    }
}
