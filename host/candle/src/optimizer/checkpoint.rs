//! Saving and loading, beside candle's own files of variables.

use std::path::Path;

use fusedstep::{GroupSettings, LoadOptions, LoadReport};

use super::{Masters, Optimizer};
use crate::{Error, Result};

impl<A: GroupSettings> Optimizer<A> {
    /// Saves all but the variables, their being [frozen](Self::freeze) and any
    /// [accumulated](Self::accumulate) gradients. See [`fusedstep::Optimizer::save`].
    ///
    /// # Errors
    /// Also [`Error::Unnamed`], if the optimizer came from `new`.
    pub fn save(&mut self, path: impl AsRef<Path>) -> Result<()> {
        self.require_names()?;
        self.refresh_masters()?;
        let (Self { inner, vars, bridge, .. }, path) = (self, path.as_ref());
        bridge.lend(&vars.loans(), &[], |params, _| {
            inner.save_with_params(bridge.stream(), path, params)
        })
    }

    /// Restores what [`save`](Self::save) wrote, with the changes that `options` accept. Restore
    /// the variables too: before or after, but first if it converts. See
    /// [`fusedstep::Optimizer::load_with`].
    ///
    /// Gradients that were [accumulated](Self::accumulate) for the next step are dropped.
    pub fn load_with(
        &mut self,
        path: impl AsRef<Path>,
        options: LoadOptions,
    ) -> Result<LoadReport> {
        self.require_names()?;
        let (Self { inner, vars, bridge, .. }, path) = (&mut *self, path.as_ref());
        let report = bridge.lend(&vars.loans(), &[], |params, _| {
            inner.load_with(bridge.stream(), path, params, options)
        })?;
        self.finish_load().map(|()| report)
    }

    /// Like [`load_with`](Self::load_with) for an optimizer that was built alike, but the file's
    /// settings replace the builder's. See [`fusedstep::Optimizer::load`].
    pub fn load(&mut self, path: impl AsRef<Path>) -> Result<()> {
        self.require_names()?;
        self.inner.load(self.bridge.stream(), path)?;
        self.finish_load()
    }

    /// Like [`load`](Self::load), but converts a file of another [`StateFormat`](crate::StateFormat)
    /// or precision. Restore the variables first. See [`fusedstep::Optimizer::load_converting`].
    pub fn load_converting(&mut self, path: impl AsRef<Path>) -> Result<()> {
        self.require_names()?;
        let (Self { inner, vars, bridge, .. }, path) = (&mut *self, path.as_ref());
        bridge.lend(&vars.loans(), &[], |params, _| {
            inner.load_converting(bridge.stream(), path, params)
        })?;
        self.finish_load()
    }

    fn finish_load(&mut self) -> Result<()> {
        self.masters = Masters::Loaded;
        self.clear_sums()
    }

    fn require_names(&self) -> Result<()> {
        if self.named { Ok(()) } else { Err(Error::Unnamed) }
    }
}
