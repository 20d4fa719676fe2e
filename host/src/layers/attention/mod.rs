//! Fused attention.

mod bind;
mod hopper;
mod kernels;
mod launch;
mod order;
mod portable;
mod strides;
mod tensors;

use fusedstep_kernels::abi::{
    AttentionArgs, AttentionGradArgs, AttentionShape, Format, Heads, MAX_POSITIONS,
};

use self::bind::Binder;
use self::launch::Variant;
pub use self::strides::{AttentionTensor, Strides};
use self::tensors::Inputs;
pub use self::tensors::{AttentionBackward, AttentionForward};
use super::element_wise::at_most;
use crate::check::{self, Checker};
use crate::{DType, Result, Stream, settings};

/// Scaled dot-product attention in `f16` or `bf16`, whose scores never reach device memory
/// ([FlashAttention](https://arxiv.org/abs/2307.08691)).
///
/// ```text
/// y = softmax(scale·q·kᵀ)·v, for each head
/// ```
///
/// The softmax's weights and their gradients are rounded to the tensors' type before they multiply
/// anything. A query that sees no key gives zeros, and has no effect on any gradient.
///
/// ```
/// use fusedstep::layers::{Attention, AttentionBackward, AttentionForward};
/// use fusedstep::{Buffer, Device, Stream, bf16};
///
/// let stream = Stream::new(&Device::emulator())?;
/// let rows = |values: [f32; 2]| {
///     Buffer::from_slice(&stream, values.map(|value| [bf16::from_f32(value); 32]).as_flattened())
/// };
/// // One sequence of two positions, with one head of 32. All the scores are equal.
/// let attention = Attention::new(1, 2, 1, 32).causal(true);
/// let (q, k, v, dy) = (rows([0.0; 2])?, rows([0.0; 2])?, rows([2.0, 4.0])?, rows([1.0; 2])?);
/// let (mut y, mut dv) = (rows([0.0; 2])?, rows([0.0; 2])?);
/// let mut log_sum_exp = Buffer::zeroed(&stream, 2)?;
/// let mut scratch = Buffer::zeroed(&stream, attention.scratch_bytes()?)?;
///
/// let tensors = AttentionForward::new(&q, &k, &v, &mut y).log_sum_exp(&mut log_sum_exp);
/// attention.forward(&stream, tensors)?;
/// let tensors = AttentionBackward::new(&q, &k, &v, &y, &log_sum_exp, &dy, &mut scratch);
/// attention.backward(&stream, tensors.dv(&mut dv))?;
/// assert_eq!(y.to_vec(&stream)?, rows([2.0, 3.0])?.to_vec(&stream)?);
/// assert_eq!(dv.to_vec(&stream)?, rows([1.5, 0.5])?.to_vec(&stream)?);
/// # Ok::<(), fusedstep::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq)]
#[must_use = "an operation does nothing until it is run"]
#[doc(alias = "scaled_dot_product_attention", alias = "sdpa", alias = "flash_attention")]
pub struct Attention {
    batch: usize,
    queries: usize,
    keys: usize,
    heads: usize,
    key_heads: usize,
    head_width: usize,
    causal: bool,
    scale: Option<f32>,
    portable: bool,
    strides: [Option<Strides>; AttentionTensor::COUNT],
}

impl Attention {
    /// The widths that a head may have.
    pub const HEAD_WIDTHS: &'static [usize] = &[32, 64, 128];

    /// For `batch` sequences of up to 2²⁸ `queries`, with as many keys, a key head for each query
    /// head, and no mask.
    pub fn new(batch: usize, queries: usize, heads: usize, head_width: usize) -> Self {
        Self {
            batch,
            queries,
            keys: queries,
            heads,
            key_heads: heads,
            head_width,
            causal: false,
            scale: None,
            portable: false,
            strides: [None; _],
        }
    }

    /// The keys and values of a sequence: up to 2²⁸.
    pub fn keys(self, keys: usize) -> Self {
        Self { keys, ..self }
    }

    /// The heads of keys and values, which must divide the query heads. Each serves a run of
    /// neighbouring query heads, as in Llama's grouped-query attention.
    pub fn key_heads(self, key_heads: usize) -> Self {
        Self { key_heads, ..self }
    }

    /// Whether query `i` sees only the keys up to `i + keys − queries`, so that the last query sees
    /// them all. PyTorch's `is_causal` agrees only if there are as many keys as queries.
    pub fn causal(self, causal: bool) -> Self {
        Self { causal, ..self }
    }

    /// A positive number that multiplies the scores: by default `1/√head_width`.
    pub fn scale(self, scale: f32) -> Self {
        Self { scale: Some(scale), ..self }
    }

    /// Where one tensor's elements lie, if it is not a dense batch × position × head × width. A
    /// gradient does not inherit its tensor's strides.
    ///
    /// Pass that tensor as a flat view that starts at its first element, and reaches its last or
    /// beyond. Inputs may overlap, and may have strides of 0. An output's gaps are left as they are,
    /// but no other tensor of the call may lie in them: for that there is
    /// [`dqkv`](AttentionBackward::dqkv). Multiples of 8 elements are much the fastest.
    pub fn strides(mut self, tensor: AttentionTensor, strides: Strides) -> Self {
        self.strides[tensor as usize] = Some(strides);
        self
    }

