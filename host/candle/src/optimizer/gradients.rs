//! Noticing variables that get no gradient.
//!
//! Several of candle's fused operations have no backward pass. They do not fail: everything before
//! them in the model just gets no gradient, while the rest trains and the loss falls.

use fusedstep::GroupSettings;

use super::Optimizer;
use super::variables::Role;
use crate::{Error, Result};

impl<A: GroupSettings> Optimizer<A> {
    /// Turns [strict mode](crate::OptimizerBuilder::strict) on or off, as for an optimizer that
    /// came from `new`.
    pub fn set_strict(&mut self, strict: bool) {
        self.is_strict = strict;
    }

    /// [Freezes](crate::OptimizerBuilder::frozen) these variables from the next step on.
    pub fn freeze(&mut self, names: impl IntoIterator<Item = impl AsRef<str>>) -> Result<()> {
        self.vars.change_roles(names, |role| role.is_frozen = true)
    }

    /// Trains these variables again, from the state and step counts that they had.
    pub fn unfreeze(&mut self, names: impl IntoIterator<Item = impl AsRef<str>>) -> Result<()> {
        self.vars.change_roles(names, |role| role.is_frozen = false)
    }

    /// Lets these variables [go without a gradient](crate::OptimizerBuilder::allow_unused).
    pub fn allow_unused(&mut self, names: impl IntoIterator<Item = impl AsRef<str>>) -> Result<()> {
        self.vars.change_roles(names, |role| role.may_be_unused = true)
    }

    /// Fails in strict mode, and otherwise warns once, if a variable that needs a gradient for the
    /// coming step lacks one. `has_gradient` has an item for each variable.
    pub(super) fn check_gradients(&self, has_gradient: impl Iterator<Item = bool>) -> Result<()> {
        let needs_gradient = |role: Role| !role.is_frozen && !role.may_be_unused;
        let missing = self.vars.roles().zip(has_gradient);
        let missing = missing.filter(|&((_, role), has)| needs_gradient(role) && !has);
        let names: Vec<_> = missing.map(|((name, _), _)| name.to_owned()).collect();
        if names.is_empty() {
            return Ok(());
        }
        let error = Error::MissingGradients { names, total: self.vars.count() };
        if self.is_strict {
            return Err(error);
        }
        let naming =
            if self.named { "" } else { " Names are positions in the list given to `new`." };
        self.missing_gradients.warn(format_args!(
            "{error}. They are left out of the step; strict mode makes this an error.{naming}"
        ));
        Ok(())
    }
}
