//! The start of a backward pass: `dZ` of the last layer, which no product comes before.

use super::epilogue::finish;
use crate::abi::{INPUT_GRAD, OutputGradArgs};
use crate::collective::matrix::cell::Cell;
use crate::collective::matrix::job::divide;
use crate::device::thread;
use crate::rules::Stored;
use crate::shapes::THREADS;

pub unsafe fn output_grad<T: Stored>(args: &OutputGradArgs) {
    let (rank, shift) = (thread::thread_idx_x(), args.log2_cells_across);
    let (down, across) = divide(thread::block_idx_x(), args.blocks_across);
    let row = down * (THREADS >> shift) + (rank >> shift);
    let cell = (across << shift) + (rank & ((1 << shift) - 1));
    let at = [row, cell * Cell::<T>::LANES];
    // SAFETY: the contract, and each cell has one thread.
    unsafe { finish::<T, INPUT_GRAD>(&args.epilogue, at, Cell::load(&args.dy, at)) };
}
