//! Self-attention, with its projections and rotary embedding.

use candle_core::{Module, Result, Tensor};
use candle_nn::VarBuilder;
use fusedstep::layers;

use super::arguments::{Arguments, require};
use super::attention::{Attention, Extents, Pass, has_kernel};
use super::branch::{Backward, Branch, Fuse, Fused, backward_around, forward_alone};
use super::linear::{Linear, with_any_bias};
use super::rotary::{Direction, Rotary};
use crate::bridge::Bridge;

const NAMES: [&str; 4] = ["q_proj", "k_proj", "v_proj", "o_proj"];

/// Causal self-attention of batch × position × width, as in Llama's `self_attn`: three projections, a
/// rotary embedding of the queries and keys, [`Attention`] and the output projection. It is one
/// operation wherever attention and the rotary embedding have kernels.
///
/// Finite padding at the end of a sequence needs no mask, since no earlier position sees it.
///
/// ```
/// use candle_core::{DType, Device, Module, Tensor};
/// use candle_nn::{VarBuilder, VarMap};
/// use fusedstep_candle::layers::{self, Rotary};
///
/// let vb = VarBuilder::from_varmap(&VarMap::new(), DType::BF16, &Device::Cpu);
/// let rotary = Rotary::new(1024, 32, 10_000.0, &Device::Cpu)?;
/// let attention = layers::self_attention(128, 4, 2, 32, vb.pp("self_attn"))?.rotary(rotary);
/// let x = Tensor::ones((2, 5, 128), DType::BF16, &Device::Cpu)?;
/// assert_eq!(attention.forward(&x)?.dims(), x.dims());
/// # Ok::<(), candle_core::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct SelfAttention {
    linears: [Linear; 4],
    head_width: usize,
    rotary: Option<Rotary>,
    attention: Attention,
}

impl SelfAttention {
    /// The numbers of heads follow from the outputs of `query` and of `key`, which is shaped like
    /// `value`. `output` leads back to the width of their inputs.
    pub fn new(
        query: Linear,
        key: Linear,
        value: Linear,
        output: Linear,
        head_width: usize,
    ) -> Self {
        let attention = Attention::new().causal(true).heads_first(false);
        Self { linears: [query, key, value, output], head_width, rotary: None, attention }
    }

    /// Turns the queries and keys, from position 0 on. The module chooses the order of the axes.
    #[must_use]
    pub fn rotary(self, rotary: Rotary) -> Self {
        Self { rotary: Some(rotary.heads_first(false)), ..self }
    }

    /// Turn this off to let every query see every key, padding included.
    #[must_use]
    pub fn causal(self, causal: bool) -> Self {
        Self { attention: self.attention.causal(causal), ..self }
    }

    /// A positive number that multiplies the scores. By default it is `1/√head_width`.
    #[must_use]
    pub fn scale(self, scale: f64) -> Self {
        Self { attention: self.attention.scale(scale), ..self }
    }

    fn extents(&self, arguments: &Arguments, x: &Tensor) -> crate::Result<Extents> {
        let (&[batch, positions, (1..)], width) = (x.dims(), self.head_width) else {
            return Err(arguments.wrong_shape("x", x, "three axes: batch, position and width"));
        };
        let [queries, _] = arguments.matrix("q_proj.weight", self.linears[0].weight())?;
        let [keys, _] = arguments.matrix("k_proj.weight", self.linears[1].weight())?;
        let divides = queries.is_multiple_of(width) && keys.is_multiple_of(width);
        require("head_width", width, divides, "a divisor of the outputs of `q_proj` and `k_proj`")?;
        let (heads, key_heads) = (queries / width, keys / width);
        require_groups(heads, key_heads)?;
        Ok(Extents { batch, queries: positions, keys: positions, heads, key_heads, width })
    }
}

fn require_groups(heads: usize, key_heads: usize) -> crate::Result<()> {
    require("heads", heads, heads != 0, "1 or more")?;
    require("key_heads", key_heads, heads.is_multiple_of(key_heads), "a divisor of `heads`")
}

impl Module for SelfAttention {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let [query, key, value, output] = &self.linears;
        forward_alone(("self_attention", self), x, |x| {
            let (batch, positions, _) = x.dims3()?;
            let heads = |linear: &Linear| {
                let count = linear.weight().dim(0)? / self.head_width;
                linear.forward(x)?.reshape((batch, positions, count, self.head_width))
            };
            let turned = |x: Tensor| self.rotary.as_ref().map_or(Ok(x.clone()), |r| r.forward(&x));
            let (q, k) = (turned(heads(query)?)?, turned(heads(key)?)?);
            output.forward(&self.attention.forward(&q, &k, &heads(value)?)?.flatten_from(2)?)
        })
    }
}

