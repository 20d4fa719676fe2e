//! What lies where in the reserved space and the workspace. None of it depends on the device.

use fusedstep_kernels::abi::{
    CELL_BYTES, FORWARD, Format, INPUT_GRAD, Matrix, Partials, Product, WEIGHT_GRAD,
};
use fusedstep_kernels::shapes::narrow_rows;

use super::Network;
use super::narrow::narrow_width;
use crate::{Error, Result, memory};

/// Matrices start this far apart, so that tiles cover whole cache lines.
const LINE_BYTES: u64 = memory::LINE_BYTES as u64;

/// The most parts that a product is split into: a few for each multiprocessor.
const MAX_PARTS: u32 = 384;

/// A part with fewer values of `k` takes longer to write and add up than to compute.
const LEAST_PART_DEPTH: u32 = 256;

/// Across fewer inputs or outputs than this, a product is too short to gain from splitting.
const LEAST_SPLIT_WIDTH: u32 = 2048;

/// The most that one product's parts take: twice what a GPU full of large tiles holds.
const MAX_PARTIAL_BYTES: u64 = 32 << 20;

/// Hands out matrices one after another. Their rows are padded to whole cells, so that a width
/// like 1 or 10 does not keep a product from the fast kernels.
#[derive(Clone, Copy)]
struct Cursor<'a> {
    network: &'a Network,
    address: u64,
}

impl Cursor<'_> {
    fn skip(&mut self, bytes: u64) {
        self.address = self.address.saturating_add(bytes);
    }

    fn aligned(self) -> Self {
        Self {
            address: self.address.checked_next_multiple_of(LINE_BYTES).unwrap_or(u64::MAX),
            ..self
        }
    }

    fn matrix(&mut self, shape: [u32; 2]) -> Matrix {
        self.matrix_of(shape, self.network.dtype().size() as u64)
    }

    fn matrix_of(&mut self, [rows, columns]: [u32; 2], size: u64) -> Matrix {
        let pitch = (u64::from(columns) * size).next_multiple_of(CELL_BYTES.into());
        let address = self.address;
        self.skip((u64::from(rows) * pitch).next_multiple_of(LINE_BYTES));
        Matrix { address, pitch, rows, columns }
    }

    /// The first part's partial sums, of which the results take at least `least_bytes`.
    fn partials(mut self, shape: [u32; 2], with_bias: bool, least_bytes: u64) -> Partials {
        let size = if self.network.format == Format::F64 { 8 } else { 4 };
        let results = self.matrix_of(shape, size);
        self.address = self.address.max(results.address.saturating_add(least_bytes));
        let bias = if with_bias { self.matrix_of([1, shape[0]], size) } else { Matrix::ABSENT };
        Partials { results, bias, part_bytes: self.address - results.address }
    }

    /// The elements that a cursor from 0 has passed.
    fn len(self, what: &'static str) -> Result<usize> {
        let limit = isize::MAX as u64;
        if self.address > limit {
            return Err(Error::TooLarge { what, limit });
        }
        Ok(self.address as usize / self.network.dtype().size())
    }
}

/// Where a product's partial sums go if it is split.
#[derive(Clone, Copy)]
pub struct Room {
    pub partials: Partials,
    /// 1 if it may not be split.
    pub max_parts: u32,
    /// What is set aside for it, which never falls as the batch grows.
    bytes: u64,
}

impl Room {
    fn new(cursor: Cursor<'_>, product: Product, layer: usize, batch: u32) -> Self {
        let [outputs, inputs] = cursor.network.shape(layer);
        let (shape, depth) = match product {
            FORWARD => ([batch, outputs], inputs),
            INPUT_GRAD => ([batch, inputs], outputs),
            _ => ([outputs, inputs], batch),
        };
        let is_long = product == WEIGHT_GRAD || depth >= LEAST_SPLIT_WIDTH;
        let parts = if is_long { (depth / LEAST_PART_DEPTH).min(MAX_PARTS) } else { 1 };
        let partials =
            cursor.partials(shape, product == WEIGHT_GRAD && cursor.network.has_bias(), 0);
        let wanted = partials.part_bytes.saturating_mul(if parts < 2 { 0 } else { parts.into() });
        let bytes = wanted.min(MAX_PARTIAL_BYTES);
        Self { partials, max_parts: (bytes / partials.part_bytes.max(1)).max(1) as u32, bytes }
    }

