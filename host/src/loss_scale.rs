//! The settings of loss scaling.

use fusedstep_kernels::abi::Scaler;
use fusedstep_kernels::rules::loss_scale::{self, ScalePolicy, ScaleState};

use crate::Result;
use crate::settings::{self, settings};

settings! {
    /// How the loss is scaled so that small half-precision gradients do not vanish
    /// ([Micikevicius et al.](https://arxiv.org/abs/1710.03740)).
    ///
    /// The scale falls after an overflow and grows after a run of clean steps. It and its inverse
    /// always stay finite.
    pub struct LossScale {
        /// The first scale, by default 65,536.
        initial: f64,
        /// What the scale grows by: 1 or more, by default 2.
        growth_factor: f64,
        /// What it falls by: above 0 and at most 1, by default 0.5.
        backoff_factor: f64,
        /// The clean steps in a row before it grows, by default 2,000.
        growth_interval: u32,
        /// The overflows in a row before it falls, by default 1.
        hysteresis: u32,
        /// The least scale, by default 2⁻¹²⁶. An overflow there is
        /// [reported](crate::Report::overflow_at_floor).
        floor: f64,
    }
}

impl LossScale {
    /// A scale that adapts, with `GradScaler`'s defaults.
    pub fn dynamic() -> Self {
        Self {
            initial: 65_536.0,
            growth_factor: 2.0,
            backoff_factor: 0.5,
            growth_interval: 2000,
            hysteresis: 1,
            floor: f32::MIN_POSITIVE.into(),
        }
    }

    /// A scale that never changes. An overflow still skips its step.
    pub fn fixed(scale: f64) -> Self {
        Self::dynamic().initial(scale).growth_factor(1.0).backoff_factor(1.0)
    }

    /// Checks every setting but `initial`, and converts them for the kernel.
    pub(crate) fn to_policy(self) -> Result<ScalePolicy> {
        let Self { growth_factor: growth, backoff_factor: backoff, .. } = self;
        let count = |name, count: u32| {
            let valid = (1..=i32::MAX as u32).contains(&count);
            settings::require(name, count, valid, "a number from 1 to 2147483647")
                .map(|count| count as i32)
        };
        Ok(ScalePolicy {
            growth_factor: settings::require(
                "growth_factor",
                growth,
                (1.0..f64::INFINITY).contains(&growth),
                "a finite number, 1 or more",
            )?,
            backoff_factor: settings::require(
                "backoff_factor",
                backoff,
                backoff > 0.0 && backoff <= 1.0,
                "a number above 0 and at most 1",
            )?,
            growth_interval: count("growth_interval", self.growth_interval)?,
            hysteresis: count("hysteresis", self.hysteresis)?,
            floor: settings::positive("floor", self.floor)? as f32,
        })
    }

    /// Checks the settings, and makes a scaler that has taken no steps.
    pub(crate) fn to_scaler(self) -> Result<Scaler> {
        self.to_scaler_naming("initial")
    }

    /// Like [`Self::to_scaler`], but an error calls `initial` by this `name`.
    pub(crate) fn to_scaler_naming(self, name: &str) -> Result<Scaler> {
        let policy = self.to_policy()?;
        let scale = settings::positive(name, self.initial)? as f32;
        settings::require(name, self.initial, scale >= policy.floor, "at least `floor`")?;
        Ok(Scaler {
            policy,
            state: ScaleState { scale, growth_tracker: 0, hysteresis_tracker: policy.hysteresis },
            inv_scale: loss_scale::inverse(scale),
            overflow: 0,
            stuck_at_floor: 0,
        })
    }

    /// The settings that would make `scaler`'s policy and start at its scale.
    pub(crate) fn of(scaler: &Scaler) -> Self {
        Self {
            initial: scaler.state.scale.into(),
            growth_factor: scaler.policy.growth_factor,
            backoff_factor: scaler.policy.backoff_factor,
            growth_interval: scaler.policy.growth_interval as u32,
            hysteresis: scaler.policy.hysteresis as u32,
            floor: scaler.policy.floor.into(),
        }
    }
}
