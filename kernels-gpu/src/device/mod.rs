//! The only code that knows the hardware. Both implementations have these modules:
//!
//! | Module | Offers |
//! | --- | --- |
//! | `thread` | indices and the block barrier, under `cuda_std`'s names |
//! | `warp` | the lane index and shuffles |
//! | `shared` | the block's shared memory, by byte offset |
//! | `global` | loads and stores of 2 to 16 bytes |
//! | `counter` | counters through which blocks wait for earlier ones |
//! | `convert` | pairs of half-precision numbers, rounded to nearest even |
//! | `math` | IEEE square root, fused multiply-add and the upper half of a product |

#[cfg(not(target_arch = "nvptx64"))]
pub mod emulated;
#[cfg(target_arch = "nvptx64")]
mod gpu;

#[cfg(not(target_arch = "nvptx64"))]
pub use emulated::{convert, counter, global, math, shared, thread, warp};
#[cfg(target_arch = "nvptx64")]
pub use gpu::{convert, counter, global, math, shared, thread, warp};

/// Threads in a warp.
pub const WARP_SIZE: u32 = 32;

/// What will be read after a 16-byte load, which decides what the L2 cache keeps.
#[derive(Clone, Copy, PartialEq)]
pub enum Reuse {
    /// Neither these bytes nor their neighbours.
    Never,
    /// These bytes, by another block.
    Soon,
    /// The rest of their 256 bytes.
    Nearby,
}
