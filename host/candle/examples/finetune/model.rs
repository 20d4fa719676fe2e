//! Llama, under the names that transformers gives its weights.

use candle_core::{Module, Result, Tensor};
use candle_nn::VarBuilder;
use fusedstep_candle::layers::{
    CrossEntropy, Embedding, ResidualStack, RmsNorm, Rotary, embedding, feed_forward, ops,
    rms_norm, self_attention,
};

use crate::config::Config;

pub struct Llama {
    embedding: Embedding,
    layers: ResidualStack,
    norm: RmsNorm,
    /// The output layer's weight, which may be the embedding's table.
    head: Tensor,
}

impl Llama {
    /// For windows of up to `context` tokens.
    pub fn new(config: &Config, context: usize, vb: VarBuilder) -> Result<Self> {
        let &Config { vocab_size, hidden_size: width, intermediate_size, hidden_act, .. } = config;
        let (heads, key_heads) = (config.num_attention_heads, config.key_heads());
        let rotary = Rotary::from_rates(context, config.rotary_rates(), vb.device())?;
        let norm = |vb| rms_norm(width, config.rms_norm_eps, vb);

        let mut layers = ResidualStack::new();
        for index in 0..config.num_hidden_layers {
            let vb = vb.pp("model.layers").pp(index);
            let attention =
                self_attention(width, heads, key_heads, config.head_width(), vb.pp("self_attn"))?;
            let mlp = feed_forward(width, intermediate_size, hidden_act, vb.pp("mlp"))?;
            layers.push(norm(vb.pp("input_layernorm"))?, attention.rotary(rotary.clone()));
            layers.push(norm(vb.pp("post_attention_layernorm"))?, mlp);
        }
        let embedding = embedding(vocab_size, width, vb.pp("model.embed_tokens"))?;
        let head = match config.tie_word_embeddings {
            true => embedding.embeddings().clone(),
            false => vb.get((vocab_size, width), "lm_head.weight")?,
        };
        Ok(Self { embedding, layers, norm: norm(vb.pp("model.norm"))?, head })
    }

    /// The mean cross-entropy of `targets`, which follow `inputs`. Both are batch × position.
    pub fn loss(&self, inputs: &Tensor, targets: &Tensor) -> Result<Tensor> {
        CrossEntropy::new().linear_loss(&self.hidden(inputs)?, &self.head, targets)
    }

    /// The logits of the token that follows each row of `inputs`.
    pub fn next_logits(&self, inputs: &Tensor) -> Result<Tensor> {
        ops::linear(&self.hidden(inputs)?.get_on_dim(1, inputs.dim(1)? - 1)?, &self.head, None)
    }

    fn hidden(&self, inputs: &Tensor) -> Result<Tensor> {
        self.norm.forward(&inputs.apply(&self.embedding)?.apply(&self.layers)?)
    }
}
