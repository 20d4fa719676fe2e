//! Copies one operand of a portable GEMM to shared memory, a step at a time.

use super::job::Job;
use super::tile::{Team, Tile, moved, swapped_if};
use super::unaligned::Words;
use super::vector::Vector;
use crate::abi::Matrix;
use crate::device::{afresh, copy, thread};
use crate::rules::Stored;

/// One thread's share of that work. A step's tile is *whole* if the matrix is aligned and has all of
/// it, and otherwise *ragged*. The fields are few, because the main loop has few registers to spare.
pub struct Feed<'a> {
    operand: &'a Matrix,
    mn_major: bool,
    threads: u32,
    /// The job's matrix of the batch, and its first `m` or `n`.
    batch_index: u32,
    first: u32,
    /// The address of this thread's first vector in step 0.
    address: u64,
    /// The job's steps before this one have whole tiles.
    pub first_ragged_step: u32,
}

impl<'a> Feed<'a> {
    /// For operand `which` of a job, in a block of `threads`, whose tiles are shaped like `tile`.
    #[cfg_attr(gpu, inline(always))]
    pub fn new<T: Stored>(
        (operand, mn_major): (&'a Matrix, bool),
        (job, which): (&Job, usize),
        (tile, threads): (&Tile<T>, u32),
    ) -> Self {
        let (batch_index, first) = (job.batch_index, job.corner[which]);
        let [extent, k] = swapped_if(mn_major, [operand.rows, operand.columns]);
        let [side, _] = swapped_if(mn_major, [tile.rows, tile.columns]);
        let may_be_whole = operand.is_aligned() & (first + side <= extent);
        let first_ragged_step =
            if may_be_whole { job.steps.end.min(k / Tile::<T>::STEP) } else { 0 };
        let [row, column] = moved(swapped_if(mn_major, [first, 0]), first_vector(tile, threads).0);
        let address = operand.in_batch(batch_index).address_of(row, column, Vector::<T>::SIZE);
        Self { operand, mn_major, threads, batch_index, first, address, first_ragged_step }
    }

    /// Starts filling `tile` if it is whole in this `step`. That takes no branch, so ptxas can spread
    /// the copies among the instructions around them.
    ///
    /// # Safety
    /// As for [`Tile::fill`], with the operand as the matrix.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn start_if_whole<T: Stored>(&self, tile: &Tile<T>, step: u32) {
        let ((first, down), step) = (first_vector(tile, self.threads), afresh(step));
        let [row, column] = swapped_if(self.mn_major, [0, step * Tile::<T>::STEP]);
        let column_of_vectors = Matrix { address: self.address, ..*self.operand };
        let mut address = column_of_vectors.address_of(row, column, Vector::<T>::SIZE);
        for round in 0..tile.rows / down {
            let offset = tile.at_from(first, [round * down, 0]);
            // SAFETY: the caller's conditions, and each vector of a whole tile falls to one thread.
            unsafe { copy::start_if(step < self.first_ragged_step, offset, address) };
            address += u64::from(down) * self.operand.pitch;
        }
    }

    /// Starts filling `tile` if it is ragged in this `step`, with zeros outside the matrix.
    ///
    /// # Safety
    /// As for [`Self::start_if_whole`].
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn start_if_ragged<T: Stored>(&self, tile: &Tile<T>, step: u32) {
        if step < self.first_ragged_step {
            return;
        }
        let block = (afresh(thread::thread_idx_x()), self.threads);
        let matrix = self.operand.in_batch(afresh(self.batch_index));
        let corner = swapped_if(self.mn_major, [afresh(self.first), step * Tile::<T>::STEP]);
        // SAFETY: the caller's conditions, and each vector falls to one thread.
        unsafe {
            if self.operand.is_aligned() {
                let team = Team::among(block, tile.rows);
                team.each_vector::<T>(tile.columns, |at| tile.copy_vector(at, &matrix, corner));
            } else {
                Words::new(tile, block, &matrix, corner).fill();
            }
        }
    }
}

/// This thread's first vector in `tile`, and the rows down to its next.
#[cfg_attr(gpu, inline(always))]
fn first_vector<T: Stored>(tile: &Tile<T>, threads: u32) -> ([u32; 2], u32) {
    Team::among((thread::thread_idx_x(), threads), tile.rows).first_vector::<T>(tile.columns)
}
