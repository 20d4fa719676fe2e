//! Stochastic gradient descent with momentum, in PyTorch's form.
//!
//! ```text
//! b ← g on the first step, then μ·b + (1 − τ)·g
//! p ← p − lr·d        d = b;  with Nesterov momentum, g + μ·b;  if μ = 0, g
//! ```
//!
//! L2 decay adds `λ·p` to `g`, and decoupled decay adds it to `d`.

use super::state::StateSpec;
use super::{DecayRates, Element, Group, History, Prepare, Rule};

/// SGD's own settings.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
#[allow(missing_docs)]
pub struct SgdSettings {
    pub momentum: f64,
    pub dampening: f64,
    pub nesterov: bool,
}

/// The coefficients of one SGD step.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct SgdStep {
    lr: f32,
    momentum: f32,
    one_minus_dampening: f32,
    decay: DecayRates<f32>,
    nesterov: bool,
    first: bool,
}

impl Prepare for SgdStep {
    type Real = f32;
    type Settings = SgdSettings;
    const STATES: &'static [StateSpec] = &[StateSpec::MOMENTUM];

    #[inline(always)]
    fn prepare(group: &Group<SgdSettings>, history: &mut History) -> Self {
        Self {
            lr: group.lr as f32,
            momentum: group.rule.momentum as f32,
            one_minus_dampening: (1.0 - group.rule.dampening) as f32,
            decay: DecayRates::new(group.decay),
            nesterov: group.rule.nesterov,
            first: history.step == 1,
        }
    }
}

impl Rule for SgdStep {
    #[inline(always)]
    fn update(&self, old: Element<f32>, grad: f32) -> Element<f32> {
        let [mut buffer, ..] = old.state;
        let g = self.decay.on_gradient(grad, old.param);
        let mut direction = g;
        if self.momentum != 0.0 {
            let blended = self.momentum * buffer + self.one_minus_dampening * g;
            buffer = if self.first { g } else { blended };
            direction = if self.nesterov { g + self.momentum * buffer } else { buffer };
        }
        let param = old.param - self.lr * self.decay.on_direction(direction, old.param);
        Element { param, state: [buffer, 0.0, 0.0] }
    }
}
