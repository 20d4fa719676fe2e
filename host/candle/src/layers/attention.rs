//! Scaled dot-product attention.

use std::iter::zip;

use candle_core::{DType, Device, Module, Result, Tensor};
use fusedstep::layers::{self, AttentionBackward, AttentionForward, AttentionTensor, Strides};

use super::arguments::{Arguments, require, require_positive};
use super::autograd::{attach, is_tracked};
use super::ids::integers;
use super::kernels::{bridge_to, lend, output_if, scratch};
use super::softmax::Softmax;
use crate::bridge::Bridge;

/// `softmax(scale·q·kᵀ)·v` for each head, where a group of query heads may share one key head.
///
/// On a GPU, `f16` and `bf16` with heads of 32, 64 or 128 elements run in the core's
/// [`Attention`](layers::Attention), whose memory is linear in the context. Anything else is made of
/// candle's operations, which keep every score.
///
/// ```
/// use candle_core::{Device, Tensor};
/// use fusedstep_candle::layers::Attention;
///
/// // One head at two positions. The keys are equal, so each query averages the values that it sees.
/// let head = |values: &[f32]| Tensor::from_slice(values, (1, 1, 2, 1), &Device::Cpu);
/// let (ones, v) = (head(&[1.0, 1.0])?, head(&[2.0, 4.0])?);
/// let y = Attention::new().causal(true).forward(&ones, &ones, &v)?;
/// assert_eq!(y.flatten_all()?.to_vec1::<f32>()?, [2.0, 3.0]);
/// # Ok::<(), candle_core::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Attention {
    causal: bool,
    scale: Option<f64>,
    heads_first: bool,
    lengths: Option<Tensor>,
    key_lengths: Option<Tensor>,
}

impl Default for Attention {
    fn default() -> Self {
        Self { causal: false, scale: None, heads_first: true, lengths: None, key_lengths: None }
    }
}

/// A call's sizes.
#[derive(Clone, Copy)]
pub(super) struct Extents {
    pub batch: usize,
    pub queries: usize,
    pub keys: usize,
    pub heads: usize,
    pub key_heads: usize,
    pub width: usize,
}

impl Attention {
    /// With no mask, for tensors that are batch × head × position × width.
    pub fn new() -> Self {
        Self::default()
    }

    /// Whether each query sees no later key. The last query is level with the last key, as when
    /// earlier keys come from a cache.
    #[must_use]
    pub fn causal(self, causal: bool) -> Self {
        Self { causal, ..self }
    }

    /// A positive number. By default it is `1/√width`.
    #[must_use]
    pub fn scale(self, scale: f64) -> Self {
        Self { scale: Some(scale), ..self }
    }

    /// Turn this off for tensors that are batch × position × head × width, as a projection leaves them.
    #[must_use]
    pub fn heads_first(self, heads_first: bool) -> Self {
        Self { heads_first, ..self }
    }

    /// For a padded batch: an integer for each sequence, which says how many of its positions are
    /// valid. The others may hold anything, even NaN, and their results and gradients are zeros.
    /// A length below 0 counts as 0, and one past the end as the whole sequence.
    #[must_use]
    pub fn lengths(self, lengths: &Tensor) -> Self {
        Self { lengths: Some(lengths.clone()), ..self }
    }

    /// Like [`lengths`](Self::lengths), for the keys and values alone. Any `lengths` are then those of
    /// the queries alone.
    #[must_use]
    pub fn key_lengths(self, key_lengths: &Tensor) -> Self {
        Self { key_lengths: Some(key_lengths.clone()), ..self }
    }

