//! Causal attention, on the fastest kernels and on the portable ones.

use anyhow::Result;
use fusedstep::layers::{Attention, AttentionBackward, AttentionForward};

use super::Rig;

/// The batch, the query heads, the key heads, the context and the head's width.
const SHAPES: [[usize; 5]; 3] = [[8, 9, 3, 1024, 64], [8, 12, 12, 1024, 64], [2, 32, 8, 4096, 128]];

/// Rates count the two products of the forward pass and the five that the backward pass needs, over
/// half of the scores.
pub fn attention(rig: &mut Rig<'_, '_>) -> Result<()> {
    for portable in [false, true] {
        for [batch, heads, key_heads, context, width] in SHAPES {
            let work = format!(
                "batch {batch} heads {heads}/{key_heads} context {context} head {width} causal bfloat16{}",
                if portable { " portable" } else { "" }
            );
            if !rig.wants(&["attention-forward", "attention-both"], &work) {
                continue;
            }
            let layer = Attention::new(batch, context, heads, width).key_heads(key_heads);
            let layer = layer.causal(true).portable(portable);
            let mut tensor = |heads: usize| rig.random(batch * context * heads * width, 1.0);
            let ([q, dy, y, dq], [k, v, dk, dv]) =
                ([heads; 4].map(&mut tensor), [key_heads; 4].map(tensor));
            let (q, k, v, dy, mut y, mut dq, mut dk, mut dv) = (q?, k?, v?, dy?, y?, dq?, dk?, dv?);
            let mut logs = rig.zeros(batch * heads * context)?;
            let mut scratch = rig.zeros(layer.scratch_bytes()?)?;
            let product = q.len() * context;
            rig.measure(("attention-forward", &work), (0, 2 * product), |stream| {
                layer.forward(stream, AttentionForward::new(&q, &k, &v, &mut y))
            })?;
            rig.measure(("attention-both", &work), (0, 7 * product), |stream| {
                let tensors = AttentionForward::new(&q, &k, &v, &mut y).log_sum_exp(&mut logs);
                layer.forward(stream, tensors)?;
                let tensors = AttentionBackward::new(&q, &k, &v, &y, &logs, &dy, &mut scratch);
                layer.backward(stream, tensors.dq(&mut dq).dk(&mut dk).dv(&mut dv))
            })?;
        }
    }
    Ok(())
}
