//! Both passes on fractions: against the reference, and against each other.

use std::iter::zip;

use fusedstep::mlp::Activation;
use proptest::prelude::*;

use super::case::{ACTIVATIONS, ByRole, Case, PRECISIONS, Precision, Role};
use super::inputs::Data;
use super::passes::{Tensors, forward_only, run};
use super::reference::Bounds;
use super::shapes::{DEEP, MORE_ON_A_GPU, NARROW, Sizes, TALL, WIDE, cases, every_kind};
use crate::support::*;

fn check(case: &Case, inputs: &ByRole<Vec<f64>>) {
    Bounds::new(case, inputs).assert_hold(case, &run(case, inputs));
}

fn check_any(count: u32, sizes: Sizes) {
    let unaligned = prop_oneof![2 => Just(0.0), 1 => Just(0.2), 1 => Just(1.0)];
    for_all(
        count * MORE_ON_A_GPU,
        (cases(sizes, &ACTIVATIONS), unaligned),
        |(case, unaligned), values| {
            let (stream, inputs) = (stream(), Data::Reals.draw(&case, values));
            let offset = |_| if values.chance(unaligned) { 1 + values.index(8) } else { 0 };
            let outputs = Tensors::at_offsets(&stream, &case, &inputs, offset).run(&stream)?;
            Bounds::new(&case, &inputs).assert_hold(&case, &outputs);
            Ok(())
        },
    );
}

#[test]
fn wide_networks() {
    check_any(8, WIDE);
}

#[test]
fn narrow_networks() {
    check_any(12, NARROW);
}

#[test]
fn tall_batches() {
    check_any(8, TALL);
}

/// In a deeper network, worst-case bounds would say little. The tests on integers cover those.
#[test]
fn deep_networks() {
    check_any(5, Sizes { layers: [5, 7], ..DEEP });
}

#[test]
fn every_activation_hidden_and_last_on_every_kernel() {
    let mut values = Values::new(0);
    for kind in every_kind(21) {
        for (activation, last) in zip(ACTIVATIONS, ACTIVATIONS.into_iter().cycle().skip(1)) {
            let case = Case { activation, last_activation: Some(last), ..kind.clone() };
            check(&case, &Data::DenseReals.draw(&case, &mut values));
        }
    }
}

/// The activation and its derivative are then applied by the split-K reduction kernel.
#[test]
fn every_activation_after_a_split_product() -> Outcome {
    let stream = stream();
    for activation in ACTIVATIONS {
        for precision in [Precision::F16, Precision::F32] {
            let case = Case::new(&[2048, 8, 2056], 3, precision).with(activation);
            let inputs = Data::Reals.draw(&case, &mut Values::new(0));
            let offset = |role: Role| usize::from(role.is_private() && precision == Precision::F32);
            let outputs = Tensors::at_offsets(&stream, &case, &inputs, offset).run(&stream)?;
            Bounds::new(&case, &inputs).assert_hold(&case, &outputs);
        }
    }
    Ok(())
}

/// A layer that passes its input on, so that `y` is φ and `dx` is φ′.
#[test]
fn the_activations_near_zero_and_far_into_their_tails() {
    let ramp = (0..200).map(|step| f64::from(step) / 16.0);
    let tails = [1e-7, 1e-4, 1e-2, 16.0, 30.0, 87.0, 89.0, 104.0, 200.0, 750.0, 1e4, 6e4];
    let sizes: Vec<_> = ramp.chain(tails).flat_map(|size| [size, -size]).collect();
    let identity: Vec<_> = (0..64).map(|at| f64::from(at % 9 == 0)).collect();
    for precision in PRECISIONS {
        let case = Case { bias: false, ..Case::new(&[8, 8], sizes.len() / 8, precision) };
        let x = sizes.iter().map(|&x| fusedstep_tests::round(case.dtype(), x)).collect();
        let dy = vec![0.5; sizes.len()];
        let inputs = [(Role::X, x), (Role::Weight(0), identity.clone()), (Role::Dy, dy)].into();
        for case in case.on_every_kernel() {
            ACTIVATIONS.into_iter().for_each(|each| check(&case.clone().with(each), &inputs));
        }
    }
}

