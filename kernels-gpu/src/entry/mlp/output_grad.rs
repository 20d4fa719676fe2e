//! The start of a backward pass: the last layer's `dZ`. Every other layer's comes from the epilogue
//! of the GEMM above it. With no activation it is a plain copy, which also pads ragged operands.

use crate::abi::OutputGradArgs;
use crate::collective::matrix::vector::Vector;
use crate::device::thread;
use crate::rules::Stored;
use crate::shapes::THREADS;

pub unsafe fn output_grad<T: Stored>(args: &OutputGradArgs) {
    let (rank, shift) = (thread::thread_idx_x(), args.log2_vectors_across);
    let (down, across) = args.blocks_across.divide(thread::block_idx_x());
    let row = down * (THREADS >> shift) + (rank >> shift);
    let vector = (across << shift) + (rank & ((1 << shift) - 1));
    let at = [row, vector * Vector::<T>::LEN];
    // SAFETY: the contract, and each vector has one thread.
    unsafe { args.output.finish::<T>(0, at, Vector::load(&args.dy, at)) };
}
