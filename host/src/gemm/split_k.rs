//! Split-K: a long GEMM with too few tiles to fill the GPU is cut along `k` into slices. Each slice
//! writes its own partial sums, and a second kernel adds them in a fixed order.

use fusedstep_kernels::abi::{
    Format, Matrix, Output, Partials, ReduceArgs, VECTOR_BYTES, WideDivisor,
};
use fusedstep_kernels::kernel::Kernel;
use fusedstep_kernels::shapes::THREADS;

use super::cursor::Cursor;
use crate::{Result, Stream};

/// The most slices: a few for each multiprocessor.
pub const MAX_SLICES: u32 = 384;

/// A slice with fewer values of `k` takes longer to write and add up than to compute.
const LEAST_SLICE_DEPTH: u32 = 256;

/// How far an operation lets its GEMMs be split. It decides the order of their sums, and so their
/// last bits.
#[derive(Clone, Copy)]
pub struct SplitLimits {
    /// The most scratch that one GEMM's slices take.
    pub bytes: u64,
    /// The most times that they fill the GPU.
    pub waves: u32,
}

/// One GEMM's scratch: its slices, and then any copy of `B`. Its size depends on no device.
#[derive(Clone, Copy)]
pub struct SplitK {
    pub partials: Partials,
    /// 1 if the GEMM may not be split.
    pub max_slices: u32,
    pub max_waves: u32,
    /// Where a GEMM in TF32 copies `B` for Hopper's kernel. If it is absent, the portable one runs.
    pub tf32_copy: Matrix,
    /// Whether that copy [is independent](super::Gemm::is_independent) of the launch before it.
    pub copy_is_independent: bool,
    /// What must be set aside for it. It never falls as an extent grows.
    pub bytes: u64,
}

impl SplitK {
    pub const NEVER: Self = Self {
        partials: Partials::ABSENT,
        max_slices: 1,
        max_waves: 0,
        tf32_copy: Matrix::ABSENT,
        copy_is_independent: false,
        bytes: 0,
    };

    /// For a GEMM of this `k`, whose first slice goes to `partials`.
    pub fn new(partials: Partials, k: u32, limits: SplitLimits) -> Self {
        let slices = (k / LEAST_SLICE_DEPTH).min(MAX_SLICES);
        let wanted =
            partials.slice_bytes.saturating_mul(if slices < 2 { 0 } else { slices.into() });
        let bytes = wanted.min(limits.bytes);
        let max_slices = (bytes / partials.slice_bytes.max(1)).max(1) as u32;
        Self { partials, max_slices, max_waves: limits.waves, bytes, ..Self::NEVER }
    }
}

/// Lays out the first slice of a batch of `m` × `n` results from `start` on, which is aligned.
pub fn partials(
    start: Cursor,
    format: Format,
    [batch, m, n]: [u32; 3],
    with_sums_of_a: bool,
) -> Partials {
    let (mut cursor, size) = (start, format.size().max(4));
    let c = cursor.batch(batch, [m, n], size);
    let sums_of_a = if with_sums_of_a { cursor.batch(batch, [1, m], size) } else { Matrix::ABSENT };
    Partials { c, sums_of_a, slice_bytes: cursor.address - start.address }
}

/// Queues the kernel that adds up `slices` slices, for each matrix of a `batch`, into `output`.
///
/// # Safety
/// As for [`Gemm::launch`](super::Gemm::launch). The device runs `kernel`, and earlier launches write the slices.
pub unsafe fn reduce<E>(
    stream: &Stream,
    (kernel, format): (&'static Kernel<ReduceArgs<E>>, Format),
    partials: Partials,
    [slices, batch]: [u32; 2],
    output: Output<E>,
) -> Result<()> {
    // Each thread then has about one round of loads.
    let team = (slices / 4).next_power_of_two().min(32);
    let across = |matrix: Matrix| matrix.columns.div_ceil(VECTOR_BYTES / format.size());
    let vectors = partials.c.rows * across(partials.c) + across(partials.sums_of_a);
    let blocks_per_matrix = WideDivisor::new((vectors * team).div_ceil(THREADS));
    let (log2_team, vectors_across) = (team.ilog2(), WideDivisor::new(across(partials.c)));
    let args =
        ReduceArgs { partials, output, slices, log2_team, vectors_across, blocks_per_matrix };
    // SAFETY: the caller's conditions.
    unsafe { stream.launch(kernel, blocks_per_matrix.value * batch, args) }
}
