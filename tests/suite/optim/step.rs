//! The mixed-precision step, for every algorithm.

use std::collections::HashMap;
use std::iter::zip;

use fusedstep::{DType, LossScale, Report, State, Stream};
use proptest::collection::vec;
use proptest::option;
use proptest::prelude::*;
use proptest::sample::select;

use crate::reference::{Scaler, clip_factor, l2, scaled};
use crate::support::*;

for_each_algorithm!(
    matches_the_reference,
    an_overflow_anywhere_changes_nothing_anywhere,
    new_gradient_addresses_change_no_bit_and_allocate_nothing,
);

fn any_scaling() -> impl Strategy<Value = Option<LossScale>> {
    prop_oneof![
        1 => Just(None),
        1 => select(&[0.5, 100.0]).prop_map(|scale| Some(LossScale::fixed(scale))),
        2 => lively_scale().prop_map(Some),
    ]
}

/// Each step is checked from the state that the device had before it, so errors do not build up.
fn matches_the_reference<A: Subject>() {
    let stream = stream();
    let max_norm = option::of(prop_oneof![0.1..1.0, 1.0..60.0]);
    let cases = (shapes::<2>(COMPUTED_IN_F32), vec(A::arbitrary(), 1..4), any_scaling(), max_norm);
    for_all(30, cases, |(shapes, mut groups, scaling, max_norm), values| {
        let params = values.list(&stream, &shapes, 0, false);
        let mut model = Model::new(&stream, &groups, params, |builder| match scaling {
            Some(scaling) => builder.clip_global_norm(max_norm).loss_scale(scaling),
            None => builder.clip_global_norm(max_norm),
        });
        let group_count = groups.len();
        let group = |index| group_of(index, shapes.len(), group_count);
        let mut before = model.snapshot(&stream);
        for (index, parameter) in before.iter().enumerate() {
            assert_fresh(parameter, groups[group(index)]);
        }
        let mut scaler = Scaler::new(scaling.unwrap_or(LossScale::fixed(1.0)));
        let (mut counts, mut applied) = (vec![0; shapes.len()], 0);

        for round in 1..=5 {
            change_settings(&stream, &mut model, &mut groups, values)?;
            let grads = random_grads(&stream, &shapes, scaler.scale, values);
            let stored = read_grads(&stream, &grads);
            model.step(&stream, &grads)?;
            let (report, after) = (model.report(&stream), model.snapshot(&stream));
            assert_same_bits("gradients", &read_grads(&stream, &grads).concat(), &stored.concat());

            let norm = l2(&stored.concat()) / scaler.scale;
            let clip = max_norm.map_or(1.0, |limit| clip_factor(norm, limit, A::ADDED_TO_NORM));
            for (index, found) in after.iter().enumerate() {
                let what = format!("parameter {index} in round {round}");
                if grads[index].is_none() || !norm.is_finite() {
                    found.assert_same_bits(what, &before[index]);
                    continue;
                }
                counts[index] += 1;
                let grad = scaled(&stored[index], clip / scaler.scale);
                found.assert_close(
                    what,
                    &groups[group(index)].apply(counts[index], &before[index], &grad),
                );
            }
            applied += u64::from(norm.is_finite());
            scaler.update(!norm.is_finite());
            assert_eq!(model.optimizer.step_counts(&stream)?, counts);
            assert_report(report, (applied, round - applied), norm, scaler.scale);
            assert_eq!(model.optimizer.loss_scale().to_vec(&stream)?, [report.loss_scale]);
            before = after;
        }
        Ok(())
    });
}

/// Checks that state starts at zero, and that only half precision has master weights.
fn assert_fresh(parameter: &Parameter, settings: impl Subject) {
    let len = |state| if state == State::RunningNorm { 1 } else { parameter.values.len() };
    let mut states: HashMap<_, _> =
        settings.states().into_iter().map(|state| (state, vec![0.0; len(state)])).collect();
    if parameter.dtype != DType::F32 {
        states.insert(State::MasterWeights, parameter.values.clone());
    }
    assert_eq!(parameter.states, states);
}

