//! Attention on the tensor cores of sm_80 and later, with `mma.sync` and `cp.async`.
//!
//! Each kernel takes its head's width, a warp's rows and a step's positions as numbers of fragments:
//! `W`, `M` and `N`.

mod block;
mod forward;
mod key_grad;
mod queries;
mod query_grad;

pub use block::bounds;
pub use forward::forward;
pub use key_grad::key_grad;
pub use query_grad::query_grad;
