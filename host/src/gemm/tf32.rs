//! The copy of `B` that Hopper's kernel for TF32 multiplies by. `wgmma` can neither round nor
//! transpose such an operand, so a launch before the GEMM does both.

use fusedstep_kernels::abi::{Matrix, Tf32CopyArgs, WideDivisor};
use fusedstep_kernels::list::hopper_operand::copy_tf32;
use fusedstep_kernels::shapes::{HOPPER_TF32, MMA};

use super::cursor::Cursor;
use super::split_k::SplitK;
use crate::{Result, Stream};

/// With fewer multiplications than this, the portable kernel takes little longer than the copy would.
const LEAST_WORK: u64 = 1 << 22;

/// A larger `B` is left to the portable kernel, so that a copy never needs much more memory.
const MAX_COPY_BYTES: u64 = 256 << 20;

impl SplitK {
    /// With room for the copy if it is worth making, for a GEMM with these `m`, `n` and `k`.
    /// The scratch begins at `start`.
    pub fn with_tf32_copy(self, mut start: Cursor, [m, n, k]: [u32; 3]) -> Self {
        // The portable kernel multiplies a whole tile's columns, however few `B` has.
        let work = (u64::from(m) * u64::from(n.max(MMA.columns))).saturating_mul(k.into());
        // A `B` that only one row of tiles reads costs less where it is.
        if m <= HOPPER_TF32.rows || work < LEAST_WORK {
            return self;
        }
        let mut end = Cursor { address: 0 };
        end.matrix([n, k], 4);
        start.skip(self.bytes);
        let fits = end.address <= MAX_COPY_BYTES;
        let tf32_copy = if fits { start.matrix([n, k], 4) } else { Matrix::ABSENT };
        // The room is set aside even if the copy does not fit, since it must serve any smaller GEMM.
        Self { tf32_copy, bytes: self.bytes + end.address.min(MAX_COPY_BYTES), ..self }
    }
}

/// Queues the copying of `b`. The next launch must not be independent.
///
/// # Safety
/// As for [`Gemm::launch`](super::Gemm::launch), on Hopper. `scratch` is the GEMM's, and has the room.
pub unsafe fn copy(
    stream: &Stream,
    (b, transposes): (Matrix, bool),
    scratch: &SplitK,
) -> Result<()> {
    let SplitK { tf32_copy: copy, copy_is_independent: is_independent, .. } = *scratch;
    let [rows, columns] = Tf32CopyArgs::BLOCK;
    let blocks_across = WideDivisor::new(b.columns.div_ceil(columns));
    let blocks = b.rows.div_ceil(rows) * blocks_across.value;
    let args = Tf32CopyArgs { b, copy, transposes, is_independent, blocks_across };
    // SAFETY: the caller's conditions. A copy is small enough for its blocks to number below 2³¹.
    unsafe { stream.launch(&copy_tf32, blocks, args) }
}
