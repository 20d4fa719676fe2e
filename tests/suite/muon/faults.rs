//! Faults that other libraries' Muons have had.

use fusedstep::{DType, LossScale, MatrixLayout, Muon, NewtonSchulz, Optimizer, State};

use super::reference::{self, *};
use super::run::*;
use crate::support::*;

const SHAPE: [usize; 2] = [6, 20];

fn matrix_and_head(dtype: DType) -> [Spec<'static>; 2] {
    [("w", &SHAPE, dtype.into()), ("head", &[2, 2], dtype.into())]
}

#[test]
fn normalising_does_not_overwrite_the_momentum() -> Outcome {
    let specs = matrix_and_head(DType::Bf16);
    let mut run = Run::split(stream(), quick().nesterov(false), &specs, |options| options)?;
    let grads = [120, 4].map(|len| Values::new(0).tensor(&run.stream, DType::Bf16, len));
    let before = grads[0].read(&run.stream);
    run.optimizer.step(&run.stream, updates(&mut run.params, &grads))?;
    let expected: Vec<_> = before.iter().map(|grad| 0.05 * grad).collect();
    assert_close_at(0.0, "M", DType::F32, &run.state("w", State::Momentum), &expected);
    assert_same_bits("the gradient", &grads[0].read(&run.stream), &before);
    Ok(())
}

#[test]
fn an_overflow_in_either_group_changes_no_state() -> Outcome {
    let new = || {
        Run::split(stream(), quick(), &matrix_and_head(DType::F16), |options| {
            options.loss_scale(LossScale::fixed(4.0))
        })
    };
    let (mut run, mut unharmed) = (new()?, new()?);
    for spoiled in 0..2 {
        let mut grads = run.grads(spoiled as u64);
        unharmed.step(&grads)?;
        run.step(&grads)?;
        grads[spoiled][3] = f64::INFINITY;
        run.step(&grads)?;
        assert!(run.optimizer.wait_report(&run.stream)?.skipped);
        for state in [State::Momentum, State::MasterWeights] {
            assert_same_bits(state.name(), &run.state("w", state), &unharmed.state("w", state));
        }
        assert_same_bits("the weights", &run.weights(), &unharmed.weights());
    }
    Ok(())
}

#[test]
fn the_gradient_is_unscaled_and_clipped_and_the_update_is_not() -> Outcome {
    let mut run = Run::split(stream(), quick(), &matrix_and_head(DType::F32), |options| {
        options.loss_scale(LossScale::fixed(8.0)).clip_global_norm(0.01)
    })?;
    let (grads, start) = (run.grads(0), matrix(SHAPE, &run.params[0].read(&run.stream)));
    run.step(&grads)?;
    let norm = grads.concat().iter().map(|grad| grad * grad).sum::<f64>().sqrt() / 8.0;
    let reported = run.optimizer.wait_report(&run.stream)?.grad_norm;
    assert_close("the norm", DType::F32, &[reported.into()], &[norm]);

    let clipped = matrix(SHAPE, &grads[0]) * (0.01 / (norm + 1e-6) / 8.0);
    let (mut weight, mut momentum) = (start.clone(), 0.0 * &start);
    reference::step(&quick(), [&mut weight, &mut momentum], &clipped);
    assert_close_at(0.0, "M", DType::F32, &run.state("w", State::Momentum), &flat(&momentum));
    let moved = matrix(SHAPE, &run.params[0].read(&run.stream)) - &start;
    assert!(distance(&moved, &(weight - &start)) < 0.003);
    Ok(())
}

/// Powers of two, so that the bits must be the same. The squares of the least underflow in `f32`,
/// and the least and the greatest are far outside `f16`.
#[test]
fn the_gradients_size_does_not_matter_above_epsilon() {
    let (settings, u) = (quick().epsilon(1e-35), gaussian(&mut Values::new(0), SHAPE));
    let expected = flat(&update_of_matrix(&settings, &u));
    for exponent in [-90, -40, 50] {
        let found = update_of_matrix(&settings, &(2_f64.powi(exponent) * &u));
        assert_same_bits(format!("at 2^{exponent}"), &flat(&found), &expected);
    }
}

#[test]
fn epsilon_is_a_floor_under_the_norm() {
    let u = 2_f64.powi(-30) * gaussian(&mut Values::new(0), SHAPE);
    let expected = exact(&quick(), &u);
    assert!(distance(&expected, &exact(&quick().epsilon(1e-30), &u)) > 0.1);
    assert!(distance(&update_of_matrix(&quick(), &u), &expected) < 0.003);
}

#[test]
fn a_flat_buffer_is_refused_for_having_no_shape() {
    let stream = stream();
    let weight = Guarded::f32(&stream, &[0.0; 6]);
    let built = Optimizer::builder(&stream).group("all", quick(), [("w", &weight)]).build();
    assert_refused!(built, NoMatrix, "`w`", "no shape", "with_shape");
}

#[test]
fn a_convolution_is_scaled_by_its_outputs_and_all_its_other_axes() {
    let u = gaussian(&mut Values::new(0), [256, 9]);
    let settings = quick().layout("w", MatrixLayout::convolution());
    let found = matrix([256, 9], &update_of(&settings, &[256, 1, 3, 3], &flat(&u)));
    assert!(distance(&found, &((256.0_f64 / 9.0).sqrt() * exact(&settings, &u))) < 0.003);
}

#[test]
fn the_matrices_of_a_stack_do_not_mix() {
    let mut u = Values::new(0).signed(3 * 120);
    u[..120].iter_mut().for_each(|x| *x *= 1e6);
    let alone: Vec<_> = u.chunks(120).flat_map(|u| update_of(&quick(), &SHAPE, u)).collect();
    let stacked = update_of(&quick().layout("w", MatrixLayout::stack()), &[3, 6, 20], &u);
    assert_same_bits("the update", &stacked, &alone);
}

#[test]
fn a_zero_gradient_only_decays() -> Outcome {
    let mut run = Run::single(Muon::new(0.5).weight_decay(0.5), &[2, 3], &[2.0; 6])?;
    run.step(&[vec![0.0; 6]])?;
    assert_same_bits("the weights", &run.weights(), &[1.5; 6]);
    Ok(())
}

#[test]
fn without_nesterov_the_direction_is_the_momentums() -> Outcome {
    let settings = quick().lr(1.0).weight_decay(0.0).nesterov(false);
    let mut run = Run::single(settings.clone(), &SHAPE, &[0.0; 120])?;
    run.step(&run.grads(0))?;
    let before = matrix(SHAPE, &run.weights());
    run.step(&run.grads(1))?;
    let expected = exact(&settings, &matrix(SHAPE, &run.state("w", State::Momentum)));
    assert!(distance(&(before - matrix(SHAPE, &run.weights())), &expected) < 0.003);
    Ok(())
}

#[test]
fn the_plain_form_can_be_chosen() {
    let u = gaussian(&mut Values::new(0), SHAPE);
    let [gram, plain] = [NewtonSchulz::Gram, NewtonSchulz::Plain]
        .map(|form| update_of_matrix(&quick().ns_form(form), &u));
    assert!(gram != plain && distance(&plain, &exact(&quick(), &u)) < 0.003);
}
