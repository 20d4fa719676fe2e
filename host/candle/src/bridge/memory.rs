//! Where a storage's elements are.

use candle_core::{CpuStorage, DType, Storage};

use super::locks::Guard;

/// The whole allocation behind a storage.
#[derive(Clone, Copy)]
pub struct Memory {
    pub address: u64,
    pub bytes: usize,
    pub dtype: DType,
}

/// Evaluates `$body` with the vector or slice inside one of candle's storage enums, and returns it
/// with the elements' type. Gives `None` for a type that fusedstep has no use for.
macro_rules! with_elements {
    ($kind:ident, $storage:expr, |$elements:ident| $body:expr) => {
        match $storage {
            $kind::F32($elements) => Some((candle_core::DType::F32, $body)),
            $kind::F16($elements) => Some((candle_core::DType::F16, $body)),
            $kind::BF16($elements) => Some((candle_core::DType::BF16, $body)),
            $kind::I32($elements) => Some((candle_core::DType::I32, $body)),
            $kind::U32($elements) => Some((candle_core::DType::U32, $body)),
            $kind::U8($elements) => Some((candle_core::DType::U8, $body)),
            _ => None,
        }
    };
}
#[cfg(feature = "cuda")]
pub(super) use with_elements;

/// The memory of a storage on the CPU, which the emulator uses in place.
pub fn on_host(guard: &mut Guard<'_>) -> Option<Memory> {
    let (dtype, (bytes, address)) = match guard {
        Guard::Read(storage) => {
            let Storage::Cpu(storage) = &**storage else { return None };
            with_elements!(CpuStorage, storage, |values| {
                (size_of_val(&values[..]), values.as_ptr() as u64)
            })
        }
        Guard::Write(storage) => {
            let Storage::Cpu(storage) = &mut **storage else { return None };
            with_elements!(CpuStorage, storage, |values| {
                (size_of_val(&values[..]), values.as_mut_ptr() as u64)
            })
        }
    }?;
    Some(Memory { address, bytes, dtype })
}
