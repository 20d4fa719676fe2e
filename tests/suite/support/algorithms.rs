//! What lets one test cover every algorithm.

use fusedstep::{
    Adagrad, Adam, Algorithm, Lamb, Lion, LossScale, NormType, NovoGrad, Sgd, WeightDecay,
};
use proptest::prelude::*;
use proptest::sample::select;

use crate::reference::Rule;

/// Makes a test for each algorithm out of each function `name<A: Subject>()`.
macro_rules! for_each_algorithm {
    ($($name:ident),+ $(,)?) => {$(
        mod $name {
            $crate::support::for_each_algorithm!(
                @$name: adam Adam, sgd Sgd, adagrad Adagrad, novograd NovoGrad, lamb Lamb,
                lion Lion
            );
        }
    )+};
    (@$name:ident: $($test:ident $algorithm:ident),+) => {$(
        #[test]
        fn $test() -> impl std::process::Termination {
            super::$name::<fusedstep::$algorithm>()
        }
    )+};
}
pub(crate) use for_each_algorithm;

pub trait Subject: Algorithm + Rule {
    /// Whether its stateless step takes `f64`.
    const TAKES_F64: bool = false;

    /// Settings that use every state that it can have.
    fn typical() -> Self;

    /// Any settings that an `Optimizer` takes, as long as they do not magnify rounding errors.
    fn arbitrary() -> impl Strategy<Value = Self>;

    fn lr_and_decay(&mut self) -> (&mut f64, &mut WeightDecay);

    /// The settings that a stateless step acts as if it had.
    fn stateless(self) -> Self {
        self
    }

    fn at_lr(mut self, lr: f64) -> Self {
        *self.lr_and_decay().0 = lr;
        self
    }

    /// With the same kind of decay.
    fn at_decay_rate(mut self, rate: f64) -> Self {
        if let WeightDecay::L2(old) | WeightDecay::Decoupled(old) = self.lr_and_decay().1 {
            *old = rate;
        }
        self
    }
}

fn lr_decay_and_epsilon() -> impl Strategy<Value = (f64, WeightDecay, f64)> {
    let rate = || prop_oneof![1 => Just(0.0), 3 => 0.01..0.3];
    let decay =
        prop_oneof![rate().prop_map(WeightDecay::L2), rate().prop_map(WeightDecay::Decoupled)];
    (0.02..0.2, decay, 0.02..0.1)
}

fn betas() -> impl Strategy<Value = (f64, f64)> {
    (prop_oneof![1 => Just(0.0), 7 => 0.5..0.9], 0.8..0.999)
}

impl Subject for Adam {
    const TAKES_F64: bool = true;

    fn typical() -> Self {
        Self::adamw(0.1).amsgrad(true)
    }

    fn arbitrary() -> impl Strategy<Value = Self> {
        (lr_decay_and_epsilon(), betas(), any::<[bool; 3]>()).prop_map(
            |((lr, decay, epsilon), betas, [correct, amsgrad, maximize])| {
                let adam = Self::new(lr).weight_decay(decay).epsilon(epsilon).betas(betas);
                adam.bias_correction(correct).amsgrad(amsgrad).maximize(maximize)
            },
        )
    }

    fn lr_and_decay(&mut self) -> (&mut f64, &mut WeightDecay) {
        (&mut self.lr, &mut self.weight_decay)
    }
}

impl Subject for Sgd {
    fn typical() -> Self {
        Self::new(0.1).momentum(0.9).dampening(0.5)
    }

    fn arbitrary() -> impl Strategy<Value = Self> {
        let momentum = prop_oneof![
            (Just(0.0), 0.0..1.0, Just(false)),
            (0.1..0.95, 0.0..1.0, Just(false)),
            (0.1..0.95, Just(0.0), any::<bool>()),
        ];
        (lr_decay_and_epsilon(), momentum, any::<bool>()).prop_map(
            |((lr, decay, _), (momentum, dampening, nesterov), maximize)| {
                let sgd = Self::new(lr).weight_decay(decay).maximize(maximize);
                sgd.momentum(momentum).dampening(dampening).nesterov(nesterov)
            },
        )
    }

    fn lr_and_decay(&mut self) -> (&mut f64, &mut WeightDecay) {
        (&mut self.lr, &mut self.weight_decay)
    }
}

