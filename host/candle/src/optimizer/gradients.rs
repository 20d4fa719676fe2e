//! Noticing variables that get no gradient.
//!
//! Several of candle's fused operations have no backward pass. They do not fail: everything before
//! them in the model just gets no gradient, while the rest trains and the loss falls.

use std::fmt;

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
    /// coming step lacks one. `has_gradient` takes a variable's position.
    pub(super) fn check_gradients(&self, has_gradient: impl Fn(usize) -> bool) -> Result<()> {
        let needs_gradient = |role: Role| !role.is_frozen && !role.may_be_unused;
        let missing = || {
            let vars = self.vars.roles().enumerate();
            vars.filter(|&(index, (_, role))| needs_gradient(role) && !has_gradient(index))
        };
        if missing().next().is_none() {
            return Ok(());
        }
        let error = || Error::MissingGradients {
            names: missing().map(|(_, (name, _))| name.into()).collect(),
            total: self.vars.count(),
        };
        if self.is_strict {
            return Err(error());
        }
        // The names are gathered only if the warning is shown, not in every later step.
        self.missing_gradients.warn(fmt::from_fn(|f| {
            write!(
                f,
                "{}. They are left out of the step; strict mode makes this an error",
                error()
            )?;
            if self.named {
                Ok(())
            } else {
                f.write_str(". Names are positions in the list given to `new`")
            }
        }));
        Ok(())
    }
}
