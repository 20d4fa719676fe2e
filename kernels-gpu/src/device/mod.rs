//! The only code that knows the hardware. Both implementations have these modules:
//!
//! | Module | Offers |
//! | --- | --- |
//! | `thread` | indices and the block barrier, under `cuda_std`'s names |
//! | `warp` | the lane index, shuffles and the warp's barrier |
//! | `argument` | the kernel's argument, at an offset known only at run time |
//! | `shared` | the block's shared memory, by byte offset |
//! | `global` | loads and stores of 2 to 16 bytes |
//! | `counter` | counters through which blocks wait for earlier ones |
//! | `mailbox` | words through which the blocks of a cooperative launch write to each other |
//! | `copy` | asynchronous copies to shared memory |
//! | `matrix` | a warp's matrix instructions |
//! | `hopper` | TMA, mbarriers, clusters, `wgmma`, `stmatrix`, register reallocation and programmatic dependent launch |
//! | `convert` | pairs of half-precision numbers, rounded to nearest even |
//! | `math` | IEEE square root and fused multiply-add, the upper half of a product, and fast approximations |

#[cfg(not(target_arch = "nvptx64"))]
pub mod emulated;
#[cfg(target_arch = "nvptx64")]
mod gpu;

#[cfg(not(target_arch = "nvptx64"))]
use self::emulated as chosen;
#[cfg(target_arch = "nvptx64")]
use self::gpu as chosen;

pub use chosen::{
    afresh, argument, convert, copy, counter, global, hopper, mailbox, math, matrix, opaque,
    shared, thread, warp,
};

/// Threads in a warp.
pub const WARP_SIZE: u32 = 32;

/// The lane's index, hidden from the optimiser so that what is derived from it is computed again where
/// it is used. Kept in registers, it would spill.
#[cfg_attr(gpu, inline(always))]
pub fn lane_afresh() -> u32 {
    afresh(thread::thread_idx_x()) % WARP_SIZE
}

/// The unit in which `wgmma` takes its operands: 64 rows of 128 bytes.
pub const PANEL_BYTES: u32 = 64 * 128;

/// What will be read after a wide load, which decides what the L2 cache keeps.
#[derive(Clone, Copy, PartialEq)]
pub enum Reuse {
    /// Neither these bytes nor their neighbours.
    Never,
    /// These bytes.
    Soon,
    /// The rest of their 256 bytes.
    Nearby,
}

/// An mbarrier, by the offset of its 8 aligned bytes in shared memory.
#[derive(Clone, Copy)]
pub struct Mbarrier(pub u32);

/// An operand of one `wgmma` in shared memory: 16 values of `k` out of a swizzled tile.
#[derive(Clone, Copy)]
pub struct SharedOperand {
    /// The offset of the tile, a multiple of 1,024.
    pub tile: u32,
    /// The bytes from there to the operand's first element, which should be a constant.
    pub skip: u32,
    /// The bytes from one of the tile's panels to the next.
    pub panel_bytes: u32,
}

/// Where a `wgmma` finds its `A`, which is K-major.
#[derive(Clone, Copy)]
pub enum LeftOperand {
    Shared(SharedOperand),
    /// Each warp holds its 16 rows, as `matrix::multiply` takes them.
    Registers([u32; 4]),
}