    /// The result is shaped like `q`. `k` and `v` have one shape, whose heads divide those of `q`.
    pub fn forward(&self, q: &Tensor, k: &Tensor, v: &Tensor) -> Result<Tensor> {
        let arguments = Arguments::like("attention", "q", q)?;
        let extents = self.extents(&arguments, [q, k, v])?;
        let checked = self.checked(&arguments, extents)?;
        let Some(bridge) = bridge_to(q.device())?.filter(|_| has_kernel(q.dtype(), extents.width))
        else {
            return checked.composed([q, k, v], extents);
        };

        // The kernels take any strides but the last axis's.
        let [q, k, v] =
            [q, k, v].map(|x| if x.stride()[3] == 1 { Ok(x.clone()) } else { x.contiguous() });
        let inputs = [q?, k?, v?];
        let mut layer = checked.layer(extents);
        for (role, input) in zip(INPUTS, &inputs) {
            layer = layer.strides(role, self.strides(input.stride()));
        }
        for (role, like) in OUTPUTS {
            let dense = candle_core::Layout::contiguous(inputs[like].shape());
            layer = layer.strides(role, self.strides(dense.stride()));
        }
        let pass = Pass::new(&bridge, layer, &checked, extents, inputs.clone())?;
        let y = pass.forward(&bridge)?;
        Ok(attach(inputs.map(Some).into(), y, move |bridge, y, dy| {
            Ok(pass.backward(bridge, y, dy, pass.inputs.each_ref().map(is_tracked))?.into())
        })?)
    }

    fn extents(&self, arguments: &Arguments, [q, k, v]: [&Tensor; 3]) -> crate::Result<Extents> {
        let axes = |tensor: &Tensor| match *tensor.dims() {
            [batch, a, b, width] if self.heads_first => Some([batch, b, a, width]),
            [batch, a, b, width] => Some([batch, a, b, width]),
            _ => None,
        };
        let Some([batch, queries, heads @ (1..), width @ (1..)]) = axes(q) else {
            return Err(arguments.wrong_shape("q", q, "four axes, and heads that are not empty"));
        };
        let suits_q = |&[sequences, _, key_heads, key_width]: &[usize; 4]| {
            (sequences, key_width) == (batch, width) && heads.is_multiple_of(key_heads)
        };
        let Some([_, keys, key_heads, _]) = axes(k).filter(suits_q) else {
            let expected = format!(
                "a batch of {batch}, a width of {width} and a number of heads that divides {heads}"
            );
            return Err(arguments.wrong_shape("k", k, &expected));
        };
        arguments.require_alike("k", k, k.dims())?;
        arguments.require_alike("v", v, k.dims())?;
        Ok(Extents { batch, queries, keys, heads, key_heads, width })
    }

    /// These settings, with the scale filled in and the lengths as the kernels read them.
    pub(super) fn checked(&self, arguments: &Arguments, extents: Extents) -> crate::Result<Self> {
        let Extents { batch, queries, keys, width, .. } = extents;
        let scale = self.scale.unwrap_or((width as f64).sqrt().recip());
        require_positive("scale", scale)?;
        let is_clear = keys == queries || self.lengths.is_none() || self.key_lengths.is_some();
        let expected = "the number of queries, or give `key_lengths` with `lengths`";
        require("keys", keys, is_clear, expected)?;
        let check = |name, lengths: &Option<Tensor>| {
            lengths
                .as_ref()
                .map(|lengths| integers(arguments, (name, lengths), &[batch]))
                .transpose()
        };
        Ok(Self {
            scale: Some(scale),
            lengths: check("lengths", &self.lengths)?,
            key_lengths: check("key_lengths", &self.key_lengths)?,
            ..*self
        })
    }

    /// The core's layer, for dense tensors that are batch × position × head × width.
    pub(super) fn layer(&self, extents: Extents) -> layers::Attention {
        let Extents { batch, queries, keys, heads, key_heads, width } = extents;
        let layer = layers::Attention::new(batch, queries, heads, width);
        layer.keys(keys).key_heads(key_heads).causal(self.causal).scale(self.checked_scale() as f32)
    }

    fn checked_scale(&self) -> f64 {
        self.scale.expect("`checked` fills it in")
    }

    fn strides(&self, of_axes: &[usize]) -> Strides {
        let [head, position] = if self.heads_first { [1, 2] } else { [2, 1] };
        Strides { batch: of_axes[0], position: of_axes[position], head: of_axes[head] }
    }

