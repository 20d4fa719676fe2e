//! The checks on a layer's arguments, which are the same on every device.

use candle_core::{DType, Device, Shape, Tensor};

use crate::{Error, Result};

/// Checks the arguments of one call against its first. What passes is returned contiguous.
pub struct Arguments {
    layer: &'static str,
    first: &'static str,
    dtype: DType,
    device: Device,
}

impl Arguments {
    /// For a call of `layer` whose first argument is `tensor`, which may be `f32`, `f16` or `bf16`.
    pub fn new(layer: &'static str, name: &'static str, tensor: &Tensor) -> Result<(Self, Tensor)> {
        Ok((Self::like(layer, name, tensor)?, tensor.contiguous()?))
    }

    /// Like [`Self::new`], without making the tensor contiguous.
    pub fn like(layer: &'static str, name: &'static str, tensor: &Tensor) -> Result<Self> {
        let (dtype, device) = (tensor.dtype(), tensor.device().clone());
        let arguments = Self { layer, first: name, dtype, device };
        arguments.require(name, tensor, tensor.dims(), &[DType::F32, DType::F16, DType::BF16])?;
        Ok(arguments)
    }

    /// Like [`Self::alike`], without making the tensor contiguous.
    pub fn require_alike(&self, name: &str, tensor: &Tensor, shape: &[usize]) -> Result<()> {
        self.require(name, tensor, shape, &[self.dtype])
    }

    /// A tensor of the first's type, and of this shape.
    pub fn alike(&self, name: &str, tensor: &Tensor, shape: &[usize]) -> Result<Tensor> {
        self.shaped(name, tensor, shape, &[self.dtype])
    }

    /// Like [`Self::alike`], but it may also be `f32`.
    pub fn alike_or_f32(&self, name: &str, tensor: &Tensor, shape: &[usize]) -> Result<Tensor> {
        let types = [self.dtype, DType::F32];
        self.shaped(name, tensor, shape, &types[usize::from(self.dtype == DType::F32)..])
    }

    pub fn shaped(
        &self,
        name: &str,
        tensor: &Tensor,
        shape: &[usize],
        types: &[DType],
    ) -> Result<Tensor> {
        self.require(name, tensor, shape, types)?;
        #[cfg(feature = "cuda")]
        if tensor.device().is_cuda() && tensor.dtype() == DType::I32 && !tensor.is_contiguous() {
            return Ok(tensor.apply_op1_no_bwd(&crate::bridge::ContiguousI32)?);
        }
        Ok(tensor.contiguous()?)
    }

    /// The axes before the last, and the last, which must not be empty.
    pub fn rows<'t>(&self, name: &str, tensor: &'t Tensor) -> Result<(&'t [usize], usize)> {
        match tensor.dims() {
            [leading @ .., width] if *width != 0 => Ok((leading, *width)),
            _ => Err(self.wrong_shape(name, tensor, "a last axis of at least 1")),
        }
    }

    /// The rows and columns, of which there must be some.
    pub fn matrix(&self, name: &str, tensor: &Tensor) -> Result<[usize; 2]> {
        match *tensor.dims() {
            [rows, columns] if rows != 0 && columns != 0 => Ok([rows, columns]),
            _ => Err(self.wrong_shape(name, tensor, "two axes, each of at least 1")),
        }
    }

    pub fn wrong_shape(&self, name: &str, tensor: &Tensor, expected: &str) -> Error {
        let (found, expected) = (tensor.shape().clone(), expected.into());
        Error::ArgumentShape { tensor: self.describe(name), found, expected }
    }

    pub fn describe(&self, name: &str) -> String {
        format!("`{name}` of `{}`", self.layer)
    }

    fn require(&self, name: &str, tensor: &Tensor, shape: &[usize], types: &[DType]) -> Result<()> {
        if tensor.dims() != shape {
            return Err(self.wrong_shape(name, tensor, &format!("{:?}", Shape::from(shape))));
        }
        if !tensor.device().same_device(&self.device) {
            return Err(Error::ArgumentDevice {
                tensor: self.describe(name),
                found: format!("{:?}", tensor.device()),
                expected: format!("`{}` is on {:?}", self.first, self.device),
            });
        }
        if !types.contains(&tensor.dtype()) {
            let expected = types.iter().map(DType::as_str).collect::<Vec<_>>().join(" or ");
            let (tensor, found) = (self.describe(name), tensor.dtype());
            return Err(Error::ArgumentType { tensor, found, expected });
        }
        Ok(())
    }
}

/// Refuses a setting that is not `valid`. The core would too, but candle's operations would not.
pub fn require(
    setting: &'static str,
    value: impl ToString,
    valid: bool,
    expected: &'static str,
) -> Result<()> {
    if valid {
        Ok(())
    } else {
        Err(Error::LayerSetting { setting, value: value.to_string(), expected })
    }
}

/// The kernels round a setting to `f32`, so that is the range that counts.
pub fn require_positive(setting: &'static str, value: f64) -> Result<()> {
    let valid = value > 0.0 && (value as f32).is_normal();
    require(setting, value, valid, "a positive number from 1.2e-38 to 3.4e38")
}