    /// The most that any layer's `product` sets aside.
    fn most_bytes(network: &Network, product: Product, batch: u32) -> u64 {
        let of_layer =
            |layer| Self::new(Cursor { network, address: 0 }, product, layer, batch).bytes;
        (0..network.layers()).map(of_layer).max().unwrap_or(0)
    }
}

/// The hidden layers' outputs, the slopes of any layer that saves them, and then a [`Room`].
///
/// Offsets count from the buffer's start, aligned or not, so that a copy of it is as good.
pub struct Reserved<'a> {
    batch: u32,
    cursor: Cursor<'a>,
}

impl<'a> Reserved<'a> {
    pub fn new(network: &'a Network, batch: u32, address: u64) -> Self {
        Self { batch, cursor: Cursor { network, address } }
    }

    /// A layer's output and slopes, if they are here. Ask for each layer in turn.
    pub fn take(&mut self, layer: usize) -> [Option<Matrix>; 2] {
        let network = self.cursor.network;
        let shape = [self.batch, network.shape(layer)[0]];
        let needed = [layer + 1 < network.layers(), network.activation_of(layer).saves_slope()];
        needed.map(|needed| needed.then(|| self.cursor.matrix(shape)))
    }

    /// For a layer's forward product, once every layer has been taken.
    pub fn room(&self, layer: usize) -> Room {
        Room::new(self.cursor.aligned(), FORWARD, layer, self.batch)
    }
}

pub fn reserved_len(network: &Network, batch: u32) -> Result<usize> {
    let mut reserved = Reserved::new(network, batch, 0);
    (0..network.layers()).for_each(|layer| _ = reserved.take(layer));
    match Room::most_bytes(network, FORWARD, batch) {
        0 => {}
        // A line more lets any buffer be aligned.
        bytes => reserved.cursor.skip(LINE_BYTES + bytes),
    }
    reserved.cursor.len("the reserved space, in bytes,")
}

/// Layer by layer, it holds two `dZ` and a [`Room`]. With all layers in one kernel, it holds every
/// layer's partial sums.
pub struct Workspace<'a> {
    batch: u32,
    start: Cursor<'a>,
}

impl<'a> Workspace<'a> {
    pub fn new(network: &'a Network, batch: u32, address: u64) -> Self {
        Self { batch, start: Cursor { network, address }.aligned() }
    }

    /// Where the `dZ` of even layers, those of odd ones, and the room begin.
    fn area(&self, area: usize) -> Cursor<'a> {
        let mut cursor = self.start;
        for parity in 0..area {
            let widths = cursor.network.widths().iter().skip(1 + parity).step_by(2);
            cursor.matrix([self.batch, widths.max().map_or(0, |&width| width as u32)]);
        }
        cursor
    }

    pub fn dz(&self, layer: usize) -> Matrix {
        self.area(layer % 2).matrix([self.batch, self.start.network.shape(layer)[0]])
    }

    /// All products share one.
    pub fn room(&self, product: Product, layer: usize) -> Room {
        Room::new(self.area(2), product, layer, self.batch)
    }

    /// The most blocks that the kernel for `width` has room for, each with a part.
    pub fn narrow_parts(&self, width: u32) -> u32 {
        self.batch.div_ceil(narrow_rows(width)).min(MAX_PARTS)
    }

    /// Every layer's partial sums.
    pub fn narrow_partials(&self, width: u32) -> impl Iterator<Item = Partials> {
        let (mut cursor, parts) = (self.start, u64::from(self.narrow_parts(width)));
        let (network, square) = (cursor.network, u64::from(4 * width * width));
        (0..network.layers()).map(move |layer| {
            let partials = cursor.partials(network.shape(layer), network.has_bias(), square);
            cursor.skip(parts * partials.part_bytes);
            partials
        })
    }
}

pub fn workspace_len(network: &Network, batch: u32) -> Result<usize> {
    // Starting a line in lets any buffer be aligned.
    let workspace = Workspace::new(network, batch, LINE_BYTES);
    let (mut end, partial_bytes) = match narrow_width(network) {
        Some(width) => {
            let part_bytes: u64 = workspace.narrow_partials(width).map(|of| of.part_bytes).sum();
            (workspace.start, part_bytes * u64::from(workspace.narrow_parts(width)))
        }
        None => {
            let most = |product| Room::most_bytes(network, product, batch);
            (workspace.area(2), most(INPUT_GRAD).max(most(WEIGHT_GRAD)))
        }
    };
    end.skip(partial_bytes);
    end.len("the workspace, in bytes,")
}
