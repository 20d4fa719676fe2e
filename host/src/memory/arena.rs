//! Many tensors in one allocation.

use super::{Array, DType, Element, Owner, Region, TensorRef, View};
use crate::{Result, Stream};

/// Each tensor starts on a cache line, so that a warp's access touches as few lines as it can.
pub const LINE_BYTES: usize = 128;

/// Tensors that are allocated and freed together.
pub struct Arena {
    bytes: Array<u8>,
    placements: Vec<Placement>,
}

#[derive(Clone, Copy)]
struct Placement {
    /// The offset in bytes.
    start: usize,
    len: usize,
    dtype: DType,
}

impl Arena {
    /// Tensors of `f32`.
    pub fn zeroed(
        stream: &Stream,
        what: &'static str,
        lengths: impl Iterator<Item = usize>,
    ) -> Result<Self> {
        Self::zeroed_as(stream, what, lengths.map(|len| (DType::F32, len)))
    }

    /// Tensors that each have their own type and length.
    pub fn zeroed_as(
        stream: &Stream,
        what: &'static str,
        tensors: impl Iterator<Item = (DType, usize)>,
    ) -> Result<Self> {
        let mut end = 0_usize;
        let place = |(dtype, len): (DType, usize)| {
            let start = end.checked_next_multiple_of(LINE_BYTES).unwrap_or(usize::MAX);
            end = start.saturating_add(len.saturating_mul(dtype.size()));
            Placement { start, len, dtype }
        };
        let placements = tensors.map(place).collect();
        Ok(Self { bytes: Array::zeroed(stream, what, end)?, placements })
    }

    pub fn count(&self) -> usize {
        self.placements.len()
    }

    /// A tensor of `f32`.
    pub fn view(&self, index: usize) -> View<'_, f32> {
        self.view_as(index)
    }

    /// A tensor that was allocated as `T`.
    pub fn view_as<T: Element>(&self, index: usize) -> View<'_, T> {
        let Placement { start, len, dtype } = self.placements[index];
        assert_eq!(T::DTYPE, dtype, "a view inside the library has the wrong type");
        self.bytes.view_at(start, len)
    }

    /// A tensor of whichever floating-point type it has.
    pub fn tensor(&self, index: usize) -> TensorRef<'_> {
        let Placement { start, len, dtype } = self.placements[index];
        let address = self.bytes.address() + start as u64;
        let owner = Owner::Library(self.bytes.allocation());
        TensorRef::flat(Region { address, len, dtype, owner })
    }

    pub fn empty_view(&self) -> View<'_, f32> {
        self.bytes.view_at(0, 0)
    }

    pub fn views(&self) -> impl ExactSizeIterator<Item = View<'_, f32>> {
        (0..self.count()).map(|index| self.view(index))
    }

    /// Has `stream`'s graph, if it has one, keep the memory alive.
    pub fn retain(&self, stream: &Stream) {
        stream.retain(self.bytes.allocation());
    }
}
