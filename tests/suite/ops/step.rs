//! One update by each algorithm.

use fusedstep::ops::Step;
use fusedstep::{Adagrad, Adam, DType, Lamb, NormType, NovoGrad, Sgd, State, Stream};
use proptest::prelude::*;

use super::step_list::{Controls, ROLES, StepList};
use crate::reference::Rule;
use crate::support::*;

for_each_algorithm!(
    matches_the_reference,
    alignment_changes_no_bit,
    a_global_norm_that_is_not_finite_skips_before_any_write,
    a_step_number_below_one_on_the_device_skips,
    a_zero_gradient_on_zero_state_stays_finite_in_f16,
);

fn matches_the_reference<A: Subject>() {
    let stream = stream();
    let cases = (shapes_or_f64::<ROLES>(A::TAKES_F64), Controls::<A>::arbitrary(), any::<bool>());
    for_all(100, cases, |(shapes, mut controls, masters), values| {
        // The clipping factor is an `f32`, like the norm that it comes from.
        if shapes.iter().any(|(_, at)| at[0].dtype == DType::F64) {
            controls.clip = None;
        }
        let mut list = StepList::random(&stream, &shapes, &controls.states(), masters, values);
        let (before, grads) = (list.snapshot(&stream), list.grads(&stream));
        controls.run(&stream, shapes.len(), |step| list.run(&stream, step))?;

        assert_eq!(list.grads(&stream), grads);
        if controls.skips() {
            assert_same_parameters(&list.snapshot(&stream), &before);
            return Ok(());
        }
        for (index, found) in list.snapshot(&stream).iter().enumerate() {
            let grad = controls.gradient(&grads[index]);
            let exact = controls.settings_of(index).apply(controls.t, &before[index], &grad);
            found.assert_close(format_args!("parameter {index}"), &exact);
        }
        Ok(())
    });
}

fn alignment_changes_no_bit<A: Subject>() -> Outcome {
    let (stream, settings) = (stream(), A::typical());
    let dtypes = [DType::F32, DType::F16, DType::Bf16, DType::F64];
    staggered::<ROLES>(&dtypes[..3 + usize::from(A::TAKES_F64)], |shapes, values| {
        let masters = shapes[0].1[0].dtype == DType::Bf16;
        let mut list = StepList::random(&stream, shapes, &settings.states(), masters, values);
        list.run(&stream, Step::new(settings, 3))?;
        let Parameter { values, mut states, .. } = list.snapshot(&stream).remove(0);
        Ok(EVERY_STATE
            .iter()
            .filter_map(|state| states.remove(state))
            .flatten()
            .chain(values)
            .collect())
    })
}

/// Checks that `step` writes nothing.
fn assert_skips<A: Subject>(stream: &Stream, step: Step<'_, A>) -> Outcome {
    let mut list = StepList::fresh(stream, A::typical(), DType::F32, &[1.0; 5], &[1.0; 5]);
    let before = list.snapshot(stream);
    list.run(stream, step)?;
    assert_same_parameters(&list.snapshot(stream), &before);
    Ok(())
}

fn a_global_norm_that_is_not_finite_skips_before_any_write<A: Subject>() -> Outcome {
    let stream = stream();
    for norm in [f64::INFINITY, f64::NAN] {
        let (norm, mut flag) = (Guarded::f32(&stream, &[norm]), Guarded::i32(&stream, 0));
        assert_skips(
            &stream,
            Step::new(A::typical(), 1).clip(&norm, 1.0).skip_or_raise(&mut flag),
        )?;
        assert_flag(&stream, &flag, 0, true);
    }
    Ok(())
}

fn a_step_number_below_one_on_the_device_skips<A: Subject>() -> Outcome {
    let stream = stream();
    [0, -1].into_iter().try_for_each(|t| {
        assert_skips(&stream, Step::new(A::typical(), Guarded::i32(&stream, t).view::<i32>()))
    })
}

/// One step from zero state, and what the reference makes of it.
fn first_step<A: Subject>(settings: A, dtype: DType, p: f64, g: f64) -> [Parameter; 2] {
    let stream = stream();
    let mut list = StepList::fresh(&stream, settings, dtype, &[p], &[g]);
    let exact = settings.stateless().apply(1, &list.snapshot(&stream)[0], &list.grads(&stream)[0]);
    list.run(&stream, Step::new(settings, 1)).unwrap();
    [list.snapshot(&stream).remove(0), exact]
}

