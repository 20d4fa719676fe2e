//! The rotary position embedding.

use candle_core::{D, DType, Device, Module, Result, Tensor};
use fusedstep::layers::{self, RotaryTensors};

use super::arguments::{Arguments, require, require_positive};
use super::autograd::attach;
use super::kernels::{bridge_to, lend};
use crate::bridge::Bridge;

/// The backward pass turns the other way.
#[derive(Clone, Copy)]
pub(super) enum Direction {
    Forward,
    Backward,
}

/// The rotary embedding, with its tables of cosines and sines. It has no parameters.
///
/// By default it takes batch × head × position × width, and pairs element `i` of a head with element
/// `i + width / 2`, as [`candle_nn::rotary_emb::rope`] and transformers' Llama do.
#[derive(Clone, Debug)]
pub struct Rotary {
    cos: Tensor,
    sin: Tensor,
    interleaved: bool,
    heads_first: bool,
}

impl Rotary {
    /// For up to `positions` positions, at which pair `i` turns by `position·base^(−2i/head_width)`.
    pub fn new(positions: usize, head_width: usize, base: f64, device: &Device) -> Result<Self> {
        let is_even = head_width != 0 && head_width.is_multiple_of(2);
        require("head_width", head_width, is_even, "a positive, even number")?;
        require_positive("base", base)?;
        let rate = |i: usize| base.powf(-2.0 * i as f64 / head_width as f64);
        Self::from_rates(positions, (0..head_width / 2).map(rate), device)
    }

    /// Like [`new`](Self::new), where pair `i` turns by `position·rates[i]`, as for Llama 3's scaled rates.
    pub fn from_rates(
        positions: usize,
        rates: impl IntoIterator<Item = f64, IntoIter: ExactSizeIterator>,
        device: &Device,
    ) -> Result<Self> {
        let rates = rates.into_iter();
        let fits = positions.max(1).saturating_mul(rates.len()) <= 1 << 30;
        require("positions", positions, fits, "at most 2^31 divided by `head_width`")?;
        // In `f64`, because an `f32` angle at position 100,000 is off by a hundredth of a radian.
        let angles = Tensor::arange(0.0, positions as f64, &Device::Cpu)?.unsqueeze(1)?;
        let angles = angles.broadcast_mul(&Tensor::from_iter(rates, &Device::Cpu)?)?;
        let table = |values: Tensor| values.to_dtype(DType::F32)?.to_device(device);
        Ok(Self::from_tables(table(angles.cos()?)?, table(angles.sin()?)?))
    }

    /// With your own tables, as for scaled angles. Each is position × half a head's width, or has a
    /// batch axis before those. They may have more positions than an input, and are best in `f32`.
    pub fn from_tables(cos: Tensor, sin: Tensor) -> Self {
        Self { cos, sin, interleaved: false, heads_first: true }
    }

    /// Whether pair `i` is elements `2i` and `2i + 1` instead.
    #[must_use]
    pub fn interleaved(self, interleaved: bool) -> Self {
        Self { interleaved, ..self }
    }

    /// Turn this off for inputs that are batch × position × head × width, as a projection leaves them.
    #[must_use]
    pub fn heads_first(self, heads_first: bool) -> Self {
        Self { heads_first, ..self }
    }

    /// Turns `x`, whose first position is `start`, as when earlier ones are in a cache.
    pub fn forward_from(&self, x: &Tensor, start: usize) -> Result<Tensor> {
        let (arguments, x) = Arguments::new("rope", "x", x)?;
        let (batch, positions, heads, width) =
            match *x.dims() {
                [batch, a, b, width] if width != 0 && width.is_multiple_of(2) => {
                    if self.heads_first { (batch, b, a, width) } else { (batch, a, b, width) }
                }
                _ => {
                    return Err(arguments
                        .wrong_shape("x", &x, "four axes, the last of them even")
                        .into());
                }
            };
        let checked = self.checked(&arguments, [batch, positions, width], start)?;
        let Some(bridge) = bridge_to(x.device())?.filter(|_| checked.has_kernel()) else {
            return checked.composed(&x);
        };

        let layer = layers::Rotary::new(positions, heads, width);
        let turned = move |bridge: &Bridge, direction, input: &Tensor| -> crate::Result<_> {
            let output = bridge.output(input.shape(), input.dtype())?;
            checked.launch(bridge, layer, direction, Some(input), &output).map(|()| output)
        };
        let y = turned(&bridge, Direction::Forward, &x)?;
        Ok(attach(vec![Some(x)], y, move |bridge, _, dy| {
            Ok(vec![Some(turned(bridge, Direction::Backward, &dy)?)])
        })?)
    }

