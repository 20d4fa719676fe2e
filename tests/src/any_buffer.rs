//! Buffers whose type is chosen at run time, and which the host sees as `f64`.

use std::any::Any;

use anyhow::{Context, Result, bail};
use fusedstep::{Buffer, DType, Element, Stream, TensorMut, TensorRef, bf16, f16};

/// An element type that `f64` holds exactly.
pub trait Number: Element {
    /// `value`, rounded.
    fn narrow(value: f64) -> Self;
    /// The same value.
    fn widen(self) -> f64;
}

macro_rules! numbers {
    ($($type:ty: $narrow:expr;)+) => {$(
        impl Number for $type {
            fn narrow(value: f64) -> Self {
                $narrow(value)
            }

            fn widen(self) -> f64 {
                self.into()
            }
        }
    )+};
}

numbers! {
    f64: |value| value;
    f32: |value| value as f32;
    i32: |value| value as i32;
    f16: f16::from_f64;
    bf16: bf16::from_f64;
}

/// Evaluates `$body` with `$T` as the floating-point type that `$dtype` names, or else `$other`.
macro_rules! with_float {
    ($dtype:expr, $T:ident => $body:expr, $other:expr) => {
        with_float!($dtype, $T => $body, $other, F64 f64 F32 f32 F16 f16 Bf16 bf16)
    };
    ($dtype:expr, $T:ident => $body:expr, $other:expr, $($name:ident $type:ident)+) => {
        match $dtype {
            $(DType::$name => {
                type $T = $type;
                $body
            })+
            _ => $other,
        }
    };
}

/// `value` as `dtype` would store it.
pub fn round(dtype: DType, value: f64) -> f64 {
    with_float!(dtype, T => T::narrow(value).widen(), i32::narrow(value).widen())
}

/// A [`Buffer`] of any type.
pub struct AnyBuffer {
    dtype: DType,
    len: usize,
    buffer: Box<dyn Any + Send + Sync>,
}

impl AnyBuffer {
    /// `values`, rounded to `dtype`.
    pub fn new(stream: &Stream, dtype: DType, values: &[f64]) -> Result<Self> {
        fn new<T: Number>(stream: &Stream, values: &[f64]) -> Result<AnyBuffer> {
            let buffer = Box::new(Buffer::from_slice(stream, &narrow_all::<T>(values))?);
            Ok(AnyBuffer { dtype: T::DTYPE, len: values.len(), buffer })
        }
        with_float!(dtype, T => new::<T>(stream, values), new::<i32>(stream, values))
    }

    /// The element type.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The number of elements.
    pub(crate) fn len(&self) -> usize {
        self.len
    }

    /// The buffer, if it holds `T`.
    pub fn typed<T: Element>(&self) -> Result<&Buffer<T>> {
        self.buffer.downcast_ref().with_context(|| wrong_type::<T>(self.dtype))
    }

    /// The buffer, if it holds `T`.
    pub fn typed_mut<T: Element>(&mut self) -> Result<&mut Buffer<T>> {
        self.buffer.downcast_mut().with_context(|| wrong_type::<T>(self.dtype))
    }

    /// Consecutive tensors with these lengths.
    pub fn split(&self, lengths: &[usize]) -> Result<Vec<TensorRef<'_>>> {
        let lengths = lengths.iter().copied();
        with_float!(
            self.dtype,
            T => Ok(convert_all(self.typed::<T>()?.view().split(lengths)?)),
            bail!("{} is not a floating-point type", self.dtype)
        )
    }

    /// Consecutive tensors with these lengths, for writing.
    pub fn split_mut(&mut self, lengths: &[usize]) -> Result<Vec<TensorMut<'_>>> {
        let lengths = lengths.iter().copied();
        with_float!(
            self.dtype,
            T => Ok(convert_all(self.typed_mut::<T>()?.view_mut().split(lengths)?)),
            bail!("{} is not a floating-point type", self.dtype)
        )
    }

    /// Waits for `stream`, and returns the values.
    pub fn read(&self, stream: &Stream) -> Result<Vec<f64>> {
        fn read<T: Number>(buffer: &AnyBuffer, stream: &Stream) -> Result<Vec<f64>> {
            Ok(buffer.typed::<T>()?.to_vec(stream)?.into_iter().map(T::widen).collect())
        }
        with_float!(self.dtype, T => read::<T>(self, stream), read::<i32>(self, stream))
    }

    /// Replaces the values, at the same address.
    pub fn write(&mut self, stream: &Stream, values: &[f64]) -> Result<()> {
        fn write<T: Number>(buffer: &mut AnyBuffer, stream: &Stream, values: &[f64]) -> Result<()> {
            Ok(buffer.typed_mut::<T>()?.copy_from(stream, &narrow_all(values))?)
        }
        with_float!(
            self.dtype,
            T => write::<T>(self, stream, values),
            write::<i32>(self, stream, values)
        )
    }
}

fn narrow_all<T: Number>(values: &[f64]) -> Vec<T> {
    values.iter().copied().map(T::narrow).collect()
}

fn convert_all<T: Into<U>, U>(items: Vec<T>) -> Vec<U> {
    items.into_iter().map(Into::into).collect()
}

fn wrong_type<T: Element>(found: DType) -> String {
    format!("a tensor is {found} where {} is needed", T::DTYPE)
}
