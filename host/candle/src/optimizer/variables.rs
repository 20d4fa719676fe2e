//! An optimizer's variables, and their gradients in a `GradStore`.

use candle_core::backprop::GradStore;
use candle_core::{DType, Tensor, Var};

use crate::bridge::Loan;
use crate::{Error, Result};

/// Each with its name, in the order that fusedstep knows them.
#[derive(Debug, Default)]
pub struct Variables(pub Vec<(String, Var)>);

impl Variables {
    pub fn sorted(vars: impl IntoIterator<Item = (impl Into<String>, Var)>) -> Self {
        let mut vars: Vec<_> = vars.into_iter().map(|(name, var)| (name.into(), var)).collect();
        vars.sort_by(|(a, _), (b, _)| String::cmp(a, b));
        Self(vars)
    }

    pub fn loans(&self) -> Vec<Loan<'_>> {
        self.0.iter().map(|(name, var)| Loan { role: "variable", name, tensor: var }).collect()
    }

    pub fn lengths(&self) -> impl Iterator<Item = usize> {
        self.0.iter().map(|(_, var)| var.elem_count())
    }

    pub fn need_master_weights(&self) -> bool {
        self.0.iter().any(|(_, var)| var.dtype() != DType::F32)
    }

    /// Each variable's gradient, if it has one. Only one that is not contiguous is copied.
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
        let grads = self.0.iter().map(|(name, var)| Some(dense(name, var, grads.get(var)?)));
        grads.map(Option::transpose).collect()
    }

    pub fn grad_loans<'a>(&'a self, grads: &'a [Option<Tensor>]) -> Vec<Option<Loan<'a>>> {
        let names = self.0.iter().map(|(name, _)| name);
        names.zip(grads).map(|(name, grad)| Some(grad_loan(name, grad.as_ref()?))).collect()
    }
}

fn grad_loan<'a>(name: &'a str, tensor: &'a Tensor) -> Loan<'a> {
    Loan { role: "the gradient of", name, tensor }
}
