//! NovoGrad (arXiv:1905.11286), in Apex's form. The second moment is one running norm a tensor.
//!
//! ```text
//! n ← √(β₂·n² + (1 − β₂)·‖g‖²)       or  β₂·n + (1 − β₂)·max|g|
//! D = n / √(1 − β₂ᵗ) + ε              m̂ = m / (1 − β₁ᵗ)
//!
//! L2 decay:         m ← β₁·m + β₃·(g/D + λ·p)      p ← p − lr·m̂
//! decoupled decay:  m ← β₁·m + β₃·g                p ← p − lr·(m̂/D + λ·p)
//! ```
//!
//! The max norm is averaged without squaring, so its unbiased divisor would be `1 − β₂ᵗ`, without
//! the root. Apex takes the root anyway, and so do we, since removing it would change training runs.

use super::norm::NormKind;
use super::state::StateSpec;
use super::{DecayRates, Element, Group, History, Prepare, Real, Rule};
use super::{bias_correction, gradient_weight};

/// NovoGrad's own settings.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
#[allow(missing_docs)]
pub struct NovoGradSettings {
    pub beta1: f64,
    pub beta2: f64,
    pub epsilon: f64,
    pub norm: NormKind,
    pub bias_correction: bool,
    pub grad_averaging: bool,
    /// On step 1, replace the running norm with the gradient's.
    pub start_from_gradient: bool,
}

/// The coefficients of one NovoGrad step.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct NovoGradStep {
    lr: f32,
    beta1: f32,
    beta3: f32,
    /// `1/D` under L2 decay, and otherwise 1.
    gradient_factor: f32,
    /// `1/(1 − β₁ᵗ)`, times `1/D` under decoupled decay.
    moment_factor: f32,
    decay: DecayRates<f32>,
}

impl Prepare for NovoGradStep {
    type Real = f32;
    type Settings = NovoGradSettings;
    const STATES: &'static [StateSpec] = &[StateSpec::FIRST_MOMENT, StateSpec::RUNNING_NORM];

    #[inline(always)]
    fn prepare(group: &Group<NovoGradSettings>, history: &mut History) -> Self {
        let rule = &group.rule;
        let current = f64::from(history.grad_norm);
        let restart = rule.start_from_gradient && history.step == 1;
        let past = if restart { current } else { f64::from(history.running_norm) };
        let blend = |past: f64, current: f64| rule.beta2 * past + (1.0 - rule.beta2) * current;
        let norm = match rule.norm {
            NormKind::L2 => Real::sqrt(blend(past * past, current * current)),
            NormKind::Max => blend(past, current),
        };
        history.running_norm = norm as f32;

        let correction = |beta| bias_correction(rule.bias_correction, beta, history.step);
        let inverse = 1.0 / (norm / Real::sqrt(correction(rule.beta2)) + rule.epsilon);
        let (early, late) = if group.decay.decoupled { (1.0, inverse) } else { (inverse, 1.0) };
        Self {
            lr: group.lr as f32,
            beta1: rule.beta1 as f32,
            beta3: gradient_weight(rule.grad_averaging, rule.beta1) as f32,
            gradient_factor: early as f32,
            // With a tiny ε the quotient can pass `f32::MAX`, and ∞·0 would be NaN.
            moment_factor: (late / correction(rule.beta1)).clamp(0.0, f32::MAX as f64) as f32,
            decay: DecayRates::new(group.decay),
        }
    }

    #[inline(always)]
    fn tensor_norm(settings: &NovoGradSettings) -> Option<NormKind> {
        Some(settings.norm)
    }
}

impl Rule for NovoGradStep {
    #[inline(always)]
    fn update(&self, old: Element<f32>, grad: f32) -> Element<f32> {
        let [m, ..] = old.state;
        let g = self.decay.on_gradient(grad * self.gradient_factor, old.param);
        let m = self.beta1 * m + self.beta3 * g;
        let direction = self.decay.on_direction(m * self.moment_factor, old.param);
        Element { param: old.param - self.lr * direction, state: [m, 0.0, 0.0] }
    }
}
