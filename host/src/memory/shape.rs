//! A tensor's shape, small enough to travel by value with every view.

use std::fmt;

/// Enough for a stack of 3-D convolution kernels.
const MAX_RANK: usize = 6;

/// The sizes of a tensor's axes, if the caller gave them and they fit.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Shape {
    rank: Option<u8>,
    sizes: [u32; MAX_RANK],
}

impl Shape {
    pub const UNKNOWN: Self = Self { rank: None, sizes: [0; MAX_RANK] };

    pub fn new(sizes: &[usize]) -> Self {
        if sizes.len() > MAX_RANK || sizes.iter().any(|&size| u32::try_from(size).is_err()) {
            return Self::UNKNOWN;
        }
        let size = |axis| sizes.get(axis).map_or(0, |&size| size as u32);
        Self { rank: Some(sizes.len() as u8), sizes: std::array::from_fn(size) }
    }

    pub fn sizes(&self) -> Option<Vec<usize>> {
        Some(self.sizes[..self.rank?.into()].iter().map(|&size| size as usize).collect())
    }
}

impl fmt::Debug for Shape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.sizes().fmt(f)
    }
}
