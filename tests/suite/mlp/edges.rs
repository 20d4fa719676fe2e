//! Empty batches, values that are not finite, and the sizes of the private tensors.

use fusedstep::DType;
use fusedstep::mlp::{Activation, Network};

use super::case::{ACTIVATIONS, ByRole, Case, PRECISIONS, Precision, Role};
use super::inputs::Data;
use super::passes::{Tensors, assert_same, forward_only, run};
use super::reference::Bounds;
use super::shapes::{WIDE, cases, every_kind};
use crate::support::*;

const BATCH: usize = 5;
/// The sample that gets the value that is not finite.
const SAMPLE: usize = 2;

/// Sets one element of that sample.
fn spoiled(case: &Case, inputs: &ByRole<Vec<f64>>, role: Role, value: f64) -> ByRole<Vec<f64>> {
    let mut inputs = inputs.clone();
    inputs.get_mut(&role).unwrap()[SAMPLE * case.shape(role)[1]] = value;
    inputs
}

/// Removes that sample from a tensor, and returns it.
fn take_sample(case: &Case, outputs: &mut ByRole<Vec<f64>>, role: Role) -> Vec<f64> {
    let width = case.shape(role)[1];
    outputs.get_mut(&role).unwrap().drain(SAMPLE * width..(SAMPLE + 1) * width).collect()
}

#[test]
fn an_empty_batch_gives_zero_gradients() {
    for case in every_kind(0) {
        for case in [Case { bias: false, ..case.clone() }.with(Activation::Gelu), case] {
            let outputs = run(&case, &Data::Reals.draw(&case, &mut Values::new(0)));
            for (&role, found) in &outputs {
                assert_same_bits(role, found, &vec![0.0; case.len(role)]);
            }
        }
    }
}

#[test]
fn a_nan_passes_through_every_activation() {
    for kind in every_kind(BATCH) {
        for case in ACTIVATIONS.map(|activation| kind.clone().with(activation)) {
            let inputs = Data::DenseReals.draw(&case, &mut Values::new(0));
            let mut outputs = run(&case, &spoiled(&case, &inputs, Role::X, f64::NAN));
            let y = take_sample(&case, &mut outputs, Role::Y);
            let last_grad = &outputs[&Role::WeightGrad(case.layers() - 1)];
            assert!(y.iter().chain(last_grad).all(|value| value.is_nan()), "{case:?}");
        }
    }
}

/// A row's neighbours are what a kernel reads if it pads a tile by multiplying by 0.
#[test]
fn a_sample_that_is_not_finite_leaves_the_others_alone() {
    for case in every_kind(BATCH) {
        let inputs = Data::DenseReals.draw(&case, &mut Values::new(0));
        let others = |inputs: &ByRole<Vec<f64>>| {
            let mut outputs = run(&case, inputs);
            outputs.retain(|role, _| matches!(role, Role::Y | Role::Dx));
            take_sample(&case, &mut outputs, Role::Y);
            take_sample(&case, &mut outputs, Role::Dx);
            outputs
        };
        let clean = others(&inputs);
        for [x, dy] in [[f64::NAN, f64::INFINITY], [f64::INFINITY, f64::NAN]] {
            let inputs = spoiled(&case, &spoiled(&case, &inputs, Role::X, x), Role::Dy, dy);
            assert_same(&case, &others(&inputs), &clean);
        }
    }
}

/// Padding that was multiplied by the infinity holds NaN, which must not reach the next layer.
#[test]
fn a_sigmoid_makes_an_infinite_input_finite() {
    for kind in every_kind(BATCH) {
        let case = kind.with(Activation::Sigmoid);
        let mut inputs = Data::DenseReals.draw(&case, &mut Values::new(0));
        inputs.get_mut(&Role::Weight(0)).unwrap().iter_mut().for_each(|w| *w = w.signum());
        let [infinite, large] = [f64::INFINITY, 1024.0]
            .map(|x| forward_only(&case, &spoiled(&case, &inputs, Role::X, x)));
        assert_same_bits(format_args!("`y` of {case:?}"), &infinite, &large);
    }
}