    /// With contiguous tables in `f32`, of only the `positions` from `start` on.
    pub(super) fn checked(
        &self,
        arguments: &Arguments,
        [batch, positions, width]: [usize; 3],
        start: usize,
    ) -> Result<Self> {
        let table = |name, table: &Tensor| -> Result<Tensor> {
            let (end, half) = (start.saturating_add(positions), width / 2);
            let fits = matches!(*table.dims(), [ref outer @ .., rows, columns]
                if rows >= end && columns == half && (outer.is_empty() || outer == [batch]));
            if !fits {
                let expected =
                    format!("[{end} or more, {half}], or a batch axis of {batch} before those");
                return Err(arguments.wrong_shape(name, table, &expected).into());
            }
            let used = table.narrow(D::Minus2, start, positions)?;
            arguments.alike_or_f32(name, &used, used.dims())?.to_dtype(DType::F32)
        };
        Ok(Self { cos: table("cos", &self.cos)?, sin: table("sin", &self.sin)?, ..*self })
    }

    pub(super) fn has_kernel(&self) -> bool {
        [&self.cos, &self.sin].iter().all(|table| table.rank() == 2 && !table.track_op())
    }

    /// Queues the rotation of `input` into `output`, or else of `output` in place. `layer` has their
    /// sizes, and the tables have been checked for those.
    pub(super) fn launch(
        &self,
        bridge: &Bridge,
        layer: layers::Rotary,
        direction: Direction,
        input: Option<&Tensor>,
        output: &Tensor,
    ) -> crate::Result<()> {
        let Self { cos, sin, interleaved, heads_first } = self;
        let layer = layer.interleaved(*interleaved).heads_first(*heads_first);
        lend!(bridge, [output], [input, cos, sin], {
            let (cos, sin, output) = (cos.tensor()?, sin.tensor()?, output.tensor()?);
            let tensors = match input.optional()? {
                Some(input) => RotaryTensors::new(input, cos, sin, output),
                None => RotaryTensors::in_place(output, cos, sin),
            };
            match direction {
                Direction::Forward => layer.forward(bridge.stream(), tensors),
                Direction::Backward => layer.backward(bridge.stream(), tensors),
            }
        })
    }

    fn composed(&self, x: &Tensor) -> Result<Tensor> {
        let (batch, a, b, width) = x.dims4()?;
        let (pairs, axis) =
            if self.interleaved { ([width / 2, 2], 4) } else { ([2, width / 2], 3) };
        let pairs = x.to_dtype(DType::F32)?.reshape((batch, a, b, pairs[0], pairs[1]))?;
        let (u, v) = (pairs.get_on_dim(axis, 0)?, pairs.get_on_dim(axis, 1)?);
        let over_heads =
            |table: &Tensor| table.unsqueeze(table.rank() - 1 - usize::from(self.heads_first));
        let (cos, sin) = (over_heads(&self.cos)?, over_heads(&self.sin)?);
        let turned = [
            (u.broadcast_mul(&cos)? - v.broadcast_mul(&sin)?)?,
            (u.broadcast_mul(&sin)? + v.broadcast_mul(&cos)?)?,
        ];
        Tensor::stack(&turned, axis)?.reshape(x.shape())?.to_dtype(x.dtype())
    }
}

impl Module for Rotary {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        self.forward_from(x, 0)
    }
}

/// In place of [`candle_nn::rotary_emb::rope`], which cuts the gradient. See [`Rotary`].
pub fn rope(x: &Tensor, cos: &Tensor, sin: &Tensor) -> Result<Tensor> {
    Rotary::from_tables(cos.clone(), sin.clone()).forward(x)
}

/// In place of [`candle_nn::rotary_emb::rope_i`]: [`rope`] with interleaved pairs.
pub fn rope_i(x: &Tensor, cos: &Tensor, sin: &Tensor) -> Result<Tensor> {
    Rotary::from_tables(cos.clone(), sin.clone()).interleaved(true).forward(x)
}

/// In place of [`candle_nn::rotary_emb::rope_thd`]: [`rope`] of batch × position × head × width.
pub fn rope_thd(x: &Tensor, cos: &Tensor, sin: &Tensor) -> Result<Tensor> {
    Rotary::from_tables(cos.clone(), sin.clone()).heads_first(false).forward(x)
}
