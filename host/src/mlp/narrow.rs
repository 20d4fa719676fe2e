//! Passes that run many layers in one kernel.

use fusedstep_kernels::abi::{
    Format, Identity, Matrix, NarrowArgs, NarrowLayer, Partials, ReduceArgs,
};
use fusedstep_kernels::kernel::Kernel;
use fusedstep_kernels::list;
use fusedstep_kernels::shapes::{INFERENCE_ROWS, NARROW_WIDTHS, inference_layers, narrow_rows};

use super::layer::LayerMatrices;
use super::network::Network;
use super::space::Workspace;
use crate::{Device, Result, Stream, gemm};

/// The shared memory that the driver takes for each resident block.
const RESERVED_SHARED_BYTES: u32 = 1024;

/// The kernels for a narrow network.
pub struct Narrow {
    width: u32,
    format: Format,
    forward: &'static Kernel<NarrowArgs>,
    backward: &'static Kernel<NarrowArgs>,
    /// Adds up the blocks' partial `dW` and `db`, as it would a GEMM's split-K slices.
    reduce: &'static Kernel<ReduceArgs<Identity>>,
}

impl Narrow {
    /// `None` if the network runs layer by layer.
    pub fn of(network: &Network) -> Option<Self> {
        let (width, format) = (network.narrow_width()?, network.format);
        macro_rules! kernels {
            ($module:ident, $split_k:ident) => {
                (&list::$module::forward, &list::$module::backward, &list::$split_k::weight_grad)
            };
        }
        let (forward, backward, reduce) = match (width == NARROW_WIDTHS[0], format == Format::F16) {
            (true, true) => kernels!(narrow_64_f16, split_k_f16),
            (true, false) => kernels!(narrow_64_bf16, split_k_bf16),
            (false, true) => kernels!(narrow_128_f16, split_k_f16),
            (false, false) => kernels!(narrow_128_bf16, split_k_bf16),
        };
        Some(Self { width, format, forward, backward, reduce })
    }

    pub fn load(&self, device: &Device) -> Result<()> {
        let entries = [&self.forward.entry, &self.backward.entry, &self.reduce.entry];
        entries.into_iter().try_for_each(|entry| device.backend().load(entry))
    }

    /// # Safety
    /// The conditions of `Pass`, for the network that these kernels are [`of`](Self::of).
    pub unsafe fn forward(&self, stream: &Stream, layers: &[LayerMatrices]) -> Result<()> {
        let args = args(layers);
        let blocks = args.x.rows.div_ceil(narrow_rows(self.width));
        // SAFETY: the caller's conditions.
        unsafe { stream.launch(self.forward, blocks, args) }
    }

    /// An empty batch has no blocks, and the sum of no slices is zero.
    ///
    /// # Safety
    /// As for [`Self::forward`].
    pub unsafe fn backward(
        &self,
        stream: &Stream,
        layers: &[LayerMatrices],
        [dy, dx]: [Matrix; 2],
        workspace: &Workspace<'_>,
    ) -> Result<()> {
        let blocks = resident_blocks(self.backward, stream.device())
            .min(workspace.narrow_slices(self.width));
        let mut args = NarrowArgs { dy, dx, ..args(layers) };
        for (layer, partials) in args.layers.iter_mut().zip(workspace.narrow_partials(self.width)) {
            layer.partials = partials;
        }
        // SAFETY: the caller's conditions, and the workspace has a slice for each block.
        unsafe {
            stream.launch(self.backward, blocks, args)?;
            for (layer, NarrowLayer { partials, .. }) in layers.iter().zip(args.layers) {
                gemm::reduce(
                    stream,
                    (self.reduce, self.format),
                    partials,
                    [blocks, 1],
                    layer.grads,
                )?;
            }
        }
        Ok(())
    }
}

/// A narrow network's kernel for inference. It stands apart so that a program which only trains, or
/// only infers, embeds only its own kernels.
pub struct NarrowInference {
    width: u32,
    kernel: &'static Kernel<NarrowArgs>,
}

impl NarrowInference {
    /// `None` if the network runs layer by layer.
    pub fn of(network: &Network) -> Option<Self> {
        let width = network.narrow_width()?;
        let kernel = match (width == NARROW_WIDTHS[0], network.format == Format::F16) {
            (true, true) => &list::inference_64_f16::layers,
            (true, false) => &list::inference_64_bf16::layers,
            (false, true) => &list::inference_128_f16::layers,
            (false, false) => &list::inference_128_bf16::layers,
        };
        Some(Self { width, kernel })
    }

    /// Each launch runs as many layers as shared memory has room for.
    ///
    /// # Safety
    /// As for [`Narrow::forward`], but only the last layer of each launch needs an output.
    pub unsafe fn launch(&self, stream: &Stream, layers: &[LayerMatrices]) -> Result<()> {
        let tiles = layers[0].x.rows.div_ceil(INFERENCE_ROWS);
        let blocks = resident_blocks(self.kernel, stream.device()).min(tiles);
        for layers in layers.chunks(inference_layers(self.width) as usize) {
            // SAFETY: the caller's conditions.
            unsafe { stream.launch(self.kernel, blocks, args(layers)) }?;
        }
        Ok(())
    }
}

/// The blocks of a kernel that the device holds at once. Registers set one limit, and on consumer
/// cards shared memory sets a lower one.
fn resident_blocks(kernel: &Kernel<NarrowArgs>, device: &Device) -> u32 {
    let (bounds, abilities) = (kernel.entry.bounds, device.backend().abilities());
    let fitting =
        abilities.shared_bytes_per_multiprocessor / (bounds.shared_bytes + RESERVED_SHARED_BYTES);
    fitting.clamp(1, bounds.min_blocks) * abilities.multiprocessors
}

/// The argument of a forward pass.
fn args(layers: &[LayerMatrices]) -> NarrowArgs {
    let for_kernel = |index| {
        let layer: &LayerMatrices = layers.get(index).unwrap_or(&layers[0]);
        NarrowLayer {
            weight: layer.weight,
            y: layer.forward.c,
            activate: layer.forward.epilogue,
            saved: layer.derivative().saved,
            partials: Partials::ABSENT,
        }
    };
    let (x, depth, absent) = (layers[0].x, layers.len() as u32, Matrix::ABSENT);
    NarrowArgs { x, dy: absent, dx: absent, depth, layers: std::array::from_fn(for_kernel) }
}
