//! An MLP's parameters as a plain safetensors file, which PyTorch reads and writes too.

use std::fs::File;
use std::io::{self, Read, Write};
use std::path::Path;

use bytemuck::{bytes_of, cast_slice, pod_read_unaligned};
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};

use super::parameters::{Parameters, round};
use crate::CheckpointProblem::{self, Damaged, Foreign, Mismatch};
use crate::checkpoint::Replacement;
use crate::{DType, Error, Float, Result, Stream, ViewMut, bf16, f16};

/// The limit of the safetensors format, and the length that comes before it.
const MAX_HEADER_BYTES: usize = 100_000_008;

pub fn save<T: Float>(stream: &Stream, path: &Path, params: &Parameters<T>) -> Result<()> {
    let values = params.values().map(|param| param.to_vec(stream)).collect::<Result<Vec<_>>>()?;
    write(path, params, &values)
        .map_err(|error| Error::Checkpoint { path: path.into(), problem: error.into() })
}

pub fn load<T: Float>(stream: &Stream, path: &Path, params: &mut Parameters<T>) -> Result<()> {
    let values =
        read(path, params).map_err(|problem| Error::Checkpoint { path: path.into(), problem })?;
    let mut pairs = params.values().zip(values);
    pairs.try_for_each(|(param, values)| ViewMut::new(param).copy_from(stream, &values))
}

fn write<T: Float>(path: &Path, params: &Parameters<T>, values: &[Vec<T>]) -> io::Result<()> {
    let view = |(shape, values): (&Vec<usize>, _)| {
        TensorView::new(stored_as::<T>(), shape.clone(), cast_slice::<T, u8>(values))
    };
    let views = params.shapes().iter().zip(values.iter().map(Vec::as_slice)).map(view);
    let views = views.collect::<Result<Vec<_>, _>>().map_err(io::Error::other)?;
    let bytes =
        safetensors::serialize(params.names().iter().zip(views), None).map_err(io::Error::other)?;
    let replacement = Replacement::begin(path)?;
    replacement.file().write_all(&bytes)?;
    replacement.commit()
}

/// Each parameter's values, if the file has them and nothing else.
fn read<T: Float>(path: &Path, params: &Parameters<T>) -> Result<Vec<Vec<T>>, CheckpointProblem> {
    // The wrong file may be larger than memory.
    let elements: usize = params.values().map(|param| param.len()).sum();
    let limit = MAX_HEADER_BYTES + elements * size_of::<f64>();
    let mut bytes = Vec::new();
    File::open(path)?.take(limit as u64 + 1).read_to_end(&mut bytes)?;
    if bytes.get(8).is_some_and(|&opening| opening != b'{') {
        return Err(Foreign("safetensors"));
    }
    if bytes.len() > limit {
        return Err(Mismatch(format!("it is far too large for {elements} parameters")));
    }
    let file = SafeTensors::deserialize(&bytes).map_err(|error| Damaged(error.to_string()))?;

    let is_ours = |name: &str| params.position(name).is_ok();
    let extra = file.names().into_iter().filter(|name| !is_ours(name)).min();
    let read_one = |(name, shape): (&String, &Vec<usize>)| {
        let tensor = file.tensor(name).map_err(|_| match extra {
            Some(extra) => format!("it lacks `{name}`, and has an extra `{extra}`"),
            None => format!("it lacks `{name}`"),
        })?;
        convert(&tensor, shape).map_err(|problem| format!("its `{name}` {problem}"))
    };
    let values = params.names().iter().zip(params.shapes()).map(read_one);
    let values = values.collect::<Result<_, _>>().map_err(Mismatch)?;
    extra.map_or(Ok(values), |extra| Err(Mismatch(format!("it has an extra `{extra}`"))))
}

/// A tensor's values as `T`, or what is wrong with it.
fn convert<T: Float>(tensor: &TensorView<'_>, shape: &[usize]) -> Result<Vec<T>, String> {
    if tensor.shape() != shape {
        return Err(format!("has the shape {:?}, not {shape:?}", tensor.shape()));
    }
    let (Some(widen), Some(widen_ours)) = (widener(tensor.dtype()), widener(stored_as::<T>()))
    else {
        return Err(format!("is {}, not F32, F64, F16 or BF16", tensor.dtype()));
    };
    let convert_one = |value: f64| {
        let rounded = round::<T>(value);
        if value.is_finite() && !widen_ours(bytes_of(&rounded)).is_finite() {
            return Err(format!("holds {value:e}, which is too large for {}", T::DTYPE));
        }
        Ok(rounded)
    };
    tensor.data().chunks_exact(tensor.dtype().bitsize() / 8).map(widen).map(convert_one).collect()
}

/// What reads one element of a floating-point type.
fn widener(dtype: Dtype) -> Option<fn(&[u8]) -> f64> {
    match dtype {
        Dtype::F16 => Some(|bytes| pod_read_unaligned::<f16>(bytes).into()),
        Dtype::BF16 => Some(|bytes| pod_read_unaligned::<bf16>(bytes).into()),
        Dtype::F32 => Some(|bytes| pod_read_unaligned::<f32>(bytes).into()),
        Dtype::F64 => Some(pod_read_unaligned),
        _ => None,
    }
}

fn stored_as<T: Float>() -> Dtype {
    match T::DTYPE {
        DType::F16 => Dtype::F16,
        DType::Bf16 => Dtype::BF16,
        DType::F32 => Dtype::F32,
        _ => Dtype::F64,
    }
}
