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

pub fn scratch(bridge: &Bridge, bytes: usize) -> Result<Tensor> {
    // The driver refuses an allocation of nothing.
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
        Option::<&candle_core::Tensor>::from(&$tensor).map(|tensor| $crate::bridge::Loan {
            role: "argument",
            name: stringify!($tensor),
            tensor,
        })
    };
}
pub(super) use lend;

/// The type of a checked floating-point tensor, as fusedstep names it.
pub fn core_type(tensor: &Tensor) -> fusedstep::DType {
    match tensor.dtype() {
        DType::F16 => fusedstep::DType::F16,
        DType::BF16 => fusedstep::DType::Bf16,
        _ => fusedstep::DType::F32,
    }
}
