//! One update by each algorithm.

use std::collections::HashMap;

use fusedstep::State::{
    FirstMoment, MasterWeights, MaxSecondMoment, Momentum, RunningNorm, SecondMoment, SumOfSquares,
};
use fusedstep::{Adagrad, Adam, Lamb, Lion, NormType, NovoGrad, Sgd, State, WeightDecay};

use super::{axpby, l2, norm, scaled};
use crate::support::Parameter;

type States = HashMap<State, Vec<f64>>;

pub trait Rule: Copy {
    /// What clipping adds to the norm.
    const ADDED_TO_NORM: f64 = 1e-6;

    /// The state that these settings keep, master weights aside.
    fn states(&self) -> Vec<State>;

    /// Step `t`: updates `states`, and returns the new `p`.
    fn update(&self, t: u64, p: &[f64], g: &[f64], states: &mut States) -> Vec<f64>;

    /// `old` after step `t`, unrounded. Master weights, if it has them, play the part of `p`.
    fn apply(&self, t: u64, old: &Parameter, grad: &[f64]) -> Parameter {
        let mut new = old.clone();
        let p = old.states.get(&MasterWeights).unwrap_or(&old.values);
        new.values = self.update(t, p, grad, &mut new.states);
        new.states.entry(MasterWeights).and_modify(|master| master.clone_from(&new.values));
        new
    }
}

/// The rates of decay that join the gradient and the direction.
fn decay_rates(decay: WeightDecay) -> (f64, f64) {
    match decay {
        WeightDecay::L2(rate) => (rate, 0.0),
        WeightDecay::Decoupled(rate) => (0.0, rate),
        _ => unimplemented!("{decay:?}"),
    }
}

fn sign(maximize: bool) -> f64 {
    if maximize { -1.0 } else { 1.0 }
}

/// The gradient as the state sees it.
fn with_l2_decay(g: &[f64], maximize: bool, p: &[f64], decay: WeightDecay) -> Vec<f64> {
    axpby(sign(maximize), g, decay_rates(decay).0, p)
}

fn with_decoupled_decay(u: &[f64], p: &[f64], decay: WeightDecay) -> Vec<f64> {
    axpby(1.0, u, decay_rates(decay).1, p)
}

fn descend(p: &[f64], lr: f64, u: &[f64], decay: WeightDecay) -> Vec<f64> {
    axpby(1.0, p, -lr, &with_decoupled_decay(u, p, decay))
}

/// `state ← keep·state + weight·x`, which it also returns.
fn blend(states: &mut States, state: State, keep: f64, weight: f64, x: &[f64]) -> Vec<f64> {
    let new = axpby(keep, &states[&state], weight, x);
    states.insert(state, new.clone());
    new
}

fn squares(values: &[f64]) -> Vec<f64> {
    values.iter().map(|x| x * x).collect()
}

/// `m / (√v + ε)`.
fn normalised(m: &[f64], v: &[f64], epsilon: f64) -> Vec<f64> {
    m.iter().zip(v).map(|(m, v)| m / (v.sqrt() + epsilon)).collect()
}

fn corrections(enabled: bool, (beta1, beta2): (f64, f64), t: u64) -> [f64; 2] {
    [beta1, beta2].map(|beta| if enabled { 1.0 - beta.powf(t as f64) } else { 1.0 })
}

fn beta3(grad_averaging: bool, beta1: f64) -> f64 {
    if grad_averaging { 1.0 - beta1 } else { 1.0 }
}

/// `m̂ / (√v̂ + ε)`.
fn adam_quotient(adam: &Adam, averaging: bool, t: u64, d: &[f64], states: &mut States) -> Vec<f64> {
    let (beta1, beta2) = adam.betas;
    let m = blend(states, FirstMoment, beta1, beta3(averaging, beta1), d);
    let mut v = blend(states, SecondMoment, beta2, 1.0 - beta2, &squares(d));
    if adam.amsgrad {
        v = v.iter().zip(&states[&MaxSecondMoment]).map(|(v, largest)| v.max(*largest)).collect();
        states.insert(MaxSecondMoment, v.clone());
    }
    let [c1, c2] = corrections(adam.bias_correction, adam.betas, t);
    normalised(&scaled(&m, 1.0 / c1), &scaled(&v, 1.0 / c2), adam.epsilon)
}

impl Rule for Adam {
    fn states(&self) -> Vec<State> {
        [FirstMoment, SecondMoment]
            .into_iter()
            .chain(self.amsgrad.then_some(MaxSecondMoment))
            .collect()
    }

    fn update(&self, t: u64, p: &[f64], g: &[f64], states: &mut States) -> Vec<f64> {
        let d = with_l2_decay(g, self.maximize, p, self.weight_decay);
        descend(p, self.lr, &adam_quotient(self, true, t, &d, states), self.weight_decay)
    }
}