#[test]
fn relu_stops_a_gradient_only_where_its_output_is_zero() {
    let (nan, infinity) = (f64::NAN, f64::INFINITY);
    let x = [nan, infinity, 1.0, 0.0, -0.0, -1.0, -infinity];
    let dy = [2.0, 3.0, infinity, 4.0, nan, infinity, nan];
    let dx = [2.0, 3.0, infinity, 0.0, 0.0, 0.0, 0.0];
    for precision in PRECISIONS {
        // The activation is the last layer's, and then a hidden one's.
        let last = Case { bias: false, ..Case::new(&[1, 1], x.len(), precision) };
        let (widths, last_activation) = (vec![1; 3], Some(Activation::None));
        let hidden = Case { widths, last_activation, ..last.clone() };
        for case in [last, hidden].iter().flat_map(Case::on_every_kernel) {
            let mut inputs = ByRole::from([(Role::X, x.into()), (Role::Dy, dy.into())]);
            inputs.extend((0..case.layers()).map(|layer| (Role::Weight(layer), vec![1.0])));
            let y = vec![nan, infinity, 1.0, 0.0, 0.0, 0.0, 0.0];
            assert_same(&case, &run(&case, &inputs), &[(Role::Y, y), (Role::Dx, dx.into())].into());
        }
    }
}

/// A loss scaler learns of an overflow from infinities, so nothing may saturate. Sums are wider than
/// their results, so a large one that cancels is no overflow.
#[test]
fn only_a_result_too_large_for_f16_becomes_infinite() {
    for batch in [4, 1024] {
        let case = Case::new(&[8, 8], batch, Precision::F16).with(Activation::None);
        let filled = |role, value| (role, vec![value; case.len(role)]);
        let mut inputs = ByRole::from(
            [(Role::X, 4096.0), (Role::Weight(0), 4.0), (Role::Bias(0), 0.0), (Role::Dy, 32_768.0)]
                .map(|(role, value)| filled(role, value)),
        );
        let grads = [Role::WeightGrad(0), Role::BiasGrad(0)];
        let overflowed = [Role::Y, Role::Dx, grads[0], grads[1]].map(|r| filled(r, f64::INFINITY));
        for case in case.on_every_kernel() {
            assert_same(&case, &run(&case, &inputs), &overflowed.clone().into());
        }
        inputs.get_mut(&Role::Dy).unwrap()[..4 * batch].fill(-32_768.0);
        for case in case.on_every_kernel() {
            assert_same(&case, &run(&case, &inputs), &grads.map(|role| filled(role, 0.0)).into());
        }
    }
}

#[test]
fn the_sizes_never_fall_as_the_batch_grows() {
    let edges = (10..=30).flat_map(|power| [-1, 0, 1].map(|step| ((1 << power) + step) as usize));
    let mut batches: Vec<_> = (0..600).chain((600..70_000).step_by(127)).chain(edges).collect();
    batches.retain(|&batch| batch <= 1 << 30);
    batches.sort_unstable();
    for_all(30, (cases(WIDE, &ACTIVATIONS), 0..5_usize), |(mut case, doublings), _| {
        case.widths.iter_mut().for_each(|width| *width <<= doublings);
        for len in [Network::reserved_len, Network::workspace_len] {
            let network = case.network();
            let lens = batches.iter().map(|&batch| len(&network, batch));
            assert!(lens.collect::<Result<Vec<_>, _>>()?.is_sorted(), "{case:?}");
        }
        Ok(())
    });
}

#[test]
fn longer_private_tensors_will_do_and_their_ends_are_left_alone() -> Outcome {
    const SPARE: usize = 100;
    let stream = stream();
    for case in every_kind(BATCH) {
        let case = case.with(Activation::Gelu);
        let inputs = Data::Reals.draw(&case, &mut Values::new(0));
        let mut tensors = Tensors::new(&stream, &case, &inputs);
        for role in [Role::Reserved, Role::Workspace] {
            let roomy = Guarded::new(&stream, case.dtype(), &vec![7.0; case.len(role) + SPARE]);
            tensors.buffers.insert(role, roomy);
        }
        Bounds::new(&case, &inputs).assert_hold(&case, &tensors.run(&stream)?);
        for role in [Role::Reserved, Role::Workspace] {
            assert_eq!(tensors.buffers[&role].read(&stream)[case.len(role)..], [7.0; SPARE]);
        }
    }
    Ok(())
}

#[test]
fn a_network_describes_itself() -> Outcome {
    let network = Network::from_shapes(&[[5, 3], [2, 5]], DType::Bf16)?;
    assert_eq!((network.widths(), network.layers()), (&[3, 5, 2][..], 2));
    assert_eq!((network.dtype(), network.has_bias()), (DType::Bf16, true));
    // The defaults that `Case::new` spells out.
    assert_eq!(network, Case::new(&[3, 5, 2], 0, Precision::Bf16).network());
    assert!(!network.bias(false).has_bias());
    Ok(())
}
