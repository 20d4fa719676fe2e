//! The tensors of attention's passes.

use crate::memory::optional_tensors;
use crate::{MaybeTensorMut, TensorMut, TensorRef, View, ViewMut};

/// The queries, keys and values.
#[derive(Clone, Copy, Debug)]
#[allow(clippy::large_enum_variant)] // A call must not allocate.
pub(super) enum Inputs<'a> {
    Separate([TensorRef<'a>; 3]),
    Packed(TensorRef<'a>),
}

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Lengths<'a> {
    pub of_both: Option<View<'a, i32>>,
    pub of_keys: Option<View<'a, i32>>,
}

/// The methods that give valid lengths, which both passes have.
macro_rules! valid_lengths {
    () => {
        /// How many positions of each sequence are valid. The results are those of sequences cut to
        /// these lengths: later positions may hold anything, even NaN, and their outputs are zeros.
        ///
        /// A length below 0 counts as 0, and one past the end as the whole sequence. Unless there
        /// are as many keys as queries, [`Self::key_lengths`] is needed too.
        #[must_use]
        pub fn lengths(mut self, lengths: impl Into<View<'a, i32>>) -> Self {
            self.lengths.of_both = Some(lengths.into());
            self
        }

        /// Like [`Self::lengths`] for the keys and values alone, as in cross-attention or with a
        /// cache. Any `lengths` are then those of the queries alone.
        ///
        /// Under a causal mask, the last valid query is level with the last valid key.
        #[must_use]
        pub fn key_lengths(mut self, key_lengths: impl Into<View<'a, i32>>) -> Self {
            self.lengths.of_keys = Some(key_lengths.into());
            self
        }
    };
}

/// The tensors of [`Attention`](super::Attention)'s forward pass, all in `f16` or all in `bf16`.
#[derive(Debug)]
#[non_exhaustive]
pub struct AttentionForward<'a> {
    pub(super) inputs: Inputs<'a>,
    pub(super) y: TensorMut<'a>,
    pub(super) log_sum_exp: Option<ViewMut<'a, f32>>,
    pub(super) lengths: Lengths<'a>,
}

impl<'a> AttentionForward<'a> {
    /// `q` and `y` are batch × queries × heads × width, and `k` and `v` are batch × keys × key heads ×
    /// width, unless they have other [strides](super::Attention::strides).
    pub fn new(
        q: impl Into<TensorRef<'a>>,
        k: impl Into<TensorRef<'a>>,
        v: impl Into<TensorRef<'a>>,
        y: impl Into<TensorMut<'a>>,
    ) -> Self {
        Self::of(Inputs::Separate([q.into(), k.into(), v.into()]), y.into())
    }

    /// For the output of one projection. `qkv` is batch × positions × (heads + 2·key heads) × width:
    /// each position has its queries, then its keys, and then its values.
    pub fn packed(qkv: impl Into<TensorRef<'a>>, y: impl Into<TensorMut<'a>>) -> Self {
        Self::of(Inputs::Packed(qkv.into()), y.into())
    }

    fn of(inputs: Inputs<'a>, y: TensorMut<'a>) -> Self {
        Self { inputs, y, log_sum_exp: None, lengths: Lengths::default() }
    }

    /// Receives what the backward pass needs besides `y`: batch × heads × queries logarithms of the
    /// softmax's sums. A query that sees no key has −∞.
    #[must_use]
    pub fn log_sum_exp(self, log_sum_exp: impl Into<ViewMut<'a, f32>>) -> Self {
        Self { log_sum_exp: Some(log_sum_exp.into()), ..self }
    }

    valid_lengths!();
}

/// The tensors of [`Attention`](super::Attention)'s backward pass. A gradient has the type and shape
/// of its tensor.
#[derive(Debug)]
#[non_exhaustive]
pub struct AttentionBackward<'a> {
    pub(super) inputs: Inputs<'a>,
    pub(super) y: TensorRef<'a>,
    pub(super) log_sum_exp: View<'a, f32>,
    pub(super) dy: TensorRef<'a>,
    pub(super) scratch: ViewMut<'a, u8>,
    pub(super) lengths: Lengths<'a>,
    pub(super) dq: Option<TensorMut<'a>>,
    pub(super) dk: Option<TensorMut<'a>>,
    pub(super) dv: Option<TensorMut<'a>>,
    pub(super) dqkv: Option<TensorMut<'a>>,
}

impl<'a> AttentionBackward<'a> {
    /// The forward pass's inputs and outputs, the gradient of `y`, and at least
    /// [`scratch_bytes`](super::Attention::scratch_bytes). Give it the same lengths too.
    pub fn new(
        q: impl Into<TensorRef<'a>>,
        k: impl Into<TensorRef<'a>>,
        v: impl Into<TensorRef<'a>>,
        y: impl Into<TensorRef<'a>>,
        log_sum_exp: impl Into<View<'a, f32>>,
        dy: impl Into<TensorRef<'a>>,
        scratch: impl Into<ViewMut<'a, u8>>,
    ) -> Self {
        let q = q.into();
        let inputs = Inputs::Separate([q, k.into(), v.into()]);
        Self { inputs, ..Self::packed(q, y, log_sum_exp, dy, scratch) }
    }

    /// Like [`Self::new`], after [`AttentionForward::packed`].
    pub fn packed(
        qkv: impl Into<TensorRef<'a>>,
        y: impl Into<TensorRef<'a>>,
        log_sum_exp: impl Into<View<'a, f32>>,
        dy: impl Into<TensorRef<'a>>,
        scratch: impl Into<ViewMut<'a, u8>>,
    ) -> Self {
        Self {
            inputs: Inputs::Packed(qkv.into()),
            y: y.into(),
            log_sum_exp: log_sum_exp.into(),
            dy: dy.into(),
            scratch: scratch.into(),
            lengths: Lengths::default(),
            dq: None,
            dk: None,
            dv: None,
            dqkv: None,
        }
    }

    optional_tensors! {
        /// Receives the gradient of the queries.
        dq: MaybeTensorMut<'a>,
        /// Receives the gradient of the keys.
        dk: MaybeTensorMut<'a>,
        /// Receives the gradient of the values.
        dv: MaybeTensorMut<'a>,
        /// Receives all three instead, [packed](AttentionForward::packed), whether or not the inputs are.
        dqkv: MaybeTensorMut<'a>,
    }

    valid_lengths!();
}
