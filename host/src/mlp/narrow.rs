//! Passes that run all the layers in one kernel.

use fusedstep_kernels::abi::{
    Format, MAX_NARROW_LAYERS, Matrix, NarrowArgs, NarrowLayer, Partials, WEIGHT_GRAD,
};
use fusedstep_kernels::kernel::Kernel;
use fusedstep_kernels::list;
use fusedstep_kernels::shapes::{NARROW_WIDTHS, narrow_blocks, narrow_rows};

use super::Network;
use super::passes::Pass;
use super::space::Workspace;
use crate::Result;

/// The width of the kernel that runs all of the network, if one does.
pub fn narrow_width(network: &Network) -> Option<u32> {
    let suits =
        network.fuse_layers && network.format.is_half() && network.layers() <= MAX_NARROW_LAYERS;
    let holds = |&limit: &u32| network.widths().iter().all(|&width| width <= limit as usize);
    NARROW_WIDTHS.into_iter().find(holds).filter(|_| suits)
}

/// Forward, and backward.
pub fn kernels(network: &Network, width: u32) -> [&'static Kernel<NarrowArgs>; 2] {
    macro_rules! both {
        ($module:ident) => {
            [&list::$module::forward, &list::$module::backward]
        };
    }
    match (width == NARROW_WIDTHS[0], network.format == Format::F16) {
        (true, true) => both!(narrow_64_f16),
        (true, false) => both!(narrow_64_bf16),
        (false, true) => both!(narrow_128_f16),
        (false, false) => both!(narrow_128_bf16),
    }
}

/// The methods' conditions are those of [`Pass`], and `width` is the [`narrow_width`].
impl Pass<'_> {
    pub unsafe fn narrow_forward(&self, width: u32) -> Result<()> {
        let blocks = self.batch.div_ceil(narrow_rows(width));
        // SAFETY: the caller's conditions.
        unsafe { self.stream.launch(kernels(self.network, width)[0], blocks, self.narrow_args()) }
    }

    /// An empty batch has no parts, whose sums are zero.
    pub unsafe fn narrow_backward(
        &self,
        width: u32,
        [dy, dx]: [Matrix; 2],
        workspace: &Workspace<'_>,
    ) -> Result<()> {
        let resident =
            narrow_blocks(width, true) * self.stream.device().backend().abilities().multiprocessors;
        let blocks = resident.min(workspace.narrow_parts(width));
        let mut args = NarrowArgs { dy, dx, ..self.narrow_args() };
        for (layer, partials) in args.layers.iter_mut().zip(workspace.narrow_partials(width)) {
            layer.partials = partials;
        }
        // SAFETY: the caller's conditions, and the workspace has a part for each block.
        unsafe {
            self.stream.launch(kernels(self.network, width)[1], blocks, args)?;
            self.layers.iter().zip(&args.layers).try_for_each(
                |(layer, NarrowLayer { partials, .. })| {
                    self.sum_parts(WEIGHT_GRAD, *partials, blocks, layer.grads)
                },
            )
        }
    }

    fn narrow_args(&self) -> NarrowArgs {
        let layers = std::array::from_fn(|index| {
            let layer = self.layers.get(index).unwrap_or(&self.layers[0]);
            NarrowLayer {
                weight: layer.weight,
                epilogue: layer.epilogue,
                partials: Partials::ABSENT,
            }
        });
        let (x, depth) = (self.layers[0].input, self.layers.len() as u32);
        NarrowArgs { x, dy: Matrix::ABSENT, dx: Matrix::ABSENT, depth, layers }
    }
}
