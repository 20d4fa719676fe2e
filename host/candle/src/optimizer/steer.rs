//! Watching a run and changing its settings. Only `wait_report` waits for the device.
//!
//! Both adapters compile this file, so it names neither framework.

use fusedstep::{GradNorms, GroupSettings, Report};

use super::Optimizer;
use crate::Result;

impl<A: GroupSettings> Optimizer<A> {
    /// Sets every group's learning rate. See [`fusedstep::Optimizer::set_lr`].
    pub fn set_lr(&mut self, lr: f64) -> Result<()> {
        Ok(self.inner.set_lr(self.bridge.stream(), lr)?)
    }

    /// Sets one group's learning rate.
    pub fn set_group_lr(&mut self, group: &str, lr: f64) -> Result<()> {
        Ok(self.inner.set_group_lr(self.bridge.stream(), group, lr)?)
    }

    /// Scales every group's learning rate, as by a [`schedule`](crate::schedule). See
    /// [`fusedstep::Optimizer::set_lr_multiplier`].
    pub fn set_lr_multiplier(&mut self, multiplier: f64) -> Result<()> {
        Ok(self.inner.set_lr_multiplier(self.bridge.stream(), multiplier)?)
    }

    /// Replaces a group's settings. See [`fusedstep::Optimizer::set_settings`].
    pub fn set_settings(&mut self, group: &str, settings: A) -> Result<()> {
        Ok(self.inner.set_settings(self.bridge.stream(), group, settings)?)
    }

    /// Changes the clipping limit. `None` or infinity turns clipping off.
    pub fn set_clip_global_norm(&mut self, max_norm: impl Into<Option<f64>>) -> Result<()> {
        Ok(self.inner.set_clip_global_norm(self.bridge.stream(), max_norm)?)
    }

    /// Changes the decay of the moving average.
    pub fn set_average_decay(&mut self, decay: f64) -> Result<()> {
        Ok(self.inner.set_average_decay(self.bridge.stream(), decay)?)
    }

    /// The report of the latest finished step, if there is a new one. It never waits.
    pub fn poll_report(&mut self) -> Option<Report> {
        self.inner.poll_report()
    }

    /// Waits for the device, and returns the report of the latest step.
    pub fn wait_report(&mut self) -> Result<Report> {
        Ok(self.inner.wait_report(self.bridge.stream())?)
    }

    /// Each variable's gradient norm in the latest step. See [`fusedstep::Optimizer::grad_norms`].
    pub fn grad_norms(&self) -> Result<Option<GradNorms<'_>>> {
        Ok(self.inner.grad_norms()?)
    }

    /// Each variable's gradient norm in the last step that was skipped. See
    /// [`fusedstep::Optimizer::last_skipped_norms`].
    pub fn last_skipped_norms(&self) -> Result<Option<GradNorms<'_>>> {
        Ok(self.inner.last_skipped_norms()?)
    }
}