/// Each GEMM multiplies two of the inputs, and TF32 would lose the low bit of any of them.
#[test]
fn f32_keeps_every_bit_unless_tf32_is_asked_for() {
    const FINE: f64 = 1.0 + 1.0 / (1 << 22) as f64;
    let (x, weight, dy) = (Role::X, Role::Weight(0), Role::Dy);
    let products =
        [(Role::Y, [x, weight]), (Role::Dx, [dy, weight]), (Role::WeightGrad(0), [dy, x])];
    for (precision, kept) in [(Precision::F32, FINE), (Precision::Tf32, 1.0)] {
        let case = Case { bias: false, ..Case::new(&[8, 8], 8, precision) };
        for fine in [x, weight, dy] {
            let corner =
                |role| (role, [&[if role == fine { FINE } else { 1.0 }][..], &[0.0; 63]].concat());
            let outputs = run(&case, &[x, weight, dy].map(corner).into());
            for (role, factors) in products {
                let expected = if factors.contains(&fine) { kept } else { 1.0 };
                assert_eq!(outputs[&role][0], expected, "{role} in {precision:?}, from {fine}");
            }
        }
    }
}

/// `Σ dy·y` is a loss whose gradient with respect to `y` is `dy`.
#[test]
fn the_gradients_are_the_slopes_of_the_forward_pass() {
    const STEP: f64 = 1e-5;
    for activation in ACTIVATIONS {
        let case = Case::new(&[2, 4, 3], 3, Precision::F64).with(activation);
        let mut inputs = Data::DenseReals.draw(&case, &mut Values::new(1));
        let found = run(&case, &inputs);
        let of_layer =
            |l| [(Role::Weight(l), Role::WeightGrad(l)), (Role::Bias(l), Role::BiasGrad(l))];
        for (input, gradient) in (0..case.layers()).flat_map(of_layer).chain([(Role::X, Role::Dx)])
        {
            assert!(found[&gradient].iter().any(|slope| slope.abs() > 1e-3), "{gradient} is idle");
            for (index, found) in found[&gradient].iter().enumerate() {
                let centre = inputs[&input][index];
                let [above, below] = [centre + STEP, centre - STEP].map(|value| {
                    inputs.get_mut(&input).unwrap()[index] = value;
                    let y = forward_only(&case, &inputs);
                    zip(y, &inputs[&Role::Dy]).map(|(y, dy)| y * dy).sum::<f64>()
                });
                inputs.get_mut(&input).unwrap()[index] = centre;
                let slope = (above - below) / (2.0 * STEP);
                let what = format!("{gradient}, {index}, with {activation:?}");
                assert!((found - slope).abs() < 1e-8, "{what}: {found}, not {slope}");
            }
        }
    }
}

/// As in Apex, the last layer has ReLU too.
#[test]
fn a_network_worked_by_hand() {
    let inputs = ByRole::from([
        (Role::X, vec![1.0, 2.0, -1.0, 0.0]),
        (Role::Weight(0), vec![1.0, 2.0, -3.0, 1.0]),
        (Role::Bias(0), vec![0.5, -1.0]),
        (Role::Weight(1), vec![2.0, -1.0]),
        (Role::Bias(1), vec![1.0]),
        (Role::Dy, vec![3.0, 5.0]),
    ]);
    let expected = ByRole::from([
        (Role::Y, vec![12.0, 0.0]),
        (Role::Dx, vec![6.0, 12.0, 0.0, 0.0]),
        (Role::WeightGrad(0), vec![6.0, 12.0, 0.0, 0.0]),
        (Role::WeightGrad(1), vec![16.5, 0.0]),
        (Role::BiasGrad(0), vec![6.0, 0.0]),
        (Role::BiasGrad(1), vec![3.0]),
    ]);
    for precision in PRECISIONS {
        let case = Case::new(&[2, 2, 1], 2, precision);
        assert_eq!(run(&case, &inputs), expected, "{precision:?}");
        Bounds::new(&case, &inputs).assert_hold(&case, &expected);
        let logits = Case { last_activation: Some(Activation::None), ..case };
        assert_eq!(run(&logits, &inputs)[&Role::Y], [12.0, -1.0], "{precision:?}");
    }
}
