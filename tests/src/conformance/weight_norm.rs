//! Weight norm, forward and then backward.

use anyhow::{Context, Result};
use fusedstep::Stream;
use fusedstep::weight_norm::{Axis, Backward, Forward, Layer, WeightNorm};

use super::tensors::whole;
use super::{Case, Tensors};

pub fn weight_norm(case: &Case, stream: &Stream, tensors: &mut Tensors) -> Result<()> {
    let shape = tensors.shape("v")?;
    let layer = Layer::new(shape, axis(case.arg("dim")?, shape.len())?, tensors.dtype("v")?)?;
    let mut norm = WeightNorm::builder(stream).layer(&case.name, layer).build()?;
    // The outputs start as NaN, so an element that is never written fails.
    for (role, len) in [("w", layer.elements()), ("dv", layer.elements()), ("dg", layer.slices())] {
        tensors.insert(stream, role, layer.dtype(), &vec![f64::NAN; len])?;
    }

    let [v, g, w] = tensors.get(["v", "g", "w"])?.map(whole);
    norm.forward(stream, [Forward { v: v?.into(), g: g?.into(), w: w? }])?;
    if tensors.has("dw") {
        let [dw, v, g, dv, dg] = tensors.get(["dw", "v", "g", "dv", "dg"])?.map(whole);
        let backward = Backward { dw: dw?.into(), v: v?.into(), g: g?.into(), dv: dv?, dg: dg? };
        norm.backward(stream, [backward])?;
    }
    Ok(())
}

/// As in PyTorch, −1 is the whole tensor, and lower numbers count from the end.
fn axis(dim: isize, rank: usize) -> Result<Axis> {
    let kept = match dim {
        -1 => return Ok(Axis::Whole),
        0.. => Some(dim.unsigned_abs()),
        _ => rank.checked_add_signed(dim),
    };
    kept.map(Axis::Keep).with_context(|| format!("argument `dim` is {dim}"))
}
