//! What lies where in the reserved space and the workspace. None of it depends on the device.

use fusedstep_kernels::abi::{CELL_BYTES, Format, Matrix, Partials};
use fusedstep_kernels::shapes::narrow_rows;

use super::Network;
use super::narrow::narrow_width;
use crate::{Error, Result};

/// Matrices start this far apart, so that tiles cover whole cache lines.
const LINE_BYTES: u64 = 128;

/// The most parts that a batch is split into: a few for each multiprocessor.
const MAX_PARTS: u32 = 384;

/// A part shorter than this takes longer to write and add up than to compute.
const LEAST_PART_ROWS: u32 = 256;

/// The most that one layer's parts take: twice what a GPU full of large tiles holds.
const MAX_PARTIAL_BYTES: u64 = 32 << 20;

/// Hands out matrices one after another. Their rows are padded to whole cells, so that a width
/// like 1 or 10 does not keep a product from the fast kernels.
struct Cursor(u64);

impl Cursor {
    fn matrix(&mut self, [rows, columns]: [u32; 2], size: usize) -> Matrix {
        let pitch = (u64::from(columns) * size as u64).next_multiple_of(CELL_BYTES.into());
        let address = self.0;
        self.0 = address.saturating_add((u64::from(rows) * pitch).next_multiple_of(LINE_BYTES));
        Matrix { address, pitch, rows, columns }
    }

    /// Each part's `dW` takes at least `least_bytes`.
    fn partials(
        &mut self,
        network: &Network,
        layer: usize,
        parts: u32,
        least_bytes: u64,
    ) -> Partials {
        let size = if network.format == Format::F64 { 8 } else { 4 };
        let (start, shape) = (self.0, network.shape(layer));
        let weight = self.matrix(shape, size);
        self.0 = self.0.max(start.saturating_add(least_bytes));
        let bias =
            if network.has_bias() { self.matrix([1, shape[0]], size) } else { Matrix::ABSENT };
        let part_bytes = self.0 - start;
        self.0 = start.saturating_add(part_bytes.saturating_mul(parts.into()));
        Partials { weight, bias, part_bytes }
    }

    /// The elements that a cursor from 0 has passed.
    fn len(self, network: &Network, what: &'static str) -> Result<usize> {
        let limit = isize::MAX as u64;
        if self.0 > limit {
            return Err(Error::TooLarge { what, limit });
        }
        Ok(self.0 as usize / network.dtype().size())
    }
}

/// The hidden layers' outputs, and the slopes of any layer that saves them.
///
/// Offsets count from the buffer's start, aligned or not, so that a copy of it is as good.
pub struct Reserved<'a> {
    network: &'a Network,
    batch: u32,
    cursor: Cursor,
}

impl<'a> Reserved<'a> {
    pub fn new(network: &'a Network, batch: u32, start: u64) -> Self {
        Self { network, batch, cursor: Cursor(start) }
    }

    /// A layer's output and slopes, if they are here. Ask for each layer in turn.
    pub fn take(&mut self, layer: usize) -> [Option<Matrix>; 2] {
        let Self { network, batch, cursor } = self;
        let shape = [*batch, network.shape(layer)[0]];
        let needed = [layer + 1 < network.layers(), network.activation_of(layer).saves_slope()];
        needed.map(|needed| needed.then(|| cursor.matrix(shape, network.dtype().size())))
    }
}

pub fn reserved_len(network: &Network, batch: u32) -> Result<usize> {
    let mut reserved = Reserved::new(network, batch, 0);
    (0..network.layers()).for_each(|layer| _ = reserved.take(layer));
    reserved.cursor.len(network, "the reserved space, in bytes,")
}

/// Layer by layer, it holds two `dZ` and one layer's partial sums. With all layers in one kernel,
/// it holds every layer's partial sums.
pub struct Workspace<'a> {
    network: &'a Network,
    batch: u32,
    start: u64,
}

impl<'a> Workspace<'a> {
    pub fn new(network: &'a Network, batch: u32, start: u64) -> Self {
        Self { network, batch, start: start.next_multiple_of(LINE_BYTES) }
    }

    /// Where the `dZ` of even layers, those of odd ones, and the partial sums begin.
    fn area(&self, area: usize) -> Cursor {
        let mut cursor = Cursor(self.start);
        for parity in 0..area {
            let widths = self.network.widths().iter().skip(1 + parity).step_by(2);
            let widest = widths.max().map_or(0, |&width| width as u32);
            cursor.matrix([self.batch, widest], self.network.dtype().size());
        }
        cursor
    }

    pub fn dz(&self, layer: usize) -> Matrix {
        let shape = [self.batch, self.network.shape(layer)[0]];
        self.area(layer % 2).matrix(shape, self.network.dtype().size())
    }

    /// Room for a layer's partial sums, and the most parts that it has room for. 1 means no room.
    pub fn partials(&self, layer: usize) -> (Partials, u32) {
        let partials = self.area(2).partials(self.network, layer, 1, 0);
        let fitting = (MAX_PARTIAL_BYTES / partials.part_bytes.max(1)) as u32;
        (partials, (self.batch / LEAST_PART_ROWS).min(fitting).clamp(1, MAX_PARTS))
    }

    /// The most blocks that the kernel for `width` has room for, each with a part.
    pub fn narrow_parts(&self, width: u32) -> u32 {
        self.batch.div_ceil(narrow_rows(width)).min(MAX_PARTS)
    }

    /// Room for every layer's partial sums.
    pub fn narrow_partials(&self, width: u32) -> impl Iterator<Item = Partials> {
        let square = u64::from(4 * width * width);
        let (mut cursor, parts) = (Cursor(self.start), self.narrow_parts(width));
        (0..self.network.layers())
            .map(move |layer| cursor.partials(self.network, layer, parts, square))
    }
}

pub fn workspace_len(network: &Network, batch: u32) -> Result<usize> {
    // Starting a line in leaves room to align any buffer.
    let workspace = Workspace::new(network, batch, LINE_BYTES);
    let end = |partials: Partials, parts: u32| {
        partials.weight.address.saturating_add(partials.part_bytes * u64::from(parts))
    };
    let last = match narrow_width(network) {
        Some(width) => workspace
            .narrow_partials(width)
            .last()
            .map(|last| end(last, workspace.narrow_parts(width))),
        None => (0..network.layers())
            .map(|layer| workspace.partials(layer))
            .map(|(partials, parts)| end(partials, if parts == 1 { 0 } else { parts }))
            .max(),
    };
    Cursor(last.unwrap_or(0)).len(network, "the workspace, in bytes,")
}
