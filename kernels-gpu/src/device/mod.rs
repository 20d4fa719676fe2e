//! The only code that knows the hardware. Both implementations have these modules:
//!
//! | Module | Offers |
//! | --- | --- |
//! | `thread` | indices and the block barrier, under `cuda_std`'s names |
//! | `warp` | the lane index and shuffles |
//! | `shared` | the block's shared memory, by byte offset |
//! | `global` | loads and stores of 2 to 16 bytes |
//! | `convert` | pairs of half-precision numbers, rounded to nearest even |
//! | `math` | IEEE square root and fused multiply-add |

#[cfg(not(target_arch = "nvptx64"))]
pub mod emulated;
#[cfg(target_arch = "nvptx64")]
mod gpu;

#[cfg(not(target_arch = "nvptx64"))]
pub use emulated::{convert, global, math, shared, thread, warp};
#[cfg(target_arch = "nvptx64")]
pub use gpu::{convert, global, math, shared, thread, warp};

/// Threads in a warp.
pub const WARP_SIZE: u32 = 32;

/// Whether what a 16-byte load reads is worth keeping in the L2 cache.
#[derive(Clone, Copy, PartialEq)]
pub enum Reuse {
    Never,
    Soon,
}
