//! Token ids and class labels, in the form that the kernels read.

use candle_core::{DType, Tensor};

use super::arguments::Arguments;
use crate::{Error, Result};

const TYPES: &[DType] = &[DType::U32, DType::I64, DType::I32, DType::U8];

/// Checked ids.
pub struct Ids {
    /// Contiguous, with four bytes to an id, which the kernels read as `i32`.
    pub tensor: Tensor,
    /// Their values, which are in range or ignored. Empty on an NVIDIA GPU, where reading them would
    /// wait for the device.
    pub values: Vec<i32>,
}

impl Ids {
    /// Checks for this shape, and where it can that each id is below `limit` or is `ignored`.
    pub fn new(
        arguments: &Arguments,
        (name, ids): (&str, &Tensor),
        shape: &[usize],
        (limit, ignored): (usize, Option<i32>),
    ) -> Result<Self> {
        let ids = arguments.shaped(name, ids, shape, TYPES)?;
        let tensor = in_four_bytes(&ids)?;
        if ids.device().is_cuda() {
            return Ok(Self { tensor, values: Vec::new() });
        }
        let values = read(&ids.flatten_all()?)?.into_iter().enumerate().map(|(position, id)| {
            let is_valid =
                |&id: &i32| Some(id) == ignored || usize::try_from(id).is_ok_and(|id| id < limit);
            i32::try_from(id).ok().filter(is_valid).ok_or_else(|| Error::IdOutOfRange {
                tensor: arguments.describe(name),
                position,
                id,
                limit,
            })
        });
        Ok(Self { tensor, values: values.collect::<Result<_>>()? })
    }
}

/// Like [`Ids::tensor`], for integers that may have any value.
pub fn integers(
    arguments: &Arguments,
    (name, tensor): (&str, &Tensor),
    shape: &[usize],
) -> Result<Tensor> {
    in_four_bytes(&arguments.shaped(name, tensor, shape, TYPES)?)
}

/// A `u32` from 2³¹ on is negative, as it is to the kernels.
fn read(ids: &Tensor) -> Result<Vec<i64>> {
    Ok(match ids.dtype() {
        DType::U32 => ids.to_vec1::<u32>()?.into_iter().map(|id| id.cast_signed().into()).collect(),
        _ => ids.to_device(&candle_core::Device::Cpu)?.to_dtype(DType::I64)?.to_vec1()?,
    })
}

fn in_four_bytes(ids: &Tensor) -> Result<Tensor> {
    Ok(match ids.dtype() {
        DType::I32 | DType::U32 => ids.clone(),
        _ if ids.elem_count() == 0 => Tensor::zeros(ids.shape(), DType::U32, ids.device())?,
        DType::I64 => {
            // The cast keeps the low bits, so an id of 2³² would become a valid one. The bounds are
            // filled on the device, because candle's `clamp` would copy numbers from the host.
            let bound = |bound: i32| Tensor::full(i64::from(bound), ids.shape(), ids.device());
            ids.clamp(&bound(i32::MIN)?, &bound(i32::MAX)?)?.to_dtype(DType::U32)?
        }
        _ => ids.to_dtype(DType::U32)?,
    })
}
