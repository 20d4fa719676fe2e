//! Rounding is unbiased and repeatable, and small values survive it.

use fusedstep::StateFormat::{Bf16Moments, EightBit, Full};
use fusedstep::{Adam, Sgd};

use super::run::*;
use crate::support::*;

fn mean(values: &[f64]) -> f64 {
    values.iter().sum::<f64>() / values.len() as f64
}

#[test]
#[cfg_attr(not(feature = "cuda"), ignore = "slow")]
fn a_quarter_of_a_place_rounds_up_a_quarter_of_the_time_long() {
    const LEN: usize = 1 << 20;
    // With β₁ = 0, `m` is the gradient. Each pattern has a 1 for an element that rounded up.
    let patterns = |seed, steps| {
        let mut run = Run::ones(Adam::new(0.0).betas((0.0, 0.9)), Bf16Moments, seed, &[LEN; 2]);
        let mut step = |_| {
            run.model.step_with(&run.stream, 1.0 + 2_f64.powi(-9));
            let ups: Vec<_> = run.decoded().moments[0].iter().map(|m| (m - 1.0) * 128.0).collect();
            [ups[..LEN].to_vec(), ups[LEN..].to_vec()]
        };
        (0..steps).flat_map(&mut step).collect::<Vec<_>>()
    };
    let mut all = patterns(7, 2);
    assert!(patterns(7, 1) == all[..2], "one seed should repeat");
    all.extend(patterns(8, 1));
    for (index, pattern) in all.iter().enumerate() {
        assert!(pattern.iter().all(|&up| up == 0.0 || up == 1.0));
        assert!((mean(pattern) - 0.25).abs() < 0.002, "{} rounded up", mean(pattern));
        for other in &all[..index] {
            let both: Vec<_> = pattern.iter().zip(other).map(|(a, b)| a * b).collect();
            assert!((mean(&both) - 0.0625).abs() < 0.002, "two patterns are not independent");
        }
    }
}

#[test]
fn eight_bit_state_is_right_on_average() {
    const LEN: usize = 1 << 14;
    // The moments decay, and the weight moves, by far less than a code in each later step.
    let settings = Adam::adamw(1e-3).betas((0.99, 0.999)).epsilon(1e3);
    let [mut lossy, mut full] =
        [(EightBit, LEN), (Full, 1)].map(|(format, len)| Run::ones(settings, format, 0, &[len]));
    for run in [&mut lossy, &mut full] {
        for grad in [-3.0].into_iter().chain([0.0; 30]) {
            run.model.step_with(&run.stream, grad);
        }
    }
    let (found, exact) = (lossy.decoded(), full.decoded());
    // Without the later steps these would be off by 35%, 3% and 97%.
    let ratios = [
        mean(&found.moments[0]) / exact.moments[0][0],
        mean(&found.moments[1]) / exact.moments[1][0],
        (1.0 - mean(&found.master)) / (1.0 - exact.master[0]),
    ];
    assert!(ratios.iter().all(|ratio| (ratio - 1.0).abs() < 0.005), "{ratios:?}");
}

#[test]
#[cfg_attr(not(feature = "cuda"), ignore = "slow")]
fn updates_too_small_for_bf16_add_up_long() {
    let (decay, steps) = slow_decay();
    for format in COMPACT {
        let mut sgd = Run::ones(Sgd::new(1e-4), format, 0, &[1]);
        let mut adamw = Run::ones(decay, format, 0, &[1]);
        let [one, zero] = [1.0, 0.0].map(|grad| [Some(Guarded::f32(&sgd.stream, &[grad]))]);
        (0..1_000).for_each(|_| sgd.model.step(&sgd.stream, &one).unwrap());
        (0..steps).for_each(|_| adamw.model.step(&adamw.stream, &zero).unwrap());
        let found = [sgd.decoded().master[0], adamw.decoded().master[0]];
        assert!(
            (found[0] - 0.9).abs() < 1e-3 && (found[1] - 0.905).abs() < 3e-3,
            "{format:?}: {found:?}"
        );
    }
}

#[test]
fn blocks_of_zeros_stay_zeros() {
    for format in COMPACT {
        let mut run = Run::ones(Adam::new(0.1), format, 0, &[100]);
        let grad: Vec<_> =
            (0..100).map(|index| if (32..64).contains(&index) { 1.0 } else { 0.0 }).collect();
        (0..3).for_each(|_| run.step_on(&grad));
        let Decoded { master, moments } = run.decoded();
        for index in 0..100 {
            let untouched =
                (master[index], moments[0][index], moments[1][index]) == (1.0, 0.0, 0.0);
            assert_eq!(untouched, grad[index] == 0.0, "{format:?}: element {index}");
        }
    }
}

/// How far each of a block's elements moves in 20 steps, beside one with the gradient `outlier`.
/// Full state moves each by 0.2, except the last, which has no gradient.
fn moves_beside(outlier: f64) -> Vec<f64> {
    let mut run = Run::ones(Adam::new(0.01), EightBit, 0, &[32]);
    let grad = [&[outlier][..], &[1.0; 30], &[0.0]].concat();
    (0..20).for_each(|_| run.step_on(&grad));
    run.decoded().master.iter().map(|weight| 1.0 - weight).collect()
}

#[test]
fn small_moments_survive_beside_an_outlier_and_are_never_magnified() {
    let near = moves_beside(-1e4);
    assert!((near[0] + 0.2).abs() < 0.03 && (mean(&near[1..31]) - 0.2).abs() < 0.01, "{near:?}");
    assert!(
        near[1..31].iter().all(|moved| (moved - 0.2).abs() < 0.05) && near[31] == 0.0,
        "{near:?}"
    );
    for outlier in [1e6, 1e9, 1e18] {
        let far = moves_beside(outlier);
        assert!((far[0] - 0.2).abs() < 0.03 && far[31] == 0.0, "{far:?}");
        assert!(far[1..31].iter().all(|moved| (0.0..0.2).contains(moved)), "{far:?}");
    }
}

#[test]
fn a_first_moment_fades_to_zero_beside_a_live_one() {
    let mut run = Run::ones(Adam::new(0.01).betas((0.5, 0.9)), EightBit, 0, &[2]);
    run.step_on(&[1.0, -1.0]);
    (0..40).for_each(|_| run.step_on(&[1.0, 0.0]));
    let Decoded { moments, .. } = run.decoded();
    assert!(moments[0][1] == 0.0 && moments[1][1] > 0.0, "{moments:?}");
}

#[test]
fn moments_down_to_denormals_are_right_on_average() {
    // With β = 0 the moments are `g` and `g²`. Each of these takes one of them, or its floor, below
    // the smallest normal `f32`.
    for (format, power) in LOSSY.into_iter().flat_map(|f| [-50, -65, -115, -128].map(|p| (f, p))) {
        let grad = -1.3 * 2_f64.powi(power);
        let [lossy, full] = [(format, 1 << 12), (Full, 1)].map(|(format, len)| {
            let mut run = Run::ones(Adam::new(0.1).betas((0.0, 0.0)), format, 0, &[len]);
            run.model.step_with(&run.stream, grad);
            run.decoded()
        });
        for (found, exact) in lossy.moments.iter().zip(&full.moments) {
            let (found, exact) = (mean(found), exact[0]);
            let close = (found - exact).abs() <= 0.02 * exact.abs();
            assert!(close, "{format:?} at 2^{power}: {found:e}, not {exact:e}");
        }
    }
}
