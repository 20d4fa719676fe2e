//! Makes the copy of `B` that a TF32 GEMM multiplies by: K-major, and rounded.
//!
//! TMA could round as it loads, but takes ties to even where the other kernels take them away from zero.

use core::array::from_fn;

use crate::abi::Tf32CopyArgs;
use crate::collective::matrix::tile::{moved, swapped_if};
use crate::collective::matrix::vector::Vector;
use crate::device::hopper::dependent_launch;
use crate::device::{matrix, thread};

/// Each thread takes a square with a vector in each row, which it can transpose in registers.
const SIDE: u32 = Vector::<f32>::LEN;

pub unsafe fn copy(args: &Tf32CopyArgs) {
    let [rows, columns] = Tf32CopyArgs::BLOCK;
    let (down, across) = args.blocks_across.divide(thread::block_idx_x());
    let (rank, squares_across) = (thread::thread_idx_x(), columns / SIDE);
    let in_block = [rank / squares_across * SIDE, rank % squares_across * SIDE];
    let corner = moved([down * rows, across * columns], in_block);
    let (b, copy) = (args.b, args.copy);
    // The GEMM that comes next is not independent, so it may start up at once.
    dependent_launch::let_next_start();
    if !args.is_independent {
        dependent_launch::wait_for_earlier();
    }

    let mut square = [[0; 4]; SIDE as usize];
    for row in 0..SIDE {
        // SAFETY: the contract.
        square[row as usize] = unsafe { Vector::<f32>::load(&b, moved(corner, [row, 0])) }.words();
    }
    for row in 0..SIDE as usize {
        let words = from_fn(|i| if args.transposes { square[i][row] } else { square[row][i] });
        let at = moved(swapped_if(args.transposes, corner), [row as u32, 0]);
        // SAFETY: the contract, and each square has one thread.
        unsafe { Vector::<f32>::from_words(words.map(matrix::round_to_tf32)).store(&copy, at) };
    }
    // That GEMM waits only for this kernel. One block holds it back, and the others make room.
    if thread::block_idx_x() == 0 {
        dependent_launch::wait_for_earlier();
    }
}
