//! What a rank adds to the sums over all ranks.

use super::norm::merge_in_block;
use super::tuning::{LinearTiling, WIDE_BLOCK};
use crate::abi::{ContributeArgs, Format, TallyArgs};
use crate::device::thread;
use crate::rules::norm::NormKind::L2;

/// Writes this rank's term of the average gradient.
#[cfg_attr(gpu, inline(always))]
pub unsafe fn contribute(args: &ContributeArgs) {
    // SAFETY: the contract gives this block its span, in columns that cover it.
    unsafe {
        let span = LinearTiling::span(args.chunks, thread::block_idx_x());
        let grad = args.grad.read(span.tensor);
        let out = args.out.read(span.tensor).known_as(Format::F32);
        LinearTiling::map(span, [grad], [out], |[grad]: [f32; 1]| [grad * args.weight]);
    }
}

/// Writes this rank's term of the squared norm, and which gradients it has.
#[cfg_attr(gpu, inline(always))]
pub unsafe fn tally(args: &TallyArgs) {
    // SAFETY: the contract. Every thread reaches the reduction, and each output has one writer.
    unsafe {
        let total = merge_in_block(L2, args.squares, 0..args.count);
        let mut tensor = thread::thread_idx_x();
        if tensor == 0 {
            args.total.write(0, total);
        }
        while tensor < args.tensors {
            args.votes.write(tensor, if args.grad.read(tensor).is_present() { 1.0 } else { 0.0 });
            tensor += WIDE_BLOCK.threads;
        }
    }
}
