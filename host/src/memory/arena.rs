//! Many `f32` tensors in one allocation.

use std::ops::Range;

use super::{Array, View};
use crate::{Result, Stream};

/// Each tensor starts on a 128-byte cache line, so that a warp's access touches the fewest.
const ALIGNMENT: usize = 128 / size_of::<f32>();

pub struct Arena {
    values: Array<f32>,
    parts: Vec<Range<usize>>,
}

impl Arena {
    pub fn zeroed(
        stream: &Stream,
        what: &'static str,
        lengths: impl Iterator<Item = usize>,
    ) -> Result<Self> {
        let mut end = 0_usize;
        let place = |len| {
            let start = end.checked_next_multiple_of(ALIGNMENT).unwrap_or(usize::MAX);
            end = start.saturating_add(len);
            start..end
        };
        let parts = lengths.map(place).collect();
        Ok(Self { values: Array::zeroed(stream, what, end)?, parts })
    }

    pub fn count(&self) -> usize {
        self.parts.len()
    }

    pub fn view(&self, index: usize) -> View<'_, f32> {
        self.values.view(self.parts[index].clone())
    }

    pub fn empty_view(&self) -> View<'_, f32> {
        self.values.view(0..0)
    }

    pub fn views(&self) -> impl ExactSizeIterator<Item = View<'_, f32>> {
        (0..self.count()).map(|index| self.view(index))
    }

    /// Has `stream`'s graph, if it has one, keep the memory alive.
    pub fn retain(&self, stream: &Stream) {
        stream.retain(self.values.allocation());
    }
}
