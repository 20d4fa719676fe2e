//! The same Llama from candle alone. It uses the slow forms of RMS norm, softmax and the rotary
//! embedding, because candle's fused ones have no backward pass.

use candle_core::{D, DType, Module, Result, Tensor};
use candle_nn::ops::{rms_norm_slow, softmax};
use candle_nn::rotary_emb::rope_slow;
use candle_nn::{Embedding, Linear, VarBuilder, embedding, linear_b};

use crate::config::Config;

pub struct StockLlama<'a> {
    config: &'a Config,
    embedding: Embedding,
    layers: Vec<Layer>,
    norm: Tensor,
    head: Linear,
    cos: Tensor,
    sin: Tensor,
    /// 0 where a query sees a key, and −∞ elsewhere.
    mask: Tensor,
}

struct Layer {
    norms: [Tensor; 2],
    attention: [Linear; 4],
    mlp: [Linear; 3],
}

impl<'a> StockLlama<'a> {
    pub fn new(config: &'a Config, context: usize, vb: VarBuilder) -> Result<Self> {
        let &Config { vocab_size, hidden_size: width, intermediate_size: hidden, .. } = config;
        let [queries, keys] = [config.num_attention_heads, config.key_heads()]
            .map(|heads| heads * config.head_width());
        let layer = |index| {
            let vb = vb.pp("model.layers").pp(index);
            let norm = |name| vb.pp(name).get(width, "weight");
            let linear = |inputs, outputs, name| {
                linear_b(inputs, outputs, vb.pp(name).contains_tensor("bias"), vb.pp(name))
            };
            Ok(Layer {
                norms: [norm("input_layernorm")?, norm("post_attention_layernorm")?],
                attention: [
                    linear(width, queries, "self_attn.q_proj")?,
                    linear(width, keys, "self_attn.k_proj")?,
                    linear(width, keys, "self_attn.v_proj")?,
                    linear(queries, width, "self_attn.o_proj")?,
                ],
                mlp: [
                    linear(width, hidden, "mlp.gate_proj")?,
                    linear(width, hidden, "mlp.up_proj")?,
                    linear(hidden, width, "mlp.down_proj")?,
                ],
            })
        };
        let (device, dtype) = (vb.device(), vb.dtype());
        let rates = Tensor::from_iter(config.rotary_rates().map(|rate| rate as f32), device)?;
        let angles =
            Tensor::arange(0.0, context as f32, device)?.unsqueeze(1)?.broadcast_mul(&rates)?;
        let head = if config.tie_word_embeddings { "model.embed_tokens" } else { "lm_head" };
        Ok(Self {
            config,
            embedding: embedding(vocab_size, width, vb.pp("model.embed_tokens"))?,
            layers: (0..config.num_hidden_layers).map(layer).collect::<Result<_>>()?,
            norm: vb.get(width, "model.norm.weight")?,
            head: linear_b(width, vocab_size, false, vb.pp(head))?,
            cos: angles.cos()?.to_dtype(dtype)?,
            sin: angles.sin()?.to_dtype(dtype)?,
            mask: Tensor::tril2(context, DType::F32, device)?.log()?.to_dtype(dtype)?,
        })
    }

    pub fn loss(&self, inputs: &Tensor, targets: &Tensor) -> Result<Tensor> {
        let norm = |x: &Tensor, weight| rms_norm_slow(x, weight, self.config.rms_norm_eps as f32);
        // As a matrix, so that the linear layers need no reshaping, which would cost a gradient sum.
        let mut x = self.embedding.forward(&inputs.flatten_all()?)?;
        for Layer { norms, attention, mlp: [gate, up, down] } in &self.layers {
            x = (self.attend(attention, &norm(&x, &norms[0])?, inputs.dims2()?)? + x)?;
            let normed = norm(&x, &norms[1])?;
            let hidden = normed.apply(gate)?.apply(&self.config.hidden_act)? * normed.apply(up)?;
            x = (hidden?.apply(down)? + x)?;
        }
        let logits = norm(&x, &self.norm)?.apply(&self.head)?.to_dtype(DType::F32)?;
        candle_nn::loss::cross_entropy(&logits, &targets.flatten_all()?)
    }

    fn attend(
        &self,
        [query, key, value, output]: &[Linear; 4],
        x: &Tensor,
        (batch, context): (usize, usize),
    ) -> Result<Tensor> {
        let (key_heads, width) = (self.config.key_heads(), self.config.head_width());
        let heads = |linear| x.apply(linear)?.reshape((batch, context, (), width))?.transpose(1, 2);
        let turned = |linear| rope_slow(&heads(linear)?, &self.cos, &self.sin);
        // A group's heads become more queries of its one key head, so the keys are not repeated.
        let q = (turned(query)? / (width as f64).sqrt())?.reshape((batch, key_heads, (), width))?;
        let scores = q.matmul(&turned(key)?.contiguous()?.t()?)?.reshape(((), context, context))?;
        let weights = softmax(&scores.broadcast_add(&self.mask)?, D::Minus1)?;
        let y = weights
            .reshape((batch, key_heads, (), context))?
            .matmul(&heads(value)?.contiguous()?)?;
        let y = y.reshape((batch, (), context, width))?.transpose(1, 2)?;
        y.reshape((batch * context, ()))?.apply(output)
    }
}
