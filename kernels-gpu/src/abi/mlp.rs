//! The arguments of the MLP's own kernels. The rest of its work is GEMMs.

use super::{Activate, ActivationGrad, Matrix, Output, Partials, WideDivisor};

/// `dZ = dY ⊙ φ′` for the last layer, with a thread for each vector of `dZ`.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct OutputGradArgs {
    /// `dY`.
    pub dy: Matrix,
    /// `dZ`, and the derivative that makes it.
    pub output: Output<ActivationGrad>,
    /// A block covers 2 to this power vectors of a row, and as many rows as it then has threads for.
    pub log2_vectors_across: u32,
    /// Blocks across a row.
    pub blocks_across: WideDivisor,
}

/// The most layers that one kernel runs, so that they fit in its 4 KiB argument.
pub const MAX_NARROW_LAYERS: usize = 16;

/// A layer of a narrow network.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct NarrowLayer {
    /// `W`.
    pub weight: Matrix,
    /// The layer's output.
    pub y: Matrix,
    /// Its bias and activation.
    pub activate: Activate,
    /// Going backward: what its derivative is taken from, as in [`ActivationGrad::saved`].
    pub saved: Matrix,
    /// Going backward: `dW` and `db`, with a slice for each block. Each slice of `dW` has room for
    /// a square of the kernel's width.
    pub partials: Partials,
}

/// A pass over all the layers of a network that is no wider than its kernel allows. Going forward,
/// there is a block for each tile of rows. Going backward, from 1 to that many blocks share them out.
///
/// Inference takes any number of blocks, and at most [`inference_layers`](crate::shapes::inference_layers)
/// layers. It uses only the last one's `y`.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct NarrowArgs {
    /// `X`.
    pub x: Matrix,
    /// Going backward, `dY`.
    pub dy: Matrix,
    /// Going backward, `dX`, or absent.
    pub dx: Matrix,
    /// How many of `layers` there are: at least 1.
    pub depth: u32,
    /// The layers.
    pub layers: [NarrowLayer; MAX_NARROW_LAYERS],
}

const _: () = assert!(size_of::<NarrowArgs>() <= 4096);
