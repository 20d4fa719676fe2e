//! Lion (arXiv:2302.06675): every element moves by the same amount, against the sign of a blend
//! of its momentum and its gradient.
//!
//! ```text
//! c = β₁·m + (1 − β₁)·g
//! p ← p − lr·sign(c)
//! m ← β₂·m + (1 − β₂)·g
//! ```
//!
//! L2 decay adds `λ·p` to `g`, and decoupled decay, the paper's, adds it to `sign(c)`.

use super::state::StateSpec;
use super::{DecayRates, Element, Group, History, Prepare, Rule};

/// Lion's own settings.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
#[allow(missing_docs)]
pub struct LionSettings {
    pub beta1: f64,
    pub beta2: f64,
}

/// The coefficients of one Lion step.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct LionStep {
    lr: f32,
    beta1: f32,
    one_minus_beta1: f32,
    beta2: f32,
    one_minus_beta2: f32,
    decay: DecayRates<f32>,
}

impl Prepare for LionStep {
    type Real = f32;
    type Settings = LionSettings;
    const STATES: &'static [StateSpec] = &[StateSpec::FIRST_MOMENT];

    #[inline(always)]
    fn prepare(group: &Group<LionSettings>, _history: &mut History) -> Self {
        let LionSettings { beta1, beta2 } = group.rule;
        Self {
            lr: group.lr as f32,
            beta1: beta1 as f32,
            one_minus_beta1: (1.0 - beta1) as f32,
            beta2: beta2 as f32,
            one_minus_beta2: (1.0 - beta2) as f32,
            decay: DecayRates::new(group.decay),
        }
    }
}

impl Rule for LionStep {
    #[inline(always)]
    fn update(&self, old: Element<f32>, grad: f32) -> Element<f32> {
        let [m, ..] = old.state;
        let g = self.decay.on_gradient(grad, old.param);
        let blend = self.beta1 * m + self.one_minus_beta1 * g;
        let param = old.param - self.lr * self.decay.on_direction(sign(blend), old.param);
        Element { param, state: [self.beta2 * m + self.one_minus_beta2 * g, 0.0, 0.0] }
    }
}

/// ±1, except that 0 stays 0, so an element with no gradient does not drift, and NaN stays NaN.
#[inline(always)]
fn sign(x: f32) -> f32 {
    if x.abs() > 0.0 { 1.0_f32.copysign(x) } else { x }
}