    /// From candle's operations, in `f32`.
    fn composed(&self, inputs: [&Tensor; 3], extents: Extents) -> Result<Tensor> {
        let Extents { batch, queries, keys, heads, key_heads, width } = extents;
        let (dtype, device) = (inputs[0].dtype(), inputs[0].device());
        let swap = |x: &Tensor| if self.heads_first { Ok(x.clone()) } else { x.transpose(1, 2) };
        if [batch, queries, keys].contains(&0) {
            return inputs[0].zeros_like();
        }
        let [valid_queries, valid_keys] = self.valid_lengths(extents)?;
        let is_padded = self.lengths.is_some() || self.key_lengths.is_some();
        // Padding is replaced, and not multiplied by 0, since it may hold NaN.
        let without_padding = |x: Tensor, valid: &[u32]| match is_padded {
            true => keep_first(&x, 2, &Tensor::from_slice(valid, (batch, 1, 1, 1), device)?, 0.0),
            false => Ok(x),
        };
        let prepared = |x, valid| without_padding(swap(x)?.to_dtype(DType::F32)?, valid);
        let (q, k, v) = (
            prepared(inputs[0], &valid_queries)?,
            prepared(inputs[1], &valid_keys)?.contiguous()?,
            prepared(inputs[2], &valid_keys)?.contiguous()?,
        );

        // A group's heads become more queries of its one key head, so the keys are not repeated.
        let grouped =
            |x: Tensor, last| x.reshape((batch, key_heads, heads / key_heads * queries, last));
        let mut scores =
            grouped(q, width)?.matmul(&k.t()?)?.reshape((batch, heads, queries, keys))?;
        if self.causal || is_padded {
            let seen = zip(&valid_queries, &valid_keys).flat_map(|(&valid, &valid_keys)| {
                (0..queries as u32).map(move |query| match valid.checked_sub(query + 1) {
                    Some(later) if self.causal => valid_keys.saturating_sub(later),
                    Some(_) => valid_keys,
                    None => 0,
                })
            });
            let seen = Tensor::from_iter(seen, device)?.reshape((batch, 1, queries, 1))?;
            scores = keep_first(&scores, 3, &seen, f32::NEG_INFINITY)?;
        }
        let weights = Softmax::new(self.checked_scale()).forward(&scores)?;
        let y = grouped(weights, keys)?.matmul(&v)?.reshape((batch, heads, queries, width))?;
        swap(&without_padding(y, &valid_queries)?)?.to_dtype(dtype)?.contiguous()
    }

    /// Each sequence's valid queries, and its valid keys. Reading them waits for the device.
    fn valid_lengths(&self, extents: Extents) -> Result<[Vec<u32>; 2]> {
        let read = |lengths: Option<&Tensor>, most: usize| -> Result<Vec<u32>> {
            let Some(lengths) = lengths else { return Ok(vec![most as u32; extents.batch]) };
            let lengths =
                lengths.to_device(&Device::Cpu)?.to_dtype(DType::I64)?.to_vec1::<i64>()?;
            // The kernels read a `u32` as an `i32` too.
            Ok(lengths.into_iter().map(|len| (len as i32).clamp(0, most as i32) as u32).collect())
        };
        let of_keys = self.key_lengths.as_ref().or(self.lengths.as_ref());
        Ok([read(self.lengths.as_ref(), extents.queries)?, read(of_keys, extents.keys)?])
    }
}

/// `x`, with `others` in place of all but the first `counts` of the elements along `axis`.
fn keep_first(x: &Tensor, axis: usize, counts: &Tensor, others: f32) -> Result<Tensor> {
    let mut shape = [1; 4];
    shape[axis] = x.dim(axis)?;
    let indices = Tensor::arange(0, shape[axis] as u32, x.device())?.reshape(&shape)?;
    let others = Tensor::new(others, x.device())?.broadcast_as(x.shape())?;
    indices.broadcast_lt(counts)?.broadcast_as(x.shape())?.where_cond(x, &others)
}

