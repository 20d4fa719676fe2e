//! Scaling, unscaling and converting.

use std::iter::zip;

use fusedstep::ops::{Scale, ScaleTensors};
use fusedstep::{DType, Stream};
use proptest::option;
use proptest::prelude::*;

use super::norm::NormOutputs;
use crate::reference::{all_finite, scaled};
use crate::support::*;

fn into(stream: &Stream, scale: Scale<'_>, x: &[Guarded], out: &mut [Guarded]) -> Outcome {
    scale.run(
        stream,
        &mut plan_for(stream, x),
        zip(x, out).map(|(x, out)| ScaleTensors::new(x, out)),
    )
}

fn in_place(stream: &Stream, scale: Scale<'_>, x: &mut [Guarded]) -> Outcome {
    scale.run(stream, &mut plan_for(stream, x), x.iter_mut().map(ScaleTensors::in_place))
}

#[test]
fn matches_the_reference() {
    let stream = stream();
    let cases = (shapes_or_f64::<2>(true), Argument::within(-2.0..2.0), option::of(flag_value()));
    for_all(150, (cases, any::<[bool; 5]>()), |((shapes, factor, old_flag), options), values| {
        let [aliased, poisoned, keep, total, each] = options;
        let mut x = values.list(&stream, &shapes, 0, poisoned);
        let mut out = values.list(&stream, &shapes, 1, false);
        let (before, placed) = (read_all(&stream, &x), factor.place(&stream));
        let measurable = x.iter().all(|x| x.dtype() != DType::F64);
        let mut norms = NormOutputs::new(&stream, x.len(), total && measurable, each && measurable);
        let mut flag = Guarded::i32(&stream, old_flag.unwrap_or(0));

        let mut scale = Scale::new(&placed);
        if old_flag.is_some() {
            scale = scale.overflow(&mut flag);
        }
        if keep {
            scale = scale.keep_non_finite();
        }
        if let Some(total) = &mut norms.total {
            scale = scale.total_norm(total);
        }
        if let Some(each) = &mut norms.per_tensor {
            scale = scale.per_tensor_norms(each);
        }
        if aliased {
            in_place(&stream, scale, &mut x)?;
            out = x;
        } else {
            into(&stream, scale, &x, &mut out)?;
            assert_unchanged(&stream, &x, &before);
        }

        let exact = |&x: &f64| if keep && !x.is_finite() { x } else { x * factor.value };
        assert_list_close(&stream, &out, |index| before[index].iter().map(exact).collect());
        norms.assert_norms_of(&stream, fusedstep::NormType::L2, &before);
        assert_flag(
            &stream,
            &flag,
            old_flag.unwrap_or(0),
            old_flag.is_some() && !all_finite(&before),
        );
        Ok(())
    });
}

#[test]
fn alignment_changes_no_bit() -> Outcome {
    let stream = stream();
    staggered::<2>(&[DType::F64, DType::F32, DType::F16, DType::Bf16], |shapes, values| {
        let [x, mut out] = [0, 1].map(|role| values.list(&stream, shapes, role, false));
        into(&stream, Scale::new(0.3), &x, &mut out)?;
        Ok(out[0].read(&stream))
    })
}

#[test]
fn a_result_is_flagged_exactly_when_its_type_cannot_hold_it() -> Outcome {
    let stream = stream();
    let cases = [
        (DType::F16, 60_000.0, 2.0, DType::F16, true),
        (DType::F32, 65_519.0, 1.0, DType::F16, false),
        (DType::F32, -65_520.0, 1.0, DType::F16, true),
        (DType::F32, 3.39e38, 1.0, DType::Bf16, false),
        (DType::F32, 3.4e38, 1.0, DType::Bf16, true),
        (DType::F32, 3e38, 2.0, DType::F32, true),
        (DType::F64, 1e300, 2.0, DType::F64, false),
        (DType::F64, 1e308, 2.0, DType::F64, true),
    ];
    for (from, value, factor, to, overflows) in cases {
        let (x, mut out) = (tensors(&stream, from, &[&[value]]), tensors(&stream, to, &[&[0.0]]));
        let mut flag = Guarded::i32(&stream, 0);
        into(&stream, Scale::new(factor).overflow(&mut flag), &x, &mut out)?;
        assert_eq!(out[0].scalar(&stream).is_infinite(), overflows, "{value} as {to}");
        assert_flag(&stream, &flag, 0, overflows);
    }
    Ok(())
}

#[test]
fn ties_round_to_even() -> Outcome {
    let stream = stream();
    for (dtype, ulp) in [(DType::F16, 2_f64.powi(-10)), (DType::Bf16, 2_f64.powi(-7))] {
        // Long enough for both a wide store and a tail.
        let above_one = |ulps: [f64; 3]| ulps.map(|ulps| 1.0 + ulps * ulp).repeat(3);
        let x = tensors(&stream, DType::F32, &[&above_one([0.5, 1.5, 0.5001])]);
        let mut out = [Guarded::output(&stream, dtype, 9)];
        into(&stream, Scale::new(1.0), &x, &mut out)?;
        assert_eq!(out[0].read(&stream), above_one([0.0, 2.0, 1.0]));
    }
    Ok(())
}

#[test]
fn subnormals_and_every_digit_of_f64_survive() -> Outcome {
    let stream = stream();
    let cases = [
        (DType::F32, 2_f64.powi(-140)),
        (DType::F16, 2_f64.powi(-23)),
        (DType::Bf16, 2_f64.powi(-130)),
        (DType::F64, 1.0 + f64::EPSILON),
    ];
    for (dtype, value) in cases {
        let mut x = tensors(&stream, dtype, &[&[value; 9]]);
        in_place(&stream, Scale::new(0.5), &mut x)?;
        assert_eq!(x[0].read(&stream), scaled(&[value; 9], 0.5));
    }
    Ok(())
}

#[test]
fn a_norm_that_overflows_is_flagged_though_every_element_is_finite() -> Outcome {
    let stream = stream();
    let mut x = tensors(&stream, DType::F32, &[&[1e20]]);
    let (mut flag, mut total) = (Guarded::i32(&stream, 0), Guarded::f32(&stream, &[0.0]));
    in_place(&stream, Scale::new(1e-20).total_norm(&mut total).overflow(&mut flag), &mut x)?;
    assert_list_close(&stream, &x, |_| vec![1.0]);
    assert_eq!((total.scalar(&stream), flag.scalar(&stream)), (f64::INFINITY, 1.0));
    Ok(())
}
