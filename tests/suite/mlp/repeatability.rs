//! The bits depend on the network, the batch and the values, and on nothing that ran before.

use fusedstep::Graph;
use fusedstep::mlp::Activation;

use super::case::{Case, Role};
use super::inputs::Data;
use super::passes::{Tensors, assert_same, backward, both_passes, run, views};
use super::shapes::every_kind;
use crate::support::*;

/// The batch is large enough for the weight gradients to use split-K.
const SPLIT_BATCH: usize = 520;

/// The inputs change, or sums left over from the call before would pass for new ones.
#[test]
fn replays_over_old_results_have_the_bits_of_fresh_eager_passes() -> Outcome {
    let (stream, mut values) = (stream(), Values::new(0));
    for case in every_kind(SPLIT_BATCH) {
        let mut tensors = Tensors::new(&stream, &case, &Data::DenseReals.draw(&case, &mut values));
        let graph = Graph::capture(stream.device(), |stream| {
            both_passes(stream, &case, &mut tensors.buffers)
        })?;
        graph.launch(&stream)?;
        tensors.write(&stream, Data::DenseReals.draw(&case, &mut values));
        graph.launch(&stream)?;
        assert_same(&case, &tensors.outputs(&stream), &run(&case, &tensors.inputs));
    }
    Ok(())
}

#[test]
fn a_backward_pass_leaves_what_the_forward_one_saved_and_can_run_again() -> Outcome {
    let (stream, mut values) = (stream(), Values::new(0));
    for kind in every_kind(9) {
        let case = Case { last_activation: Some(Activation::Gelu), ..kind };
        let mut tensors = Tensors::new(&stream, &case, &Data::Reals.draw(&case, &mut values));
        tensors.run(&stream)?;
        let mut inputs = tensors.inputs.clone();
        inputs.get_mut(&Role::Dy).unwrap().reverse();
        tensors.write(&stream, inputs);
        backward(&stream, &case, views(&mut tensors.buffers))?;
        assert_same(&case, &tensors.outputs(&stream), &run(&case, &tensors.inputs));
    }
    Ok(())
}

#[test]
fn the_other_results_are_the_same_without_the_inputs_gradient() {
    for case in every_kind(9) {
        let inputs = Data::DenseReals.draw(&case, &mut Values::new(0));
        let without = Case { input_grad: false, ..case.clone() };
        assert_same(&case, &run(&case, &inputs), &run(&without, &inputs));
    }
}
