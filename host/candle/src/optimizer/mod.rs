//! The optimizer, its settings and its checkpoints.

mod candle_trait;
mod step;
mod variables;

use std::fmt;
use std::path::Path;

use candle_core::Device;
use fusedstep::{Algorithm, Plan, Report, Stream};

use self::step::Sums;
pub use self::variables::Variables;
use crate::bridge::Bridge;
use crate::{Error, OptimizerBuilder, Result};

/// A [`fusedstep::Optimizer`] over candle's variables, for any [`Algorithm`].
///
/// It owns the moments, the `f32` master weights of half-precision variables and the loss scale.
/// See the [crate's examples](crate).
pub struct Optimizer<A: Algorithm> {
    inner: fusedstep::Optimizer<A>,
    /// For copying the loss scale into a tensor.
    scalar_plan: Plan,
    /// Allocated by the first `accumulate`.
    sums: Option<Sums>,
    vars: Variables,
    /// Until they are first used, the master weights follow the variables.
    masters_settled: bool,
    /// Whether the caller chose the variables' names.
    named: bool,
    first_group: Option<String>,
    /// From `set_learning_rate`, which cannot return it.
    refused_rate: Option<Error>,
    bridge: Bridge,
}

impl<A: Algorithm> Optimizer<A> {
    /// Starts building an optimizer for variables on `device`.
    pub fn builder(device: &Device) -> OptimizerBuilder<A> {
        OptimizerBuilder::new(device)
    }

    pub(crate) fn assemble(
        inner: fusedstep::Optimizer<A>,
        bridge: Bridge,
        vars: Variables,
        first_group: Option<String>,
    ) -> Result<Self> {
        Ok(Self {
            inner,
            scalar_plan: Plan::new(bridge.stream(), [1])?,
            sums: None,
            masters_settled: !vars.need_master_weights(),
            vars,
            named: true,
            first_group,
            refused_rate: None,
            bridge,
        })
    }

    /// fusedstep's optimizer, for reading its settings, state and step counts.
    pub fn inner(&self) -> &fusedstep::Optimizer<A> {
        &self.inner
    }

    /// candle's stream, for fusedstep's calls. They are refused while it is being captured.
    pub fn stream(&self) -> &Stream {
        self.bridge.stream()
    }

    /// Sets every group's learning rate. See [`fusedstep::Optimizer::set_lr`].
    pub fn set_lr(&mut self, lr: f64) -> Result<()> {
        Ok(self.inner.set_lr(self.bridge.stream(), lr)?)
    }

    /// Sets one group's learning rate.
    pub fn set_group_lr(&mut self, group: &str, lr: f64) -> Result<()> {
        Ok(self.inner.set_group_lr(self.bridge.stream(), group, lr)?)
    }

    /// Replaces a group's settings. See [`fusedstep::Optimizer::set_settings`].
    pub fn set_settings(&mut self, group: &str, settings: A) -> Result<()> {
        Ok(self.inner.set_settings(self.bridge.stream(), group, settings)?)
    }

    /// The report of the latest finished step, if there is a new one. It never waits.
    pub fn poll_report(&mut self) -> Option<Report> {
        self.inner.poll_report()
    }

    /// Waits for the device, and returns the report of the latest step.
    pub fn wait_report(&mut self) -> Result<Report> {
        Ok(self.inner.wait_report(self.bridge.stream())?)
    }

    /// Restarts the master weights from the variables. Waits for the device.
    ///
    /// Call it after changing a half-precision variable in mid-run, with `Var::set` or
    /// `VarMap::load`, or the next step overwrites the change. There is no need before the first
    /// step.
    ///
    /// Do not call it after [`load`](Self::load), even if you load the variables later: it would
    /// replace the restored master weights by their rounded values.
    pub fn reload_vars(&mut self) -> Result<()> {
        let Self { inner, vars, bridge, .. } = self;
        bridge.lend(&vars.loans(), &[], |params, _| inner.reload_params(bridge.stream(), params))
    }

    /// Waits for the device, and returns a variable's values in full precision. See
    /// [`fusedstep::Optimizer::read_master`].
    pub fn read_master(&mut self, name: &str) -> Result<Vec<f32>> {
        self.refresh_masters()?;
        let Self { inner, vars, bridge, .. } = self;
        let loan = vars.loans().into_iter().find(|loan| loan.name == name);
        let loan = loan.ok_or_else(|| Error::UnknownName { name: name.into() })?;
        bridge.lend(&[loan], &[], |params, _| {
            inner.read_master(bridge.stream(), name, params[0].view())
        })
    }

    /// Saves all but the variables and any [accumulated](Self::accumulate) gradients. See
    /// [`fusedstep::Optimizer::save`].
    ///
    /// # Errors
    /// Also [`Error::Unnamed`], if the optimizer came from `new`.
    pub fn save(&mut self, path: impl AsRef<Path>) -> Result<()> {
        self.require_names()?;
        self.refresh_masters()?;
        Ok(self.inner.save(self.bridge.stream(), path)?)
    }

    /// Restores what [`save`](Self::save) wrote. With the variables restored too, before or after,
    /// the optimizer continues bit for bit, so do not call [`reload_vars`](Self::reload_vars). See
    /// [`fusedstep::Optimizer::load`].
    ///
    /// Gradients that were [accumulated](Self::accumulate) for the next step are dropped.
    pub fn load(&mut self, path: impl AsRef<Path>) -> Result<()> {
        self.require_names()?;
        self.inner.load(self.bridge.stream(), path)?;
        self.masters_settled = true;
        self.clear_sums()
    }

    /// Like [`load`](Self::load), but converts a file that has another
    /// [`StateFormat`](crate::StateFormat). Restore the variables first. See
    /// [`fusedstep::Optimizer::load_converting`].
    pub fn load_converting(&mut self, path: impl AsRef<Path>) -> Result<()> {
        self.require_names()?;
        let (Self { inner, vars, bridge, .. }, path) = (&mut *self, path.as_ref());
        bridge.lend(&vars.loans(), &[], |params, _| {
            inner.load_converting(bridge.stream(), path, params)
        })?;
        self.masters_settled = true;
        self.clear_sums()
    }

    /// Has the master weights follow the variables, if nothing has used them yet.
    fn refresh_masters(&mut self) -> Result<()> {
        if self.masters_settled { Ok(()) } else { self.reload_vars() }
    }

    fn require_names(&self) -> Result<()> {
        if self.named { Ok(()) } else { Err(Error::Unnamed) }
    }
}

impl<A: Algorithm> fmt::Debug for Optimizer<A> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Optimizer")
            .field("device", self.bridge.device())
            .field("inner", &self.inner)
            .finish_non_exhaustive()
    }
}
