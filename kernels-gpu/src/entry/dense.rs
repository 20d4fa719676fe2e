//! The epilogues of a dense layer's GEMMs: its bias and activation, and that activation's derivative.

use super::gemm::Epilogue;
use crate::abi::{Activate, ActivationGrad, Matrix};
use crate::collective::matrix::accumulator::Accumulator;
use crate::collective::matrix::tile::Tile;
use crate::collective::matrix::vector::Vector;
use crate::device::convert;
use crate::rules::Stored;
use crate::rules::activation::Activation::{self, Gelu, Relu, Sigmoid, Silu, Tanh};
use crate::rules::activation::{
    gelu, gelu_tanh, relu, relu_backward, sigmoid, sigmoid_backward, silu, tanh, tanh_backward,
};
use crate::rules::special::Precision::Full;

impl Epilogue for Activate {
    const MAY_ADD_ROW: bool = true;

    #[inline(always)]
    fn added_row(&self) -> Matrix {
        self.bias
    }

    /// `y = φ(z)`. It also saves the slopes if the backward pass needs them.
    #[inline(always)]
    unsafe fn apply<T: Stored>(
        &self,
        batch_index: u32,
        at: [u32; 2],
        vector: Vector<T>,
    ) -> Vector<T> {
        let z = vector.values();
        let (y, slopes) = match self.activation {
            activation if activation.is(Relu) => return Vector::from_fn(|i| relu(z[i])),
            activation if activation.is(Activation::None) => return vector,
            activation if activation.is(Gelu) => with_slopes(vector, |z| gelu(z, Full)),
            activation if activation.is(Sigmoid) => {
                return Vector::from_fn(|i| sigmoid(z[i], Full));
            }
            activation if activation.is(Tanh) => return Vector::from_fn(|i| tanh(z[i])),
            activation if activation.is(Silu) => with_slopes(vector, |z| silu(z, Full)),
            _ => with_slopes(vector, |z| gelu_tanh(z, Full)),
        };
        // SAFETY: the caller's conditions.
        unsafe { slopes.store(&self.slopes.in_batch(batch_index), at) };
        y
    }

    /// The instruction that rounds a pair to a half type can apply ReLU for free.
    #[inline(always)]
    unsafe fn stage<T: Stored, const M: usize, const N: usize>(
        &self,
        accumulator: &mut Accumulator<M, N>,
        tile: &Tile<T>,
        is_final: bool,
    ) {
        // SAFETY: the caller's conditions.
        unsafe {
            if is_final && self.activation == Relu {
                accumulator.stage_with(tile, |z| [convert::pack_non_negative(T::STORED_AS, z); 4]);
            } else {
                accumulator.stage(tile);
            }
        }
    }
}

/// The values and the slopes that `function` gives for a vector, both rounded.
#[inline(always)]
fn with_slopes<T: Stored>(
    z: Vector<T>,
    function: impl Fn(T::Real) -> (T::Real, T::Real),
) -> (Vector<T>, Vector<T>) {
    let mut values = z.values();
    let y = Vector::from_fn(|i| {
        let (y, slope) = function(values[i]);
        values[i] = slope;
        y
    });
    (y, Vector::from_fn(|i| values[i]))
}

impl Epilogue for ActivationGrad {
    const MAY_HAVE_SOURCE: bool = true;

    /// `dz = dy·φ′`.
    #[inline(always)]
    unsafe fn apply<T: Stored>(
        &self,
        batch_index: u32,
        at: [u32; 2],
        vector: Vector<T>,
    ) -> Vector<T> {
        // SAFETY: the caller's conditions.
        let saved = unsafe { Vector::<T>::load(&self.saved.in_batch(batch_index), at) }.values();
        let dy = vector.values();
        match self.activation {
            activation if activation.is(Relu) => {
                Vector::from_fn(|i| relu_backward(dy[i], saved[i]))
            }
            activation if activation.is(Activation::None) => vector,
            activation if activation.is(Sigmoid) => {
                Vector::from_fn(|i| sigmoid_backward(dy[i], saved[i]))
            }
            activation if activation.is(Tanh) => {
                Vector::from_fn(|i| tanh_backward(dy[i], saved[i]))
            }
            // The others saved their slopes.
            _ => Vector::from_fn(|i| dy[i] * saved[i]),
        }
    }

    /// ReLU is the only activation that works in registers and has a source.
    #[inline(always)]
    fn combine<T: Stored>(dy: f32, y: f32) -> f32 {
        relu_backward(dy, y)
    }
}
