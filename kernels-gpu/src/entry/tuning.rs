//! How much work each kind of kernel gives a block, and why.

use crate::abi::MAX_PARTIALS_PER_CHUNK;
use crate::collective::chunk::Tiling;
use crate::collective::reduce::SHARED_BYTES;
use crate::kernel::Bounds;

/// Updates read three to five tensors, so one 16-byte access of each keeps enough in flight.
/// On an H100, five blocks at once, not four, make Adam on GPT-2 1% faster.
pub type UpdateTiling = Tiling<256, 4, 1>;
pub const UPDATE: Bounds = UpdateTiling::bounds(5);
/// Kernels that keep a moving average hold one more pack, so they get more registers and fewer
/// blocks. The extra load keeps about as many bytes in flight. Chosen by counting, not measured.
pub const AVERAGED_UPDATE: Bounds = UpdateTiling::bounds(4);
/// With the registers of five blocks, this one spills on `sm_120`.
pub const SGD_REMAINDER: Bounds = UpdateTiling::bounds(4);
pub const UPDATE_F64: Bounds = UpdateTiling::bounds(2);

/// With `bf16` moments, eight elements make a 16-byte access of each of five tensors.
pub type Bf16MomentsTiling = Tiling<256, 8, 1>;
pub const BF16_MOMENTS: Bounds = Bf16MomentsTiling::bounds(4);
pub const AVERAGED_BF16_MOMENTS: Bounds = Bf16MomentsTiling::bounds(3);

/// With 8-bit state, the kernel is nearly as limited by instructions as by bandwidth. With two packs,
/// a thread reads its tensor's addresses and step half as often for each element, and has 112 bytes
/// of loads in flight. Chosen by counting, not measured.
pub type EightBitTiling = Tiling<128, 8, 2>;
pub const EIGHT_BIT: Bounds = EightBitTiling::bounds(6);
pub const AVERAGED_EIGHT_BIT: Bounds = EightBitTiling::bounds(4);

/// Operations on one or two inputs need two accesses of each: with one, unscaling GPT-2 on an H100
/// is 5% slower, and four are no faster.
pub type LinearTiling = Tiling<256, 4, 2>;
pub const LINEAR: Bounds = LinearTiling::bounds(4);
pub const LINEAR_F64: Bounds = LinearTiling::bounds(2);

/// The element-wise layers read two or three tensors, and wait for no table first, so one pack of
/// each keeps enough in flight.
#[cfg(feature = "layers")]
pub type OnePackTiling<const N: usize> = Tiling<256, N, 1>;

/// A norm reads one tensor and pays for a reduction, so a block takes a whole chunk. Half the
/// threads are 5% slower on GPT-2 on an H100.
pub type NormTiling = Tiling<256, 4, 8>;
/// The same, with 16-byte accesses of half precision.
pub type HalfNormTiling = Tiling<256, 8, 4>;
pub const NORM: Bounds = NormTiling::bounds(4);

/// LAMB's first pass pays for two reductions, so it takes twice an update's span. Three blocks
/// at once, not two, take LAMB on 4,000 small tensors from 369 to 348 µs on an H100.
pub type LambTiling = Tiling<256, 4, 2>;
pub const LAMB_MOMENTS: Bounds = LambTiling::bounds(3);
pub const LAMB_STAGE1: Bounds = LambTiling::bounds(2);

const _: () = {
    assert!(NORM.blocks_per_chunk == 1 && HalfNormTiling::bounds(1).blocks_per_chunk == 1);
    assert!(NORM.threads == HalfNormTiling::bounds(1).threads);
    assert!(LINEAR.blocks_per_chunk <= MAX_PARTIALS_PER_CHUNK);
    assert!(LAMB_MOMENTS.blocks_per_chunk <= MAX_PARTIALS_PER_CHUNK);
};

/// For combining partial results, which one block does alone.
pub const WIDE_BLOCK: Bounds = plain(crate::abi::CombineArgs::THREADS);
/// For a thread a tensor.
pub const PER_TENSOR: Bounds = plain(64);
/// For scalar work.
pub const ONE_WARP: Bounds = plain(32);

const fn plain(threads: u32) -> Bounds {
    Bounds::new(threads, 1, SHARED_BYTES)
}
