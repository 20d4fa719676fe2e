//! A parameter's values on the host, a piece at a time, for checking and converting saved state.

use std::iter::zip;
use std::ops::Range;

use bytemuck::pod_read_unaligned;
use fusedstep_kernels::rules::compact::Compact;
use fusedstep_kernels::rules::random::HALF;

use super::convert::Piece;
use crate::{DType, Result, Stream, TensorRef, View, bf16, f16};

/// The bytes of some of a parameter's elements.
pub fn bytes<'a>(param: TensorRef<'a>, elements: Range<usize>) -> Result<View<'a, u8>> {
    let size = param.dtype().size();
    param.region.as_bytes().slice(elements.start * size..elements.end * size)
}

/// The bytes of `values` in `dtype`, rounded to nearest.
pub fn encode(values: &[f32], dtype: DType) -> Vec<u8> {
    match dtype {
        DType::F16 => values.iter().flat_map(|&x| f16::from_f32(x).to_le_bytes()).collect(),
        DType::Bf16 => values.iter().flat_map(|&x| bf16::from_f32(x).to_le_bytes()).collect(),
        _ => bytemuck::cast_slice(values).to_vec(),
    }
}

/// The bytes of these elements as the `bf16` that a compact format would keep in the parameter.
pub fn upper_halves(
    stream: &Stream,
    param: TensorRef<'_>,
    elements: Range<usize>,
) -> Result<Vec<u8>> {
    if param.dtype() == DType::Bf16 {
        return bytes(param, elements)?.to_vec(stream);
    }
    let values = read(stream, param, elements)?;
    Ok(values.into_iter().flat_map(|value| upper_half(value).to_le_bytes()).collect())
}

/// The CRC-32 of all a parameter's [`upper_halves`].
pub fn checksum(stream: &Stream, param: TensorRef<'_>) -> Result<u32> {
    let mut hasher = crc32fast::Hasher::new();
    for elements in Piece::ranges(param.len()) {
        hasher.update(&upper_halves(stream, param, elements)?);
    }
    Ok(hasher.finalize())
}

/// Whether every element of `param` is a rounding of its master weight. `master` gives a range.
///
/// The model may have been saved in another type and cast since, which rounds twice. So any of the
/// ways that a parameter is ever made from its master weight is accepted.
pub fn are_rounded_from(
    stream: &Stream,
    param: TensorRef<'_>,
    master: impl Fn(Range<usize>) -> Result<Vec<f32>>,
) -> Result<bool> {
    let saved_forms: [fn(f32) -> f32; 4] =
        [|x| x, |x| round(x, DType::F16), |x| round(x, DType::Bf16), |x| upper_half(x).into()];
    let fits = |(value, master): (f32, f32)| {
        saved_forms.iter().any(|form| round(form(master), param.dtype()) == value)
            || (value.is_nan() && master.is_nan())
    };
    for elements in Piece::ranges(param.len()) {
        if !zip(read(stream, param, elements.clone())?, master(elements)?).all(fits) {
            return Ok(false);
        }
    }
    Ok(true)
}

fn read(stream: &Stream, param: TensorRef<'_>, elements: Range<usize>) -> Result<Vec<f32>> {
    let decode = match param.dtype() {
        DType::F16 => |bytes: &[u8]| pod_read_unaligned::<f16>(bytes).to_f32(),
        DType::Bf16 => |bytes: &[u8]| pod_read_unaligned::<bf16>(bytes).to_f32(),
        _ => |bytes: &[u8]| pod_read_unaligned::<f32>(bytes),
    };
    Ok(bytes(param, elements)?.to_vec(stream)?.chunks(param.dtype().size()).map(decode).collect())
}

fn round(value: f32, dtype: DType) -> f32 {
    match dtype {
        DType::F16 => f16::from_f32(value).into(),
        DType::Bf16 => bf16::from_f32(value).into(),
        _ => value,
    }
}

/// The nearest `bf16`, with ties away from zero as in the compact formats.
fn upper_half(value: f32) -> bf16 {
    bf16::from_bits((Compact::Remainder.split(value, HALF).0 >> 16) as u16)
}
