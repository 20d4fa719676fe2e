//! Chooses between the file's and the optimizer's values of the settings that belong to no group.

use std::fmt::Display;

use fusedstep_kernels::abi::Scaler;

use super::options::LoadOptions;
use super::record::Record;
use crate::checkpoint::{Reader, ScalerRecord};
use crate::optim::control::{Knobs, Scaling};
use crate::optim::object::Optimizer;
use crate::{GroupSettings, LossScale, Result, Stream};

/// What all groups share after the load.
pub struct SharedSettings {
    pub knobs: Knobs,
    pub rounding_seed: u64,
    /// `None` leaves the optimizer's as it is.
    pub scaler: Option<Scaler>,
    /// The settings that both sides have, with different values.
    pub conflicts: Vec<String>,
    /// The loss scale, the moving average or the multiplier, if only one side has it.
    pub one_sided: Vec<String>,
}

/// A line of [`LoadReport::differing_settings`](super::options::LoadReport::differing_settings).
pub fn difference(setting: &str, ours: impl Display, saved: impl Display) -> String {
    format!("{setting} ({ours} in the optimizer, {saved} in the file)")
}

impl<A: GroupSettings> Optimizer<A> {
    pub(super) fn shared_settings(
        &self,
        stream: &Stream,
        (reader, record): (&Reader, &Record),
        options: LoadOptions,
    ) -> Result<SharedSettings> {
        let saved = Knobs {
            max_norm: record.max_grad_norm,
            lr_multiplier: record.lr_multiplier.unwrap_or(1.0),
            average_decay: record.average_decay,
        };
        let saved_scaler = record.scaler.map(ScalerRecord::to_scaler).transpose();
        let saved_scaler = saved.to_steering().and(saved_scaler).map_err(|e| reader.damaged(e))?;
        let has_scale = self.control.scaling != Scaling::None;
        let our_scaler = has_scale.then(|| self.control.scaler.read(stream)).transpose()?;
        let (mut ours, our_seed) = (self.control.knobs(), self.model.options.rounding_seed);
        // No builder sets the multiplier. Unless the caller has, it is the place in a schedule.
        let (mut conflicts, mut one_sided) = (Vec::new(), Vec::new());
        if !self.control.multiplier_is_chosen && ours.lr_multiplier != saved.lr_multiplier {
            let restored = format!("{:?}", saved.lr_multiplier);
            one_sided.push(difference("learning-rate multiplier", "not set", restored));
            ours.lr_multiplier = saved.lr_multiplier;
        }
        let saved_seed = record.rounding_seed.unwrap_or(our_seed);

        let keeps = options.keeps_settings();
        let describe = |knobs: Knobs, scaler: Option<Scaler>, seed: u64| {
            let text = |value: f64| format!("{value:?}");
            [
                Some(knobs.max_norm.map_or("none".into(), text)),
                scaler.map(describe_scale),
                knobs.average_decay.map(text),
                Some(text(knobs.lr_multiplier)),
                Some(seed.to_string()),
            ]
        };
        // Each setting's name, and whether the options let one side lack it.
        let settings = [
            ("`clip_global_norm`", true),
            ("loss scale", keeps || options.converts),
            ("moving average", keeps),
            ("learning-rate multiplier", true),
            ("`rounding_seed`", true),
        ];
        let values = describe(ours, our_scaler, our_seed).into_iter();
        let values = values.zip(describe(saved, saved_scaler, saved_seed));
        for ((setting, may_lack), values) in settings.into_iter().zip(values) {
            let (in_file, in_ours) = match &values {
                (ours, saved) if ours == saved => continue,
                (Some(ours), Some(saved)) => {
                    conflicts.push(difference(setting, ours, saved));
                    continue;
                }
                (None, _) => ("a", "none"),
                (_, None) => ("no", "one"),
            };
            if !may_lack {
                return Err(reader.mismatch(format!(
                    "it has {in_file} {setting}, and the optimizer has {in_ours} (`load_with` accepts \
                     that with `keep_settings`)"
                )));
            }
            let [ours, saved] = [values.0, values.1].map(|value| value.unwrap_or("none".into()));
            one_sided.push(difference(setting, ours, saved));
        }

        let scaler = match our_scaler.zip(saved_scaler) {
            Some((ours, saved)) if keeps => under_own_policy(ours, saved)?,
            both => both.map(|(_, saved)| saved),
        };
        let (knobs, rounding_seed) = if keeps { (ours, our_seed) } else { (saved, saved_seed) };
        Ok(SharedSettings { knobs, rounding_seed, scaler, conflicts, one_sided })
    }
}

fn is_fixed(scaler: Scaler) -> bool {
    (scaler.policy.growth_factor, scaler.policy.backoff_factor) == (1.0, 1.0)
}

/// A scaler's settings. The value of a dynamic scale is state, not a setting, so it is left out.
fn describe_scale(scaler: Scaler) -> String {
    let LossScale { initial, growth_factor, backoff_factor, growth_interval, hysteresis, floor } =
        LossScale::of(&scaler);
    if is_fixed(scaler) {
        return format!("fixed at {initial:?}");
    }
    format!(
        "dynamic with growth_factor {growth_factor:?}, backoff_factor {backoff_factor:?}, \
         growth_interval {growth_interval}, hysteresis {hysteresis} and floor {:?}",
        floor as f32
    )
}

/// A scaler with the settings of `ours` and as much of the state of `saved` as suits them, if any.
fn under_own_policy(ours: Scaler, saved: Scaler) -> Result<Option<Scaler>> {
    if describe_scale(ours) == describe_scale(saved) {
        return Ok(Some(saved));
    }
    if is_fixed(ours) || is_fixed(saved) {
        return Ok(None);
    }
    // The counts of clean steps and of overflows start again, since their limits may have changed.
    let scale = saved.state.scale.max(ours.policy.floor);
    let scaler = LossScale::of(&ours).initial(scale.into()).to_scaler()?;
    Ok(Some(Scaler { overflow: saved.overflow, ..scaler }))
}