impl Branch for SelfAttention {}

impl Fuse for SelfAttention {
    fn fuse(&self, arguments: &Arguments, x: &Tensor) -> crate::Result<Option<Box<dyn Fused>>> {
        let extents @ Extents { batch, queries, heads, key_heads, width, .. } =
            self.extents(arguments, x)?;
        let check = |i: usize, shape| self.linears[i].checked_as(arguments, NAMES[i], shape);
        let (inputs, of_queries, of_keys) = (x.dim(2)?, heads * width, key_heads * width);
        let linears = [
            check(0, [of_queries, inputs])?,
            check(1, [of_keys, inputs])?,
            check(2, [of_keys, inputs])?,
            check(3, [inputs, of_queries])?,
        ];
        let attention = self.attention.checked(arguments, extents)?;
        let rotary = self.rotary.as_ref().map(|r| r.checked(arguments, [batch, queries, width], 0));
        let rotary = rotary.transpose()?;
        let fuses = has_kernel(x.dtype(), width) && rotary.as_ref().is_none_or(Rotary::has_kernel);
        Ok(fuses.then(|| Box::new(Checked { linears, rotary, attention, extents }) as _))
    }
}

struct Checked {
    linears: [Linear; 4],
    rotary: Option<Rotary>,
    attention: Attention,
    extents: Extents,
}

impl Checked {
    /// Turns the queries and the keys in place, or their gradients back.
    fn turn(
        &self,
        bridge: &Bridge,
        [q, k]: [&Tensor; 2],
        direction: Direction,
    ) -> crate::Result<()> {
        let Some(rotary) = &self.rotary else { return Ok(()) };
        let Extents { queries, heads, key_heads, width, .. } = self.extents;
        [(q, heads), (k, key_heads)].into_iter().try_for_each(|(tensor, heads)| {
            let layer = layers::Rotary::new(queries, heads, width);
            rotary.launch(bridge, layer, direction, None, tensor)
        })
    }
}

impl Fused for Checked {
    fn linears(&self) -> &[Linear] {
        &self.linears
    }

    fn forward(
        self: Box<Self>,
        bridge: &Bridge,
        x: Tensor,
        residual: Option<Tensor>,
    ) -> crate::Result<(Tensor, Backward)> {
        let project = |i: usize| self.linears[i].launch_forward(bridge, &x, None);
        let (q, k, v) = (project(0)?, project(1)?, project(2)?);
        self.turn(bridge, [&q, &k], Direction::Forward)?;
        let layer = self.attention.layer(self.extents);
        let pass = Pass::new(bridge, layer, &self.attention, self.extents, [q, k, v])?;
        let mixed = pass.forward(bridge)?;
        let y = self.linears[3].launch_forward(bridge, &mixed, residual)?;

        let backward = move |bridge: &Bridge, dy, needs_dx| {
            backward_around(bridge, &self.linears, [&x, &mixed], (dy, needs_dx), |dmixed| {
                let dys = pass.backward(bridge, mixed.clone(), dmixed, [true; 3])?;
                let [dq, dk] = [0, 1].map(|i| dys[i].as_ref().expect("they were asked for"));
                self.turn(bridge, [dq, dk], Direction::Backward)?;
                Ok(dys)
            })
        };
        Ok((y, Box::new(backward)))
    }
}

/// Loads or makes `q_proj`, `k_proj`, `v_proj` and `o_proj`, as transformers names them, for inputs of
/// `width`. Each has a bias if `vb` already holds one for it.
pub fn self_attention(
    width: usize,
    heads: usize,
    key_heads: usize,
    head_width: usize,
    vb: VarBuilder,
) -> Result<SelfAttention> {
    require_groups(heads, key_heads)?;
    let [query, key, value, output] = NAMES.map(|name| vb.pp(name));
    Ok(SelfAttention::new(
        with_any_bias(width, heads * head_width, query)?,
        with_any_bias(width, key_heads * head_width, key)?,
        with_any_bias(width, key_heads * head_width, value)?,
        with_any_bias(heads * head_width, width, output)?,
        head_width,
    ))
}
