//! Adam (arXiv:1412.6980), AdamW (arXiv:1711.05101) and AMSGrad (arXiv:1904.09237).
//!
//! ```text
//! m ← β₁·m + β₃·g              m̂ = m / (1 − β₁ᵗ)
//! v ← β₂·v + (1 − β₂)·g²       v̂ = v / (1 − β₂ᵗ)      AMSGrad: the largest v so far
//! p ← p − lr·m̂ / (√v̂ + ε)
//! ```
//!
//! L2 decay adds `λ·p` to `g`, and decoupled decay adds it to the quotient. `β₃` is `1 − β₁`
//! unless LAMB turns averaging off.

use super::state::StateSpec;
use super::{DecayRates, Element, Group, History, Prepare, Real, Rule};
use super::{bias_correction, gradient_weight};

/// Adam's own settings.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
#[allow(missing_docs)]
pub struct AdamSettings {
    pub beta1: f64,
    pub beta2: f64,
    pub epsilon: f64,
    pub bias_correction: bool,
    pub grad_averaging: bool,
    pub amsgrad: bool,
}

/// The coefficients of one Adam step.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct AdamStep<R> {
    pub(super) lr: R,
    beta1: R,
    beta3: R,
    beta2: R,
    one_minus_beta2: R,
    m_unbias: R,
    v_unbias: R,
    epsilon: R,
    decay: DecayRates<R>,
    amsgrad: bool,
}

impl<R: Real> AdamStep<R> {
    /// The new `(m, v)`.
    #[inline(always)]
    pub fn moments(&self, param: R, grad: R, m: R, v: R) -> (R, R) {
        let g = self.decay.on_gradient(grad, param);
        (self.beta1 * m + self.beta3 * g, self.beta2 * v + self.one_minus_beta2 * g * g)
    }

    /// What the learning rate multiplies, from the new moments.
    #[inline(always)]
    pub fn direction(&self, param: R, m: R, v: R) -> R {
        let (m_hat, v_hat) = (m * self.m_unbias, v * self.v_unbias);
        self.decay.on_direction(m_hat / (v_hat.sqrt() + self.epsilon), param)
    }
}

impl<R: Real> Prepare for AdamStep<R> {
    type Real = R;
    type Settings = AdamSettings;
    const STATES: &'static [StateSpec] =
        &[StateSpec::FIRST_MOMENT, StateSpec::SECOND_MOMENT, StateSpec::MAX_SECOND_MOMENT];

    #[inline(always)]
    fn prepare(group: &Group<AdamSettings>, history: &mut History) -> Self {
        let adam = &group.rule;
        let unbias = |beta| 1.0 / bias_correction(adam.bias_correction, beta, history.step);
        Self {
            lr: R::from_f64(group.lr),
            beta1: R::from_f64(adam.beta1),
            beta3: R::from_f64(gradient_weight(adam.grad_averaging, adam.beta1)),
            beta2: R::from_f64(adam.beta2),
            one_minus_beta2: R::from_f64(1.0 - adam.beta2),
            m_unbias: R::from_f64(unbias(adam.beta1)),
            v_unbias: R::from_f64(unbias(adam.beta2)),
            epsilon: R::from_f64(adam.epsilon),
            decay: DecayRates::new(group.decay),
            amsgrad: adam.amsgrad,
        }
    }
}

impl<R: Real> Rule for AdamStep<R> {
    #[inline(always)]
    fn update(&self, old: Element<R>, grad: R) -> Element<R> {
        let [m, v, v_max] = old.state;
        let (m, v) = self.moments(old.param, grad, m, v);
        let v_max = if self.amsgrad && v_max > v { v_max } else { v };
        let param = old.param - self.lr * self.direction(old.param, m, v_max);
        Element { param, state: [m, v, v_max] }
    }
}
