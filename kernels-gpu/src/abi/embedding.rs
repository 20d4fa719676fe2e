//! Arguments of the embedding.
//!
//! A launch has [`Bounds::blocks_for`](crate::kernel::Bounds::blocks_for) the elements that it
//! writes. The `wide` kernels take eight elements at a time, so they need a `width` that is a
//! multiple of that, and tensors that start on 16 bytes.

use core::num::NonZeroU64;

use super::{Occurrence, Operand, Ptr};

/// `y[i] = table[ids[i]]`. It only copies, so it counts in two-byte elements whatever the format.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
#[allow(missing_docs)]
pub struct GatherArgs {
    /// `rows` × `width`.
    pub table: Operand,
    /// Of any value: one for each `width` elements of `y`.
    pub ids: Ptr<i32>,
    pub y: Operand,
    /// The elements in `y`.
    pub len: u64,
    pub width: NonZeroU64,
    pub rows: u32,
}

/// A node of the tree of partial sums has `2^FAN_IN_BITS` children. With 32, a batch of 16,384 ids
/// needs two levels, and the tree is a sixteenth of the size of a half-precision `dy`.
pub const FAN_IN_BITS: u32 = 5;

/// The nodes of `level` in the tree over `len` ids. Those of level 0 are the ids' rows of `dy`.
#[inline(always)]
pub fn nodes_in_level(len: u32, level: u32) -> u32 {
    len >> (FAN_IN_BITS * level)
}

/// The nodes that are stored before those of `level`.
#[inline(always)]
pub fn nodes_before_level(len: u32, level: u32) -> u32 {
    (1..level).map(|lower| nodes_in_level(len, lower)).sum()
}

/// Every launch of the backward pass after the sort.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
#[allow(missing_docs)]
pub struct RunSumArgs {
    /// `len` × `width`.
    pub dy: Operand,
    /// `rows` × `width`.
    pub dtable: Operand,
    /// The `len` ids in order, with those out of range as `rows`.
    pub sorted: Ptr<Occurrence>,
    /// For each number from 0 to `rows`, how many of the ids are below it.
    pub starts: Ptr<u32>,
    /// A row of `width` sums in `f32` for each node above level 0, level after level.
    pub nodes: Operand,
    pub width: NonZeroU64,
    /// At most 2³⁰, like `rows`.
    pub len: u32,
    pub rows: u32,
    /// The level that a launch of `nodes` sums, from 1. The lower ones are complete.
    pub level: u32,
}