    /// Uses only the kernels that every supported GPU runs, even where there are faster ones. For
    /// checking one against the other.
    pub fn portable(self, portable: bool) -> Self {
        Self { portable, ..self }
    }

    /// The scratch that the backward pass needs: 8 bytes for each query of each head, with the
    /// queries rounded up to a multiple of 128. It also checks the settings.
    pub fn scratch_bytes(&self) -> Result<usize> {
        Ok(check::scratch_bytes(launch::scratch_bytes(&self.shape()?)))
    }

    /// Queues the forward pass.
    pub fn forward(&self, stream: &Stream, tensors: AttentionForward<'_>) -> Result<()> {
        let AttentionForward { inputs, y, log_sum_exp, lengths } = tensors;
        let bind = self.binder(inputs)?;
        let args = Checker::run(stream, |check| {
            let [q, k, v] = bind.inputs(check, inputs)?;
            let y = bind.write(check, AttentionTensor::Y, y)?;
            let log_sum_exp = log_sum_exp
                .map(|view| check.output("log_sum_exp", view, bind.all_queries()))
                .transpose()?;
            Ok(AttentionArgs { q, k, v, y, log_sum_exp, shape: bind.shape(check, lengths)? })
        })?;
        if self.batch == 0 {
            return Ok(());
        }
        // SAFETY: the checker found every tensor of this type and span, and the outputs apart.
        unsafe { self.variant(bind.dtype).forward(stream, args) }
    }

    /// Queues the backward pass, which overwrites the gradients that it is given.
    pub fn backward(&self, stream: &Stream, tensors: AttentionBackward<'_>) -> Result<()> {
        let AttentionBackward { inputs, y, log_sum_exp, dy, scratch, lengths, dq, dk, dv, dqkv } =
            tensors;
        let bind = self.binder(inputs)?;
        let args = Checker::run(stream, |check| {
            let [q, k, v] = bind.inputs(check, inputs)?;
            let y = bind.read(check, AttentionTensor::Y, y)?;
            let log_sum_exp = Some(check.input("log_sum_exp", log_sum_exp, bind.all_queries())?);
            let dy = bind.read(check, AttentionTensor::Dy, dy)?;
            let [dq, dk, dv] = bind.grads(check, [dq, dk, dv], dqkv)?;
            let terms = check.scratch(scratch, launch::scratch_bytes(&bind.shape))?.cast();
            let shape = bind.shape(check, lengths)?;
            let forward = AttentionArgs { q, k, v, y, log_sum_exp, shape };
            Ok(AttentionGradArgs { forward, dy, dq, dk, dv, terms })
        })?;
        if self.batch == 0 || ![args.dq, args.dk, args.dv].iter().any(Heads::is_present) {
            return Ok(());
        }
        // SAFETY: the checker found every tensor of this type and span, and the outputs apart.
        unsafe { self.variant(bind.dtype).backward(stream, args) }
    }

    /// Checks the settings.
    fn shape(&self) -> Result<AttentionShape> {
        let Self { batch, heads, key_heads, head_width, causal, .. } = *self;
        let is_known = Self::HEAD_WIDTHS.contains(&head_width);
        settings::require("head_width", head_width, is_known, "32, 64 or 128")?;
        settings::require("heads", heads, heads != 0, "1 or more")?;
        let divides = heads.is_multiple_of(key_heads);
        settings::require(
            "key_heads",
            key_heads,
            divides,
            "a divisor of the number of query heads",
        )?;
        let scale = self.scale.map_or(1.0 / (head_width as f64).sqrt(), f64::from);
        let scale = settings::positive("scale", scale)? as f32;
        let queries = at_most("the number of queries", self.queries, MAX_POSITIONS)?;
        let keys = at_most("the number of keys", self.keys, MAX_POSITIONS)?;
        let tiles = queries.max(keys).div_ceil(16).max(1) as usize;
        let blocks = batch.max(1).saturating_mul(heads).saturating_mul(tiles);
        at_most("batch × heads × positions / 16", blocks, i32::MAX as u32)?;
        Ok(AttentionShape {
            batch: batch as u32,
            key_heads: key_heads as u32,
            group: (heads / key_heads) as u32,
            queries,
            keys,
            scale,
            causal,
            query_lengths: None,
            key_lengths: None,
        })
    }

    fn binder(&self, inputs: Inputs<'_>) -> Result<Binder<'_>> {
        let (Inputs::Separate([first, ..]) | Inputs::Packed(first)) = inputs;
        let (width, strides) = (self.head_width, &self.strides);
        Ok(Binder { shape: self.shape()?, width, strides, dtype: first.dtype() })
    }

    fn variant(&self, dtype: DType) -> Variant {
        let format = if dtype == DType::F16 { Format::F16 } else { Format::Bf16 };
        Variant { format, width: self.head_width as u32, portable: self.portable }
    }
}
