//! Reading and changing an optimizer's settings in mid-run. No call here waits for the device,
//! and all of them reach the steps that graphs have captured.

use std::iter;
use std::sync::Arc;

use fusedstep_kernels::rules::state::StateSpec;

use super::control::{Control, Knobs, Scaling};
use super::model::Model;
use super::object::{Latest, Optimizer};
use super::registry::{Group, in_group};
use crate::algorithm::Erased;
use crate::memory::Upload;
use crate::{Error, GroupSettings, Result, Stream, View, settings};

const CHANGING: &str = "changing settings";

impl<A: GroupSettings> Optimizer<A> {
    /// One element on the device: what to multiply the loss by before the backward pass. It is 1
    /// without loss scaling.
    pub fn loss_scale(&self) -> View<'_, f32> {
        self.control.scaler.scale()
    }

    /// Sets the optimizer's own loss scale, and leaves its count of clean steps alone. Does not
    /// wait. Call it after a step and before the next backward pass: gradients that already exist
    /// were made with the old scale.
    ///
    /// # Errors
    /// [`Error::InvalidSetting`] below the scale's floor, and [`Error::NotBuiltWith`] unless the
    /// builder had [`loss_scale`](crate::OptimizerBuilder::loss_scale). A shared scaler has
    /// [its own setter](crate::LossScaler::set_scale).
    pub fn set_loss_scale(&mut self, stream: &Stream, scale: f64) -> Result<()> {
        if self.control.scaling != Scaling::Own {
            return Err(Error::NotBuiltWith { call: "set_loss_scale", option: "loss_scale" });
        }
        self.model
            .plan
            .in_sequence(stream, CHANGING, |_| self.control.scaler.queue_scale(stream, scale))
    }

    /// The limit that gradients are clipped to, if there is one.
    pub fn clip_global_norm(&self) -> Option<f64> {
        self.control.knobs().max_norm
    }

    /// Changes the [clipping limit](crate::OptimizerBuilder::clip_global_norm) for the steps that
    /// follow, captured ones too. `None` or infinity turns clipping off. Does not wait.
    pub fn set_clip_global_norm(
        &mut self,
        stream: &Stream,
        max_norm: impl Into<Option<f64>>,
    ) -> Result<()> {
        self.set_knobs(stream, Knobs { max_norm: max_norm.into(), ..self.control.knobs() })
    }

    /// What every group's learning rate is multiplied by. It starts at 1.
    pub fn lr_multiplier(&self) -> f64 {
        self.control.knobs().lr_multiplier
    }

    /// Multiplies every group's learning rate by `multiplier` in the steps that follow, captured
    /// ones too. This replaces the last multiplier, and leaves the groups' own rates as they are,
    /// so a [`schedule`](crate::schedule) can drive all groups in proportion. Does not wait.
    pub fn set_lr_multiplier(&mut self, stream: &Stream, multiplier: f64) -> Result<()> {
        self.set_knobs(stream, Knobs { lr_multiplier: multiplier, ..self.control.knobs() })?;
        self.control.multiplier_is_chosen = true;
        Ok(())
    }

    /// Sets every group's learning rate for the steps that follow, captured ones too. Does not wait.
    ///
    /// # Errors
    /// [`Error::InvalidSetting`], also while the groups' rates differ, since one rate would erase
    /// the difference. Use [`set_lr_multiplier`](Self::set_lr_multiplier) or
    /// [`set_group_lr`](Self::set_group_lr) for those.
    pub fn set_lr(&mut self, stream: &Stream, lr: f64) -> Result<()> {
        settings::non_negative("lr", lr)?;
        let (groups, rate) =
            (&self.model.registry.groups, |group: &Group| group.settings.learning_rate());
        if let Some([a, b]) = groups.array_windows().find(|[a, b]| rate(a) != rate(b)) {
            return Err(Error::InvalidSetting {
                setting: "`lr`".into(),
                value: format!(
                    "{:?} in group `{}` but {:?} in `{}`",
                    rate(a),
                    a.name,
                    rate(b),
                    b.name
                ),
                expected: "a rate for each group with `set_group_lr`, or scale them all with \
                           `set_lr_multiplier`",
            });
        }
        self.change(stream, |this| {
            (0..this.model.registry.groups.len()).try_for_each(|group| this.stage_lr(group, lr))
        })
    }

    /// Sets one group's learning rate for the steps that follow, captured ones too. Does not wait.
    pub fn set_group_lr(&mut self, stream: &Stream, group: &str, lr: f64) -> Result<()> {
        let index = self.model.registry.group_index(group)?;
        settings::non_negative("lr", lr).map_err(in_group(group))?;
        self.change(stream, |this| this.stage_lr(index, lr))
    }

    /// A group's own learning rate, before the [multiplier](Self::set_lr_multiplier).
    pub fn group_lr(&self, group: &str) -> Result<f64> {
        Ok(self.group(group)?.settings.learning_rate())
    }

    /// The groups' names, in the order that they were added.
    pub fn group_names(&self) -> impl ExactSizeIterator<Item = &str> {
        self.model.registry.groups.iter().map(|group| group.name.as_str())
    }

    /// The parameters' names, in the order that a step takes them.
    pub fn param_names(&self) -> impl ExactSizeIterator<Item = &str> {
        self.model.registry.names.iter().map(String::as_str)
    }

    /// A group's current settings.
    pub fn settings(&self, group: &str) -> Result<A> {
        let settings = A::from_erased(&*self.group(group)?.settings);
        Ok(settings.expect("a group's settings were made from an `A`"))
    }

    /// Replaces a group's settings for the steps that follow, captured ones too. Does not wait.
    ///
    /// The exception is the first momentum above 0 in an [`Sgd`](crate::Sgd) group that was built
    /// with none. That allocates the buffer and waits, and graphs must then be captured again.
    ///
    /// # Errors
    /// [`Error::InvalidSetting`], also for a change that the group's state does not suit: another
    /// algorithm, turning AMSGrad on or off, starting SGD's momentum with dampening, and, once a
    /// step has been taken, NovoGrad's kind of decay or norm and its or LAMB's `grad_averaging`.
    /// Muon's iteration and layouts cannot change at all.
    pub fn set_settings(&mut self, stream: &Stream, group: &str, settings: A) -> Result<()> {
        let (index, new) = (self.model.registry.group_index(group)?, settings.into_erased());
        let old = &self.model.registry.groups[index].settings;
        let checked =
            new.check().and_then(|()| old.check_change(&*new, self.latest == Latest::Build));
        checked.map_err(in_group(group))?;
        if let Some(setting) = old.fixed_difference(&*new) {
            return Err(Error::InvalidSetting {
                setting: format!("`{setting}` of group `{group}`"),
                value: "not what the group was built with".into(),
                expected: "what it was, or build a new optimizer",
            });
        }
        self.change(stream, |this| {
            this.keep_states(stream, index, new.used_states())?;
            this.stage_settings(index, new)
        })
    }

    pub(super) fn group(&self, name: &str) -> Result<&Group> {
        self.model.registry.group_index(name).map(|index| &self.model.registry.groups[index])
    }

    pub(super) fn set_knobs(&mut self, stream: &Stream, knobs: Knobs) -> Result<()> {
        self.change(stream, |this| this.control.set_knobs(knobs))
    }

    /// Has `stage` change settings on the host, and sees that they reach the next step.
    pub(super) fn change(
        &mut self,
        stream: &Stream,
        stage: impl FnOnce(&mut Self) -> Result<()>,
    ) -> Result<()> {
        self.model.plan.check_device(stream)?;
        stream.eager(CHANGING)?;
        stage(self)?;
        if !self.graphs.replays_unseen() {
            return Ok(());
        }
        // SAFETY: `in_sequence` gives a queue of this device that is not capturing.
        self.model.plan.in_sequence(stream, CHANGING, |queue| unsafe { self.graphs.upload(queue) })
    }

    /// Makes a group keep at least these states. New ones start from zeros.
    pub(super) fn keep_states(
        &mut self,
        stream: &Stream,
        group: usize,
        states: &'static [StateSpec],
    ) -> Result<()> {
        if states.len() > self.model.registry.groups[group].kept.states.len() {
            self.require_live_weights()?;
            self.graphs.require_none_foreign("starting a momentum buffer")?;
            self.model.start_states(stream, group, states)?;
            self.graphs.outdate(tables(&self.model, &self.control));
        }
        Ok(())
    }

    /// Takes a group's new settings, which have been checked.
    pub(super) fn stage_settings(&mut self, group: usize, settings: Box<dyn Erased>) -> Result<()> {
        self.model.families.set(group, &*settings)?;
        self.model.registry.groups[group].settings = settings;
        Ok(())
    }

    /// Takes a group's new rate, which has been checked. It does not allocate.
    fn stage_lr(&mut self, group: usize, lr: f64) -> Result<()> {
        let settings = &mut self.model.registry.groups[group].settings;
        settings.set_learning_rate(lr);
        self.model.families.set(group, &**settings)
    }
}

/// Every table of settings that a step reads.
pub fn tables(model: &Model, control: &Control) -> Vec<Arc<dyn Upload>> {
    let steering: Arc<dyn Upload> = control.steering.clone();
    iter::once(steering).chain(model.families.tables()).collect()
}
