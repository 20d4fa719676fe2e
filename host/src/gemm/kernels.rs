//! The kernels among which a GEMM chooses.

use fusedstep_kernels::abi::{Format, GemmArgs, HopperArgs, ReduceArgs};
use fusedstep_kernels::kernel::{Entry, Kernel};
use fusedstep_kernels::list::hopper_operand::copy_tf32;
use fusedstep_kernels::shapes::TileShape;

use crate::{Device, Result};

/// A kernel, and the tile that it was compiled for.
pub type Tiled<Args> = (TileShape, &'static Kernel<Args>);

/// The kernels for one element type, layout `L` and epilogue `E`.
#[derive(Clone, Copy)]
pub struct Kernels<L: 'static, E: 'static> {
    pub format: Format,
    /// Replace `portable` if the device runs them, and the operands and the batch suit TMA.
    pub hopper: &'static [Tiled<HopperArgs<L, E>>],
    /// Runs any GEMM on any device.
    pub portable: Tiled<GemmArgs<L, E>>,
    /// Replaces the others when the extent that it is for fits in a vector.
    pub thin: Option<Tiled<GemmArgs<L, E>>>,
    /// Adds up split-K slices. Without it, a GEMM is never split.
    pub reduce: Option<&'static Kernel<ReduceArgs<E>>>,
    /// Replaces `reduce` after one of Hopper's kernels, and starts up while that runs.
    pub hopper_reduce: Option<&'static Kernel<ReduceArgs<E>>>,
}

impl<L, E> Kernels<L, E> {
    /// For a GEMM that is never split, and has no thin kernel.
    #[cfg(any(feature = "layers", feature = "muon"))]
    pub fn tiled(
        format: Format,
        hopper: &'static [Tiled<HopperArgs<L, E>>],
        portable: Tiled<GemmArgs<L, E>>,
    ) -> Self {
        Self { format, hopper, portable, thin: None, reduce: None, hopper_reduce: None }
    }

    /// Only those that every GPU runs.
    pub fn without_hopper(self) -> Self {
        Self { hopper: &[], hopper_reduce: None, ..self }
    }

    /// Compiles now all that `device` may come to use, so that no launch has to.
    pub fn load(&self, device: &Device) -> Result<()> {
        let backend = device.backend();
        let Self { hopper, portable, thin, reduce, hopper_reduce, .. } = *self;
        let mut entries: Vec<&'static Entry> = vec![&portable.1.entry];
        entries.extend(thin.map(|(_, kernel)| &kernel.entry));
        entries.extend(reduce.map(|kernel| &kernel.entry));
        if backend.abilities().hopper && !hopper.is_empty() {
            entries.extend(hopper.iter().map(|(_, kernel)| &kernel.entry));
            entries.extend(hopper_reduce.map(|kernel| &kernel.entry));
            entries.extend((self.format == Format::F32).then_some(&copy_tf32.entry));
        }
        entries.into_iter().try_for_each(|entry| backend.load(entry))
    }
}
