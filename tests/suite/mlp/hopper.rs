//! What only Hopper's GEMM does. The shapes suit the emulator's four multiprocessors, on which each
//! block takes several jobs; `large.rs` has those that do the same on a GPU.

use fusedstep::mlp::Activation;

use super::case::{ByRole, Case, Precision, Role};
use super::inputs::Data;
use super::passes::run;
use super::reference::Bounds;
use crate::support::*;

fn check(case: &Case, inputs: &ByRole<Vec<f64>>) {
    Bounds::new(case, inputs).assert_hold(case, &run(case, inputs));
}

fn check_drawn(case: Case, data: Data) {
    check(&case, &data.draw(&case, &mut Values::new(0)));
}

/// A tile's rounds are shared out among the next job's steps: here 3, 1 and 17 of them, in tiles that
/// are 256, 192 and 128 wide. A hidden layer's rows may be ragged, but an output's then cannot wait.
#[test]
fn an_activation_is_applied_during_the_next_job() {
    for (widths, batch, precision, activation) in [
        (&[136, 232][..], 780, Precision::F16, Activation::Gelu),
        (&[8, 181, 8], 780, Precision::Bf16, Activation::Sigmoid),
        (&[1032, 72], 520, Precision::F16, Activation::Tanh),
        (&[8, 69], 520, Precision::F16, Activation::GeluTanh),
    ] {
        let case = Case { input_grad: false, ..Case::new(widths, batch, precision) };
        check_drawn(case.with(activation), Data::Reals);
    }
}

#[test]
fn a_weight_gradient_in_square_tiles() {
    check_drawn(Case::new(&[376, 328], 70, Precision::Bf16), Data::Integers);
}

/// The first layer's `x` is ragged, and its forward GEMM takes large tiles. The second's weight
/// gradient has too few rows for a copy.
#[test]
fn tf32_layers_of_several_jobs() {
    let case = Case::new(&[35, 164, 60], 780, Precision::Tf32);
    check_drawn(case.clone(), Data::Integers);
    check_drawn(case.with(Activation::Silu), Data::Reals);
}

/// Every input lies halfway between two TF32 numbers.
#[test]
fn tf32_ties_round_away_from_zero_with_a_copy_without_one_and_in_a_thin_layer() {
    for (outputs, batch) in [(132, 129), (132, 128), (3, 129)] {
        let case = Case::new(&[256, outputs], batch, Precision::Tf32).with(Activation::None);
        let mut inputs = Data::Reals.draw(&case, &mut Values::new(0));
        for value in inputs.values_mut().flatten().filter(|value| **value != 0.0) {
            *value = f32::from_bits((*value as f32).to_bits() & !0x1fff | 0x1000).into();
        }
        check(&case, &inputs);
    }
}

#[test]
fn only_tf32_gemms_that_gain_from_a_copy_take_room_for_one() {
    let extra = |widths: &[usize], batch, role| {
        let case = Case::new(widths, batch, Precision::Tf32);
        case.len(role) - Case { portable: true, ..case }.len(role)
    };
    assert_eq!(extra(&[256, 132], 128, Role::Reserved), 0);
    assert_eq!(extra(&[256, 132], 129, Role::Reserved), 256 * 132 + 32);
    assert_eq!(extra(&[128, 128], 255, Role::Reserved), 0);
    assert_eq!(extra(&[128, 128], 256, Role::Reserved), 128 * 128 + 32);
    assert_eq!(extra(&[128, 4], 256, Role::Reserved), 0);
    assert_eq!(extra(&[128, 5], 256, Role::Reserved), 128 * 5 + 32);
    assert_eq!(extra(&[128; 4], 256, Role::Reserved), 2 * 128 * 128 + 32);
    assert_eq!(extra(&[256, 256], 1 << 17, Role::Workspace), 256 << 17);
    assert_eq!(extra(&[256, 256], 1 << 20, Role::Workspace), 64 << 20);
}

/// Half types use the GPU's approximate exponential and reciprocal, and have few enough values to try
/// them all. The layer passes its input on, so that `y` is φ and `dx` is φ′.
#[cfg(feature = "cuda")]
#[test]
fn the_activations_at_every_half_precision_value_long() {
    for precision in [Precision::F16, Precision::Bf16] {
        let decode = |bits| match precision {
            Precision::F16 => fusedstep::f16::from_bits(bits).to_f64(),
            _ => fusedstep::bf16::from_bits(bits).to_f64(),
        };
        let x = (0..=u16::MAX).map(decode).map(|x| if x.abs() <= 6e4 { x } else { 0.0 });
        let identity = (0..64).map(|at| f64::from(at % 9 == 0)).collect();
        let inputs =
            [(Role::X, x.collect()), (Role::Weight(0), identity), (Role::Dy, vec![1.0; 1 << 16])];
        let case =
            Case { bias: false, fuse_layers: false, ..Case::new(&[8, 8], 1 << 13, precision) };
        for activation in super::case::ACTIVATIONS {
            check(&case.clone().with(activation), &inputs.clone().into());
        }
    }
}