impl Subject for Adagrad {
    const TAKES_F64: bool = true;

    fn typical() -> Self {
        Self::new(0.1)
    }

    fn arbitrary() -> impl Strategy<Value = Self> {
        (lr_decay_and_epsilon(), any::<bool>()).prop_map(|((lr, decay, epsilon), maximize)| {
            Self::new(lr).weight_decay(decay).epsilon(epsilon).maximize(maximize)
        })
    }

    fn lr_and_decay(&mut self) -> (&mut f64, &mut WeightDecay) {
        (&mut self.lr, &mut self.weight_decay)
    }
}

impl Subject for NovoGrad {
    fn typical() -> Self {
        Self::new(0.1)
    }

    fn arbitrary() -> impl Strategy<Value = Self> {
        (lr_decay_and_epsilon(), betas(), norm_type(), any::<[bool; 4]>()).prop_map(
            |((lr, decay, epsilon), betas, norm_type, [correct, average, init_zero, maximize])| {
                // A norm that starts from zero and rises slowly makes `g/D` far larger than 1.
                let betas = if init_zero { (betas.0, betas.1 - 0.3) } else { betas };
                let novograd = Self::new(lr).weight_decay(decay).epsilon(epsilon).betas(betas);
                let novograd = novograd.norm_type(norm_type).init_zero(init_zero);
                novograd.bias_correction(correct).grad_averaging(average).maximize(maximize)
            },
        )
    }

    fn lr_and_decay(&mut self) -> (&mut f64, &mut WeightDecay) {
        (&mut self.lr, &mut self.weight_decay)
    }

    /// The caller's running norms count even on step 1.
    fn stateless(self) -> Self {
        self.init_zero(true)
    }
}

impl Subject for Lamb {
    fn typical() -> Self {
        Self::new(0.1)
    }

    fn arbitrary() -> impl Strategy<Value = Self> {
        (lr_decay_and_epsilon(), betas(), any::<[bool; 4]>()).prop_map(
            |((lr, decay, epsilon), betas, [correct, average, always_adapt, maximize])| {
                let lamb = Self::new(lr).weight_decay(decay).epsilon(epsilon).betas(betas);
                let lamb = lamb.always_adapt(always_adapt).maximize(maximize);
                lamb.bias_correction(correct).grad_averaging(average)
            },
        )
    }

    fn lr_and_decay(&mut self) -> (&mut f64, &mut WeightDecay) {
        (&mut self.lr, &mut self.weight_decay)
    }
}

/// A blend within rounding error of 0 may have either sign, so about one element in ten million
/// can differ from the reference by a whole step. The seeded cases have none.
impl Subject for Lion {
    fn typical() -> Self {
        Self::new(0.1).weight_decay(WeightDecay::Decoupled(0.1))
    }

    fn arbitrary() -> impl Strategy<Value = Self> {
        (lr_decay_and_epsilon(), betas(), any::<bool>()).prop_map(
            |((lr, decay, _), betas, maximize)| {
                Self::new(lr).weight_decay(decay).betas(betas).maximize(maximize)
            },
        )
    }

    fn lr_and_decay(&mut self) -> (&mut f64, &mut WeightDecay) {
        (&mut self.lr, &mut self.weight_decay)
    }
}

pub fn norm_type() -> impl Strategy<Value = NormType> {
    select(&[NormType::L2, NormType::Max])
}

/// An AdamW, and how many of its steps decay a weight of 1 to 0.905. Each is far too small for `bf16`.
/// The emulator takes fewer, since a step costs it over a millisecond.
pub fn slow_decay() -> (Adam, u32) {
    let steps = if cfg!(feature = "cuda") { 10_000 } else { 1_000 };
    (Adam::adamw(10.0 / f64::from(steps)), steps)
}

/// A scale that moves within a few steps, and that `f16` can hold for five.
pub fn lively_scale() -> impl Strategy<Value = LossScale> {
    (select(&[0.5, 100.0, 1024.0]), 1.0..2.0, 0.2..1.0, 1..4_u32, 1..4_u32).prop_map(
        |(initial, growth, backoff, interval, hysteresis)| {
            let scale = LossScale::dynamic().initial(initial).floor(initial / 4.0);
            let scale = scale.growth_factor(growth).backoff_factor(backoff);
            scale.growth_interval(interval).hysteresis(hysteresis)
        },
    )
}
