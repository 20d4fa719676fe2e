//! The rotary position embedding.

use std::num::NonZeroU32;

use fusedstep_kernels::abi::{Format, RotaryArgs};
use fusedstep_kernels::list::rotary;

use super::element_wise::{WIDE_BYTES, are_aligned, at_most, launch_over};
use crate::check::{self, Checker, Types};
use crate::settings::{self, settings};
use crate::{DType, Result, Stream, TensorMut, TensorRef};

/// The tensors of a [`Rotary`] embedding, in either direction.
#[derive(Debug)]
#[non_exhaustive]
pub struct RotaryTensors<'a> {
    input: Option<TensorRef<'a>>,
    cos: TensorRef<'a>,
    sin: TensorRef<'a>,
    output: TensorMut<'a>,
}

impl<'a> RotaryTensors<'a> {
    /// `input` is any number of whole sequences: `x` going forward, and `dy` going backward. `output`
    /// has its type and length. `cos` and `sin` are positions × half the head's width, in `f32`.
    pub fn new(
        input: impl Into<TensorRef<'a>>,
        cos: impl Into<TensorRef<'a>>,
        sin: impl Into<TensorRef<'a>>,
        output: impl Into<TensorMut<'a>>,
    ) -> Self {
        Self { input: Some(input.into()), ..Self::in_place(output, cos, sin) }
    }

    /// Writes the result over the input.
    pub fn in_place(
        tensor: impl Into<TensorMut<'a>>,
        cos: impl Into<TensorRef<'a>>,
        sin: impl Into<TensorRef<'a>>,
    ) -> Self {
        Self { input: None, cos: cos.into(), sin: sin.into(), output: tensor.into() }
    }
}

settings! {
    /// The rotary position embedding ([Su and others](https://arxiv.org/abs/2104.09864)), which turns
    /// each pair of a head's elements by an angle that depends on the pair and the position.
    ///
    /// ```text
    /// (u, v) → (u·cos θ − v·sin θ, u·sin θ + v·cos θ)
    /// ```
    ///
    /// The backward pass turns the other way, and needs nothing from the forward one.
    ///
    /// ```
    /// use fusedstep::layers::{Rotary, RotaryTensors};
    /// use fusedstep::{Buffer, Device, Stream};
    ///
    /// let stream = Stream::new(&Device::emulator())?;
    /// let tensor = |values: &[f32]| Buffer::from_slice(&stream, values);
    /// // Two positions of one head of two elements. The second turns by a right angle.
    /// let rotary = Rotary::new(2, 1, 2);
    /// let (cos, sin) = (tensor(&[1.0, 0.0])?, tensor(&[0.0, 1.0])?);
    /// let mut x = tensor(&[1.0, 2.0, 3.0, 4.0])?;
    ///
    /// rotary.forward(&stream, RotaryTensors::in_place(&mut x, &cos, &sin))?;
    /// assert_eq!(x.to_vec(&stream)?, [1.0, 2.0, -4.0, 3.0]);
    /// # Ok::<(), fusedstep::Error>(())
    /// ```
    pub struct Rotary {
        /// The positions in a sequence.
        positions: usize,
        /// The heads at each position.
        heads: usize,
        /// The elements in a head: an even number. A multiple of 32 bytes is much the fastest.
        head_width: usize,
        /// Whether pair `i` is elements `2i` and `2i + 1`, as in GPT-J and candle's `rope_i`. By
        /// default it is `i` and `i + head_width / 2`, as in transformers' Llama and candle's `rope`.
        interleaved: bool,
        /// Whether the tensors are batch × head × position × width. By default they are
        /// batch × position × head × width, as a projection leaves them.
        heads_first: bool,
    }
}

impl Rotary {
    /// For sequences of this shape. The batch follows from the tensors' length.
    pub fn new(positions: usize, heads: usize, head_width: usize) -> Self {
        Self { positions, heads, head_width, interleaved: false, heads_first: false }
    }

    /// Queues the rotation of `x` into `y`, for fewer than 2³² heads in all.
    pub fn forward(&self, stream: &Stream, tensors: RotaryTensors<'_>) -> Result<()> {
        self.turn(stream, tensors, ["x", "y"], 1.0)
    }

    /// Queues the rotation of `dy` back into `dx`, given the same tables.
    pub fn backward(&self, stream: &Stream, tensors: RotaryTensors<'_>) -> Result<()> {
        self.turn(stream, tensors, ["dy", "dx"], -1.0)
    }

    fn turn(
        &self,
        stream: &Stream,
        RotaryTensors { input, cos, sin, output }: RotaryTensors<'_>,
        [input_name, output_name]: [&'static str; 2],
        direction: f32,
    ) -> Result<()> {
        let Self { positions, heads, head_width, interleaved, heads_first } = *self;
        let valid = head_width.is_multiple_of(2) && (2..=1 << 30).contains(&head_width);
        settings::require("head_width", head_width, valid, "an even number from 2 to 2^30")?;
        let (dtype, len) =
            input.map_or((output.0.dtype(), output.0.len()), |x| (x.dtype(), x.len()));
        let sequence_len = positions.saturating_mul(heads).saturating_mul(head_width);
        check::rows(input_name, len, sequence_len)?;
        at_most("the number of heads in all", len / head_width, u32::MAX)?;

        let [x, y, cos, sin] = Checker::run(stream, |check| {
            let (x, y) = match input {
                Some(x) => (
                    check.read(input_name, x, Types::UpToF32, len)?,
                    check.write(output_name, output, dtype, len)?,
                ),
                None => check.write(input_name, output, Types::UpToF32, len).map(|x| (x, x))?,
            };
            let angles = positions.saturating_mul(head_width / 2);
            let cos = check.read("cos", cos, DType::F32, angles)?;
            Ok([x, y, cos, check.read("sin", sin, DType::F32, angles)?])
        })?;

        // If there are any elements, then each size divides the number of heads, and so fits.
        let sizes = [head_width / 2, heads, positions].map(|size| NonZeroU32::new(size as u32));
        let [Some(half_width), Some(heads), Some(positions)] = sizes else { return Ok(()) };
        let is_wide = (head_width / 2 * dtype.size()).is_multiple_of(WIDE_BYTES)
            && are_aligned([x, y, cos, sin]);
        let kernel = match x.format() {
            _ if !is_wide => &rotary::narrow,
            Format::F16 => &rotary::wide_f16,
            Format::Bf16 => &rotary::wide_bf16,
            _ => &rotary::wide_f32,
        };
        let pairs = len as u64 / 2;
        let args = RotaryArgs {
            x,
            y,
            cos,
            sin,
            pairs,
            half_width,
            heads,
            positions,
            heads_first,
            interleaved,
            direction,
        };
        // SAFETY: the checker found the types and lengths right and the output apart, and a wide
        // kernel's alignment was just checked.
        unsafe { launch_over(stream, kernel, pairs, args) }
    }
}
