//! Copies between the parameters and the optimizer's own copies of the weights.

use crate::ops::{Scale, ScaleTensors};
use crate::{Plan, Result, Stream, TensorMut, TensorRef};

/// A tensor to read, and one of the same length that the optimizer may write.
pub type Pair<'a> = (TensorRef<'a>, TensorRef<'a>);

/// Copies the first of each pair into the second, rounding if their types differ. Waits for `stream`.
pub fn copy<'a>(stream: &Stream, pairs: impl Iterator<Item = Pair<'a>>) -> Result<()> {
    let pairs: Vec<_> = pairs.collect();
    let mut plan = Plan::new(stream, pairs.iter().map(|(from, _)| from.len()))?;
    let tensors = pairs.iter().map(|&(from, to)| ScaleTensors::new(from, TensorMut(to)));
    Scale::new(1.0).keep_non_finite().run(stream, &mut plan, tensors)?;
    stream.synchronize()
}
