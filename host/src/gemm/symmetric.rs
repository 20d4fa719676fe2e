//! The kernels for GEMMs of symmetric matrices, which [`Symmetry`] explains.

use std::slice;

use fusedstep_kernels::abi::{Blend, Format, HopperArgs, Symmetry};
use fusedstep_kernels::list::{symmetric_hopper, symmetric_mma};
use fusedstep_kernels::shapes::{HOPPER_LARGE, HOPPER_SQUARE, HOPPER_TINY, MMA, TileShape};

use super::kernels::{Kernels, Tiled};
use crate::Device;

pub type SymmetricKernels = Kernels<Symmetry, Blend>;

static HOPPER: [Tiled<HopperArgs<Symmetry, Blend>>; 3] = [
    (HOPPER_LARGE, &symmetric_hopper::large),
    (HOPPER_SQUARE, &symmetric_hopper::square),
    (HOPPER_TINY, &symmetric_hopper::tiny),
];

impl SymmetricKernels {
    /// Those of every tile.
    pub fn all() -> Self {
        Self::tiled(Format::F16, &HOPPER, (MMA, &symmetric_mma::product))
    }

    /// Those for all GEMMs of `f16` matrices that are symmetric with this `order`, or are multiplied
    /// by such. Every matrix must be aligned.
    ///
    /// The tile decides which elements are stored, and the last bits of a product. So it depends
    /// only on the order, and not on the size of a batch.
    pub fn for_order(order: u32) -> Self {
        let cycles = |shape: TileShape| {
            triangle_tiles(order, shape) * u64::from(shape.cluster * shape.step_cycles)
        };
        let best = HOPPER.iter().min_by_key(|(shape, _)| cycles(*shape));
        Self { hopper: best.map_or(&[], slice::from_ref), ..Self::all() }
    }

    /// How many times a batch of symmetric results of this `order` fills `device`.
    pub fn waves(&self, device: &Device, order: u32, batch: usize) -> u64 {
        let abilities = device.backend().abilities();
        let hopper = self.hopper.first().filter(|_| abilities.hopper);
        let shape = hopper.map_or(self.portable.0, |&(shape, _)| shape);
        let blocks = batch as u64 * triangle_tiles(order, shape) * u64::from(shape.cluster);
        blocks.div_ceil(abilities.multiprocessors.into())
    }
}

fn triangle_tiles(order: u32, shape: TileShape) -> u64 {
    let side = u64::from(order.div_ceil(shape.columns));
    side * (side + 1) / 2
}
