//! The memory of storages on a GPU. fusedstep's `CudarcScope` orders it with other streams' work.

use candle_core::Storage;
use candle_core::cuda::cudarc::driver::CudaStream;
use candle_core::cuda::cudarc::driver::sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;
use candle_core::cuda::{CudaStorageSlice, WrapErr};
use fusedstep::{CudarcScope, CudarcStream};

use super::locks::Guard;
use super::memory::{Memory, with_elements};
use crate::{Error, Result};

/// Gives `work` the memory of each storage, for work on `ours`, which borrows `theirs`.
pub fn with_memory<T>(
    (ours, theirs): (&CudarcStream, &CudaStream),
    guards: &mut [Guard<'_>],
    work: impl FnOnce(&[Option<Memory>]) -> Result<T>,
) -> Result<T> {
    if theirs.capture_status().w()? != CU_STREAM_CAPTURE_STATUS_NONE {
        return Err(Error::Capturing);
    }
    ours.scope(|scope| {
        let memory = guards.iter_mut().map(|guard| borrow(scope, guard));
        Ok(work(&memory.collect::<fusedstep::Result<Vec<_>>>()?))
    })?
}

fn borrow<'env>(
    scope: &CudarcScope<'env>,
    guard: &'env mut Guard<'_>,
) -> fusedstep::Result<Option<Memory>> {
    let found = match guard {
        Guard::Read(storage) => {
            let Storage::Cuda(storage) = &**storage else { return Ok(None) };
            with_elements!(CudaStorageSlice, &storage.slice, |slice| {
                (slice.num_bytes(), scope.address(slice))
            })
        }
        Guard::Write(storage) => {
            let Storage::Cuda(storage) = &mut **storage else { return Ok(None) };
            with_elements!(CudaStorageSlice, &mut storage.slice, |slice| {
                (slice.num_bytes(), scope.address_mut(slice))
            })
        }
    };
    match found {
        // Safe code can put another context's slice in a storage. The loan's error names the tensor.
        None | Some((_, (_, Err(fusedstep::Error::WrongDevice { .. })))) => Ok(None),
        Some((dtype, (bytes, address))) => Ok(Some(Memory { address: address?, bytes, dtype })),
    }
}
