//! One tensor's way from its storage to a view.

use candle_core::{DType, Device, Tensor};
use fusedstep::{Float, TensorMut, TensorRef, View, ViewMut, bf16, f16};

use crate::{Error, Result};

/// The whole allocation behind a storage. All of it is initialised.
#[derive(Clone, Copy)]
pub struct Memory {
    pub address: u64,
    pub bytes: usize,
}

/// A tensor, with what errors call it.
#[derive(Clone, Copy)]
pub struct Loan<'a> {
    pub role: &'static str,
    pub name: &'a str,
    pub tensor: &'a Tensor,
}

/// Makes a view of the loan's own type, with the given constructor.
macro_rules! typed_view {
    ($loan:ident, $view:ident, $device:ident, $memory:ident) => {
        match $loan.tensor.dtype() {
            DType::F32 => typed_view!($loan, $view, $device, $memory, f32),
            DType::F16 => typed_view!($loan, $view, $device, $memory, f16),
            DType::BF16 => typed_view!($loan, $view, $device, $memory, bf16),
            found => return Err(Error::WrongType { tensor: $loan.describe(), found }),
        }
    };
    ($loan:ident, $view:ident, $device:ident, $memory:ident, $element:ty) => {{
        let (address, len) = $loan.locate::<$element>($memory)?;
        // SAFETY: the caller's conditions, and `locate` found the elements inside `memory`.
        unsafe { $view::<$element>::from_raw($device, address, len) }?.into()
    }};
}

impl Loan<'_> {
    pub fn describe(&self) -> String {
        format!("{} `{}`", self.role, self.name)
    }

    pub fn check_device(&self, expected: &Device) -> Result<()> {
        if self.tensor.device().same_device(expected) {
            return Ok(());
        }
        Err(Error::WrongDevice {
            tensor: self.describe(),
            found: format!("{:?}", self.tensor.device()),
            expected: format!("{expected:?}"),
        })
    }

    /// # Safety
    /// `memory` meets the conditions of [`View::from_raw`].
    pub(super) unsafe fn view<'d>(
        &self,
        device: &'d fusedstep::Device,
        memory: Option<Memory>,
    ) -> Result<TensorRef<'d>> {
        Ok(typed_view!(self, View, device, memory))
    }

    /// # Safety
    /// `memory` meets the conditions of [`ViewMut::from_raw`].
    pub(super) unsafe fn view_mut<'d>(
        &self,
        device: &'d fusedstep::Device,
        memory: Option<Memory>,
    ) -> Result<TensorMut<'d>> {
        Ok(typed_view!(self, ViewMut, device, memory))
    }

    /// The elements' address and number. Safe code can pair any storage with any shape, so
    /// nothing about them is taken on trust.
    fn locate<T: Float>(&self, memory: Option<Memory>) -> Result<(u64, usize)> {
        let bad = |problem| Error::BadStorage { tensor: self.describe(), problem };
        let memory = memory.ok_or_else(|| bad("is not stored as its type and device say"))?;
        let offsets = self.tensor.layout().contiguous_offsets();
        let (start, end) = offsets.ok_or_else(|| bad("is not contiguous"))?;
        if start == end {
            return Ok((0, 0));
        }
        if start > end || end > memory.bytes / size_of::<T>() {
            return Err(bad("has more elements than its storage"));
        }
        Ok((memory.address + (start * size_of::<T>()) as u64, end - start))
    }
}