fn a_zero_gradient_on_zero_state_stays_finite_in_f16<A: Subject>() {
    let [found, _] = first_step(A::typical().at_decay_rate(0.0), DType::F16, 1.0, 0.0);
    assert_eq!(found.values, [1.0]);
}

#[test]
fn state_keeps_what_half_precision_would_lose() {
    let cases = [
        (first_step(Adam::new(0.1), DType::F16, 1.0, 1e-4), State::SecondMoment),
        (first_step(Lamb::new(0.1), DType::F16, 1.0, 1e-4), State::SecondMoment),
        (first_step(Adagrad::new(0.1), DType::F16, 1.0, 1e-4), State::SumOfSquares),
        (first_step(Adagrad::new(0.1), DType::F16, 1.0, 1e4), State::SumOfSquares),
    ];
    // This is close enough to tell 1 − β₂ formed in f64 from one formed in f32.
    for ([found, exact], state) in cases {
        assert_close_at(
            0.0,
            state.name(),
            DType::F32,
            &found.states[&state],
            &exact.states[&state],
        );
    }
}

#[test]
fn sgd_rounds_a_half_precision_parameter_once() {
    // `lr·g` alone would round to 2⁻¹¹, and the sum would then be a tie that rounds down.
    let [found, _] = first_step(Sgd::new(1.0003), DType::F16, 1.0, -(2_f64.powi(-11)));
    assert_eq!(found.values, [1.0 + 2_f64.powi(-10)]);
}

#[test]
fn nesterov_momentum_goes_with_any_dampening_and_does_nothing_without_momentum() -> Outcome {
    let stream = stream();
    for (momentum, expected) in [(0.5, 0.375), (0.0, 0.5)] {
        let sgd = Sgd::new(0.5).momentum(momentum).dampening(0.5).nesterov(true);
        let mut list = StepList::fresh(&stream, sgd, DType::F32, &[1.0], &[1.0]);
        list.run(&stream, Step::new(sgd, 2))?;
        assert_eq!(list.snapshot(&stream)[0].values, [expected]);
    }
    Ok(())
}

#[test]
fn lamb_has_no_trust_ratio_where_a_norm_is_zero() {
    let [at_zero, _] = first_step(Lamb::new(0.1), DType::F32, 0.0, 1.0);
    assert_close("p", DType::F32, &at_zero.values, &[-0.1]);
    let [still, _] =
        first_step(Lamb::new(0.1).at_decay_rate(0.0).always_adapt(true), DType::F32, 1.0, 0.0);
    assert_eq!(still.values, [1.0]);
}

/// Steps with a NaN among the gradients, which must raise the flag.
fn step_on_nan<A: Subject>(settings: A) -> Parameter {
    let stream = stream();
    let mut list = StepList::fresh(&stream, settings, DType::F32, &[1.0; 3], &[1.0, f64::NAN, 2.0]);
    let mut flag = Guarded::i32(&stream, 0);
    list.run(&stream, Step::new(settings, 1).skip_or_raise(&mut flag)).unwrap();
    assert_flag(&stream, &flag, 0, true);
    list.snapshot(&stream).remove(0)
}

#[test]
fn nan_reaches_the_norms_of_novograd_and_lamb_and_raises_the_flag() {
    for norm_type in [NormType::L2, NormType::Max] {
        let after = step_on_nan(NovoGrad::new(0.1).norm_type(norm_type));
        assert!(after.states[&State::RunningNorm][0].is_nan(), "{norm_type:?}");
    }
    assert!(step_on_nan(Lamb::new(0.1)).values[1].is_nan());
}

#[test]
fn lamb_finds_the_norms_of_a_tensor_with_hundreds_of_chunks() -> Outcome {
    let (stream, lamb, mut values) = (stream(), Lamb::new(0.1), Values::new(0));
    let [p, g] = [(); 2].map(|()| values.signed(1000));
    // Repeating a tensor leaves its trust ratio as it is, so a short reference will do.
    let short = StepList::fresh(&stream, lamb, DType::F32, &p, &g);
    let exact = lamb.apply(1, &short.snapshot(&stream)[0], &short.grads(&stream)[0]);
    let copies = 256 * 8192 / 1000 + 1;
    let mut long = StepList::fresh(&stream, lamb, DType::F32, &p.repeat(copies), &g.repeat(copies));
    long.run(&stream, Step::new(lamb, 1))?;
    assert_close(
        "p",
        DType::F32,
        &long.entries[0].param.read(&stream),
        &exact.values.repeat(copies),
    );
    Ok(())
}
