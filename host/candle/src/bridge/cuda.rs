//! The memory of storages on a GPU, with cudarc's event tracking honoured.

use std::sync::Arc;

use candle_core::Storage;
use candle_core::cuda::cudarc::driver::sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;
use candle_core::cuda::cudarc::driver::{
    CudaSlice, CudaStream, DevicePtr, DevicePtrMut, SyncOnDrop,
};
use candle_core::cuda::{CudaStorageSlice, WrapErr};

use super::loan::Memory;
use super::locks::Guard;
use crate::{Error, Result};

/// Memory that `stream` may use, and the event to record once that use is queued.
type Claim<'a> = Option<(Memory, SyncOnDrop<'a>)>;

/// Has `stream` wait for other streams' uses of the storages, and them for what `work` queues.
pub fn with_memory<T>(
    stream: &CudaStream,
    guards: &mut [Guard<'_>],
    work: impl FnOnce(&[Option<Memory>]) -> Result<T>,
) -> Result<T> {
    if stream.capture_status().w()? != CU_STREAM_CAPTURE_STATUS_NONE {
        return Err(Error::Capturing);
    }
    let claims: Vec<_> = guards.iter_mut().map(|guard| claim(stream, guard)).collect();
    // cudarc keeps the error of a wait that failed.
    stream.context().check_err().w()?;
    work(&claims.iter().map(|claim| claim.as_ref().map(|(memory, _)| *memory)).collect::<Vec<_>>())
}

fn claim<'a>(stream: &'a CudaStream, guard: &'a mut Guard<'_>) -> Claim<'a> {
    macro_rules! claim {
        ($claim:ident, $storage:ident, $($borrow:tt)+) => {{
            let Storage::Cuda(storage) = $($borrow)+ **$storage else { return None };
            match $($borrow)+ storage.slice {
                CudaStorageSlice::F32(slice) => $claim(stream, slice),
                CudaStorageSlice::F16(slice) => $claim(stream, slice),
                CudaStorageSlice::BF16(slice) => $claim(stream, slice),
                _ => None,
            }
        }};
    }
    match guard {
        Guard::Read(storage) => claim!(for_reading, storage, &),
        Guard::Write(storage) => claim!(for_writing, storage, &mut),
    }
}

fn for_reading<'a, T>(stream: &'a CudaStream, slice: &'a CudaSlice<T>) -> Claim<'a> {
    let bytes = usable_bytes(stream, slice)?;
    let (address, event) = slice.device_ptr(stream);
    Some((Memory { address, bytes }, event))
}

fn for_writing<'a, T>(stream: &'a CudaStream, slice: &'a mut CudaSlice<T>) -> Claim<'a> {
    let bytes = usable_bytes(stream, slice)?;
    let (address, event) = slice.device_ptr_mut(stream);
    Some((Memory { address, bytes }, event))
}

/// Safe code can put any slice in a storage. Two `CudaContext`s of one GPU are equal, but do not
/// track each other's streams.
fn usable_bytes<T>(stream: &CudaStream, slice: &CudaSlice<T>) -> Option<usize> {
    Arc::ptr_eq(slice.context(), stream.context()).then(|| slice.num_bytes())
}
