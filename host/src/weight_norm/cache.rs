//! How much of the L2 cache a second reading can count on. It steers only cache hints and the order
//! of blocks, which do not change a result's bits.

use crate::Device;

/// A size of L2 cache.
#[derive(Clone, Copy)]
pub struct Cache {
    pub kib: u64,
}

impl Cache {
    /// What the constants of weight norm were tuned on.
    pub const H100: Self = Self { kib: 50 * 1024 };

    pub fn of(device: &Device) -> Self {
        Self { kib: device.backend().abilities().l2_bytes as u64 / 1024 }
    }

    /// What survives from one reading to the next: 18 MiB on an H100. Streaming the rest of a longer
    /// tile takes the backward pass on 16 rows of 2²² `f32` from 401 to 385 µs there.
    pub fn kept_kib(self) -> u64 {
        self.scaled(18 * 1024)
    }

    /// An amount that suits an H100, shrunk or grown in proportion to this cache.
    pub fn scaled(self, on_h100: u64) -> u64 {
        on_h100 * self.kib / Self::H100.kib
    }
}
