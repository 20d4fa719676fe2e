//! Attention, whose formulas are in [`crate::rules::attention`].
//!
//! | Kernel | A block keeps | And walks over | Products |
//! | --- | --- | --- | --- |
//! | Forward | A tile of queries | Their keys and values | `Q·Kᵀ`, `P·V` |
//! | Queries' gradient | A tile of queries | Their keys and values | `Q·Kᵀ`, `dY·Vᵀ`, `dS·K` |
//! | Keys' gradient | A tile of keys and values | The queries of every head in the group | `K·Qᵀ`, `V·dYᵀ`, `Pᵀ·dY`, `dSᵀ·Q` |
//!
//! One kernel could make all three gradients with five products instead of seven, but its blocks
//! would have to add to `dQ` atomically. Here each result has one block, and so repeats bit for bit.
//!
//! Even a weight of 0 would pass on a NaN, so padding never enters a sum over positions. The portable
//! kernels load zeros in its place. Hopper's move the last step back to end at the last valid position.

pub mod hopper;
pub mod portable;
mod scores;
mod terms;
