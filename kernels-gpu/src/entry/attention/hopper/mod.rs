//! Attention on Hopper, with `wgmma` and TMA: persistent and warp-specialised, like its GEMM.
//!
//! A block stays for many jobs. A job keeps 128 queries or keys, and walks over the others in steps. One
//! producer warp loads the tiles, and runs ahead into the next job. Two consumer warpgroups have 64 of
//! the kept rows each, so that one's exponentials can overlap the other's products.
//!
//! Each kernel takes its head's width and a step's positions as numbers of fragments, `W` and `N`. Heads
//! of 32 run as heads of 64, whose other columns TMA fills with zeros and does not store.

mod block;
mod consumer;
mod forward;
mod job;
mod key_grad;
mod producer;
mod queries;
mod query_grad;
mod step_terms;
mod tiling;

pub use forward::forward;
pub use key_grad::key_grad;
pub use query_grad::query_grad;
pub use tiling::Tiling;
