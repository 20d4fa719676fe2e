//! What lies where in the reserved space, the workspace and inference's scratch. None of it depends
//! on the device.

use fusedstep_kernels::abi::{Matrix, Partials};
use fusedstep_kernels::shapes::{inference_layers, narrow_rows};

use super::gemm_scratch::GemmScratch;
use super::network::{Network, checked_batch};
use crate::dense::Splits;
use crate::gemm::{Cursor, MAX_SLICES};
use crate::{Result, memory};

const LINE_BYTES: u64 = memory::LINE_BYTES as u64;

impl Network {
    /// The elements that a forward pass needs: what it keeps for the backward one, and scratch. It
    /// never falls as `batch` grows.
    ///
    /// # Errors
    /// [`Error::TooLarge`](crate::Error::TooLarge) for a batch above 2³⁰, or a length that no
    /// memory could hold.
    pub fn reserved_len(&self, batch: usize) -> Result<usize> {
        let mut reserved = Reserved::new(self, checked_batch(batch)?, 0);
        (0..self.layers()).for_each(|layer| _ = reserved.take(layer));
        let scratch = GemmScratch::new(self, reserved.batch, Cursor { address: 0 });
        match scratch.end(|splits| splits.forward.bytes).address {
            0 => {}
            // One more line lets the scratch be aligned in any buffer.
            bytes => reserved.cursor.skip(bytes.saturating_add(LINE_BYTES)),
        }
        Ok(reserved.cursor.bytes("the reserved space, in bytes,")? / self.dtype().size())
    }

    /// The elements of scratch that a backward pass needs. Otherwise as [`Self::reserved_len`].
    pub fn workspace_len(&self, batch: usize) -> Result<usize> {
        // Starting one line in leaves room to align the workspace in any buffer.
        let workspace = Workspace::new(self, checked_batch(batch)?, LINE_BYTES);
        let end = match self.narrow_width() {
            Some(width) => {
                let slice: u64 = workspace.narrow_partials(width).map(|of| of.slice_bytes).sum();
                let mut end = workspace.dz[0];
                end.skip(slice * u64::from(workspace.narrow_slices(width)));
                end
            }
            None => workspace.gemms.end(Splits::backward_bytes),
        };
        Ok(end.bytes("the workspace, in bytes,")? / self.dtype().size())
    }

    /// The aligned scratch that inference needs.
    pub(super) fn inference_bytes(&self, batch: usize) -> Result<usize> {
        let relay = Relay::new(self, checked_batch(batch)?, 0);
        relay.gemms.end(|splits| splits.forward.bytes).bytes("the scratch, in bytes,")
    }
}

/// The hidden layers' outputs, the slopes of any layer that saves them, and then the GEMMs' scratch.
///
/// Offsets count from the buffer's start, aligned or not, so a copy of the buffer at another
/// address serves a backward pass as well.
pub struct Reserved<'a> {
    network: &'a Network,
    batch: u32,
    cursor: Cursor,
}

impl<'a> Reserved<'a> {
    pub fn new(network: &'a Network, batch: u32, address: u64) -> Self {
        Self { network, batch, cursor: Cursor { address } }
    }

    /// A layer's output and slopes, if they are here. Ask for each layer in turn.
    pub fn take(&mut self, layer: usize) -> [Option<Matrix>; 2] {
        let network = self.network;
        let (shape, size) = ([self.batch, network.shape(layer)[0]], network.format.size());
        let needed = [layer + 1 < network.layers(), network.activation_of(layer).saves_slope()];
        needed.map(|needed| needed.then(|| self.cursor.matrix(shape, size)))
    }

    /// What follows, once every layer has been taken.
    pub fn gemms(&self) -> GemmScratch<'a> {
        GemmScratch::new(self.network, self.batch, self.cursor.aligned())
    }
}

/// Inference's scratch: two matrices that take turns to carry one launch's output to the next, and
/// then the GEMMs' scratch.
pub struct Relay<'a> {
    network: &'a Network,
    batch: u32,
    layers_per_launch: usize,
    /// Where the output of even launches goes, and that of odd ones.
    outputs: [Cursor; 2],
    pub gemms: GemmScratch<'a>,
}

