//! Bad input is refused by name, before anything is written.

use fusedstep::mlp::Network;
use fusedstep::{DType, Device, Stream, ViewMut, f16};

use super::case::{Case, Precision, Role};
use super::inputs::Data;
use super::passes::{Tensors, Views, backward, forward, views};
use super::reference::Bounds;
use crate::support::*;

type Pass = fn(&Stream, &Case, Views<'_>) -> Outcome;

/// What every output holds beforehand. NaN would not do: a pass that ran on NaNs writes more.
const UNWRITTEN: f64 = 7.0;

/// Two layers, which run one after the other, so that a fault in either must stop both.
fn two_layers(stream: &Stream, bias: bool) -> Tensors {
    let case = Case { bias, fuse_layers: false, ..Case::new(&[4, 6, 2], 3, Precision::F16) };
    let mut tensors = Tensors::new(stream, &case, &Data::Reals.draw(&case, &mut Values::new(0)));
    for (_, buffer) in tensors.buffers.iter_mut().filter(|(role, _)| !role.is_input()) {
        buffer.write(stream, &vec![UNWRITTEN; buffer.len()]);
    }
    tensors
}

/// Also checks that the tensors are still good for both passes.
#[track_caller]
fn assert_unwritten(stream: &Stream, mut tensors: Tensors) -> Outcome {
    for (role, buffer) in tensors.buffers.iter().filter(|(role, _)| !role.is_input()) {
        assert_same_bits(role, &buffer.read(stream), &vec![UNWRITTEN; buffer.len()]);
    }
    let outputs = tensors.run(stream)?;
    Bounds::new(&tensors.case, &tensors.inputs).assert_hold(&tensors.case, &outputs);
    Ok(())
}

fn passes_with(role: Role) -> &'static [Pass] {
    match role {
        Role::X | Role::Y | Role::Reserved | Role::Weight(_) => &[forward, backward],
        Role::Bias(_) => &[forward],
        _ => &[backward],
    }
}

#[test]
fn too_few_widths_a_bad_width_or_a_bad_type() {
    for widths in [&[][..], &[4]] {
        assert_refused!(Network::new(widths, DType::F32), InvalidSetting, "`widths`", "two");
    }
    assert_refused!(Network::from_shapes(&[], DType::F32), InvalidSetting, "`widths`", "two");
    for widths in [[0, 4, 2], [4, 0, 2], [4, 2, (1 << 30) + 1], [(1 << 32) + 4, 4, 2]] {
        assert_refused!(Network::new(&widths, DType::F32), InvalidSetting, "`widths`", "1 to 2^30");
    }
    assert_refused!(Network::new(&[4, 2], DType::I32), WrongType, "the network", "i32");
}

#[test]
fn shapes_that_do_not_chain() {
    let refused = Network::from_shapes(&[[5, 3], [7, 5], [4, 9]], DType::F32);
    assert_refused!(refused, LayersDoNotChain, "layer 2", "9", "7");
}

#[test]
fn a_batch_or_a_length_that_is_too_large() -> Outcome {
    let stream = stream();
    let mut tensors = two_layers(&stream, true);
    // The second would be the right batch, if it were cut to 32 bits.
    for batch in [(1 << 30) + 1, (1 << 32) + 3, usize::MAX] {
        let case = Case { batch, ..tensors.case.clone() };
        assert_refused!(case.network().reserved_len(batch), TooLarge, "the batch");
        assert_refused!(case.network().workspace_len(batch), TooLarge, "the batch");
        for pass in [forward, backward] {
            assert_refused!(pass(&stream, &case, views(&mut tensors.buffers)), TooLarge, "batch");
        }
    }
    // Sixteen hidden layers of 2⁶⁰ elements, whose sum wraps to 0.
    let vast = Network::new(&[1 << 30; 18], DType::F64)?;
    assert_refused!(vast.reserved_len(1 << 30), TooLarge, "exceeds");
    assert_refused!(vast.workspace_len(1 << 30), TooLarge, "exceeds");
    assert_unwritten(&stream, tensors)
}

#[test]
fn a_tensor_of_the_wrong_length_type_device_or_layout() -> Outcome {
    let (stream, elsewhere) = (stream(), Stream::new(&Device::emulator())?);
    let mut tensors = two_layers(&stream, true);
    let Tensors { case, buffers, .. } = &mut tensors;
    for role in case.roles() {
        let (len, name) = (case.len(role), &role.to_string());
        let (short, wanted) = (&format!("has {}", len - 1), &format!("with {len}"));
        for pass in passes_with(role) {
            let mut with = |owner: &Stream, dtype, len, stride| {
                let mut bad = Guarded::new(owner, dtype, &vec![1.0; len]);
                let mut views = views(buffers);
                let bad = fusedstep::TensorMut::from(&mut bad).with_layout(&[len], &[stride]);
                views.insert(role, bad);
                pass(&stream, case, views)
            };
            let half = DType::F16;
            assert_refused!(with(&stream, half, len - 1, 1), LengthMismatch, name, short, wanted);
            if !role.is_private() {
                assert_refused!(with(&stream, half, len + 1, 1), LengthMismatch, name, wanted);
            }
            assert_refused!(with(&stream, DType::Bf16, len, 1), WrongType, name, "is bf16", "f16");
            assert_refused!(with(&elsewhere, half, len, 1), WrongDevice, name, "emulator");
            assert_refused!(with(&stream, half, len, 2), NotContiguous, name);
        }
    }
    assert_unwritten(&stream, tensors)
}

