//! Lists in which a gradient is missing. Each plan has seen the whole list before, so an address
//! that stayed in its table would show.

use fusedstep::ops::{self, ClipGradNorm, Norm};
use fusedstep::{DType, LossScale, LossScaler, NormType};

use crate::support::*;

#[test]
fn a_norm_counts_it_as_zeros() -> Outcome {
    let stream = stream();
    let x = tensors(&stream, DType::F16, &[&[9.0; 8195], &[3.0, 4.0]]);
    let mut plan = plan_for(&stream, &x);
    let [mut total, mut each] = [1, 2].map(|len| Guarded::f32(&stream, &vec![-1.0; len]));
    for (norm_type, exact) in [(NormType::L2, 5.0), (NormType::Max, 4.0)] {
        Norm::new(norm_type).per_tensor(&mut each).run(&stream, &mut plan, &x)?;
        let norm = Norm::new(norm_type).total(&mut total).per_tensor(&mut each);
        norm.run(&stream, &mut plan, [None, Some(&x[1])])?;
        assert_eq!((total.scalar(&stream), each.read(&stream)), (exact, vec![0.0, exact]));
    }
    Ok(())
}

#[test]
fn clipping_leaves_it_out() -> Outcome {
    let stream = stream();
    let mut grads = tensors(&stream, DType::F32, &[&[9.0], &[3.0, 4.0]]);
    let (mut plan, mut total) = (plan_for(&stream, &grads), Guarded::f32(&stream, &[0.0]));
    ClipGradNorm::new(99.0, &mut total).run(&stream, &mut plan, &mut grads)?;
    ClipGradNorm::new(1.0, &mut total).run(&stream, &mut plan, [None, Some(&mut grads[1])])?;
    assert_eq!(total.scalar(&stream), 5.0);
    assert_close("grads", DType::F32, &read_all(&stream, &grads).concat(), &[9.0, 0.6, 0.8]);
    Ok(())
}

#[test]
fn unscaling_and_zeroing_leave_it_out() -> Outcome {
    let stream = stream();
    for dtype in [DType::F16, DType::F32, DType::F64] {
        let mut grads = tensors(&stream, dtype, &[&[8.0; 1027], &[8.0]]);
        let mut plan = plan_for(&stream, &grads);
        let mut scaler = LossScaler::new(&stream, LossScale::fixed(2.0))?;
        scaler.unscale(&stream, &mut plan, &mut grads)?;
        scaler.update(&stream)?;
        scaler.unscale(&stream, &mut plan, [None, Some(&mut grads[1])])?;
        assert_eq!(read_all(&stream, &grads), [vec![4.0; 1027], vec![2.0]]);

        ops::zero(&stream, &mut plan, &mut grads)?;
        grads.iter_mut().for_each(|grad| grad.write(&stream, &vec![1.0; grad.len()]));
        ops::zero(&stream, &mut plan, [None, Some(&mut grads[1])])?;
        assert_eq!(read_all(&stream, &grads), [vec![1.0; 1027], vec![0.0]]);
    }
    Ok(())
}
