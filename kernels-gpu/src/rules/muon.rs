//! Muon (Jordan et al., 2024), in `torch.optim.Muon`'s form: the parts that are not matrix products.
//!
//! ```text
//! M ← M + (1 − μ)·(G − M)
//! U = μ·M + (1 − μ)·G with Nesterov momentum, and otherwise M
//! O = the Newton–Schulz iteration of U / max(‖U‖, ε)
//! P ← P·(1 − lr·λ) − lr·s·O
//! ```
//!
//! The iteration is in `f16`, whose range is narrow, and `‖U‖` is known only after a whole pass. So
//! that pass stores `U` times a power of two that was guessed from a sample, its *staging scale*.
//! The first products then apply what is left of the division by the norm.

use super::state::StateSpec;
use super::{Group, History, Prepare, Real};

/// The iteration stores every matrix times this. The entries of a large `X·Xᵀ` are about 10⁻⁵,
/// which is subnormal in `f16`, and no entry of any matrix should reach 1,024.
pub const UNIT: f32 = 64.0;

/// How a matrix's shape scales its step, as in `torch.optim.Muon`'s `adjust_lr_fn`.
#[derive(Clone, Copy, Debug, PartialEq)]
#[repr(u32)]
pub enum Adjustment {
    /// `s = √max(1, outputs / inputs)`.
    Original,
    /// `s = 0.2·√max(outputs, inputs)`.
    MatchRmsAdamw,
    /// `s = √(outputs / inputs)`.
    SpectralUnclamped,
}

/// Muon's own settings, apart from those of the iteration.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
#[allow(missing_docs)]
pub struct MuonSettings {
    pub momentum: f64,
    pub epsilon: f64,
    pub adjustment: Adjustment,
    pub nesterov: bool,
}

/// The coefficients of one Muon step.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct MuonStep {
    lr: f32,
    /// `1 − lr·λ`.
    shrink: f32,
    one_minus_momentum: f32,
    /// The gradient's weight in `U`: `1 − μ`, or 0 without Nesterov momentum.
    lookahead: f32,
    epsilon: f32,
    adjustment: Adjustment,
}

impl Prepare for MuonStep {
    type Real = f32;
    type Settings = MuonSettings;
    const STATES: &'static [StateSpec] = &[StateSpec::MOMENTUM];

    #[inline(always)]
    fn prepare(group: &Group<MuonSettings>, _: &mut History) -> Self {
        let one_minus_momentum = (1.0 - group.rule.momentum) as f32;
        Self {
            lr: group.lr as f32,
            shrink: (1.0 - group.lr * group.decay.rate) as f32,
            one_minus_momentum,
            lookahead: if group.rule.nesterov { one_minus_momentum } else { 0.0 },
            epsilon: group.rule.epsilon as f32,
            adjustment: group.rule.adjustment,
        }
    }
}

impl MuonStep {
    /// The new `M`.
    #[inline(always)]
    pub fn momentum(&self, old: f32, grad: f32) -> f32 {
        old + self.one_minus_momentum * (grad - old)
    }

    /// `U`, from the new `M`.
    #[inline(always)]
    pub fn direction(&self, momentum: f32, grad: f32) -> f32 {
        momentum + self.lookahead * (grad - momentum)
    }

    /// What turns `U·scale` into [`UNIT`] times the normalised `U`.
    #[inline(always)]
    pub fn normaliser(&self, norm: f64, scale: f32) -> f32 {
        (f64::from(UNIT) / (Real::max(norm, self.epsilon.into()) * f64::from(scale))) as f32
    }

    /// `lr·s`.
    #[inline(always)]
    pub fn step_size(&self, outputs: f32, inputs: f32) -> f32 {
        let square_of_s = match self.adjustment {
            Adjustment::Original => Real::max(outputs / inputs, 1.0),
            Adjustment::MatchRmsAdamw => 0.04 * Real::max(outputs, inputs),
            Adjustment::SpectralUnclamped => outputs / inputs,
        };
        self.lr * Real::sqrt(square_of_s)
    }

    /// The new `P`, given `lr·s·O`.
    #[inline(always)]
    pub fn weight(&self, old: f32, step: f32) -> f32 {
        old * self.shrink - step
    }
}

/// The power of two that brings a matrix's `norm` to between 256 and 512, as far as an `f32` can.
#[inline(always)]
pub fn staging_scale(norm: f64) -> f32 {
    let exponent = (norm.to_bits() >> 52 & 0x7ff) as i32 - 1023;
    f32::from_bits((((8 - exponent).clamp(-126, 126) + 127) as u32) << 23)
}

/// Whether a matrix of this `norm` keeps `f16`'s precision at this `scale`. No entry can then
/// overflow, and the typical entry is normal unless there are over 2³⁴ of them.
#[inline(always)]
pub fn is_well_scaled(norm: f64, scale: f32) -> bool {
    norm == 0.0 || (8.0..65_000.0).contains(&(norm * f64::from(scale)))
}