#[test]
fn too_few_or_too_many_layers() -> Outcome {
    let stream = stream();
    let mut tensors = two_layers(&stream, false);
    let Tensors { case, buffers, .. } = &mut tensors;
    let mut extra = [Role::Weight(2), Role::WeightGrad(2)]
        .map(|role| (role, Guarded::new(&stream, DType::F16, &[1.0; 4])))
        .into();
    for pass in [forward, backward] {
        for (layers, found) in [(0, "has 0"), (1, "has 1")] {
            let mut views = views(buffers);
            views.remove(&Role::Weight(layers));
            assert_refused!(pass(&stream, case, views), CountMismatch, found, "all 2");
        }
        let three = views(buffers).into_iter().chain(views(&mut extra)).collect();
        assert_refused!(pass(&stream, case, three), CountMismatch, "has 3", "all 2");
    }
    assert_unwritten(&stream, tensors)
}

#[test]
fn a_bias_that_is_missing_or_unwanted() -> Outcome {
    let stream = stream();
    let mut tensors = two_layers(&stream, true);
    let Tensors { case, buffers, .. } = &mut tensors;
    let unbiased = Case { bias: false, ..case.clone() };
    for role in [Role::Bias as fn(_) -> _, Role::BiasGrad] {
        let (pass, name) = (passes_with(role(1))[0], &role(1).to_string());
        let mut without = |case: &Case, absent| {
            let mut views = views(buffers);
            views.remove(&absent);
            pass(&stream, case, views)
        };
        assert_refused!(without(case, role(1)), MissingTensor, name);
        assert_refused!(without(&unbiased, role(0)), UnexpectedTensor, name, "without biases");
    }
    assert_unwritten(&stream, tensors)
}

#[test]
fn an_output_that_overlaps_any_other_tensor() -> Outcome {
    let stream = stream();
    let mut tensors = two_layers(&stream, true);
    let Tensors { case, buffers, .. } = &mut tensors;
    let longest = case.roles().into_iter().map(|role| case.len(role)).max().unwrap();
    let shared = Guarded::new(&stream, DType::F16, &vec![UNWRITTEN; 2 * longest]);
    // The second starts at the first's last element.
    let mut overlapping = |pass: Pass, first: Role, second: Role| {
        let mut views = views(buffers);
        for (role, start) in [(first, 0), (second, case.len(first) - 1)] {
            let address = shared.view::<f16>().slice(start..)?.address();
            // SAFETY: both are within `shared`, which outlives the call and has no other use.
            let view =
                unsafe { ViewMut::<f16>::from_raw(stream.device(), address, case.len(role)) };
            views.insert(role, view?.into());
        }
        pass(&stream, case, views)
    };
    let of_forward = [Role::Y, Role::Reserved, Role::X, Role::Weight(0), Role::Bias(1)];
    let written = [Role::Dx, Role::Workspace, Role::WeightGrad(0), Role::BiasGrad(1)];
    let read = [Role::X, Role::Y, Role::Reserved, Role::Dy, Role::Weight(1)];
    let passes: [(Pass, &[Role], _); 2] =
        [(forward, &of_forward, 2), (backward, &[&written[..], &read].concat(), written.len())];
    for (pass, roles, writes) in passes {
        for (index, &output) in roles[..writes].iter().enumerate() {
            for &other in &roles[index + 1..] {
                let names = [output, other].map(|role| role.to_string());
                assert_refused!(overlapping(pass, output, other), Overlap, &names[0], &names[1]);
                assert_refused!(overlapping(pass, other, output), Overlap, &names[0], &names[1]);
            }
        }
    }
    assert_eq!(shared.read(&stream), vec![UNWRITTEN; 2 * longest]);
    assert_unwritten(&stream, tensors)
}

#[test]
fn layers_may_share_a_weight() -> Outcome {
    let (stream, case) = (stream(), Case::new(&[8, 8, 8], 3, Precision::F16));
    let mut inputs = Data::Integers.draw(&case, &mut Values::new(0));
    inputs.insert(Role::Weight(1), inputs[&Role::Weight(0)].clone());
    let mut tensors = Tensors::new(&stream, &case, &inputs);
    let address = tensors.buffers[&Role::Weight(0)].view::<f16>().address();
    for pass in [forward, backward] {
        let mut views = views(&mut tensors.buffers);
        // SAFETY: the first weight has 64 elements and outlives the passes, which only read it.
        let tied = unsafe { ViewMut::<f16>::from_raw(stream.device(), address, 64) }?;
        views.insert(Role::Weight(1), tied.into());
        pass(&stream, &case, views)?;
    }
    Bounds::new(&case, &inputs).assert_hold(&case, &tensors.outputs(&stream));
    Ok(())
}
