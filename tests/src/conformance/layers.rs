//! The transformer layers, forward and then backward.

use anyhow::{Context, Result, bail};
use fusedstep::layers::{
    Embedding, EmbeddingBackward, EmbeddingForward, Gated, GatedBackward, GatedForward, Rotary,
    RotaryTensors,
};
use fusedstep::{Buffer, Stream};

use super::tensors::whole;
use super::{Case, Tensors};

/// An input's shape, which must have `N` axes.
fn shape<const N: usize>(tensors: &Tensors, role: &str) -> Result<[usize; N]> {
    let shape = tensors.shape(role)?;
    shape.try_into().ok().with_context(|| format!("`{role}` has shape {shape:?}, not {N} axes"))
}

/// Adds each result, with the type and length of the input beside it. They start as NaN, so an
/// element that is never written fails.
fn add_results(stream: &Stream, tensors: &mut Tensors, results: &[(&str, &str)]) -> Result<()> {
    results.iter().try_for_each(|&(result, like)| {
        let len = tensors.shape(like)?.iter().product();
        tensors.insert(stream, result, tensors.dtype(like)?, &vec![f64::NAN; len])
    })
}

pub fn rope(case: &Case, stream: &Stream, tensors: &mut Tensors) -> Result<()> {
    let [_, positions, heads, head_width] = shape(tensors, "x")?;
    let layer = Rotary::new(positions, heads, head_width).interleaved(case.arg("interleaved")?);
    add_results(stream, tensors, &[("y", "x"), ("dx", "x")])?;

    let [x, cos, sin, y] = tensors.get(["x", "cos", "sin", "y"])?.map(whole);
    layer.forward(stream, RotaryTensors::new(x?, cos?, sin?, y?))?;
    let [dy, cos, sin, dx] = tensors.get(["dy", "cos", "sin", "dx"])?.map(whole);
    Ok(layer.backward(stream, RotaryTensors::new(dy?, cos?, sin?, dx?))?)
}

pub fn gated(case: &Case, stream: &Stream, tensors: &mut Tensors) -> Result<()> {
    let layer = match case.arg::<String>("activation")?.as_str() {
        "silu" => Gated::silu(),
        "gelu" => Gated::gelu(),
        "gelu_tanh" => Gated::gelu_tanh(),
        other => bail!("argument `activation` is {other}"),
    };
    add_results(stream, tensors, &[("y", "gate"), ("dgate", "gate"), ("dup", "up")])?;

    let [gate, up, y] = tensors.get(["gate", "up", "y"])?.map(whole);
    layer.forward(stream, GatedForward::new(gate?, up?, y?))?;
    let [gate, up, dy, dgate, dup] = tensors.get(["gate", "up", "dy", "dgate", "dup"])?.map(whole);
    Ok(layer.backward(stream, GatedBackward::new(gate?, up?, dy?).dgate(dgate?).dup(dup?))?)
}

pub fn embedding(_: &Case, stream: &Stream, tensors: &mut Tensors) -> Result<()> {
    let [rows, width] = shape(tensors, "table")?;
    let layer = Embedding::new(rows, width);
    add_results(stream, tensors, &[("y", "dy"), ("dtable", "table")])?;

    let [table, ids, y, dy, dtable] = tensors.get(["table", "ids", "y", "dy", "dtable"])?;
    let ids = ids.typed()?;
    let mut scratch = Buffer::zeroed(stream, layer.scratch_bytes(ids.len())?)?;
    layer.forward(stream, EmbeddingForward::new(whole(table)?, ids, whole(y)?))?;
    let backward = EmbeddingBackward::new(ids, whole(dy)?, whole(dtable)?, &mut scratch);
    Ok(layer.backward(stream, backward)?)
}
