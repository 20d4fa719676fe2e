//! Devices, buffers and views.

use fusedstep::{Buffer, Device, Stream, View};

use crate::support::*;

#[test]
fn the_device_under_test_is_the_one_that_was_asked_for() {
    assert_eq!(device().is_emulator(), !cfg!(feature = "cuda"));
}

#[test]
fn a_gpu_that_does_not_exist_is_refused() {
    assert_refused!(Device::cuda(4096), NoGpu, "GPU 4096", "Device::emulator()");
}

#[test]
fn allocations_are_counted_until_they_are_dropped() -> Outcome {
    let stream = Stream::new(&private_device())?;
    let buffers = (Buffer::<f64>::zeroed(&stream, 3)?, Buffer::<i32>::zeroed(&stream, 0)?);
    assert_eq!((buffers.0.to_vec(&stream)?, buffers.1.to_vec(&stream)?), (vec![0.0; 3], vec![]));
    assert_eq!(stream.device().allocated_bytes(), 24);
    drop(buffers);
    assert_eq!(stream.device().allocated_bytes(), 0);
    Ok(())
}

#[test]
fn running_out_of_memory_is_an_error_that_the_device_survives() -> Outcome {
    let stream = Stream::new(&private_device())?;
    // A host may promise more than it has, so the emulator gets more than any address space.
    let too_many = if stream.device().is_emulator() { 1 << 60 } else { 1 << 40 };
    for len in [too_many, usize::MAX] {
        let bytes = format!("{} bytes", 4 * len as u128);
        assert_refused!(Buffer::<f32>::zeroed(&stream, len), OutOfMemory, "a buffer", &bytes);
    }
    assert_eq!(stream.device().allocated_bytes(), 0);
    assert_eq!(Buffer::from_slice(&stream, &[7])?.to_vec(&stream)?, [7]);
    Ok(())
}

#[test]
fn slices_and_parts_stay_within_their_view() -> Outcome {
    let stream = stream();
    let mut buffer = Buffer::from_slice(&stream, &[0, 1, 2, 3, 4])?;
    buffer.view_mut().split([1, 0, 2])?[2].copy_from(&stream, &[7, 8])?;
    assert_eq!(buffer.view().slice(1..)?.slice(..=2)?.to_vec(&stream)?, [7, 8, 3]);
    assert!(buffer.view().slice(5..)?.is_empty());

    assert_refused!(buffer.view().slice(2..6), OutOfRange, "2..6", "view of 5");
    assert_refused!(buffer.view().slice(6..), OutOfRange, "6..5");
    assert_refused!(buffer.view().slice(..=usize::MAX), OutOfRange, "view of 5");
    assert_refused!(buffer.view_mut().split([1, usize::MAX]), OutOfRange, "view of 5");
    Ok(())
}

#[test]
fn a_copy_of_the_wrong_length_or_on_the_wrong_device_is_refused() -> Outcome {
    let (stream, elsewhere) = (stream(), Stream::new(&Device::emulator())?);
    let mut buffer = Buffer::from_slice(&stream, &[1, 2])?;
    assert_refused!(buffer.copy_from(&stream, &[7]), LengthMismatch, "the host slice has 1");
    assert_refused!(buffer.copy_from(&elsewhere, &[7, 7]), WrongDevice, "the view");
    assert_refused!(buffer.to_vec(&elsewhere), WrongDevice, "the view");
    assert_eq!(buffer.to_vec(&stream)?, [1, 2]);
    Ok(())
}

#[test]
fn a_raw_view_needs_an_address_that_can_hold_it() -> Outcome {
    let stream = stream();
    let buffer = Buffer::from_slice(&stream, &[1.0_f32, 2.0])?;
    let start = buffer.view().address();
    // SAFETY: the views that are not refused are empty or within `buffer`, which outlives them.
    let view = |address, len| unsafe { View::<f32>::from_raw(stream.device(), address, len) };
    assert_eq!(view(start + 4, 1)?.to_vec(&stream)?, [2.0]);
    assert!(view(0, 0)?.to_vec(&stream)?.is_empty());
    for (address, len) in [(0, 1), (start + 2, 1), (start, usize::MAX), (u64::MAX - 3, 1)] {
        assert_refused!(view(address, len), BadAddress, &format!("{address:#x}"), "f32");
    }
    Ok(())
}
