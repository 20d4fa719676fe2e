//! An MLP's parameters as a plain safetensors file, which PyTorch reads and writes too.
//!
//! The values pass through the host a piece at a time, so a model may be larger than free memory.

use std::collections::HashSet;
use std::io::{self, Write};
use std::iter::zip;
use std::ops::Range;
use std::path::Path;

use bytemuck::{bytes_of, cast_slice, pod_read_unaligned};
use safetensors::Dtype;
use safetensors::tensor::{Metadata, TensorInfo};

use super::parameters::{Parameters, round};
use crate::CheckpointProblem::{self, Mismatch};
use crate::checkpoint::{Replacement, TensorFile, encode_header};
use crate::{DType, Error, Float, Result, Stream, ViewMut, bf16, f16};

/// The elements that pass through the host at once: at most 4 MiB of them.
const PIECE_LEN: usize = 1 << 19;

/// What to do about tensors in a file that are not the MLP's.
#[derive(Clone, Copy, PartialEq)]
pub enum OtherTensors {
    Refuse,
    Ignore,
}

pub fn save<T: Float>(stream: &Stream, path: &Path, params: &Parameters<T>) -> Result<()> {
    stream.eager("saving")?;
    let header = header(params).map_err(about(path))?;
    let replacement = Replacement::begin(path).map_err(about(path))?;
    let mut file = replacement.file();
    file.write_all(&header).map_err(about(path))?;
    for param in params.values() {
        for piece in pieces(param.len()) {
            let values = param.slice(piece)?.to_vec(stream)?;
            file.write_all(cast_slice(&values)).map_err(about(path))?;
        }
    }
    replacement.commit().map_err(about(path))
}

pub fn load<T: Float>(
    stream: &Stream,
    path: &Path,
    params: &mut Parameters<T>,
    others: OtherTensors,
) -> Result<()> {
    let file = TensorFile::open(path, "safetensors").map_err(about(path))?;
    file.check_len().map_err(about(path))?;
    let tensors = find(&file.metadata, params, others).map_err(Mismatch).map_err(about(path))?;
    // The first pass only checks the values, so that a bad one leaves every parameter unchanged.
    for copying in [false, true] {
        for ((name, param), tensor) in zip(zip(params.names(), params.values()), &tensors) {
            for piece in pieces(param.len()) {
                let values = read(&file, name, tensor, piece.clone()).map_err(about(path))?;
                if copying {
                    ViewMut::new(param.slice(piece)?).copy_from(stream, &values)?;
                }
            }
        }
    }
    Ok(())
}

fn about<P: Into<CheckpointProblem>>(path: &Path) -> impl Fn(P) -> Error {
    move |problem| Error::Checkpoint { path: path.into(), problem: problem.into() }
}

fn pieces(len: usize) -> impl Iterator<Item = Range<usize>> {
    (0..len).step_by(PIECE_LEN).map(move |start| start..len.min(start + PIECE_LEN))
}

/// The header of a file that has the parameters in their own order.
fn header<T: Float>(params: &Parameters<T>) -> Result<Vec<u8>, CheckpointProblem> {
    let mut end = 0;
    let place = |(name, shape): (&String, &Vec<usize>)| {
        let start = end;
        end += shape.iter().product::<usize>() * size_of::<T>();
        let (dtype, shape) = (stored_as::<T>(), shape.clone());
        (name.clone(), TensorInfo { dtype, shape, data_offsets: (start, end) })
    };
    let tensors = zip(params.names(), params.shapes()).map(place).collect();
    encode_header(&Metadata::new(None, tensors).map_err(io::Error::other)?)
}

/// Each parameter's tensor in the file, or how the file differs from the MLP.
fn find<'f, T: Float>(
    file: &'f Metadata,
    params: &Parameters<T>,
    others: OtherTensors,
) -> Result<Vec<&'f TensorInfo>, String> {
    let ours: HashSet<&str> = params.names().iter().map(String::as_str).collect();
    // A layer that has a bias in the file and none here would compute something else.
    let is_bias_of_ours = |name: &str| {
        name.strip_suffix("bias").is_some_and(|layer| ours.contains(&*format!("{layer}weight")))
    };
    let extras = file.offset_keys().into_iter().filter(|name| !ours.contains(name.as_str()));
    let extra = extras.filter(|name| others == OtherTensors::Refuse || is_bias_of_ours(name)).min();

    let find_one = |(name, shape): (&String, &Vec<usize>)| match (file.info(name), &extra) {
        (None, None) => Err(format!("it lacks `{name}`")),
        (None, Some(extra)) => Err(format!("it lacks `{name}`, and has an extra `{extra}`")),
        (Some(tensor), _) if tensor.shape != *shape => {
            Err(format!("its `{name}` has the shape {:?}, not {shape:?}", tensor.shape))
        }
        (Some(tensor), _) => Ok(tensor),
    };
    let tensors = zip(params.names(), params.shapes()).map(find_one).collect::<Result<_, _>>()?;
    match extra {
        None => Ok(tensors),
        Some(extra) if is_bias_of_ours(&extra) => Err(format!("it has an extra `{extra}`")),
        Some(extra) => {
            Err(format!("it has an extra `{extra}`, which `load_from_model` would skip"))
        }
    }
}

/// Some of a tensor's elements, rounded to `T`.
fn read<T: Float>(
    file: &TensorFile,
    name: &str,
    tensor: &TensorInfo,
    elements: Range<usize>,
) -> Result<Vec<T>, CheckpointProblem> {
    let (Some(widen), Some(widen_ours)) = (widener(tensor.dtype), widener(stored_as::<T>())) else {
        return Err(Mismatch(format!(
            "its `{name}` is {}, not F32, F64, F16 or BF16",
            tensor.dtype
        )));
    };
    let size = tensor.dtype.bitsize() / 8;
    let start = tensor.data_offsets.0 + elements.start * size;
    if tensor.dtype == stored_as::<T>() {
        let mut values = vec![T::zeroed(); elements.len()];
        file.read_at(start, bytemuck::cast_slice_mut(&mut values))?;
        return Ok(values);
    }
    let mut bytes = vec![0; elements.len() * size];
    file.read_at(start, &mut bytes)?;
    let narrow = |value: f64| {
        let rounded = round::<T>(value);
        if value.is_finite() && !widen_ours(bytes_of(&rounded)).is_finite() {
            let problem =
                format!("its `{name}` holds {value:e}, which is too large for {}", T::DTYPE);
            return Err(Mismatch(problem));
        }
        Ok(rounded)
    };
    bytes.chunks_exact(size).map(widen).map(narrow).collect()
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
