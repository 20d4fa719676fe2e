//! Device memory: what owns it, and what borrows it.

mod allocation;
mod arena;
mod array;
mod buffer;
mod element;
mod mirrored;
mod optional;
mod shape;
mod tensor;
mod view;

pub(crate) use allocation::{Allocation, host_vec};
pub(crate) use arena::{Arena, LINE_BYTES};
pub(crate) use array::Array;
pub use buffer::Buffer;
pub use element::{DType, Element, Float};
pub(crate) use mirrored::{Mirrored, Upload};
pub(crate) use optional::optional_tensors;
pub(crate) use shape::Shape;
pub(crate) use tensor::Shapeless;
pub use tensor::{MaybeTensor, MaybeTensorMut, TensorMut, TensorRef};
pub(crate) use view::{Owner, Region};
pub use view::{View, ViewMut};
