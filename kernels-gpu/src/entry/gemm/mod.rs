//! The GEMM: `C = epilogue(A·B)` for a batch of strided matrices, with optional split-K.
//!
//! There is one main loop for each family of instructions. Each takes the operands'
//! [`Layout`](crate::abi::Layout) and an [`Epilogue`] as type parameters, and [`crate::shapes`] has
//! their tiles.
//!
//! | Kernel | Multiplies with | For |
//! | --- | --- | --- |
//! | [`hopper`] | `wgmma`, fed by TMA | Aligned half types and TF32 on sm_90a |
//! | [`mma`] | `mma.sync`, fed by `cp.async` | Half types and TF32 |
//! | [`scalar`] | Fused multiply-adds, fed by `cp.async` | `f32` and `f64` |
//! | [`thin`] | Fused multiply-adds, with no tile | The same and TF32, when one extent fits in a vector |
//! | [`reduce`] | | Adding up split-K slices |

mod epilogue;
pub mod hopper;
pub mod mma;
mod output;
pub mod reduce;
pub mod scalar;
pub mod thin;

pub use epilogue::{Encoding, Epilogue, encode, rounded};
