//! The order in which any of the kernels takes its tiles.

use fusedstep_kernels::abi::{AttentionShape, TileOrder};

/// The keys and values of one section of a [`TileOrder`]. An A100's L2 cache has 40 MiB. Not measured.
const SECTION_BYTES: u64 = 32 << 20;

/// For `tiles` in each head, and `group` heads for each key head.
pub fn order(shape: &AttentionShape, width: u32, tiles: u32, group: u32) -> TileOrder {
    let key_heads = shape.batch * shape.key_heads;
    let bytes = 4 * u64::from(shape.keys) * u64::from(width) * u64::from(key_heads);
    let section = u64::from(key_heads).div_ceil(bytes.div_ceil(SECTION_BYTES).max(1));
    TileOrder::new(shape, tiles, group, section as u32)
}
