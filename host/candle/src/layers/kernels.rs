//! Chooses between the kernels and candle's own operations, and lends tensors to the kernels.

use std::cell::Cell;

use candle_core::{DType, Device, Tensor};

use crate::Result;
use crate::bridge::Bridge;

thread_local! {
    static EMULATING: Cell<bool> = const { Cell::new(false) };
}

/// Runs `work` with this thread's layers on the CPU sent through fusedstep's emulator, and not made
/// of candle's operations. It is slow, but tests the code that runs on a GPU.
///
/// A backward pass goes the way that its forward pass went, wherever it is called.
pub fn with_emulator<T>(work: impl FnOnce() -> T) -> T {
    struct Restore(bool);
    impl Drop for Restore {
        fn drop(&mut self) {
            EMULATING.set(self.0);
        }
    }
    let _restore = Restore(EMULATING.replace(true));
    work()
}

/// The way to `device`'s kernels, or `None` if its layers are made of candle's operations.
pub fn bridge_to(device: &Device) -> Result<Option<Bridge>> {
    let has_kernels = device.is_cuda() || (device.is_cpu() && EMULATING.get());
    has_kernels.then(|| Bridge::new(device)).transpose()
}

/// If it is `wanted`, a tensor of the shape and type of `like`, for a kernel to fill.
pub fn output_if(wanted: bool, bridge: &Bridge, like: &Tensor) -> Result<Option<Tensor>> {
    wanted.then(|| bridge.output(like.shape(), like.dtype())).transpose()
}

pub fn scratch(bridge: &Bridge, bytes: usize) -> Result<Tensor> {
    // Without a memory pool, the driver refuses an allocation of nothing.
    bridge.output(bytes.max(1), DType::U8)
}

/// Evaluates `$work` with each of the tensors to write and to read, which may be `Option`s, replaced
/// by the bridge's handle of the same name.
macro_rules! lend {
    ($bridge:expr, [$($output:ident),*], [$($input:ident),*], $work:expr) => {
        $bridge.lend_each(
            [$($crate::layers::kernels::lend!(@loan $output)),*],
            [$($crate::layers::kernels::lend!(@loan $input)),*],
            |[$($output),*], [$($input),*]| Ok($work?),
        )
    };
    (@loan $tensor:ident) => {
        $crate::layers::kernels::MaybeTensor::present(&$tensor).map(|tensor| $crate::bridge::Loan {
            role: "argument",
            name: stringify!($tensor),
            tensor,
        })
    };
}
pub(super) use lend;

/// What [`lend`] takes: a tensor or an `Option` of one, by value or by reference.
pub trait MaybeTensor {
    fn present(&self) -> Option<&Tensor>;
}

impl MaybeTensor for Tensor {
    fn present(&self) -> Option<&Tensor> {
        Some(self)
    }
}

impl<T: MaybeTensor> MaybeTensor for Option<T> {
    fn present(&self) -> Option<&Tensor> {
        self.as_ref()?.present()
    }
}

impl<T: MaybeTensor> MaybeTensor for &T {
    fn present(&self) -> Option<&Tensor> {
        T::present(self)
    }
}

/// The type of a checked floating-point tensor, as fusedstep names it.
pub fn core_type(tensor: &Tensor) -> fusedstep::DType {
    match tensor.dtype() {
        DType::F16 => fusedstep::DType::F16,
        DType::BF16 => fusedstep::DType::Bf16,
        _ => fusedstep::DType::F32,
    }
}
