//! A size that is far too large gets a quick error that states the limit, and fills no memory first.

use std::iter;

use fusedstep::distributed::InProcess;
use fusedstep::weight_norm::{Axis, Layer, WeightNormPlan};
use fusedstep::{DType, GradAccumulator, Plan, Result};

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
