//! Tensors of any type and alignment that notice a write past either end.

use std::ops::Range;

use fusedstep::{DType, Element, Stream, TensorMut, TensorRef, View, ViewMut};
use fusedstep_tests::AnyBuffer;

use super::compare::same_bits;

/// A multiple of 16 bytes in every type, so that offset 0 is aligned.
const GUARD_LEN: usize = 16;
/// Exact in every type, and large enough to spoil any sum that reads it.
const GUARD: f64 = -24_576.0;

/// A tensor's type, and how many elements past an aligned address it starts.
#[derive(Clone, Copy, Debug)]
pub struct Placement {
    pub dtype: DType,
    pub offset: usize,
}

impl From<DType> for Placement {
    fn from(dtype: DType) -> Self {
        Self { dtype, offset: 0 }
    }
}

/// A tensor with guard values on both sides, which every read checks.
pub struct Guarded {
    buffer: AnyBuffer,
    inside: Range<usize>,
    guard: f64,
}

impl Guarded {
    /// `values`, rounded to the type. Read them back for what was stored.
    pub fn new(stream: &Stream, placement: impl Into<Placement>, values: &[f64]) -> Self {
        Self::between(GUARD, stream, placement.into(), values)
    }

    /// An input whose guards spoil even a result that multiplies them by 0.
    pub fn among_nans(stream: &Stream, placement: Placement, values: &[f64]) -> Self {
        Self::between(f64::NAN, stream, placement, values)
    }

    fn between(guard: f64, stream: &Stream, placement: Placement, values: &[f64]) -> Self {
        let start = GUARD_LEN + placement.offset;
        let all = with_guards(guard, start, values);
        let buffer = AnyBuffer::new(stream, placement.dtype, &all).unwrap();
        Self { buffer, inside: start..start + values.len(), guard }
    }

    pub fn f32(stream: &Stream, values: &[f64]) -> Self {
        Self::new(stream, DType::F32, values)
    }

    /// A flag or a counter.
    pub fn i32(stream: &Stream, value: i32) -> Self {
        Self::new(stream, DType::I32, &[value.into()])
    }

    /// NaNs, so that an element that is never written shows.
    pub fn output(stream: &Stream, placement: impl Into<Placement>, len: usize) -> Self {
        Self::new(stream, placement, &vec![f64::NAN; len])
    }

    pub fn dtype(&self) -> DType {
        self.buffer.dtype()
    }

    pub fn len(&self) -> usize {
        self.inside.len()
    }

    pub fn view<T: Element>(&self) -> View<'_, T> {
        self.buffer.typed().unwrap().view().slice(self.inside.clone()).unwrap()
    }

    pub fn view_mut<T: Element>(&mut self) -> ViewMut<'_, T> {
        self.buffer.typed_mut().unwrap().view_mut().slice(self.inside.clone()).unwrap()
    }

    /// Waits for `stream`, checks the guards, and returns the values.
    #[track_caller]
    pub fn read(&self, stream: &Stream) -> Vec<f64> {
        let all = self.buffer.read(stream).unwrap();
        let (before, after) = (&all[..self.inside.start], &all[self.inside.end..]);
        let intact = before.iter().chain(after).all(|&value| same_bits(value, self.guard));
        assert!(intact, "a write went out of bounds: the guards are {before:?} and {after:?}");
        all[self.inside.clone()].to_vec()
    }

    /// The only value.
    #[track_caller]
    pub fn scalar(&self, stream: &Stream) -> f64 {
        assert_eq!(self.len(), 1);
        self.read(stream)[0]
    }

    /// Replaces the values, at the same address.
    pub fn write(&mut self, stream: &Stream, values: &[f64]) {
        self.read(stream);
        self.buffer.write(stream, &with_guards(self.guard, self.inside.start, values)).unwrap();
    }
}

fn with_guards(guard: f64, start: usize, values: &[f64]) -> Vec<f64> {
    [&vec![guard; start], values, &[guard; GUARD_LEN]].concat()
}

impl<'a> From<&'a Guarded> for TensorRef<'a> {
    fn from(tensor: &'a Guarded) -> Self {
        tensor.buffer.split(&[tensor.inside.start, tensor.len()]).unwrap().remove(1)
    }
}

impl<'a> From<&'a mut Guarded> for TensorMut<'a> {
    fn from(tensor: &'a mut Guarded) -> Self {
        let lengths = [tensor.inside.start, tensor.len()];
        tensor.buffer.split_mut(&lengths).unwrap().remove(1)
    }
}

impl<'a, T: Element> From<&'a Guarded> for View<'a, T> {
    fn from(tensor: &'a Guarded) -> Self {
        tensor.view()
    }
}

impl<'a, T: Element> From<&'a mut Guarded> for ViewMut<'a, T> {
    fn from(tensor: &'a mut Guarded) -> Self {
        tensor.view_mut()
    }
}

#[test]
#[should_panic(expected = "out of bounds")]
fn a_write_past_the_end_is_noticed() {
    let stream = super::stream();
    let mut tensor = Guarded::f32(&stream, &[1.0]);
    tensor.inside.end += 1;
    tensor.view_mut().copy_from(&stream, &[2.0_f32, 2.0]).unwrap();
    tensor.inside.end -= 1;
    tensor.read(&stream);
}