impl<'a> Relay<'a> {
    /// `address` is aligned.
    pub fn new(network: &'a Network, batch: u32, address: u64) -> Self {
        let layers_per_launch = network.narrow_width().map_or(1, inference_layers) as usize;
        let hidden = network.widths()[..network.layers()].iter().step_by(layers_per_launch).skip(1);
        let mut rest = Cursor { address };
        let outputs = alternating(&mut rest, network, batch, hidden);
        Self {
            network,
            batch,
            layers_per_launch,
            outputs,
            gemms: GemmScratch::new(network, batch, rest),
        }
    }

    /// A hidden layer's output, which is absent if it never leaves the chip.
    pub fn output(&self, layer: usize) -> Option<Matrix> {
        let Self { network, batch, layers_per_launch, .. } = *self;
        (layer + 1 < network.layers()).then(|| {
            let mut start = self.outputs[layer / layers_per_launch % 2];
            match (layer + 1).is_multiple_of(layers_per_launch) {
                true => start.matrix([batch, network.shape(layer)[0]], network.format.size()),
                false => Matrix::ABSENT,
            }
        })
    }
}

/// Makes room for two matrices of `batch` rows: one for the first, third and so on of `widths`, and
/// one for the others.
fn alternating<'w>(
    cursor: &mut Cursor,
    network: &Network,
    batch: u32,
    widths: impl Iterator<Item = &'w usize> + Clone,
) -> [Cursor; 2] {
    [0, 1].map(|parity| {
        let widest = widths.clone().skip(parity).step_by(2).max();
        let shape = [batch, widest.map_or(0, |&width| width as u32)];
        Cursor { address: cursor.matrix(shape, network.format.size()).address }
    })
}

/// Layer by layer, it holds two `dZ` and the GEMMs' scratch. With all layers in one kernel, it holds
/// every layer's partial sums instead.
pub struct Workspace<'a> {
    network: &'a Network,
    batch: u32,
    /// Where the `dZ` of even layers goes, and that of odd ones.
    dz: [Cursor; 2],
    pub gemms: GemmScratch<'a>,
}

impl<'a> Workspace<'a> {
    /// This goes through all the layers once, so that no later question has to.
    pub fn new(network: &'a Network, batch: u32, address: u64) -> Self {
        let mut cursor = Cursor { address }.aligned();
        let dz = alternating(&mut cursor, network, batch, network.widths()[1..].iter());
        Self { network, batch, dz, gemms: GemmScratch::new(network, batch, cursor) }
    }

    pub fn dz(&self, layer: usize) -> Matrix {
        let (mut start, network) = (self.dz[layer % 2], self.network);
        start.matrix([self.batch, network.shape(layer)[0]], network.format.size())
    }

    /// The most blocks that the narrow kernel for `width` may have, each with its own slice.
    pub fn narrow_slices(&self, width: u32) -> u32 {
        self.batch.div_ceil(narrow_rows(width)).min(MAX_SLICES)
    }

    /// Every layer's partial sums. Between tiles, a block parks a whole `width` × `width` square of
    /// accumulators in its slice of `dW`, so `db` comes after that.
    pub fn narrow_partials(&self, width: u32) -> impl Iterator<Item = Partials> {
        let (mut cursor, network, slices) = (self.dz[0], self.network, self.narrow_slices(width));
        (0..network.layers()).map(move |layer| {
            let [outputs, inputs] = network.shape(layer);
            let mut end = cursor;
            let c = end.matrix([outputs, inputs], 4);
            end.address = cursor.address.saturating_add((4 * width * width).into());
            let sums_of_a =
                if network.has_bias() { end.matrix([1, outputs], 4) } else { Matrix::ABSENT };
            let slice_bytes = end.address - cursor.address;
            cursor.skip(u64::from(slices) * slice_bytes);
            Partials { c, sums_of_a, slice_bytes }
        })
    }
}
