//! A case's tensors: in the file, and on the device.

use std::collections::HashMap;

use anyhow::{Context, Result, bail};
use fusedstep::{DType, Stream, TensorMut, bf16, f16};
use safetensors::Dtype;
use safetensors::tensor::TensorView;

use crate::{AnyBuffer, Number};

/// A tensor of the file.
pub struct Recorded {
    pub role: String,
    pub dtype: DType,
    pub shape: Vec<usize>,
    pub values: Vec<f64>,
}

impl Recorded {
    pub fn decode(role: &str, tensor: &TensorView<'_>) -> Result<Self> {
        fn decode<T: Number>(bytes: &[u8]) -> (DType, Vec<f64>) {
            let element = |bytes| bytemuck::pod_read_unaligned::<T>(bytes).widen();
            (T::DTYPE, bytes.chunks_exact(size_of::<T>()).map(element).collect())
        }
        let bytes = tensor.data();
        let (dtype, values) = match tensor.dtype() {
            Dtype::F64 => decode::<f64>(bytes),
            Dtype::F32 => decode::<f32>(bytes),
            Dtype::F16 => decode::<f16>(bytes),
            Dtype::BF16 => decode::<bf16>(bytes),
            Dtype::I32 => decode::<i32>(bytes),
            Dtype::U8 | Dtype::BOOL => (DType::I32, bytes.iter().map(|&b| b.into()).collect()),
            other => bail!("`{role}` has the unsupported type {other}"),
        };
        Ok(Self { role: role.into(), dtype, shape: tensor.shape().into(), values })
    }
}

/// The tensors on the device, by role: the inputs, and the results that an operation adds.
pub struct Tensors {
    buffers: HashMap<String, AnyBuffer>,
    shapes: HashMap<String, Vec<usize>>,
}

impl Tensors {
    pub fn upload(stream: &Stream, inputs: Vec<Recorded>) -> Result<Self> {
        let mut tensors = Self { buffers: HashMap::new(), shapes: HashMap::new() };
        for Recorded { role, dtype, shape, values } in inputs {
            tensors.insert(stream, &role, dtype, &values)?;
            tensors.shapes.insert(role, shape);
        }
        Ok(tensors)
    }

    pub fn insert(
        &mut self,
        stream: &Stream,
        role: &str,
        dtype: DType,
        values: &[f64],
    ) -> Result<()> {
        self.buffers.insert(role.into(), AnyBuffer::new(stream, dtype, values)?);
        Ok(())
    }

    pub fn has(&self, role: &str) -> bool {
        self.buffers.contains_key(role)
    }

    pub fn dtype(&self, role: &str) -> Result<DType> {
        Ok(self.buffer(role)?.dtype())
    }

    /// An input's shape in the file.
    pub fn shape(&self, role: &str) -> Result<&[usize]> {
        self.shapes.get(role).map(Vec::as_slice).with_context(|| missing(role))
    }

    pub fn read(&self, stream: &Stream, role: &str) -> Result<Vec<f64>> {
        self.buffer(role)?.read(stream)
    }

    /// Stores a tensor in another type.
    pub fn convert(&mut self, stream: &Stream, role: &str, dtype: DType) -> Result<()> {
        self.insert(stream, role, dtype, &self.read(stream, role)?)
    }

    /// Borrows several at once.
    pub fn get<const N: usize>(&mut self, roles: [&str; N]) -> Result<[&mut AnyBuffer; N]> {
        roles.iter().try_for_each(|role| self.buffer(role).map(drop))?;
        Ok(self.buffers.get_disjoint_mut(roles).map(|buffer| buffer.expect("it was just found")))
    }

    /// Takes one out, for an operation whose roles vary. [`Self::put_back`] returns it.
    pub fn take(&mut self, role: &str) -> Result<AnyBuffer> {
        self.buffers.remove(role).with_context(|| missing(role))
    }

    pub fn put_back(&mut self, role: &str, buffer: AnyBuffer) {
        self.buffers.insert(role.into(), buffer);
    }

    fn buffer(&self, role: &str) -> Result<&AnyBuffer> {
        self.buffers.get(role).with_context(|| missing(role))
    }
}

pub fn whole(buffer: &mut AnyBuffer) -> Result<TensorMut<'_>> {
    Ok(buffer.split_mut(&[buffer.len()])?.remove(0))
}

fn missing(role: &str) -> String {
    format!("there is no tensor `{role}`")
}
