//! The driver's memory pool, from which candle allocates on an NVIDIA GPU.
//!
//! The pool belongs to the GPU, so the whole process shares it. Each function waits for the device's
//! stream, and does nothing on a device that has no pool.
//!
//! ```
//! use candle_core::Device;
//! use fusedstep_candle::pool;
//!
//! let device = Device::cuda_if_available(0)?;
//! pool::keep_freed(&device)?;
//! assert_eq!(pool::peak_bytes(&device)?.is_some(), device.is_cuda());
//! # Ok::<(), candle_core::Error>(())
//! ```

use candle_core::Device;

use crate::Result;

/// A pool's attributes that are 64-bit numbers.
#[derive(Clone, Copy)]
enum Attribute {
    ReleaseThreshold,
    PeakInUse,
}

/// Has the pool keep the memory that candle frees. Call it before training.
///
/// By default, each wait for the device, as when a loss is read, returns that memory to the system. The
/// next step must then map all its activations again.
pub fn keep_freed(device: &Device) -> Result<()> {
    attribute(device, Attribute::ReleaseThreshold, Some(u64::MAX)).map(drop)
}

/// The most bytes that were in use at once, since the start or since [`reset_peak`]. An optimizer's
/// state is not in the pool: see [`fusedstep::Device::allocated_bytes`].
pub fn peak_bytes(device: &Device) -> Result<Option<usize>> {
    Ok(attribute(device, Attribute::PeakInUse, None)?.map(|bytes| bytes as usize))
}

/// Starts [`peak_bytes`] again.
pub fn reset_peak(device: &Device) -> Result<()> {
    attribute(device, Attribute::PeakInUse, Some(0)).map(drop)
}

/// Whether `device` is an NVIDIA GPU with no pool, as some virtual ones are.
pub(crate) fn is_lacking(device: &Device) -> bool {
    match device {
        #[cfg(feature = "cuda")]
        Device::Cuda(gpu) => !gpu.cuda_stream().context().has_async_alloc(),
        _ => false,
    }
}

/// Waits for the device, sets the attribute if there is a new value, and reads it.
#[cfg(feature = "cuda")]
fn attribute(device: &Device, attribute: Attribute, new: Option<u64>) -> Result<Option<u64>> {
    use candle_core::cuda::WrapErr;
    use candle_core::cuda::cudarc::driver::result::{self, mem_pool};
    use candle_core::cuda::cudarc::driver::sys::CUmemPool_attribute as Raw;

    let (Device::Cuda(gpu), false) = (device, is_lacking(device)) else { return Ok(None) };
    let stream = gpu.cuda_stream();
    stream.synchronize().w()?;
    let attribute = match attribute {
        Attribute::ReleaseThreshold => Raw::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD,
        Attribute::PeakInUse => Raw::CU_MEMPOOL_ATTR_USED_MEM_HIGH,
    };
    let mut value = new.unwrap_or_default();
    // SAFETY: `stream` keeps the device open, and both attributes are a `u64`.
    unsafe {
        let pool = result::device::get_mem_pool(stream.context().cu_device()).w()?;
        if new.is_some() {
            mem_pool::set_attribute(pool, attribute, (&raw mut value).cast()).w()?;
        }
        mem_pool::get_attribute(pool, attribute, (&raw mut value).cast()).w()?;
    }
    Ok(Some(value))
}

#[cfg(not(feature = "cuda"))]
fn attribute(_: &Device, _: Attribute, _: Option<u64>) -> Result<Option<u64>> {
    Ok(None)
}
