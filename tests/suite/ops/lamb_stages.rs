//! LAMB in two calls.

use std::iter::zip;

use fusedstep::Lamb;
use fusedstep::ops::{LambStage1, LambStage1Tensors, LambStage2, LambStage2Tensors};
use proptest::option;

use super::step_list::{Controls, Entry, ROLES, StepList};
use crate::reference::{axpby, lamb_direction, lamb_step_size};
use crate::support::*;

#[test]
fn stage_1_matches_the_reference() {
    let stream = stream();
    let cases = (shapes::<ROLES>(COMPUTED_IN_F32), Controls::<Lamb>::arbitrary());
    for_all(60, cases, |(shapes, controls), values| {
        let mut list = StepList::random(&stream, &shapes, &controls.states(), false, values);
        let mut directions = values.list(&stream, &shapes, ROLES - 1, false);
        let (mut exact, grads) = (list.snapshot(&stream), list.grads(&stream));
        let (old_directions, mut plan) = (read_all(&stream, &directions), list.plan(&stream));
        let tensors = zip(&mut list.entries, &mut directions).map(|(entry, direction)| {
            let Entry { param, grad, states } = entry;
            let [(_, m), (_, v)] = &mut states[..] else { panic!("LAMB has two states") };
            LambStage1Tensors {
                param: (&*param).into(),
                grad: (&*grad).into(),
                first_moment: m.into(),
                second_moment: v.into(),
                direction: direction.into(),
            }
        });
        controls.run(&stream, shapes.len(), |step| {
            LambStage1::new(step).run(&stream, &mut plan, tensors)
        })?;

        let found = list.snapshot(&stream);
        assert_eq!(list.grads(&stream), grads);
        if controls.skips() {
            assert_same_parameters(&found, &exact);
            assert_unchanged(&stream, &directions, &old_directions);
            return Ok(());
        }
        for (index, exact) in exact.iter_mut().enumerate() {
            let (lamb, g) = (controls.settings_of(index), controls.gradient(&grads[index]));
            let u = lamb_direction(&lamb, controls.t, &exact.values, &g, &mut exact.states);
            let direction = &directions[index];
            assert_close("u", direction.dtype(), &direction.read(&stream), &u);
            found[index].assert_close(format_args!("parameter {index}"), exact);
            assert_eq!(found[index].values, exact.values);
        }
        Ok(())
    });
}

#[test]
fn stage_2_matches_the_reference() {
    let stream = stream();
    let options = (option::of(0.02..0.2_f32), option::of(flag_value()));
    let cases = (shapes::<2>(COMPUTED_IN_F32), Lamb::arbitrary(), options);
    for_all(60, cases, |(shapes, lamb, (device_lr, flag)), values| {
        let [mut params, directions] =
            [0, 1].map(|role| values.list(&stream, &shapes, role, false));
        let [p, u] = [&params, &directions].map(|list| read_all(&stream, list));
        let [p_norms, u_norms] = [(); 2].map(|()| {
            shapes.iter().map(|_| [0.0, 0.5, 0.75, 1.25][values.index(4)]).collect::<Vec<_>>()
        });
        let norms = [&p_norms, &u_norms].map(|norms| Guarded::f32(&stream, norms));
        let lr = device_lr.map(|lr| Guarded::f32(&stream, &[lr.into()]));
        let skip = flag.map(|value| Guarded::i32(&stream, value));

        let mut stage = LambStage2::new(lamb, &norms[0], &norms[1]);
        if let Some(lr) = &lr {
            stage = stage.device_lr(lr);
        }
        if let Some(flag) = &skip {
            stage = stage.skip_if(flag);
        }
        let tensors = zip(&mut params, &directions).map(|(param, direction)| LambStage2Tensors {
            param: param.into(),
            direction: direction.into(),
        });
        stage.run(&stream, &mut plan_for(&stream, &directions), tensors)?;

        assert_unchanged(&stream, &directions, &u);
        if flag.is_some_and(|value| value != 0) {
            assert_unchanged(&stream, &params, &p);
            return Ok(());
        }
        let lamb = device_lr.map_or(lamb, |lr| lamb.lr(lr.into()));
        assert_list_close(&stream, &params, |index| {
            axpby(1.0, &p[index], -lamb_step_size(&lamb, p_norms[index], u_norms[index]), &u[index])
        });
        Ok(())
    });
}
