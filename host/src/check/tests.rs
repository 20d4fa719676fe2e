use super::*;
use crate::{Buffer, DType, Device, Error, Result, Stream, TensorRef, View, ViewMut, f16};

/// A view that the borrow checker does not tie to the buffer, so that two can overlap.
fn raw(buffer: &Buffer<f32>, start: usize, len: usize) -> Result<ViewMut<'_, f32>> {
    let address = buffer.view().slice(start..start + len)?.address();
    // SAFETY: the elements are inside the buffer, and these tests queue no work.
    unsafe { ViewMut::from_raw(buffer.device(), address, len) }
}

#[test]
fn an_output_may_be_exactly_the_input_that_is_allowed_and_no_other() -> Result<()> {
    let stream = Stream::new(&Device::emulator())?;
    let buffer = Buffer::zeroed(&stream, 12)?;
    let check = |[x, weight, y]: [usize; 3]| {
        Checker::run(&stream, |check| {
            let x = check.read("x", View::from(raw(&buffer, x, 4)?), DType::F32, 4)?;
            check.read("weight", View::from(raw(&buffer, weight, 4)?), DType::F32, 4)?;
            let y = check.write("y", raw(&buffer, y, 4)?, DType::F32, 4)?;
            check.may_alias(x, y);
            Ok(())
        })
    };
    check([0, 4, 8])?;
    check([0, 4, 0])?;
    for starts in [[0, 8, 1], [0, 4, 4], [0, 0, 0]] {
        assert!(matches!(check(starts), Err(Error::Overlap { .. })), "{starts:?}");
    }
    Ok(())
}

#[test]
fn only_the_used_part_of_a_longer_tensor_counts_as_overlap() -> Result<()> {
    let stream = Stream::new(&Device::emulator())?;
    let buffer = Buffer::zeroed(&stream, 8)?;
    let check = |used| {
        Checker::run(&stream, |check| {
            check.output("long", raw(&buffer, 0, 8)?, Len::AtLeast(used))?;
            check.output("tail", raw(&buffer, 4, 4)?, 4).map(drop)
        })
    };
    check(4)?;
    assert!(matches!(check(5), Err(Error::Overlap { .. })));
    assert!(matches!(check(9), Err(Error::LengthMismatch { found: 8, expected: 9, .. })));
    Ok(())
}

#[test]
fn scratch_is_aligned_and_its_required_size_ignores_the_address() -> Result<()> {
    let stream = Stream::new(&Device::emulator())?;
    let mut buffer = Buffer::<u8>::zeroed(&stream, 1024)?;
    let base = buffer.view().address();
    for (start, aligned) in [(0, 0), (1, 256), (255, 256)] {
        let mut check = |len| {
            let scratch = buffer.view_mut().slice(start..start + len)?;
            Checker::run(&stream, |check| check.scratch(scratch, 100))
        };
        assert_eq!(check(scratch_bytes(100))?.address(), base + aligned);
        assert!(matches!(check(scratch_bytes(100) - 1), Err(Error::LengthMismatch { .. })));
    }
    Ok(())
}

#[test]
fn types_rows_and_absent_tensors() -> Result<()> {
    let stream = Stream::new(&Device::emulator())?;
    let half = Buffer::<f16>::zeroed(&stream, 1)?;
    let read = |tensor: Option<TensorRef<'_>>, types| {
        Checker::run(&stream, |check| check.read("weight", tensor, types, 1))
    };
    assert!(!read(None, Types::UpToF32)?.is_present());
    assert!(read(Some((&half).into()), Types::OrF32(DType::F16))?.is_present());
    let refused = read(Some((&half).into()), Types::OrF32(DType::Bf16)).unwrap_err();
    assert_eq!(refused.to_string(), "`weight` is f16; pass bf16 or f32");

    assert_eq!([rows("x", 12, 4)?, rows("x", 0, 4)?, rows("x", 0, 0)?], [3, 0, 0]);
    assert!(matches!(rows("x", 13, 4), Err(Error::NotWholeRows { len: 13, width: 4, .. })));
    assert!(matches!(rows("x", 1, 0), Err(Error::NotWholeRows { .. })));
    Ok(())
}
