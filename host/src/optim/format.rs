//! The formats of an optimizer's state, and the tensors that each has.

use std::ops::Range;

use fusedstep_kernels::rules::compact::{BLOCK_LEN, Compact};
use fusedstep_kernels::rules::state::{Extent, StateSpec};
use safetensors::Dtype;
use serde::{Deserialize, Serialize};

use crate::algorithm::Facts;
use crate::{DType, Error, Result};

/// How an [`Optimizer`](crate::Optimizer) stores its state. The update itself is always the same,
/// in `f32`. A smaller format frees memory and moves fewer bytes in a step.
///
/// All but `Full` are for [`Adam`](crate::Adam), [`Sgd`](crate::Sgd) and [`Lion`](crate::Lion) with
/// `bf16` parameters. The parameter is then the upper half of its own master weight, and the
/// optimizer keeps only the lower bits, the *remainder*. The sizes below are AdamW's, with the
/// parameter and a `bf16` gradient. Each group can have
/// [its own format](crate::OptimizerBuilder::group_state_format).
///
/// ```
/// use fusedstep::{Adam, Buffer, Device, Optimizer, StateFormat, Stream, Update, bf16};
///
/// let stream = Stream::new(&Device::emulator())?;
/// let mut weight = Buffer::from_slice(&stream, &[bf16::ONE])?;
/// let mut optimizer = Optimizer::builder(&stream)
///     .group("all", Adam::new(1e-3), [("weight", &weight)])
///     .state_format(StateFormat::EightBit)
///     .build()?;
/// let grad = Buffer::from_slice(&stream, &[bf16::ONE])?;
/// optimizer.step(&stream, [Update::new(&mut weight, &grad)])?;
///
/// // The update is too small for a bf16, but it is not lost.
/// assert_eq!(weight.to_vec(&stream)?, [bf16::ONE]);
/// assert!((optimizer.read_master(&stream, "weight", &weight)?[0] - 0.999).abs() < 2e-5);
/// # Ok::<(), fusedstep::Error>(())
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum StateFormat {
    /// `f32` moments and master weights: 16 bytes a parameter.
    #[default]
    Full,
    /// A 16-bit remainder: 14 bytes. Master weights and moments have the same bits as with `Full`.
    Remainder,
    /// That, with `bf16` moments, rounded stochastically: 10 bytes. Not for AMSGrad.
    Bf16Moments,
    /// An 8-bit remainder, and 8-bit moments on a logarithmic scale that 32 neighbours share, all
    /// rounded stochastically: 7⅛ bytes. Not for AMSGrad.
    EightBit,
}

/// One of the tensors that are kept for a parameter.
#[derive(Clone, Copy, PartialEq)]
pub enum Part {
    State(StateSpec),
    Remainder,
    /// For each block, the floor of each of this many moments.
    Floors(usize),
}

pub const MASTER: Part = Part::State(StateSpec::MASTER_WEIGHTS);
pub const AVERAGE: Part = Part::State(StateSpec::MOVING_AVERAGE);

impl Part {
    /// Its name in checkpoints.
    pub fn name(self) -> &'static str {
        match self {
            Self::State(state) => state.name,
            Self::Remainder => "remainder",
            Self::Floors(_) => "floors",
        }
    }

    /// Whether it has a value for each of the parameter's elements.
    pub fn is_per_element(self) -> bool {
        matches!(self, Self::Remainder | Self::State(StateSpec { extent: Extent::Element, .. }))
    }

    /// Its length for a parameter of `len` elements.
    pub fn len(self, len: usize) -> usize {
        match self {
            Self::State(StateSpec { extent: Extent::Tensor, .. }) => 1,
            Self::Floors(moments) => len.div_ceil(BLOCK_LEN) * moments,
            _ => len,
        }
    }
}

impl StateFormat {
    pub(super) fn compact(self) -> Option<Compact> {
        match self {
            Self::Full => None,
            Self::Remainder => Some(Compact::Remainder),
            Self::Bf16Moments => Some(Compact::Bf16Moments),
            Self::EightBit => Some(Compact::EightBit),
        }
    }

    /// Whether it rounds what it stores.
    pub(super) fn is_lossy(self) -> bool {
        matches!(self, Self::Bf16Moments | Self::EightBit)
    }

    /// The type of a part's elements.
    pub(super) fn dtype(self, part: Part) -> Dtype {
        match (part, self) {
            (Part::State(StateSpec { may_round: false, .. }), _)
            | (Part::State(_), Self::Full | Self::Remainder) => Dtype::F32,
            (Part::State(_), Self::Bf16Moments) => Dtype::BF16,
            (Part::State(_), Self::EightBit) => Dtype::U8,
            (Part::Remainder, Self::EightBit) => Dtype::I8,
            (Part::Remainder, _) => Dtype::I16,
            (Part::Floors(_), _) => Dtype::BF16,
        }
    }

    /// The size of a part's elements.
    pub(super) fn size(self, part: Part) -> usize {
        self.dtype(part).bitsize() / 8
    }

    /// The range of a part's bytes that belongs to `elements`, which begin at the start of a block.
    pub(super) fn bytes(self, part: Part, elements: Range<usize>) -> Range<usize> {
        let offset = |element| part.len(element).saturating_mul(self.size(part));
        offset(elements.start)..offset(elements.end)
    }
}

/// The states that a group keeps, and their format.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Kept {
    pub format: StateFormat,
    /// Every state that its settings have needed so far. SGD keeps its buffer at a momentum of 0.
    pub states: &'static [StateSpec],
}

impl Kept {
    /// The states that have a value for each element.
    pub fn moments(self) -> &'static [StateSpec] {
        &self.states[..self.states.partition_point(|state| state.extent == Extent::Element)]
    }

    /// Refuses a parameter that cannot have its state in this format.
    pub fn check(self, name: &str, dtype: DType, algorithm: Facts) -> Result<()> {
        let (subject, expected) = if self.format == StateFormat::Full {
            return Ok(());
        } else if !algorithm.has_compact_state {
            (algorithm.name.into(), "Full for its group, or use Adam, SGD or Lion")
        } else if dtype != DType::Bf16 {
            let expected =
                "Full for its group with `group_state_format`, or use only bf16 parameters";
            (format!("`{name}`, which is {dtype}"), expected)
        } else if self.format.is_lossy() && self.moments().iter().any(|state| !state.may_round) {
            (
                format!("`{name}`, which keeps a state that cannot be rounded, as AMSGrad does"),
                "Full or Remainder",
            )
        } else {
            return Ok(());
        };
        let value = format!("{:?} for {subject}", self.format);
        Err(Error::InvalidSetting { setting: "`state_format`".into(), value, expected })
    }

    /// The tensors of a parameter of this type. With `averages`, they include its moving average.
    pub fn parts(self, dtype: DType, averages: bool) -> Vec<Part> {
        let mut parts: Vec<_> = self.states.iter().copied().map(Part::State).collect();
        parts.extend(match self.format {
            StateFormat::Full => (dtype != DType::F32).then_some(MASTER),
            _ => Some(Part::Remainder),
        });
        if self.format == StateFormat::EightBit && !self.moments().is_empty() {
            parts.push(Part::Floors(self.moments().len()));
        }
        parts.extend(averages.then_some(AVERAGE));
        parts
    }
}
