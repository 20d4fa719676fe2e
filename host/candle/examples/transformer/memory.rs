//! The peak of candle's allocations on a GPU, from the driver's pool that they come from.

use anyhow::Result;
use candle_core::Device;

/// A pool's attributes that are 64-bit numbers.
#[derive(Clone, Copy)]
enum Attribute {
    ReleaseThreshold,
    PeakInUse,
}

/// Has the pool keep what is freed. Otherwise each wait for the device empties it, and the next
/// step's temporaries are slow to allocate, candle's optimizer's above all.
pub fn keep_pool(device: &Device) -> Result<()> {
    pool(device, Attribute::ReleaseThreshold, Some(u64::MAX)).map(drop)
}

pub fn reset_peak(device: &Device) -> Result<()> {
    pool(device, Attribute::PeakInUse, Some(0)).map(drop)
}

/// The most bytes in use since [`reset_peak`], or `None` on a CPU.
pub fn peak(device: &Device) -> Result<Option<usize>> {
    Ok(pool(device, Attribute::PeakInUse, None)?.map(|bytes| bytes as usize))
}

pub fn describe(candle_bytes: Option<usize>, other_bytes: usize) -> String {
    let mebibytes = |bytes| format!("{:.1} MiB", (bytes + other_bytes) as f64 / f64::from(1 << 20));
    candle_bytes.map_or("unknown".into(), mebibytes)
}

/// Waits for the device, sets the attribute if there is a new value, and reads it.
#[cfg(feature = "cuda")]
fn pool(device: &Device, attribute: Attribute, new: Option<u64>) -> Result<Option<u64>> {
    use candle_core::cuda::cudarc::driver::result::{self, mem_pool};
    use candle_core::cuda::cudarc::driver::sys::CUmemPool_attribute as Raw;

    let Device::Cuda(gpu) = device else { return Ok(None) };
    let stream = gpu.cuda_stream();
    stream.synchronize()?;
    let attribute = match attribute {
        Attribute::ReleaseThreshold => Raw::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD,
        Attribute::PeakInUse => Raw::CU_MEMPOOL_ATTR_USED_MEM_HIGH,
    };
    let mut value = new.unwrap_or_default();
    // SAFETY: `stream` keeps the device open, and both attributes are a `u64`.
    unsafe {
        let pool = result::device::get_mem_pool(stream.context().cu_device())?;
        if new.is_some() {
            mem_pool::set_attribute(pool, attribute, (&raw mut value).cast())?;
        }
        mem_pool::get_attribute(pool, attribute, (&raw mut value).cast())?;
    }
    Ok(Some(value))
}

#[cfg(not(feature = "cuda"))]
fn pool(_: &Device, _: Attribute, _: Option<u64>) -> Result<Option<u64>> {
    Ok(None)
}
