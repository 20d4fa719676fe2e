//! LAMB (arXiv:1904.00962): Adam's direction `u`, rescaled for each tensor.
//!
//! ```text
//! r = ‖p‖ / ‖u‖, or 1 if either is zero
//! p ← p − lr·r·u
//! ```
//!
//! As in Apex, `r` is not clamped, and is 1 for tensors without weight decay unless asked for.

use super::adam::{AdamSettings, AdamStep};
use super::state::StateSpec;
use super::{Group, History, Prepare};

/// LAMB's own settings.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct LambSettings {
    /// What forms the direction.
    pub adam: AdamSettings,
    /// Use the trust ratio even without weight decay.
    pub always_adapt: bool,
}

/// The coefficients of one LAMB step.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct LambStep {
    /// Forms the moments and the direction.
    pub adam: AdamStep<f32>,
    adapt: bool,
}

impl Prepare for LambStep {
    type Real = f32;
    type Settings = LambSettings;
    const STATES: &'static [StateSpec] = &[StateSpec::FIRST_MOMENT, StateSpec::SECOND_MOMENT];

    #[inline(always)]
    fn prepare(group: &Group<LambSettings>, history: &mut History) -> Self {
        let Group { lr, decay, maximize, rule } = *group;
        Self {
            adam: AdamStep::prepare(&Group { lr, decay, maximize, rule: rule.adam }, history),
            adapt: adapts(rule.always_adapt, decay.rate),
        }
    }
}

impl LambStep {
    /// `lr·r`.
    #[inline(always)]
    pub fn step_size(&self, param_norm: f32, direction_norm: f32) -> f32 {
        step_size(self.adam.lr, self.adapt, param_norm, direction_norm)
    }
}

/// Whether the trust ratio applies.
#[inline(always)]
pub fn adapts(always: bool, decay_rate: f64) -> bool {
    always || decay_rate != 0.0
}

/// `lr·r`.
#[inline(always)]
pub fn step_size(lr: f32, adapt: bool, param_norm: f32, direction_norm: f32) -> f32 {
    let usable = adapt && param_norm != 0.0 && direction_norm != 0.0;
    if usable { lr * (param_norm / direction_norm) } else { lr }
}
