//! The MLP's kernels. There is one main loop for each family of instructions, and each takes the
//! [`Product`](crate::abi::Product) as a parameter. [`crate::shapes`] has their tiles.

mod epilogue;
pub mod hopper;
pub mod mma;
pub mod narrow;
pub mod output_grad;
pub mod scalar;
pub mod sum_parts;
pub mod thin;
