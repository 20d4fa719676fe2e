//! A contiguous copy of `i32` on a GPU, for which candle has no kernel.

use candle_core::cuda::cudarc::driver::{LaunchConfig, PushKernelArg};
use candle_core::cuda::{SlicePtrOrNull, WrapErr, kernels};
use candle_core::{CpuStorage, CudaStorage, CustomOp1, Layout, Result, Shape, bail};

/// Copies with candle's kernel for `u32`, which moves the same bits.
pub struct ContiguousI32;

impl CustomOp1 for ContiguousI32 {
    fn name(&self) -> &'static str {
        "fusedstep-contiguous-i32"
    }

    fn cpu_fwd(&self, _: &CpuStorage, _: &Layout) -> Result<(CpuStorage, Shape)> {
        bail!("on the CPU, candle makes this copy itself")
    }

    fn cuda_fwd(&self, storage: &CudaStorage, layout: &Layout) -> Result<(CudaStorage, Shape)> {
        let (device, source) = (&storage.device, storage.as_cuda_slice::<i32>()?);
        let (len, rank) = (layout.shape().elem_count(), layout.dims().len());
        let mut copy = device.alloc_zeros::<i32>(len)?;
        if len != 0 {
            let reach = layout.dims().iter().zip(layout.stride()).fold(0_usize, |reach, axis| {
                reach.saturating_add((axis.0 - 1).saturating_mul(*axis.1))
            });
            // The kernel's indices have 32 bits.
            if len.max(reach) > i32::MAX as usize {
                bail!("ids that are not contiguous must span at most 2^31 elements");
            }
            if layout.start_offset().saturating_add(reach) >= source.len() {
                bail!("the ids have more elements than their storage");
            }
            let source = source.slice(layout.start_offset()..);
            let shape_and_strides = SlicePtrOrNull::params_from_layout(device, layout)?;
            let kernel = device.get_or_load_func("ucopy_u32", &kernels::UNARY)?;
            let mut launch = kernel.builder();
            shape_and_strides.builder_arg(launch.arg(&len).arg(&rank));
            launch.arg(&source).arg(&mut copy);
            // SAFETY: these are the kernel's arguments. It reads only the layout's elements, which
            // were found inside `source`, and writes the `len` of `copy`.
            unsafe { launch.launch(LaunchConfig::for_num_elems(len as u32)) }.w()?;
        }
        Ok((CudaStorage::wrap_cuda_slice(copy, device.clone()), layout.shape().clone()))
    }
}
