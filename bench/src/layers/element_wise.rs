//! The rotary embedding, the gated activation and the embedding.

use anyhow::Result;
use fusedstep::layers::{
    Embedding, EmbeddingBackward, EmbeddingForward, Gated, GatedBackward, GatedForward, Rotary,
    RotaryTensors,
};

use super::Rig;

const TOKENS: usize = 16_384;

pub fn rotary(rig: &mut Rig<'_, '_>) -> Result<()> {
    let llama = Rotary::new(4096, 32, 128);
    for (layer, kind) in [
        (llama, ""),
        (llama.interleaved(true), " interleaved"),
        (llama.heads_first(true), " heads first"),
        (Rotary::new(1024, 9, 64), ""),
    ] {
        let (width, angles) =
            (layer.heads * layer.head_width, layer.positions * layer.head_width / 2);
        let (work, len) = (format!("{TOKENS}x{width} bfloat16{kind}"), TOKENS * width);
        if !rig.wants(&["rotary-both"], &work) {
            continue;
        }
        let table = |function: fn(f32) -> f32| rig.upload((0..angles).map(|i| function(i as f32)));
        let (cos, sin) = (table(f32::cos)?, table(f32::sin)?);
        let (x, dy) = (rig.random(len, 1.0)?, rig.random(len, 1.0)?);
        let (mut y, mut dx) = (rig.random(len, 1.0)?, rig.random(len, 1.0)?);
        rig.measure(("rotary-both", &work), (4 * len, 0), |stream| {
            layer.forward(stream, RotaryTensors::new(&x, &cos, &sin, &mut y))?;
            layer.backward(stream, RotaryTensors::new(&dy, &cos, &sin, &mut dx))
        })?;
    }
    Ok(())
}

pub fn gated(rig: &mut Rig<'_, '_>) -> Result<()> {
    for (layer, width, kind) in [
        (Gated::silu(), 4096, "silu"),
        (Gated::gelu(), 4096, "gelu"),
        (Gated::gelu_tanh(), 4096, "gelu_tanh"),
        (Gated::silu(), 1536, "silu"),
    ] {
        let (work, len) = (format!("{TOKENS}x{width} bfloat16 {kind}"), TOKENS * width);
        if !rig.wants(&["gated-forward", "gated-both"], &work) {
            continue;
        }
        let [gate, up, dy, y, dgate, dup] = [(); 6].map(|()| rig.random(len, 1.0));
        let (gate, up, dy, mut y, mut dgate, mut dup) = (gate?, up?, dy?, y?, dgate?, dup?);
        let mut forward = |stream: &_| layer.forward(stream, GatedForward::new(&gate, &up, &mut y));
        rig.measure(("gated-forward", &work), (3 * len, 0), &mut forward)?;
        rig.measure(("gated-both", &work), (8 * len, 0), |stream| {
            forward(stream)?;
            layer.backward(
                stream,
                GatedBackward::new(&gate, &up, &dy).dgate(&mut dgate).dup(&mut dup),
            )
        })?;
    }
    Ok(())
}

/// In a skewed batch, every second id is 0.
pub fn embedding(rig: &mut Rig<'_, '_>) -> Result<()> {
    for (rows, width, skewed) in [(49_152, 576, false), (49_152, 576, true), (128_256, 2048, true)]
    {
        let work =
            format!("{TOKENS} of {rows}x{width} bfloat16{}", if skewed { " skewed" } else { "" });
        if !rig.wants(&["embedding-forward", "embedding-both"], &work) {
            continue;
        }
        let (layer, len) = (Embedding::new(rows, width), TOKENS * width);
        let ids = Rig::ids(TOKENS, rows).enumerate();
        let ids =
            rig.upload(ids.map(|(index, id)| if skewed && index % 2 == 0 { 0 } else { id }))?;
        let (table, mut dtable) = (rig.random(rows * width, 1.0)?, rig.random(rows * width, 1.0)?);
        let (mut y, dy) = (rig.random(len, 1.0)?, rig.random(len, 1.0)?);
        let mut scratch = rig.zeros(layer.scratch_bytes(TOKENS)?)?;
        let mut forward =
            |stream: &_| layer.forward(stream, EmbeddingForward::new(&table, &ids, &mut y));
        rig.measure(("embedding-forward", &work), (2 * len, 0), &mut forward)?;
        rig.measure(("embedding-both", &work), (3 * len + rows * width, 0), |stream| {
            forward(stream)?;
            layer.backward(stream, EmbeddingBackward::new(&ids, &dy, &mut dtable, &mut scratch))
        })?;
    }
    Ok(())
}
