//! Starting several ranks from the same variables.

use candle_core::{Device, Var};
use fusedstep::distributed::{self, Communicator};

use crate::Result;
use crate::bridge::Bridge;
use crate::optimizer::Variables;

/// Gives every rank the `vars` of rank 0, paired in the order of their names. Call it before
/// building the optimizer. See [`fusedstep::distributed::copy_from_first`].
///
/// # Errors
/// A variable that this crate refuses, such as one on another device, fails on its own rank only,
/// and leaves the others waiting.
pub fn copy_from_first(
    device: &Device,
    ranks: &impl Communicator,
    vars: impl IntoIterator<Item = (impl Into<String>, Var)>,
) -> Result<()> {
    let (bridge, vars) = (Bridge::new(device)?, Variables::sorted(vars));
    bridge.lend(&vars.loans(), &[], |params, _| {
        distributed::copy_from_first(bridge.stream(), ranks, params)
    })
}
