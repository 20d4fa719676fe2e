//! An optimizer's variables, and their gradients in a `GradStore`.

use std::collections::HashMap;

use candle_core::backprop::GradStore;
use candle_core::{DType, Tensor, Var};
use fusedstep::{TensorMut, TensorRef};

use crate::bridge::Loan;
use crate::{Error, Result};

/// Each variable with its name, in the order that fusedstep knows them.
#[derive(Debug, Default)]
pub struct Variables {
    list: Vec<(String, Var)>,
    roles: Vec<Role>,
    indices: HashMap<String, usize>,
}

/// What the caller has said about a variable's gradient.
#[derive(Clone, Copy, Debug, Default)]
pub struct Role {
    /// It is not used, even if there is one.
    pub is_frozen: bool,
    /// Some steps have none.
    pub may_be_unused: bool,
}

impl Variables {
    pub fn sorted(vars: impl IntoIterator<Item = (impl Into<String>, Var)>) -> Self {
        let mut list: Vec<_> = vars.into_iter().map(|(name, var)| (name.into(), var)).collect();
        list.sort_by(|(a, _), (b, _)| String::cmp(a, b));
        let mut vars = Self::default();
        vars.append(Self { list, ..Self::default() });
        vars
    }

    /// Adds `more` after these, as variables that need a gradient in every step.
    pub fn append(&mut self, more: Self) {
        let names = more.list.iter().map(|(name, _)| name.clone());
        self.indices.extend(names.zip(self.list.len()..));
        self.list.extend(more.list);
        self.roles.resize(self.list.len(), Role::default());
    }

    /// Each variable's name and role.
    pub fn roles(&self) -> impl Iterator<Item = (&str, Role)> {
        self.list.iter().map(|(name, _)| name.as_str()).zip(self.roles.iter().copied())
    }

    /// Changes the roles of these variables, or of none if a name is unknown.
    pub fn change_roles(
        &mut self,
        names: impl IntoIterator<Item = impl AsRef<str>>,
        change: impl Fn(&mut Role),
    ) -> Result<()> {
        let indices = names.into_iter().map(|name| self.position(name.as_ref()));
        for index in indices.collect::<Result<Vec<_>>>()? {
            change(&mut self.roles[index]);
        }
        Ok(())
    }

    pub fn count(&self) -> usize {
        self.list.len()
    }

    pub fn loan(&self, index: usize) -> Loan<'_> {
        let (name, var) = &self.list[index];
        Loan { role: "variable", name, tensor: var }
    }

    pub fn loans(&self) -> Vec<Loan<'_>> {
        (0..self.count()).map(|index| self.loan(index)).collect()
    }

    /// Pairs the views of [`Self::loans`] with the variables' names and shapes.
    pub fn named<'a>(
        &self,
        views: Vec<TensorMut<'a>>,
    ) -> impl Iterator<Item = (&str, TensorRef<'a>)> {
        let pairs = self.list.iter().zip(views);
        pairs.map(|((name, var), view)| {
            (name.as_str(), TensorRef::from(view).with_shape(var.dims()))
        })
    }

    pub fn position(&self, name: &str) -> Result<usize> {
        self.indices.get(name).copied().ok_or_else(|| Error::UnknownName { name: name.into() })
    }

    pub fn lengths(&self) -> impl Iterator<Item = usize> {
        self.list.iter().map(|(_, var)| var.elem_count())
    }

    pub fn need_master_weights(&self) -> bool {
        self.list.iter().any(|(_, var)| var.dtype() != DType::F32)
    }

    /// Each variable's gradient, if it has one and is not frozen. Only one that is not contiguous
    /// is copied.
    pub fn dense_grads(&self, grads: &GradStore) -> Result<Vec<Option<Tensor>>> {
        let dense = |name, var: &Var, grad: &Tensor| {
            if grad.shape() != var.shape() {
                return Err(Error::WrongShape {
                    tensor: grad_loan(name, grad).describe(),
                    found: grad.shape().clone(),
                    expected: var.shape().clone(),
                });
            }
            Ok(grad.contiguous()?)
        };
        let grads = self.list.iter().zip(&self.roles).map(|((name, var), role)| {
            Some(dense(name, var, grads.get(var).filter(|_| !role.is_frozen)?))
        });
        grads.map(Option::transpose).collect()
    }

    pub fn grad_loans<'a>(&'a self, grads: &'a [Option<Tensor>]) -> Vec<Option<Loan<'a>>> {
        let names = self.list.iter().map(|(name, _)| name);
        names.zip(grads).map(|(name, grad)| Some(grad_loan(name, grad.as_ref()?))).collect()
    }
}

fn grad_loan<'a>(name: &'a str, tensor: &'a Tensor) -> Loan<'a> {
    Loan { role: "the gradient of", name, tensor }
}
