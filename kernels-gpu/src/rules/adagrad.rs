//! Adagrad (Duchi, Hazan and Singer, JMLR 12, 2011).
//!
//! ```text
//! h ← h + g²
//! p ← p − lr·g / (√h + ε)
//! ```
//!
//! L2 decay adds `λ·p` to `g`, and decoupled decay adds it to the quotient.

use super::state::StateSpec;
use super::{DecayRates, Element, Group, History, Prepare, Real, Rule};

/// Adagrad's own settings.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
#[allow(missing_docs)]
pub struct AdagradSettings {
    pub epsilon: f64,
}

/// The coefficients of one Adagrad step.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct AdagradStep<R> {
    lr: R,
    epsilon: R,
    decay: DecayRates<R>,
}

impl<R: Real> Prepare for AdagradStep<R> {
    type Real = R;
    type Settings = AdagradSettings;
    const STATES: &'static [StateSpec] = &[StateSpec::SUM_OF_SQUARES];

    #[inline(always)]
    fn prepare(group: &Group<AdagradSettings>, _history: &mut History) -> Self {
        Self {
            lr: R::from_f64(group.lr),
            epsilon: R::from_f64(group.rule.epsilon),
            decay: DecayRates::new(group.decay),
        }
    }
}

impl<R: Real> Rule for AdagradStep<R> {
    #[inline(always)]
    fn update(&self, old: Element<R>, grad: R) -> Element<R> {
        let [sum, ..] = old.state;
        let g = self.decay.on_gradient(grad, old.param);
        let sum = sum + g * g;
        let direction = self.decay.on_direction(g / (sum.sqrt() + self.epsilon), old.param);
        Element { param: old.param - self.lr * direction, state: [sum, R::ZERO, R::ZERO] }
    }
}
