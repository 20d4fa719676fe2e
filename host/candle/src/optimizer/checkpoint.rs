//! Saving and loading, beside the framework's own files of variables.
//!
//! Both adapters compile this file, so it names neither framework.

use std::path::Path;

use fusedstep::{GroupSettings, LoadOptions, LoadReport};

use super::Optimizer;
use crate::Result;

impl<A: GroupSettings> Optimizer<A> {
    /// Saves the optimizer's state and settings. The file does not hold the variables or any
    /// accumulated gradients, nor say which variables are frozen. See [`fusedstep::Optimizer::save`].
    ///
    /// # Errors
    /// The file lists state under each variable's name. So saving and loading fail if the optimizer
    /// was built without names, or if it would refuse to step because a variable is in no group.
    pub fn save(&mut self, path: impl AsRef<Path>) -> Result<()> {
        self.check_vars_for_file()?;
        self.refresh_masters()?;
        let path = path.as_ref();
        self.with_params(|inner, stream, params| inner.save_with_params(stream, path, params))
    }

    /// Restores what [`save`](Self::save) wrote, with the changes that `options` accept. Restore
    /// the variables too: before or after, but first if it converts. See
    /// [`fusedstep::Optimizer::load_with`].
    ///
    /// Gradients that were accumulated for the next step are dropped.
    pub fn load_with(
        &mut self,
        path: impl AsRef<Path>,
        options: LoadOptions,
    ) -> Result<LoadReport> {
        self.check_vars_for_file()?;
        let path = path.as_ref();
        let report = self
            .with_params(|inner, stream, params| inner.load_with(stream, path, params, options))?;
        self.finish_load().map(|()| report)
    }

    /// Like [`load_with`](Self::load_with) for an optimizer that was built alike, but the file's
    /// settings replace the builder's. See [`fusedstep::Optimizer::load`].
    pub fn load(&mut self, path: impl AsRef<Path>) -> Result<()> {
        self.check_vars_for_file()?;
        self.inner.load(self.bridge.stream(), path)?;
        self.finish_load()
    }

    /// Like [`load`](Self::load), but converts a file of another [`StateFormat`](crate::StateFormat)
    /// or precision. Restore the variables first. See [`fusedstep::Optimizer::load_converting`].
    pub fn load_converting(&mut self, path: impl AsRef<Path>) -> Result<()> {
        self.check_vars_for_file()?;
        let path = path.as_ref();
        self.with_params(|inner, stream, params| inner.load_converting(stream, path, params))?;
        self.finish_load()
    }
}
