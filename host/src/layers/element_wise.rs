//! Launches of the element-wise loop over a single tensor.

use fusedstep_kernels::abi::Operand;
use fusedstep_kernels::kernel::Kernel;

use crate::{Error, Result, Stream};

/// The widest access of a thread.
pub const WIDE_BYTES: usize = 16;

/// Whether all of these start where a wide access may.
pub fn are_aligned<const COUNT: usize>(operands: [Operand; COUNT]) -> bool {
    operands.iter().all(|operand| operand.address().is_multiple_of(WIDE_BYTES as u64))
}

/// `count`, if it is at most `limit`.
pub fn at_most(what: &'static str, count: usize, limit: u32) -> Result<u32> {
    let fitting = u32::try_from(count).ok().filter(|&count| count <= limit);
    fitting.ok_or(Error::TooLarge { what, limit: limit.into() })
}

/// Queues `kernel` with enough blocks for `len` elements.
///
/// # Safety
/// As for [`Stream::launch`].
pub unsafe fn launch_over<A>(
    stream: &Stream,
    kernel: &'static Kernel<A>,
    len: u64,
    args: A,
) -> Result<()> {
    let blocks = kernel.entry.bounds.blocks_for(len) as usize;
    let blocks = at_most("the number of blocks", blocks, i32::MAX as u32)?;
    // SAFETY: the caller's conditions.
    unsafe { stream.launch(kernel, blocks, args) }
}