impl Rule for Sgd {
    fn states(&self) -> Vec<State> {
        if self.momentum == 0.0 { vec![] } else { vec![Momentum] }
    }

    fn update(&self, t: u64, p: &[f64], g: &[f64], states: &mut States) -> Vec<f64> {
        let mut d = with_l2_decay(g, self.maximize, p, self.weight_decay);
        if self.momentum != 0.0 {
            let (keep, weight) =
                if t == 1 { (0.0, 1.0) } else { (self.momentum, 1.0 - self.dampening) };
            let buffer = blend(states, Momentum, keep, weight, &d);
            d = if self.nesterov { axpby(1.0, &d, self.momentum, &buffer) } else { buffer };
        }
        descend(p, self.lr, &d, self.weight_decay)
    }
}

impl Rule for Lion {
    fn states(&self) -> Vec<State> {
        vec![FirstMoment]
    }

    fn update(&self, _: u64, p: &[f64], g: &[f64], states: &mut States) -> Vec<f64> {
        let (d, (beta1, beta2)) =
            (with_l2_decay(g, self.maximize, p, self.weight_decay), self.betas);
        let c = axpby(beta1, &states[&FirstMoment], 1.0 - beta1, &d);
        let signs: Vec<_> = c.iter().map(|&c| if c == 0.0 { 0.0 } else { c.signum() }).collect();
        blend(states, FirstMoment, beta2, 1.0 - beta2, &d);
        descend(p, self.lr, &signs, self.weight_decay)
    }
}

impl Rule for Adagrad {
    fn states(&self) -> Vec<State> {
        vec![SumOfSquares]
    }

    fn update(&self, _: u64, p: &[f64], g: &[f64], states: &mut States) -> Vec<f64> {
        let d = with_l2_decay(g, self.maximize, p, self.weight_decay);
        let h = blend(states, SumOfSquares, 1.0, 1.0, &squares(&d));
        descend(p, self.lr, &normalised(&d, &h, self.epsilon), self.weight_decay)
    }
}

impl Rule for NovoGrad {
    fn states(&self) -> Vec<State> {
        vec![FirstMoment, RunningNorm]
    }

    fn update(&self, t: u64, p: &[f64], g: &[f64], states: &mut States) -> Vec<f64> {
        let ((beta1, beta2), current) = (self.betas, norm(self.norm_type, g));
        let past = if t == 1 && !self.init_zero { current } else { states[&RunningNorm][0] };
        let n = match self.norm_type {
            NormType::L2 => (beta2 * past * past + (1.0 - beta2) * current * current).sqrt(),
            _ => beta2 * past + (1.0 - beta2) * current,
        };
        states.insert(RunningNorm, vec![n]);

        let [c1, c2] = corrections(self.bias_correction, self.betas, t);
        let divisor = n / c2.sqrt() + self.epsilon;
        let inside_moment = matches!(self.weight_decay, WeightDecay::L2(_));
        let (early, late) = if inside_moment { (divisor, 1.0) } else { (1.0, divisor) };
        let d = with_l2_decay(&scaled(g, 1.0 / early), self.maximize, p, self.weight_decay);
        let m = blend(states, FirstMoment, beta1, beta3(self.grad_averaging, beta1), &d);
        descend(p, self.lr, &scaled(&m, 1.0 / (c1 * late)), self.weight_decay)
    }
}

/// Updates the moments, and returns `u`.
pub fn lamb_direction(lamb: &Lamb, t: u64, p: &[f64], g: &[f64], states: &mut States) -> Vec<f64> {
    let adam = Adam::new(0.0).betas(lamb.betas).epsilon(lamb.epsilon);
    let adam = adam.bias_correction(lamb.bias_correction);
    let d = with_l2_decay(g, lamb.maximize, p, lamb.weight_decay);
    let quotient = adam_quotient(&adam, lamb.grad_averaging, t, &d, states);
    with_decoupled_decay(&quotient, p, lamb.weight_decay)
}

/// The learning rate times the trust ratio.
pub fn lamb_step_size(lamb: &Lamb, p_norm: f64, u_norm: f64) -> f64 {
    let adapts = lamb.always_adapt || decay_rates(lamb.weight_decay) != (0.0, 0.0);
    lamb.lr * if adapts && p_norm != 0.0 && u_norm != 0.0 { p_norm / u_norm } else { 1.0 }
}

impl Rule for Lamb {
    const ADDED_TO_NORM: f64 = 0.0;

    fn states(&self) -> Vec<State> {
        vec![FirstMoment, SecondMoment]
    }

    fn update(&self, t: u64, p: &[f64], g: &[f64], states: &mut States) -> Vec<f64> {
        let u = lamb_direction(self, t, p, g, states);
        axpby(1.0, p, -lamb_step_size(self, l2(p), l2(&u)), &u)
    }
}
