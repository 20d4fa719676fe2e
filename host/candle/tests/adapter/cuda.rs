//! What only a GPU has: streams, events, captures and several devices.

use std::sync::{Arc, PoisonError};

use candle_core::cuda::cudarc::driver::sys::{CUgraphInstantiate_flags, CUstreamCaptureMode};
use candle_core::cuda::cudarc::driver::{CudaContext, CudaStream};
use candle_core::op::BackpropOp;
use candle_core::{CudaStorage, DType, Device, Storage, Tensor};
use fusedstep::{LossScale, LossScaler};
use fusedstep_candle::Error;
use fusedstep_candle::layers::ops;

use crate::support::*;

/// Keeps a stream busy, so that work which fails to wait for it gets there first.
fn hold_back(stream: &Arc<CudaStream>) -> Outcome {
    let mut ballast = stream.alloc_zeros::<u8>(1 << 30)?;
    Ok((0..200).try_for_each(|_| stream.memset_zeros(&mut ballast))?)
}

#[test]
fn a_step_waits_for_another_streams_gradient_and_that_stream_for_the_step() -> Outcome {
    let _alone = GPU.write().unwrap_or_else(PoisonError::into_inner);
    let device = Device::new_cuda_with_stream(0)?;
    let gpu = device.as_cuda_device()?;
    let (main, side) = (gpu.cuda_stream(), gpu.cuda_stream().fork()?);
    let x = var(&[5.0; 4], DType::F32, &device)?;
    let mut optimizer = subtractor(&[&x])?;
    assert_eq!(optimizer.stream().as_raw(), main.cu_stream().cast());

    let (ones, mut grad) = (side.clone_htod(&[1.0_f32; 4])?, main.alloc_zeros::<f32>(4)?);
    hold_back(&side)?;
    side.memcpy_dtod(&ones, &mut grad)?;
    let grad = Storage::Cuda(CudaStorage::wrap_cuda_slice(grad, gpu.clone()));
    let grads = grads([(&x, Tensor::from_storage(grad, 4, BackpropOp::none(), false))]);
    optimizer.step(&grads)?;
    assert_eq!(values(&x)?, [4.0; 4]);

    hold_back(&main)?;
    optimizer.step(&grads)?;
    let Storage::Cuda(storage) = &*x.storage_and_layout().0 else { unreachable!() };
    let seen = side.clone_dtoh(storage.as_cuda_slice::<f32>()?)?;
    side.synchronize()?;
    assert_eq!(seen, [3.0; 4]);
    Ok(())
}

#[test]
fn weight_norm_of_a_new_shape_does_not_wait() -> Outcome {
    let _alone = GPU.write().unwrap_or_else(PoisonError::into_inner);
    let device = Device::new_cuda_with_stream(0)?;
    let stream = device.as_cuda_device()?.cuda_stream();
    let ones = |rows, columns| Tensor::ones((rows, columns), DType::F32, &device);
    // The driver waits while it compiles the kernels, which both shapes share.
    ops::weight_norm(&ones(2, 256)?, &ones(2, 1)?, Some(0))?;
    let (v, g) = (ones(3, 256)?, ones(3, 1)?);

    let mut ballast = stream.alloc_zeros::<u8>(1 << 30)?;
    (0..500).try_for_each(|_| stream.memset_zeros(&mut ballast))?;
    let earlier_work = stream.record_event(None)?;
    let w = ops::weight_norm(&v, &g, Some(0))?;
    assert!(!earlier_work.is_complete(), "the call waited for the device");
    assert_eq!(values(&w)?, [0.0625; 768]);
    Ok(())
}

#[test]
fn tensors_of_another_device_are_refused() -> Outcome {
    let _shared = GPU.read().unwrap_or_else(PoisonError::into_inner);
    let x = var(&[1.0], DType::F32, &Device::new_cuda(0)?)?;
    let mut optimizer = subtractor(&[&x])?;
    for other in [Device::Cpu, Device::new_cuda_with_stream(0)?] {
        let y = var(&[1.0], DType::F32, &other)?;
        assert_says(subtractor(&[&x, &y]), &["variable `b`", "one `Device`"]);
        assert_says(subtractor(&[&y, &x]), &["variable `b`", "one `Device`"]);
        let foreign = grads([(&x, y.ones_like()?)]);
        assert_says(optimizer.step(&foreign), &["gradient of `a`", "one `Device`"]);
    }
    Ok(())
}

#[test]
fn a_slice_of_another_context_of_the_same_gpu_is_refused() -> Outcome {
    let _shared = GPU.read().unwrap_or_else(PoisonError::into_inner);
    let device = Device::new_cuda_with_stream(0)?;
    let x = var(&[1.0], DType::F32, &device)?;
    let slice = CudaContext::new(0)?.new_stream()?.clone_htod(&[1.0_f32])?;
    let grad = Storage::Cuda(CudaStorage::wrap_cuda_slice(slice, device.as_cuda_device()?.clone()));
    let foreign = grads([(&x, Tensor::from_storage(grad, 1, BackpropOp::none(), false))]);
    assert_says(subtractor(&[&x])?.step(&foreign), &["gradient of `a`", "not stored as"]);
    assert_eq!(values(&x)?, [1.0]);
    Ok(())
}

#[test]
fn all_work_is_refused_while_the_stream_is_captured() -> Outcome {
    let _alone = GPU.write().unwrap_or_else(PoisonError::into_inner);
    let device = Device::new_cuda_with_stream(0)?;
    let stream = device.as_cuda_device()?.cuda_stream();
    let x = var(&[1.0], DType::F32, &device)?;
    let (mut optimizer, one) = (subtractor(&[&x])?, grads([(&x, x.ones_like()?)]));
    let mut scaler = LossScaler::new(optimizer.stream(), LossScale::dynamic())?;

    stream.begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED)?;
    let outcome = optimizer.step(&one);
    let direct = scaler.update(optimizer.stream());
    stream.end_capture(CUgraphInstantiate_flags(0))?;
    assert!(matches!(outcome, Err(Error::Capturing)), "{outcome:?}");
    assert!(matches!(direct, Err(fusedstep::Error::Capturing { .. })), "{direct:?}");
    scaler.update(optimizer.stream())?;
    optimizer.step(&one)?;
    assert_eq!(values(&x)?, [0.0]);
    Ok(())
}
