//! Tiled matrix products: what moves their operands, multiplies them and holds their results.

pub mod cell;
pub mod column_sums;
pub mod job;
pub mod pipeline;
pub mod ring;
pub mod sums;
pub mod tile;
