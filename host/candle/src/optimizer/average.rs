//! Evaluating the moving average of the weights.
//!
//! Both adapters compile this file, so it names neither framework.

use fusedstep::GroupSettings;

use super::Optimizer;
use crate::Result;

impl<A: GroupSettings> Optimizer<A> {
    /// Overwrites every variable with its moving average, for evaluating or exporting the model.
    /// Waits for the device. See [`fusedstep::Optimizer::swap_in_average`].
    pub fn swap_in_average(&mut self) -> Result<()> {
        self.refresh_masters()?;
        self.with_params(|inner, stream, params| inner.swap_in_average(stream, params))
    }

    /// Gives every variable back the value that it had before
    /// [`swap_in_average`](Self::swap_in_average), bit for bit. Waits for the device.
    pub fn swap_out_average(&mut self) -> Result<()> {
        self.with_params(|inner, stream, params| inner.swap_out_average(stream, params))
    }
}
