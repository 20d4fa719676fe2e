//! `WeightNorm`, which keeps the norms itself.

use std::iter::zip;

use fusedstep::weight_norm::WeightNorm;
use fusedstep::{DType, Graph, Stream};

use super::shapes::mixed_kinds;
use super::weight::{Weight, object_of, weights_of};
use crate::support::*;

fn forward(stream: &Stream, norm: &mut WeightNorm, weights: &mut [Weight]) -> Outcome {
    norm.forward(stream, weights.iter_mut().map(|weight| weight.forward().0))
}

fn backward(stream: &Stream, norm: &mut WeightNorm, weights: &mut [Weight]) -> Outcome {
    norm.backward(stream, weights.iter_mut().map(|weight| weight.backward().0))
}

/// Copies the object's norms to where the stateless operation would have put them.
fn fetch_norms(stream: &Stream, norm: &WeightNorm, weights: &mut [Weight]) -> Outcome {
    for (index, weight) in weights.iter_mut().enumerate() {
        let name = format!("layer{index}");
        let norms = match weight.shape.dtype {
            DType::F64 => norm.norms::<f64>(&name)?.to_vec(stream)?,
            _ => norm.norms::<f32>(&name)?.to_vec(stream)?.into_iter().map(f64::from).collect(),
        };
        weight.norms.write(stream, &norms);
    }
    Ok(())
}

#[test]
fn it_has_the_bits_of_the_stateless_operations_eagerly_and_in_a_graph() -> Outcome {
    let (stream, mut values) = (stream(), Values::new(0));
    let mut weights = weights_of(&stream, &mixed_kinds(0), &mut values);
    let mut norm = object_of(&stream, &weights, 0.25);
    let graph = Graph::capture(stream.device(), |stream| {
        forward(stream, &mut norm, &mut weights)?;
        backward(stream, &mut norm, &mut weights)
    })?;
    for replay in [false, true] {
        weights.iter_mut().for_each(|weight| weight.redraw(&stream, &mut values));
        if replay {
            graph.launch(&stream)?;
        } else {
            forward(&stream, &mut norm, &mut weights)?;
            backward(&stream, &mut norm, &mut weights)?;
        }
        fetch_norms(&stream, &norm, &mut weights)?;
        weights.iter().for_each(|weight| weight.assert_repeatable(&stream, 0.25));
    }
    Ok(())
}

#[test]
fn gains_from_a_weight_give_that_weight_back() -> Outcome {
    let (stream, mut values) = (stream(), Values::new(0));
    for (first, epsilon) in [(2, 0.0), (3, 0.25)] {
        let mut weights = weights_of(&stream, &mixed_kinds(first), &mut values);
        let mut norm = object_of(&stream, &weights, epsilon);
        norm.init_gains(&stream, weights.iter_mut().map(|weight| (&weight.v, &mut weight.g)))?;
        forward(&stream, &mut norm, &mut weights)?;
        for Weight { shape, inputs, w, .. } in &weights {
            // A gain that is narrower than its norm is rounded, which may move `w` by one step.
            let step = match shape.dtype {
                DType::F16 => 2_f64.powi(-10),
                DType::Bf16 => 2_f64.powi(-7),
                _ => 0.0,
            };
            for (w, v) in zip(w.read(&stream), &inputs.v) {
                assert!((w - v).abs() <= step * v.abs(), "{shape:?}: {w}, not {v}");
            }
        }
    }
    Ok(())
}

#[test]
fn passes_take_no_device_memory_and_dropping_returns_it_all() -> Outcome {
    let stream = Stream::new(&private_device())?;
    let mut weights = weights_of(&stream, &mixed_kinds(0), &mut Values::new(0));
    let without = stream.device().allocated_bytes();
    let mut norm = object_of(&stream, &weights, 0.0);
    let with = stream.device().allocated_bytes();
    forward(&stream, &mut norm, &mut weights)?;
    backward(&stream, &mut norm, &mut weights)?;
    assert_eq!(stream.device().allocated_bytes(), with);
    drop(norm);
    assert_eq!(stream.device().allocated_bytes(), without);
    Ok(())
}

/// The emulator's launches use the host's heap, so this needs a GPU.
#[cfg(feature = "cuda")]
#[test]
fn a_steady_pass_does_not_touch_the_heap() -> Outcome {
    let stream = stream();
    let mut weights = weights_of(&stream, &mixed_kinds(0), &mut Values::new(0));
    let mut norm = object_of(&stream, &weights, 0.0);
    forward(&stream, &mut norm, &mut weights)?;
    backward(&stream, &mut norm, &mut weights)?;

    // Borrowing a guarded tensor allocates, so that comes first.
    let tensors: Vec<_> = weights.iter_mut().map(|weight| weight.forward().0).collect();
    assert_eq!(host_allocations(|| norm.forward(&stream, tensors).unwrap()).count, 0);
    let tensors: Vec<_> = weights.iter_mut().map(|weight| weight.backward().0).collect();
    assert_eq!(host_allocations(|| norm.backward(&stream, tensors).unwrap()).count, 0);
    Ok(())
}
