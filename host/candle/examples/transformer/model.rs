//! A decoder-only transformer that predicts the next character.

use candle_core::{D, DType, Device, Result, Tensor, Var};
use rand::{Rng, RngExt};

use crate::text::Batch;

pub const HEAD_WIDTH: usize = 32;
const NORM_EPSILON: f64 = 1e-5;

pub struct Size {
    pub vocabulary: usize,
    pub context: usize,
    /// A multiple of [`HEAD_WIDTH`].
    pub width: usize,
    pub layers: usize,
}

struct Block {
    attention_gain: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mix: Tensor,
    mlp_gain: Tensor,
    up: Tensor,
    down: Tensor,
}

/// Its variables may have any type. It computes in `f32`, since candle cannot multiply `bf16`
/// matrices on a CPU, and each gradient is rounded to its variable's type.
pub struct Model {
    pub vars: Vec<(String, Var)>,
    one_hot: Tensor,
    causal_mask: Tensor,
    tokens: Tensor,
    positions: Tensor,
    blocks: Vec<Block>,
    output_gain: Tensor,
    output: Tensor,
}

/// Makes variables from a seeded generator, so that they are the same on every device.
struct Initializer<'a, R> {
    vars: Vec<(String, Var)>,
    dtype: DType,
    device: &'a Device,
    rng: R,
}

impl<R: Rng> Initializer<'_, R> {
    fn matrix(&mut self, name: &str, rows: usize, columns: usize) -> Result<Tensor> {
        let bound = (rows as f32).sqrt().recip();
        let values = (0..rows * columns).map(|_| self.rng.random_range(-bound..bound));
        let values = Tensor::from_iter(values, self.device)?.reshape((rows, columns))?;
        self.add(name, values)
    }

    fn gain(&mut self, name: &str, width: usize) -> Result<Tensor> {
        self.add(name, Tensor::ones(width, DType::F32, self.device)?)
    }

    fn add(&mut self, name: &str, values: Tensor) -> Result<Tensor> {
        let var = Var::from_tensor(&values.to_dtype(self.dtype)?)?;
        self.vars.push((name.into(), var.clone()));
        Ok(var.into_inner())
    }

    fn block(&mut self, layer: usize, width: usize) -> Result<Block> {
        let name = |part| format!("blocks.{layer}.{part}");
        Ok(Block {
            attention_gain: self.gain(&name("attention_gain"), width)?,
            query: self.matrix(&name("query"), width, width)?,
            key: self.matrix(&name("key"), width, width)?,
            value: self.matrix(&name("value"), width, width)?,
            mix: self.matrix(&name("mix"), width, width)?,
            mlp_gain: self.gain(&name("mlp_gain"), width)?,
            up: self.matrix(&name("up"), width, 4 * width)?,
            down: self.matrix(&name("down"), 4 * width, width)?,
        })
    }
}

impl Model {
    pub fn new(size: &Size, dtype: DType, device: &Device, rng: impl Rng) -> Result<Self> {
        let &Size { vocabulary, context, width, layers } = size;
        let mut new = Initializer { vars: Vec::new(), dtype, device, rng };
        Ok(Self {
            one_hot: Tensor::eye(vocabulary, DType::F32, device)?,
            causal_mask: Tensor::tril2(context, DType::F32, device)?.log()?,
            tokens: new.matrix("tokens", vocabulary, width)?,
            positions: new.matrix("positions", context, width)?,
            blocks: (0..layers).map(|layer| new.block(layer, width)).collect::<Result<_>>()?,
            output_gain: new.gain("output_gain", width)?,
            output: new.matrix("output", width, vocabulary)?,
            vars: new.vars,
        })
    }

    /// The mean cross-entropy, in nats for each character.
    pub fn loss(&self, batch: &Batch) -> Result<Tensor> {
        let (windows, context) = batch.inputs.dims2()?;
        // A GEMM with one-hot rows: candle's gradient of a lookup is a long serial loop on a GPU.
        let x = linear(&self.one_hot.index_select(&batch.inputs.flatten_all()?, 0)?, &self.tokens)?;
        let positions = self.positions.to_dtype(DType::F32)?;
        let mut x = x.reshape((windows, context, ()))?.broadcast_add(&positions)?.flatten_to(1)?;
        for block in &self.blocks {
            let normed = rms_norm(&x, &block.attention_gain)?;
            x = (x + self.attention(block, &normed, windows, context)?)?;
            let hidden = linear(&rms_norm(&x, &block.mlp_gain)?, &block.up)?.relu()?;
            x = (x + linear(&hidden, &block.down)?)?;
        }
        let logits = linear(&rms_norm(&x, &self.output_gain)?, &self.output)?;
        candle_nn::loss::cross_entropy(&logits, &batch.targets)
    }

    fn attention(
        &self,
        block: &Block,
        x: &Tensor,
        windows: usize,
        context: usize,
    ) -> Result<Tensor> {
        let heads = |weight| {
            let by_position = linear(x, weight)?.reshape((windows, context, (), HEAD_WIDTH))?;
            by_position.transpose(1, 2)?.contiguous()
        };
        let scores = heads(&block.query)?.matmul(&heads(&block.key)?.t()?)?;
        let scores = (scores / (HEAD_WIDTH as f64).sqrt())?.broadcast_add(&self.causal_mask)?;
        let mixed = candle_nn::ops::softmax(&scores, D::Minus1)?.matmul(&heads(&block.value)?)?;
        linear(&mixed.transpose(1, 2)?.reshape(x.shape())?, &block.mix)
    }
}

fn linear(x: &Tensor, weight: &Tensor) -> Result<Tensor> {
    x.matmul(&weight.to_dtype(DType::F32)?)
}

/// candle's own fused norm has no backward pass.
fn rms_norm(x: &Tensor, gain: &Tensor) -> Result<Tensor> {
    let rms = x.sqr()?.sum_keepdim(1)?.affine(1.0 / x.dim(1)? as f64, NORM_EPSILON)?.sqrt()?;
    x.broadcast_div(&rms)?.broadcast_mul(&gain.to_dtype(DType::F32)?)
}
