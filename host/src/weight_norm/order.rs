//! The order of a tile kernel's blocks.
//!
//! A tile too large for one block is visited twice: some blocks sum it, and later ones apply the
//! result. Both are in one launch, close enough together for the second reading to come from the L2
//! cache. A *panel* is a few small tiles that are visited together.
//!
//! An applying block waits until its tile is summed. That cannot deadlock, because all the summing
//! blocks come before it and a GPU starts blocks in order. NVIDIA does not promise that order, but
//! its own single-pass scan in CUB rests on it too. Taking jobs by an atomic ticket would not need
//! the order, but on an H100 it makes split tiles 1 to 5% slower.

use fusedstep_kernels::abi::{Role, TileJob};

use super::cache::Cache;
use super::tiles::{BLOCK_KIB, Shape, Tiles};

// The timings here are of `f32` on an H100.

/// Smaller tiles are taken side by side, up to this size.
const PANEL_KIB: u64 = 1024;
/// How far summing runs ahead of applying, beyond one panel, in applying blocks. Less makes those
/// wait, and more overflows the cache: 8192 × 8192 forward is 2% slower at 256, and 6% at 512.
const COLUMN_LAG: u64 = 384;
/// Wrapped tiles are larger, and leave less of the cache.
const WRAPPED_LAG: u64 = 256;

impl Tiles {
    /// The jobs of one role. A panel's tiles go side by side, so that neighbouring blocks read
    /// neighbouring memory.
    fn sweep(self, layer: u32, role: Role, cache: Cache) -> impl Iterator<Item = TileJob> {
        let (block_rows, parts, panel_tiles) =
            (self.rows_of(role), self.blocks_of(role), self.panel_tiles(cache));
        let block_kib = BLOCK_KIB * block_rows / self.rows_of(Role::Apply);
        let backwards = role == Role::Apply && self.is_split();
        (0..self.count().div_ceil(panel_tiles)).flat_map(move |panel| {
            let tiles = panel_tiles.min(self.count() - panel * panel_tiles);
            (0..tiles * parts).map(move |index| {
                // The end of a panel is what the cache is likeliest to have kept.
                let index = if backwards { tiles * parts - 1 - index } else { index };
                let uncached =
                    role == Role::Sum && (tiles * parts - index) * block_kib > cache.kept_kib();
                let role = if uncached { Role::SumUncached } else { role };
                let tile = panel * panel_tiles + index % tiles;
                self.job(layer, role, block_rows, tile, index / tiles)
            })
        })
    }

    fn panel_tiles(&self, cache: Cache) -> u64 {
        if self.copies > 1 || (self.shape == Shape::Columns && self.exceeds(cache)) {
            // The cache is no help, so read whole rows, which memory serves fastest.
            return self.count();
        }
        (PANEL_KIB / self.tile_kib()).clamp(1, self.count())
    }

    /// Appends every block's job, in the order of launch.
    pub fn schedule(&self, layer: u32, cache: Cache, jobs: &mut Vec<TileJob>) {
        let applying = self.sweep(layer, Role::Apply, cache);
        if !self.is_split() {
            return jobs.extend(applying);
        }
        let (sums, applies) = (self.blocks_of(Role::Sum), self.blocks_of(Role::Apply));
        let lag = if self.shape == Shape::Wrapped { WRAPPED_LAG } else { COLUMN_LAG };
        let lead = self.panel_tiles(cache) * sums + cache.scaled(lag) * sums / applies;
        let (mut summing, mut summed) = (self.sweep(layer, Role::Sum, cache), 0);
        for (applied, job) in (0_u64..).zip(applying) {
            let due = (applied * sums).div_ceil(applies) + lead;
            jobs.extend(summing.by_ref().take((due - summed) as usize));
            jobs.push(job);
            summed = due;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::weight_norm::sizes::Sizes;

    /// The emulator has an H100's cache, so no other test sees the order for a smaller one.
    #[test]
    fn with_any_cache_a_tile_is_summed_before_a_block_waits_for_it() {
        let layers = [[1, 5, 1 << 21], [8192, 8192, 1], [100_000, 257, 1], [4096, 512, 9]];
        for [outer, slices, inner] in layers {
            let tiles = Tiles::new(Sizes { outer, slices, inner, pack_len: 4 }, false);
            let (sums, applies) = (tiles.blocks_of(Role::Sum), tiles.blocks_of(Role::Apply));
            for mib in [1, 6, 50, 128] {
                let (mut jobs, mut summed) = (Vec::new(), vec![0; tiles.count() as usize]);
                tiles.schedule(0, Cache { kib: mib * 1024 }, &mut jobs);
                assert_eq!(jobs.len() as u64, tiles.count() * (sums + applies));
                for job in jobs {
                    match job.role {
                        Role::Apply => assert_eq!(summed[job.tile as usize], sums, "{mib} MiB"),
                        _ => summed[job.tile as usize] += 1,
                    }
                }
            }
        }
    }
}
