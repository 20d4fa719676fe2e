//! Tensors on the device, in each of the layouts that attention takes.

use fusedstep::layers::Strides;
use fusedstep::{DType, Stream};
use ndarray::{Array4, ArrayView4, ArrayViewMut4, ShapeBuilder};
use proptest::prelude::*;
use proptest::sample::select;

use crate::support::*;

/// batch × position × head × width.
pub type Tensor = Array4<f64>;

/// What an output's gaps hold, and must keep.
const GAP: f64 = 96.0;

/// How one tensor lies in memory.
#[derive(Clone, Copy, Debug)]
pub struct Spacing {
    /// The batch (0), the positions (1) and the heads (2), from the smallest stride to the largest.
    pub order: [usize; 3],
    /// The elements added to each of those strides.
    pub gaps: [usize; 3],
    /// The elements from an aligned address to its first.
    pub offset: usize,
}

impl Spacing {
    pub const DENSE: Self = Self { order: [2, 1, 0], gaps: [0; 3], offset: 0 };

    /// Any order, with gaps and an offset that are multiples of `unit` elements.
    pub fn any(unit: usize) -> impl Strategy<Value = Self> {
        let orders = select(&[[2, 1, 0], [1, 2, 0], [2, 0, 1], [0, 1, 2]][..]);
        (orders, [0..3_usize, 0..3, 0..3], 0..3_usize).prop_map(move |(order, gaps, offset)| Self {
            order,
            gaps: gaps.map(|gap| gap * unit),
            offset: offset * unit,
        })
    }

    /// The strides for this shape, and a length that holds it.
    fn strides(self, shape: [usize; 4]) -> ([usize; 4], usize) {
        let (mut strides, mut len) = ([1; 4], shape[3]);
        for (axis, gap) in self.order.into_iter().zip(self.gaps) {
            strides[axis] = len + gap;
            len = strides[axis] * shape[axis];
        }
        (strides, len)
    }
}

/// A tensor on the device.
pub struct Stored {
    pub memory: Guarded,
    shape: [usize; 4],
    strides: [usize; 4],
}

impl Stored {
    /// An input, with NaN in its gaps and all around it.
    pub fn input(stream: &Stream, dtype: DType, spacing: Spacing, values: &Tensor) -> Self {
        let (shape, (strides, len)) = (values.dim().into(), spacing.strides(values.dim().into()));
        let (at, all) =
            (Placement { dtype, offset: spacing.offset }, spread(values, strides, len, f64::NAN));
        Self { memory: Guarded::among_nans(stream, at, &all), shape, strides }
    }

    /// An output, whose elements start as NaN.
    pub fn output(stream: &Stream, dtype: DType, spacing: Spacing, shape: [usize; 4]) -> Self {
        let (strides, len) = spacing.strides(shape);
        let all = spread(&Tensor::from_elem(shape, f64::NAN), strides, len, GAP);
        let memory = Guarded::new(stream, Placement { dtype, offset: spacing.offset }, &all);
        Self { memory, shape, strides }
    }

    pub fn strides(&self) -> Strides {
        Strides { batch: self.strides[0], position: self.strides[1], head: self.strides[2] }
    }

    /// An output's elements. It checks that the gaps were left alone.
    #[track_caller]
    pub fn read(&self, stream: &Stream) -> Tensor {
        if self.shape.contains(&0) {
            return Tensor::zeros(self.shape);
        }
        let all = self.memory.read(stream);
        let values =
            ArrayView4::from_shape(self.shape.strides(self.strides), &all).unwrap().to_owned();
        assert_same_bits("an output's gaps", &all, &spread(&values, self.strides, all.len(), GAP));
        values
    }
}

/// `len` elements, with `values` at these strides and `gap` between them.
fn spread(values: &Tensor, strides: [usize; 4], len: usize, gap: f64) -> Vec<f64> {
    let (mut all, shape) = (vec![gap; len], <[usize; 4]>::from(values.dim()));
    if !values.is_empty() {
        ArrayViewMut4::from_shape(shape.strides(strides), &mut all).unwrap().assign(values);
    }
    all
}
