//! The transformer layers, forward and then backward.

use anyhow::{Context, Result, bail};
use fusedstep::layers::{
    Attention, AttentionBackward, AttentionForward, CrossEntropy, CrossEntropyTensors, Embedding,
    EmbeddingBackward, EmbeddingForward, Gated, GatedBackward, GatedForward, Normalization,
    NormalizationBackward, NormalizationForward, Rotary, RotaryTensors,
};
use fusedstep::{Buffer, DType, Stream};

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

/// Layer norm or RMS norm, whose weight and bias may each be absent.
pub fn norm(case: &Case, stream: &Stream, tensors: &mut Tensors) -> Result<()> {
    let [rows, width] = shape(tensors, "x")?;
    let kind =
        if case.op == "rms_norm" { Normalization::rms_norm } else { Normalization::layer_norm };
    let layer = kind(width)
        .epsilon(case.arg("eps")?)
        .weight_offset(case.optional("offset")?.unwrap_or(0.0));
    let mut results = vec![("y", "x"), ("dx", "x"), ("dw", "w"), ("db", "b")];
    results.retain(|&(_, like)| tensors.has(like));
    add_results(stream, tensors, &results)?;
    let mut statistics = Buffer::zeroed(stream, layer.statistics_len(rows))?;
    let mut scratch = Buffer::zeroed(stream, layer.scratch_bytes(rows)?)?;
    let [mut w, mut b, mut dw, mut db] = ["w", "b", "dw", "db"].map(|role| tensors.take(role).ok());
    let [weight, bias, dweight, dbias] =
        [&mut w, &mut b, &mut dw, &mut db].map(|tensor| tensor.as_mut().map(whole).transpose());
    let weight = weight?.map(fusedstep::TensorRef::from);

    let [x, y] = tensors.get(["x", "y"])?.map(whole);
    let forward = NormalizationForward::new(x?, y?).weight(weight).bias(bias?);
    layer.forward(stream, forward.statistics(&mut statistics))?;
    let [x, dy, dx] = tensors.get(["x", "dy", "dx"])?.map(whole);
    let backward = NormalizationBackward::new(x?, &statistics, dy?).weight(weight).dx(dx?);
    layer.backward(stream, backward.dweight(dweight?).dbias(dbias?).scratch(&mut scratch))?;
    for (role, gradient) in [("dw", dw), ("db", db)] {
        gradient.into_iter().for_each(|gradient| tensors.put_back(role, gradient));
    }
    Ok(())
}

pub fn cross_entropy(case: &Case, stream: &Stream, tensors: &mut Tensors) -> Result<()> {
    let [rows, classes] = shape(tensors, "logits")?;
    let layer = CrossEntropy::new(classes)
        .ignored_label(case.optional::<i32>("ignore_index")?)
        .label_smoothing(case.arg("label_smoothing")?)
        .z_loss(case.arg("z_loss")?)
        .soft_cap(case.optional::<f64>("soft_cap")?);
    add_results(stream, tensors, &[("dlogits", "logits")])?;
    tensors.insert(stream, "loss", DType::F32, &[f64::NAN])?;
    let mut scratch = Buffer::zeroed(stream, layer.scratch_bytes(rows)?)?;

    let [logits, labels, loss, dlogits] = tensors.get(["logits", "labels", "loss", "dlogits"])?;
    let all =
        CrossEntropyTensors::new(whole(logits)?, labels.typed()?, loss.typed_mut()?, &mut scratch);
    Ok(layer.run(stream, all.grad(whole(dlogits)?).loss_scale(case.arg::<f64>("loss_scale")?))?)
}

pub fn attention(case: &Case, stream: &Stream, tensors: &mut Tensors) -> Result<()> {
    let ([batch, queries, heads, width], [_, keys, key_heads, _]) =
        (shape(tensors, "q")?, shape(tensors, "k")?);
    let layer = Attention::new(batch, queries, heads, width).keys(keys).key_heads(key_heads);
    let layer = layer.causal(case.arg("causal")?).portable(case.switch("portable")?);
    let layer = case.optional("scale")?.map_or(layer, |scale| layer.scale(scale));
    add_results(stream, tensors, &[("y", "q"), ("dq", "q"), ("dk", "k"), ("dv", "v")])?;
    let mut scratch = Buffer::zeroed(stream, layer.scratch_bytes()?)?;
    let mut logs = Buffer::zeroed(stream, batch * heads * queries)?;

    let [q, k, v, y] = tensors.get(["q", "k", "v", "y"])?.map(whole);
    layer.forward(stream, AttentionForward::new(q?, k?, v?, y?).log_sum_exp(&mut logs))?;
    let [q, k, v, y, dy, dq, dk, dv] =
        tensors.get(["q", "k", "v", "y", "dy", "dq", "dk", "dv"])?.map(whole);
    let backward = AttentionBackward::new(q?, k?, v?, y?, &logs, dy?, &mut scratch);
    Ok(layer.backward(stream, backward.dq(dq?).dk(dk?).dv(dv?))?)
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
