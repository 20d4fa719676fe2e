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
//! | `copy` | asynchronous copies to shared memory |
//! | `matrix` | a warp's matrix instructions |
//! | `hopper` | TMA, mbarriers, clusters, `wgmma` and programmatic dependent launch |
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
    afresh, argument, convert, copy, counter, global, hopper, math, matrix, opaque, shared, thread,
    warp,
};

/// Threads in a warp.
pub const WARP_SIZE: u32 = 32;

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
