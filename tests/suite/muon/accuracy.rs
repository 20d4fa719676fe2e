//! The direction and whole steps, against `f64`.

use fusedstep::{AdjustLr, DType, Muon, NewtonSchulz, State};

use super::reference::{self, *};
use super::run::*;
use crate::support::*;

/// The error of five rounds in `f16`, on a matrix that is far from singular. PyTorch's is 0.012.
const CLOSE: f64 = 0.006;

#[track_caller]
fn assert_near_exact(settings: &Muon, u: &Matrix) {
    let expected = adjustment(settings, u) * exact(settings, u);
    let error = distance(&update_of_matrix(settings, u), &expected);
    assert!(error < CLOSE, "the error is {error} for {:?} with {settings:?}", u.shape());
}

#[test]
fn a_diagonal_gradient_gives_the_known_step() -> Outcome {
    let mut run = Run::single(Muon::new(0.1), &[2, 2], &[1.0, 0.0, 0.0, 1.0])?;
    run.step(&[vec![3.0, 0.0, 0.0, 4.0]])?;
    assert_close("M", DType::F32, &run.state("w", State::Momentum), &[0.15, 0.0, 0.0, 0.2]);
    let expected = matrix([2, 2], &[0.917712, 0.0, 0.0, 0.878080]);
    assert!(distance(&matrix([2, 2], &run.weights()), &expected) < 1e-3);
    Ok(())
}

/// Without rounding, Polar Express takes these singular values to those.
#[test]
fn polar_express_has_its_published_values() {
    let settings = Muon::new(1.0).ns_coefficients(Muon::POLAR_EXPRESS);
    let u = matrix([2, 3], &[0.6, 0.0, 0.0, 0.0, 0.8, 0.0]);
    let expected = matrix([2, 3], &[1.105790, 0.0, 0.0, 0.0, 1.123382, 0.0]);
    assert!(distance(&exact(&settings, &u), &expected) < 1e-6);
    assert_near_exact(&settings, &gaussian(&mut Values::new(0), [6, 20]));
}

#[test]
fn every_orientation_is_near_f64() {
    let mut values = Values::new(0);
    for shape in [[1, 1], [1, 9], [9, 1], [7, 7], [5, 27], [27, 5], [65, 72], [72, 65]] {
        assert_near_exact(&quick(), &gaussian(&mut values, shape));
    }
    for shape in [[5, 27], [27, 5]] {
        assert_near_exact(&quick().portable(true), &gaussian(&mut values, shape));
    }
    assert_near_exact(&quick().ns_steps(1).portable(true), &gaussian(&mut values, [129, 129]));
}

/// Orders on both sides of each tile's size, and several tiles of each kind.
#[cfg(feature = "cuda")]
#[test]
fn every_tile_is_near_f64() {
    let mut values = Values::new(0);
    for order in [64, 128, 129, 192, 193, 256, 257, 500] {
        for shape in [[order, order], [order, order + 67], [order + 136, order]] {
            let u = gaussian(&mut values, shape);
            let expected = adjustment(&quick(), &u) * exact(&quick(), &u);
            for portable in [false, true] {
                let error = distance(&update_of_matrix(&quick().portable(portable), &u), &expected);
                assert!(error < CLOSE, "the error is {error} for {shape:?}, portable: {portable}");
            }
        }
    }
}

#[test]
fn any_number_of_rounds_is_near_f64() {
    let u = gaussian(&mut Values::new(0), [6, 20]);
    for rounds in [0, 1, 3, 4] {
        assert_near_exact(&Muon::new(1.0).ns_steps(rounds), &u);
    }
    let mut rounds = vec![Muon::CLASSIC[0]; 8];
    rounds.extend([[2.0, -1.5, 0.5]; 2]);
    assert_near_exact(&Muon::new(1.0).ns_steps(10).ns_coefficients(rounds), &u);
}

/// Decaying spectra are what show a missing restart, in the error and in the largest singular value.
#[test]
fn the_direction_is_no_further_from_f64_than_pytorchs() {
    let shape = if cfg!(feature = "cuda") { [200, 512] } else { [32, 64] };
    let mut values = Values::new(0);
    let inputs = [
        ("Gaussian", gaussian(&mut values, shape)),
        ("1/i", with_spectrum(&mut values, shape, |i, _| 1.0 / (i + 1.0))),
        ("geometric", with_spectrum(&mut values, shape, |i, n| 1e-4_f64.powf(i / n))),
        ("rank 4", with_spectrum(&mut values, shape, |i, _| f64::from(i < 4.0))),
        ("rank 1", with_spectrum(&mut values, shape, |i, _| f64::from(i < 1.0))),
    ];
    let classic = Muon::new(1.0);
    let polar = classic.clone().ns_coefficients(Muon::POLAR_EXPRESS);
    for settings in [classic.clone().ns_form(NewtonSchulz::Plain), classic, polar] {
        for (name, u) in &inputs {
            let (ours, expected) = (update_of_matrix(&settings, u), exact(&settings, u));
            let errors = [&ours, &as_pytorch(&settings, u)].map(|found| distance(found, &expected));
            assert!(errors[0] < errors[1], "{name}: {errors:?} with {settings:?}");
            assert!(
                (0.6..1.25).contains(&spectral_norm(&ours)),
                "{name}: {}",
                spectral_norm(&ours)
            );
        }
    }
}

/// The staging scale is guessed from a sample, which misses these entries.
#[test]
fn a_few_large_entries_among_tiny_ones_or_zeros_do_not_overflow() {
    for background in [0.0, 1e-9] {
        let mut u = background * gaussian(&mut Values::new(0), [24, 1000]);
        (u[[1, 2]], u[[20, 991]]) = (3e4, -4e4);
        assert_near_exact(&quick().ns_steps(1), &u.mapv(|x| f64::from(x as f32)));
    }
}

#[test]
fn steps_follow_the_reference_in_every_type_and_alignment() -> Outcome {
    let cases = [
        (DType::F32, 1, AdjustLr::Original, true, [20, 8]),
        (DType::Bf16, 0, AdjustLr::MatchRmsAdamw, false, [8, 24]),
        (DType::F16, 3, AdjustLr::SpectralUnclamped, true, [5, 19]),
    ];
    for (dtype, offset, adjust_lr, nesterov, shape) in cases {
        let settings = quick().adjust_lr(adjust_lr).nesterov(nesterov).momentum(0.8);
        let at = Placement { dtype, offset };
        let specs = [("w", &shape[..], at), ("head", &[1], at)];
        let mut run = Run::split(stream(), settings.clone(), &specs, |options| options)?;
        let start = matrix(shape, &run.params[0].read(&run.stream));
        let (mut weight, mut momentum) = (start.clone(), 0.0 * &start);
        let mut values = Values::new(0);
        for _ in 0..3 {
            let grads = [start.len(), 1].map(|len| values.tensor(&run.stream, at, len));
            run.optimizer.step(&run.stream, updates(&mut run.params, &grads))?;
            let grad = matrix(shape, &grads[0].read(&run.stream));
            reference::step(&settings, [&mut weight, &mut momentum], &grad);
        }
        assert_close("M", DType::F32, &run.state("w", State::Momentum), &flat(&momentum));
        let master = run.optimizer.read_master(&run.stream, "w", &run.params[0])?;
        let master: Vec<_> = master.into_iter().map(f64::from).collect();
        assert_close("the parameter", dtype, &run.params[0].read(&run.stream), &master);
        let error = distance(&(matrix(shape, &master) - &start), &(weight - &start));
        assert!(error < CLOSE, "{dtype}: {error}");
    }
    Ok(())
}
