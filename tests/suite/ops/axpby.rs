//! Weighted sums.

use std::iter::zip;

use fusedstep::ops::{Axpby, AxpbyTensors, Checked};
use fusedstep::{DType, Stream};
use proptest::option;
use proptest::sample::select;

use crate::reference::{self, all_finite};
use crate::support::*;

const X: usize = 0;
const Y: usize = 1;
const OUT: usize = 2;

/// Writes the sums to `lists[target]`.
fn run(stream: &Stream, axpby: Axpby<'_>, lists: &mut [Vec<Guarded>; 3], target: usize) -> Outcome {
    let [x, y, out] = lists;
    let mut plan = plan_for(stream, x);
    let list = zip(zip(x, y), out).map(|((x, y), out)| match target {
        X => AxpbyTensors::over_x(x, &*y),
        Y => AxpbyTensors::over_y(&*x, y),
        _ => AxpbyTensors::new(&*x, &*y, out),
    });
    axpby.run(stream, &mut plan, list)
}

#[test]
fn matches_the_reference() {
    let stream = stream();
    let weights = [Argument::within(-2.0..2.0), Argument::within(-2.0..2.0)];
    let check = option::weighted(0.8, select(&[Checked::X, Checked::Y, Checked::Both]));
    let cases =
        (shapes::<3>(COMPUTED_IN_F32), weights, check, flag_value(), 0..3_usize, 0..3_usize);
    for_all(120, cases, |(shapes, [a, b], check, old_flag, target, poisoned), values| {
        let mut lists =
            [X, Y, OUT].map(|role| values.list(&stream, &shapes, role, role == poisoned));
        let before = lists.each_ref().map(|list| read_all(&stream, list));
        let (weights, mut flag) =
            ([a, b].map(|w| w.place(&stream)), Guarded::i32(&stream, old_flag));
        let mut axpby = Axpby::new(&weights[0], &weights[1]);
        if let Some(check) = check {
            axpby = axpby.overflow(&mut flag, check);
        }
        run(&stream, axpby, &mut lists, target)?;

        let exact =
            |index: usize| reference::axpby(a.value, &before[X][index], b.value, &before[Y][index]);
        assert_list_close(&stream, &lists[target], exact);
        for role in [X, Y, OUT].into_iter().filter(|&role| role != target) {
            assert_unchanged(&stream, &lists[role], &before[role]);
        }
        let checked: &[usize] = match check {
            None => &[],
            Some(Checked::X) => &[X],
            Some(Checked::Y) => &[Y],
            Some(_) => &[X, Y],
        };
        assert_flag(
            &stream,
            &flag,
            old_flag,
            checked.iter().any(|&role| !all_finite(&before[role])),
        );
        Ok(())
    });
}

#[test]
fn alignment_changes_no_bit() -> Outcome {
    let stream = stream();
    staggered::<3>(COMPUTED_IN_F32, |shapes, values| {
        let mut lists = [X, Y, OUT].map(|role| values.list(&stream, shapes, role, false));
        run(&stream, Axpby::new(0.3, -0.7), &mut lists, OUT)?;
        Ok(lists[OUT][0].read(&stream))
    })
}

#[test]
fn both_products_are_formed_and_the_result_is_not_checked() -> Outcome {
    let stream = stream();
    let mut lists = [[f64::INFINITY, 1.0], [1.0, 60_000.0], [0.0; 2]]
        .map(|values| tensors(&stream, DType::F16, &[&values]));
    let mut flag = Guarded::i32(&stream, 0);
    run(&stream, Axpby::new(0.0, 2.0).overflow(&mut flag, Checked::Y), &mut lists, OUT)?;
    assert_same_bits("out", &lists[OUT][0].read(&stream), &[f64::NAN, f64::INFINITY]);
    assert_flag(&stream, &flag, 0, false);
    Ok(())
}
