//! A size that is far too large gets a quick error that states the limit, and fills no memory first.
//! One that is only large takes linear time.

use std::iter;

use fusedstep::distributed::{InProcess, copy_from_first};
use fusedstep::mlp::{Mlp, Network};
use fusedstep::weight_norm::{Axis, Layer, WeightNorm, WeightNormPlan};
use fusedstep::{
    Buffer, DType, Device, GradAccumulator, Graph, Optimizer, Plan, Result, Sgd, Stream, ViewMut,
};

use crate::support::*;

/// Checks that `make` is refused with these words, having held less than `megabytes` on the host.
#[track_caller]
fn assert_refused_early<T: std::fmt::Debug>(
    megabytes: usize,
    words: &[&str],
    make: impl FnOnce() -> Result<T>,
) {
    let peak = host_allocations(|| drop(refusal(make(), words))).peak_bytes;
    assert!(peak < megabytes << 20, "it held {peak} bytes first");
}

#[test]
fn too_many_tensors_are_refused() -> Outcome {
    let (stream, words) = (stream(), &["number of tensors", "4194304"]);
    let layer = Layer::new(&[0], Axis::Keep(0), DType::F32)?;
    assert_refused_early(1, words, || Plan::new(&stream, iter::repeat_n(1, 10_000_000_000)));
    assert_refused_early(1, words, || GradAccumulator::new(&stream, iter::repeat(0)));
    assert_refused_early(1, words, || WeightNormPlan::new(&stream, iter::repeat(layer)));
    // This one does not tell its length, so it has to be read as far as the limit.
    assert_refused_early(128, words, || Plan::new(&stream, iter::from_fn(|| Some(1))));
    Ok(())
}

#[test]
fn too_many_parameters_are_refused() -> Outcome {
    let (stream, words) = (stream(), &["number of tensors", "4194304"]);
    let weight = Buffer::<f32>::zeroed(&stream, 0)?;
    let params = || (0..10_000_000_000_usize).map(|index| (index.to_string(), &weight));
    let (builder, sgd) = (|| Optimizer::builder(&stream), Sgd::new(0.1));
    assert_refused_early(1, words, || builder().group("all", sgd, params()).build());

    let mut optimizer = builder().build()?;
    assert_refused_early(1, words, || optimizer.add_group(&stream, "all", sgd, params()));
    // The ranks' messages take a megabyte, which the emulator holds on the host.
    let endless = iter::repeat_with(|| -> ViewMut<'_, f32> { unreachable!("it was read") });
    assert_refused_early(2, words, || copy_from_first(&stream, &InProcess::group(1)[0], endless));
    Ok(())
}

#[test]
fn too_many_elements_are_refused() {
    let (stream, words) = (stream(), &["number of elements", "274877906944"]);
    for lengths in [&[1_000_000_000_000][..], &[1 << 37, 1 << 37, 1], &[usize::MAX; 2]] {
        assert_refused_early(1, words, || Plan::new(&stream, lengths.iter().copied()));
        assert_refused_early(1, words, || GradAccumulator::new(&stream, lengths.iter().copied()));
    }
}

#[test]
fn a_groups_memory_is_linear_in_its_ranks_up_to_their_limit() {
    let peak = host_allocations(|| assert_eq!(InProcess::group(512).len(), 512)).peak_bytes;
    assert!(peak < 512 * 256, "{peak} bytes");
    assert_refused_early(1, &["100000", "4096"], || InProcess::try_group(100_000));
    let panic = std::panic::catch_unwind(|| InProcess::group(usize::MAX).len()).unwrap_err();
    assert!(panic.downcast_ref::<String>().unwrap().contains("4096"));
}

/// An MLP with one input and this many layers, which are 1 or 2 wide in turn. It is on the emulator,
/// since only the host's work is in question.
fn deep_mlp(layers: usize) -> Result<(Stream, Mlp<f32>)> {
    let stream = Stream::new(&Device::emulator())?;
    let widths: Vec<_> = [1, 2].into_iter().cycle().take(layers + 1).collect();
    let mlp = Mlp::new(&stream, Network::new(&widths, DType::F32)?, 1, 0)?;
    Ok((stream, mlp))
}

/// With a pass over all the layers for each, this would take many minutes.
#[test]
fn the_passes_of_thirty_thousand_layers_are_queued() -> Outcome {
    let (stream, mut mlp) = deep_mlp(30_000)?;
    let one = Buffer::from_slice(&stream, &[1.0_f32])?;
    // A capture does the host's work and runs no kernel.
    Graph::capture(stream.device(), |stream| {
        assert_eq!(mlp.forward(stream, &one)?.len(), 1);
        mlp.backward(stream, &one, &one)
    })
    .map(drop)
}

/// With a search through all names for each, this and the next would take minutes.
#[test]
fn each_of_an_mlps_hundred_thousand_parameters_is_found_by_name() -> Outcome {
    let (_, mlp) = deep_mlp(50_000)?;
    for ((name, param), grad) in mlp.params().zip(mlp.grads()) {
        let found = [mlp.param(name)?, mlp.grad(name)?];
        assert_eq!(found.map(|view| view.address()), [param.address(), grad.address()]);
    }
    Ok(())
}

#[test]
fn each_of_a_hundred_thousand_layers_norms_is_found_by_name() -> Outcome {
    let (stream, rows) = (Stream::new(&Device::emulator())?, |index: usize| 1 + index % 3);
    let mut builder = WeightNorm::builder(&stream);
    for index in 0..100_000 {
        let layer = Layer::new(&[rows(index), 2], Axis::Keep(0), DType::F32)?;
        builder = builder.layer(index.to_string(), layer);
    }
    let norm = builder.build()?;
    for index in 0..100_000 {
        assert_eq!(norm.norms::<f32>(&index.to_string())?.len(), rows(index));
    }
    Ok(())
}
