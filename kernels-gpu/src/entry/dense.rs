//! The epilogues of a dense layer's GEMMs: its bias and activation, and that activation's derivative.

use super::gemm::{Encoding, Epilogue, encode, rounded};
use crate::abi::{Activate, ActivationGrad, Matrix};
use crate::collective::matrix::accumulator::Accumulator;
use crate::collective::matrix::tile::Tile;
use crate::collective::matrix::vector::Vector;
use crate::device::convert;
use crate::rules::Stored;
use crate::rules::activation::Activation::{self, Gelu, Relu, Sigmoid, Silu, Tanh};
use crate::rules::activation::{Slope, gelu, gelu_tanh, relu, relu_backward, sigmoid, silu};
use crate::rules::special::Precision;

impl Epilogue for Activate {
    const MAY_ADD_ROW: bool = true;
    const MAY_BE_SLOW: bool = true;

    #[cfg_attr(gpu, inline(always))]
    fn added_row(&self) -> Matrix {
        self.bias
    }

    #[cfg_attr(gpu, inline(always))]
    fn by_product(&self) -> Matrix {
        self.slopes
    }

    #[cfg_attr(gpu, inline(always))]
    unsafe fn apply<T: Stored>(
        &self,
        batch_index: u32,
        at: [u32; 2],
        vector: Vector<T>,
    ) -> Vector<T> {
        // SAFETY: the caller's conditions.
        self.compute(vector, |slopes| unsafe {
            slopes.store(&self.slopes.in_batch(batch_index), at)
        })
    }

    /// `y = φ(z)`. It also saves the slopes if the backward pass needs them.
    #[cfg_attr(gpu, inline(always))]
    fn compute<T: Stored>(&self, vector: Vector<T>, save: impl FnOnce(Vector<T>)) -> Vector<T> {
        let (z, precision) = (vector.values(), Precision::for_storing(T::STORED_AS));
        let (y, slopes) = match self.activation {
            activation if activation.is(Relu) => return Vector::from_fn(|i| relu(z[i])),
            activation if activation.is(Activation::None) => return vector,
            activation if activation.is(Gelu) => with_slopes(vector, |z| gelu(z, precision)),
            activation if activation.is(Sigmoid) => {
                return Vector::from_fn(|i| sigmoid(z[i], precision));
            }
            activation if activation.is(Tanh) => return Vector::from_fn(|i| precision.tanh(z[i])),
            activation if activation.is(Silu) => with_slopes(vector, |z| silu(z, precision)),
            _ => with_slopes(vector, |z| gelu_tanh(z, precision)),
        };
        save(slopes);
        y
    }

    /// The instruction that rounds a pair to a half type can apply ReLU for free.
    #[cfg_attr(gpu, inline(always))]
    fn with_encoding<T: Stored>(&self, is_final: bool, mut stage: impl FnMut(Encoding)) {
        if !(is_final && self.activation == Relu) {
            stage(encode::<T>)
        } else if T::STORED_AS.is_half() {
            stage(|z| [convert::pack_non_negative(T::STORED_AS, z); 4])
        } else {
            stage(|z| encode::<T>(z.map(relu)))
        }
    }
}

/// The values and the slopes that `function` gives for a vector, both rounded.
#[cfg_attr(gpu, inline(always))]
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
    #[cfg_attr(gpu, inline(always))]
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
            activation => Vector::from_fn(|i| dy[i] * Slope::of(activation).at(saved[i])),
        }
    }

    /// ReLU is the only activation that works in registers and has a source.
    #[cfg_attr(gpu, inline(always))]
    fn combine<T: Stored>(dy: f32, y: f32) -> f32 {
        relu_backward(dy, y)
    }

    #[cfg_attr(gpu, inline(always))]
    unsafe fn combine_rows<T: Stored<Real = f32>, const N: usize>(
        &self,
        accumulator: &mut Accumulator<1, N>,
        saved: &Tile<T>,
    ) {
        let slope = Slope::of(self.activation);
        // SAFETY: the caller's conditions.
        unsafe {
            if self.activation.is(Relu) {
                accumulator.combine_rows(saved, Self::combine::<T>);
            } else {
                accumulator.combine_rows(saved, |dy, saved| rounded::<T>(dy) * slope.at(saved));
            }
        }
    }
}
