//! The optimizer, its groups and its copies of the weights.
//!
//! The tch adapter links to `average.rs`, `checkpoint.rs` and `steer.rs`, and has its own form of
//! each private item here that they use.

mod average;
mod candle_trait;
mod checkpoint;
mod gradients;
mod steer;
mod step;
mod variables;

use std::fmt;

use candle_core::{Device, Var};
use fusedstep::interop::WarnOnce;
use fusedstep::{GradAccumulator, GroupSettings, Plan, StateFormat, Stream, TensorMut};

use self::candle_trait::OverwrittenRate;
pub use self::variables::Variables;
use crate::bridge::Bridge;
use crate::{Error, OptimizerBuilder, Result};

/// A [`fusedstep::Optimizer`] over candle's variables, for one
/// [`Algorithm`](crate::Algorithm) or for [`AnyAlgorithm`](crate::AnyAlgorithm).
///
/// It owns the moments, the `f32` master weights of half-precision variables and the loss scale.
/// See the [crate's examples](crate).
pub struct Optimizer<A: GroupSettings> {
    inner: fusedstep::Optimizer<A>,
    /// For copying the loss scale into a tensor.
    scalar_plan: Plan,
    /// Allocated by the first `accumulate`.
    sums: Option<GradAccumulator>,
    vars: Variables,
    masters: Masters,
    /// Whether the caller chose the variables' names.
    named: bool,
    /// Whether a missing gradient is an error instead of a warning.
    is_strict: bool,
    missing_gradients: WarnOnce,
    /// An error from `set_learning_rate`, which cannot return one. The next step does.
    refused_rate: Option<Error>,
    overwritten_rate: Option<OverwrittenRate>,
    bridge: Bridge,
}

/// Who keeps the master weights and the moving average in line with the variables.
#[derive(Clone, Copy, PartialEq)]
enum Masters {
    /// The adapter, because some have not been used yet, and their variables may still be set.
    Following,
    /// The core, which checks a load's at the next step, and starts those that the file lacked.
    Loaded,
    /// Nobody: the steps have them now.
    Settled,
}

impl Masters {
    /// For variables that have just joined `optimizer`.
    fn of_new(vars: &Variables, optimizer: &fusedstep::Optimizer<impl GroupSettings>) -> Self {
        let has_copies = vars.need_master_weights() || optimizer.average_decay().is_some();
        if has_copies { Self::Following } else { Self::Settled }
    }
}

impl<A: GroupSettings> Optimizer<A> {
    /// Starts building an optimizer for variables on `device`.
    pub fn builder(device: &Device) -> OptimizerBuilder<A> {
        OptimizerBuilder::new(device)
    }

    pub(crate) fn assemble(
        inner: fusedstep::Optimizer<A>,
        bridge: Bridge,
        vars: Variables,
    ) -> Result<Self> {
        Ok(Self {
            scalar_plan: Plan::new(bridge.stream(), [1])?,
            sums: None,
            masters: Masters::of_new(&vars, &inner),
            inner,
            vars,
            named: true,
            is_strict: false,
            missing_gradients: WarnOnce::new(),
            refused_rate: None,
            overwritten_rate: None,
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

    /// Adds a group of new variables, as when frozen layers start to train. Their master weights
    /// start from their values at the next step. Waits for the device. See [`fusedstep::Optimizer::add_group`].
    ///
    /// # Errors
    /// Also [`Error::PendingSums`], between [`accumulate`](Self::accumulate) and
    /// [`step_accumulated`](Self::step_accumulated).
    pub fn add_group(
        &mut self,
        name: impl Into<String>,
        settings: A,
        vars: impl IntoIterator<Item = (impl Into<String>, Var)>,
    ) -> Result<()> {
        self.add_group_in_format(name, settings, self.inner.state_format(), vars)
    }

    /// Like [`add_group`](Self::add_group), with a state format of the group's own.
    pub fn add_group_in_format(
        &mut self,
        name: impl Into<String>,
        settings: A,
        format: StateFormat,
        vars: impl IntoIterator<Item = (impl Into<String>, Var)>,
    ) -> Result<()> {
        self.require_no_pending_sums()?;
        let (Self { inner, bridge, .. }, vars, name) =
            (&mut *self, Variables::sorted(vars), name.into());
        bridge.lend(&vars.loans(), &[], |params, _| {
            inner.add_group_in_format(bridge.stream(), name, settings, format, vars.named(params))
        })?;
        if self.masters == Masters::Settled {
            self.masters = Masters::of_new(&vars, &self.inner);
        }
        self.vars.append(vars);
        self.sums = None;
        self.move_schedule_to_multiplier()
    }

    /// Brings the master weights in line with the variables. Waits for the device.
    ///
    /// Call it after changing a half-precision variable in mid-run, with `Var::set` or
    /// `VarMap::load`, or the next step overwrites the change. There is no need before the first
    /// step.
    ///
    /// A master weight that still rounds to its variable keeps all its bits. So after a
    /// [load](Self::load_with), the call is harmless once the variables have been restored too.
    pub fn reload_vars(&mut self) -> Result<()> {
        self.with_params(|inner, stream, params| inner.refresh_params(stream, params))?;
        // That has ended the core's check of a load.
        if self.masters == Masters::Loaded {
            self.masters = Masters::Following;
        }
        Ok(())
    }

    /// Waits for the device, and returns a variable's values in full precision. See
    /// [`fusedstep::Optimizer::read_master`].
    pub fn read_master(&mut self, name: &str) -> Result<Vec<f32>> {
        self.refresh_masters()?;
        let Self { inner, vars, bridge, .. } = self;
        bridge.lend(&[vars.loan(vars.position(name)?)], &[], |params, _| {
            inner.read_master(bridge.stream(), name, params[0].view())
        })
    }

    /// Lends every variable to `work`, in order.
    fn with_params<T>(
        &mut self,
        work: impl FnOnce(
            &mut fusedstep::Optimizer<A>,
            &Stream,
            Vec<TensorMut<'_>>,
        ) -> fusedstep::Result<T>,
    ) -> Result<T> {
        let Self { inner, vars, bridge, .. } = self;
        bridge.lend(&vars.loans(), &[], |params, _| work(inner, bridge.stream(), params))
    }

    fn check_vars_for_file(&self) -> Result<()> {
        if self.named { Ok(()) } else { Err(Error::Unnamed) }
    }

    fn finish_load(&mut self) -> Result<()> {
        self.masters = Masters::Loaded;
        self.clear_sums()
    }

    /// Has the master weights follow the variables, if nothing has used them yet.
    fn refresh_masters(&mut self) -> Result<()> {
        if self.masters == Masters::Following { self.reload_vars() } else { Ok(()) }
    }
}

impl<A: GroupSettings> fmt::Debug for Optimizer<A> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Optimizer")
            .field("device", self.bridge.device())
            .field("inner", &self.inner)
            .finish_non_exhaustive()
    }
}
