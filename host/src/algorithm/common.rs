//! The settings that several algorithms have.

use std::fmt::Debug;

use fusedstep_kernels::rules::norm::NormKind;
use fusedstep_kernels::rules::{Decay, Group};
use serde::{Deserialize, Serialize};

use crate::{Error, Result, settings};

/// Weight decay, with its rate λ.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum WeightDecay {
    /// Adds `λ·p` to the gradient, so the optimizer's state sees it.
    L2(f64),
    /// Subtracts `lr·λ·p` from the parameter and leaves the state alone, as AdamW does.
    Decoupled(f64),
}

/// Which norm.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum NormType {
    /// `√Σx²`, summed in `f32`: it overflows at about 1.8·10¹⁹.
    L2,
    /// `max|x|`, or NaN if any element is.
    Max,
}

impl NormType {
    pub(crate) fn kind(self) -> NormKind {
        match self {
            Self::L2 => NormKind::L2,
            Self::Max => NormKind::Max,
        }
    }
}

/// Checks the settings that every algorithm has, and joins them to its own.
pub fn group<Rule>(
    lr: f64,
    weight_decay: WeightDecay,
    maximize: bool,
    rule: Rule,
) -> Result<Group<Rule>> {
    let (WeightDecay::L2(rate) | WeightDecay::Decoupled(rate)) = weight_decay;
    let decay = Decay {
        rate: settings::non_negative("weight_decay", rate)?,
        decoupled: matches!(weight_decay, WeightDecay::Decoupled(_)),
    };
    Ok(Group { lr: settings::non_negative("lr", lr)?, decay, maximize, rule })
}

/// Refuses a change to a setting that decides what the state is, or what its values mean.
pub fn unchanged<T: Debug + PartialEq>(setting: &str, old: T, new: T) -> Result<()> {
    if old == new {
        return Ok(());
    }
    Err(Error::InvalidSetting {
        setting: setting.into(),
        value: format!("{new:?}, but the group's state was made for {old:?}"),
        expected: "what it was, or build a new optimizer",
    })
}