/// Sometimes sets the learning rate of all groups, and sometimes the settings of one.
fn change_settings<A: Subject>(
    stream: &Stream,
    model: &mut Model<A>,
    groups: &mut [A],
    values: &mut Values,
) -> Outcome {
    let rates = values.within(0.02..0.2, 2);
    if values.chance(0.3) {
        for group in 0..groups.len() {
            model.optimizer.set_group_lr(stream, &format!("group{group}"), rates[1])?;
        }
        model.optimizer.set_lr(stream, rates[0])?;
        groups.iter_mut().for_each(|settings| *settings = settings.at_lr(rates[0]));
    }
    if values.chance(0.3) {
        let group = values.index(groups.len());
        groups[group] = groups[group].at_lr(rates[1]).at_decay_rate(rates[0]);
        model.optimizer.set_settings(stream, &format!("group{group}"), groups[group])?;
    }
    for (group, settings) in groups.iter().enumerate() {
        assert_eq!(model.optimizer.settings(&format!("group{group}"))?, *settings);
    }
    Ok(())
}

/// Some are missing, some change type from step to step, and sometimes one overflows.
fn random_grads(
    stream: &Stream,
    shapes: &Shapes<2>,
    scale: f64,
    values: &mut Values,
) -> Vec<Option<Guarded>> {
    let mut lists: Vec<_> = shapes
        .iter()
        .map(|(len, _)| values.chance(0.8).then(|| values.within(-scale..scale, *len)))
        .collect();
    if values.chance(0.25) {
        values.poison(lists.iter_mut().flatten());
    }
    let grad = |((_, at), list): (&(_, [Placement; 2]), Option<Vec<_>>)| {
        Some(Guarded::new(stream, at[values.index(2)], &list?))
    };
    zip(shapes, lists).map(grad).collect()
}

fn read_grads(stream: &Stream, grads: &[Option<Guarded>]) -> Vec<Vec<f64>> {
    grads.iter().map(|grad| grad.as_ref().map_or(vec![], |grad| grad.read(stream))).collect()
}

fn assert_report(report: Report, applied_and_skipped: (u64, u64), norm: f64, scale: f64) {
    assert_eq!((report.step, report.skipped_steps), applied_and_skipped);
    assert_eq!((report.skipped, f64::from(report.loss_scale)), (!norm.is_finite(), scale));
    assert_close_at(0.0, "the norm", DType::F32, &[report.grad_norm.into()], &[norm]);
}

/// The twin never sees the overflow, so it also shows that the next step is still the first.
fn an_overflow_anywhere_changes_nothing_anywhere<A: Subject>() -> Outcome {
    let stream = stream();
    for scaling in [None, Some(LossScale::dynamic().initial(2.0).hysteresis(2))] {
        let [mut model, mut twin] = [(); 2].map(|()| {
            let params = tensors(&stream, DType::Bf16, &[&[1.0; 9], &[0.5; 3]]);
            Model::new(&stream, &[A::typical(); 2], params, |builder| match scaling {
                Some(scaling) => builder.loss_scale(scaling),
                None => builder,
            })
        });
        // The last is finite, but its square is not.
        for bad in [f64::INFINITY, f64::NAN, 1e30] {
            let grads = [&[1.0; 9][..], &[1.0, 1.0, bad]].map(|g| Some(Guarded::f32(&stream, g)));
            model.step(&stream, &grads)?;
            assert!(model.report(&stream).skipped);
            assert_same_parameters(&model.snapshot(&stream), &twin.snapshot(&stream));

            assert_eq!(model.step_with(&stream, 1.0).step, twin.step_with(&stream, 1.0).step);
            assert_same_parameters(&model.snapshot(&stream), &twin.snapshot(&stream));
        }
    }
    Ok(())
}

fn new_gradient_addresses_change_no_bit_and_allocate_nothing<A: Subject>() -> Outcome {
    let stream = Stream::new(&private_device())?;
    let [mut model, mut twin] =
        [(); 2].map(|()| Model::mixed(&stream, A::typical(), |builder| builder));
    let mut values = Values::new(1);
    let rounds: Vec<_> = (0..4).map(|_| model.random_grads(&stream, &mut values)).collect();
    let mut fixed = model.random_grads(&stream, &mut values);

    let allocated = stream.device().allocated_bytes();
    for grads in &rounds {
        model.optimizer.set_lr(&stream, 0.1)?;
        model.step(&stream, grads)?;
        assert_eq!(stream.device().allocated_bytes(), allocated);
    }
    for grads in &rounds {
        zip(fixed.iter_mut().flatten(), read_grads(&stream, grads))
            .for_each(|(g, new)| g.write(&stream, &new));
        twin.step(&stream, &fixed)?;
    }
    model.assert_same(&stream, &mut twin);
    Ok(())
}
