//! Clipping in place.

use fusedstep::DType;
use fusedstep::ops::ClipGradNorm;
use proptest::option;
use proptest::prelude::*;

use crate::reference::{clip_factor, norm, scaled};
use crate::support::*;

#[test]
fn matches_the_reference() {
    let stream = stream();
    let limit = prop_oneof![Argument::within(0.1..1.0), Argument::within(1.0..60.0)];
    let poisoned = proptest::bool::weighted(0.3);
    let cases =
        (shapes::<1>(COMPUTED_IN_F32), norm_type(), limit, option::of(flag_value()), poisoned);
    for_all(100, cases, |(shapes, norm_type, limit, old_flag, poisoned), values| {
        let mut grads = values.list(&stream, &shapes, 0, poisoned);
        let (before, placed) = (read_all(&stream, &grads), limit.place(&stream));
        let mut total = Guarded::f32(&stream, &[-1.0]);
        let mut flag = Guarded::i32(&stream, old_flag.unwrap_or(0));
        let mut clip = ClipGradNorm::new(&placed, &mut total).norm_type(norm_type);
        if old_flag.is_some() {
            clip = clip.overflow(&mut flag);
        }
        clip.run(&stream, &mut plan_for(&stream, &grads), &mut grads)?;

        let exact = norm(norm_type, &before.concat());
        assert_close_at(0.0, "total", DType::F32, &total.read(&stream), &[exact]);
        let (raised, factor) =
            (old_flag.is_some() && !exact.is_finite(), clip_factor(exact, limit.value, 1e-6));
        assert_flag(&stream, &flag, old_flag.unwrap_or(0), raised);
        if raised || factor == 1.0 {
            assert_unchanged(&stream, &grads, &before);
        } else {
            assert_list_close(&stream, &grads, |index| scaled(&before[index], factor));
        }
        Ok(())
    });
}

#[test]
fn a_millionth_is_added_to_the_norm() -> Outcome {
    let stream = stream();
    let (mut grads, mut total) = ([Guarded::f32(&stream, &[3e-6])], Guarded::f32(&stream, &[0.0]));
    ClipGradNorm::new(2e-6, &mut total).run(&stream, &mut plan_for(&stream, &grads), &mut grads)?;
    assert_close_at(0.0, "grad", DType::F32, &grads[0].read(&stream), &[1.5e-6]);
    Ok(())
}
