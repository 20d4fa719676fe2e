//! A variable of an optimizer, and noticing what has been done to it between calls.

use std::iter::zip;

use fusedstep::{TensorMut, TensorRef};
use tch::{Kind, Tensor};

use crate::bridge::{Bridge, Layout, Loan, address_of};
use crate::{Error, Result, Variable};

/// A variable, with the type and layout that its state was made for.
pub struct Member {
    pub name: String,
    pub tensor: Tensor,
    pub kind: Kind,
    pub layout: Layout,
    /// The address that fusedstep has for it.
    pub address: u64,
    /// Its stamp when the optimizer last took its values.
    followed: Stamp,
    /// Keeps the storage of that time alive, so that no replacement can get the same address.
    followed_storage: Tensor,
    /// The storage that its gradient was last given. Holding it keeps the address from being reused.
    pub grad_storage: Option<Tensor>,
}

/// Changes when libtorch replaces or writes a tensor, but not when our kernels write it.
#[derive(PartialEq)]
struct Stamp {
    address: Option<u64>,
    /// autograd's count of writes in place.
    version: i64,
}

impl Stamp {
    fn of(tensor: &Tensor) -> Result<Self> {
        Ok(Self { address: address_of(tensor), version: tensor.f_internal_version()? })
    }
}

impl Member {
    /// Checks new variables, and lends them for making their state.
    pub fn enrol<'b>(bridge: &'b Bridge, vars: &[Variable]) -> Result<(Vec<Self>, Vec<Loan<'b>>)> {
        let enrol = |Variable { name, tensor, .. }: &Variable| {
            let loan = bridge.borrow(tensor, "variable", name)?;
            let member = Self {
                name: name.clone(),
                tensor: tensor.shallow_clone(),
                kind: loan.kind,
                layout: loan.layout.clone(),
                address: loan.address(),
                followed: Stamp::of(tensor)?,
                followed_storage: tensor.f_data()?,
                grad_storage: None,
            };
            Ok((member, loan))
        };
        vars.iter().map(enrol).collect()
    }

    /// Lends its storage as it is now.
    pub fn lend<'b>(&self, bridge: &'b Bridge) -> Result<Loan<'b>> {
        let loan = bridge.borrow(&self.tensor, "variable", &self.name)?;
        if (loan.kind, &loan.layout) != (self.kind, &self.layout) {
            return Err(Error::VariableChanged {
                name: self.name.clone(),
                found: format!("{:?} {}", loan.kind, loan.layout),
                expected: format!("{:?} {}", self.kind, self.layout),
            });
        }
        Ok(loan)
    }

    /// Lends its gradient, if that is defined. autograd gives one its variable's layout.
    pub fn lend_grad<'b>(&self, bridge: &'b Bridge) -> Result<Option<Loan<'b>>> {
        let grad = self.tensor.f_grad()?;
        if !grad.defined() {
            return Ok(None);
        }
        let loan = bridge.borrow(&grad, "the gradient of", &self.name)?;
        if loan.layout != self.layout {
            return Err(Error::GradientDiffers {
                name: self.name.clone(),
                found: loan.layout.to_string(),
                expected: self.layout.to_string(),
            });
        }
        Ok(Some(loan))
    }

    /// Replaces a gradient that autograd allocated with zeros that nothing else uses. autograd may give
    /// the same memory to other variables, even another optimizer's, and tch cannot tell us when it has.
    pub fn unshare_grad(&mut self) -> Result<()> {
        let mut grad = self.tensor.f_grad()?;
        if grad.defined() && self.grad_storage.as_ref().map(address_of) != Some(address_of(&grad)) {
            let zeros = grad.f_detach()?.f_zeros_like()?;
            grad.f_set_data(&zeros)?;
            self.grad_storage = Some(zeros);
        }
        Ok(())
    }

    /// Whether the optimizer keeps master weights or a moving average for it.
    pub fn has_copy(&self, has_average: bool) -> bool {
        has_average || self.kind != Kind::Float
    }

    pub fn was_written(&self) -> Result<bool> {
        Ok(Stamp::of(&self.tensor)? != self.followed)
    }

    pub fn mark_followed(&mut self) -> Result<()> {
        (self.followed, self.followed_storage) = (Stamp::of(&self.tensor)?, self.tensor.f_data()?);
        Ok(())
    }
}

pub fn views<'a>(loans: &'a [Loan<'_>]) -> fusedstep::Result<Vec<TensorMut<'a>>> {
    loans.iter().map(Loan::view).collect()
}

pub fn optional_views<'a>(
    loans: &'a [Option<Loan<'_>>],
) -> fusedstep::Result<Vec<Option<TensorMut<'a>>>> {
    loans.iter().map(|loan| loan.as_ref().map(Loan::view).transpose()).collect()
}

pub fn named_views<'a>(
    members: &'a [Member],
    loans: &'a [Loan<'_>],
) -> fusedstep::Result<impl Iterator<Item = (&'a str, TensorRef<'a>)>> {
    Ok(zip(members, views(loans)?).map(|(member, view)| (member.name.as_str(), view.into())))
}
