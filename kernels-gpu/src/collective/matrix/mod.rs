//! The pieces of a tiled matrix product: what moves its operands, multiplies them and holds its
//! results. `entry::gemm` assembles them into kernels.

pub mod accumulator;
pub mod column_sums;
pub mod feed;
pub mod job;
pub mod pipeline;
pub mod ring;
pub mod row_broadcast;
pub mod tile;
pub mod unaligned;
pub mod vector;
pub mod warp_rows;