pub(super) fn has_kernel(dtype: DType, head_width: usize) -> bool {
    dtype != DType::F32 && layers::Attention::HEAD_WIDTHS.contains(&head_width)
}

const INPUTS: [AttentionTensor; 3] = [AttentionTensor::Q, AttentionTensor::K, AttentionTensor::V];

/// Each of the dense tensors, and the input that it is shaped like.
const OUTPUTS: [(AttentionTensor, usize); 5] = [
    (AttentionTensor::Y, 0),
    (AttentionTensor::Dy, 0),
    (AttentionTensor::Dq, 0),
    (AttentionTensor::Dk, 1),
    (AttentionTensor::Dv, 2),
];

/// One batch's way through the core's attention.
pub(super) struct Pass {
    layer: layers::Attention,
    /// The queries, keys and values.
    inputs: [Tensor; 3],
    lengths: Option<Tensor>,
    key_lengths: Option<Tensor>,
    log_sum_exp: Tensor,
}

/// Gives the tensors of either pass those of the lent lengths that are present.
macro_rules! with_lengths {
    ($tensors:expr, $($lengths:ident),+) => {{
        let mut tensors = $tensors;
        $(if $lengths.is_present() {
            tensors = tensors.$lengths($lengths.view::<i32>()?);
        })+
        tensors
    }};
}

impl Pass {
    /// `layer` has the strides of `inputs`, and `settings` are [checked](Attention::checked).
    pub fn new(
        bridge: &Bridge,
        layer: layers::Attention,
        settings: &Attention,
        Extents { batch, heads, queries, .. }: Extents,
        inputs: [Tensor; 3],
    ) -> crate::Result<Self> {
        let Attention { lengths, key_lengths, .. } = settings.clone();
        let log_sum_exp = bridge.output((batch, heads, queries), DType::F32)?;
        Ok(Self { layer, inputs, lengths, key_lengths, log_sum_exp })
    }

    pub fn forward(&self, bridge: &Bridge) -> crate::Result<Tensor> {
        let Self { layer, inputs: [q, k, v], lengths, key_lengths, log_sum_exp } = self;
        let y = bridge.output(q.shape(), q.dtype())?;
        lend!(bridge, [y, log_sum_exp], [q, k, v, lengths, key_lengths], {
            let tensors = AttentionForward::new(q.span()?, k.span()?, v.span()?, y.tensor()?)
                .log_sum_exp(log_sum_exp.view()?);
            layer.forward(bridge.stream(), with_lengths!(tensors, lengths, key_lengths))
        })?;
        Ok(y)
    }

    /// Returns the gradient of each input that is `wanted`.
    pub fn backward(
        &self,
        bridge: &Bridge,
        y: Tensor,
        dy: Tensor,
        wanted: [bool; 3],
    ) -> crate::Result<[Option<Tensor>; 3]> {
        let Self { layer, inputs: [q, k, v], lengths, key_lengths, log_sum_exp } = self;
        let [dq, dk, dv] = [0, 1, 2].map(|i| output_if(wanted[i], bridge, &self.inputs[i]));
        let (dq, dk, dv, space) = (dq?, dk?, dv?, scratch(bridge, layer.scratch_bytes()?)?);
        lend!(bridge, [dq, dk, dv, space], [q, k, v, y, log_sum_exp, dy, lengths, key_lengths], {
            let (q, k, v, y, dy) = (q.span()?, k.span()?, v.span()?, y.tensor()?, dy.tensor()?);
            let tensors =
                AttentionBackward::new(q, k, v, y, log_sum_exp.view()?, dy, space.view()?);
            let tensors = tensors.dq(dq.optional()?).dk(dk.optional()?).dv(dv.optional()?);
            layer.backward(bridge.stream(), with_lengths!(tensors, lengths, key_lengths))
        })?;
        Ok([dq, dk, dv])
    }
}

/// [`Attention`] of tensors that are batch × head × position × width, with the scale `1/√width`.
pub fn attention(q: &Tensor, k: &Tensor, v: &Tensor, causal: bool) -> Result<Tensor> {
    Attention::new().causal(causal).forward(q, k, v)
}
