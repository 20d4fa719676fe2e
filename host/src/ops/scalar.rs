//! Arguments that may live on the host or on the device.

use fusedstep_kernels::abi;

use crate::check::Checker;
use crate::plan::Call;
use crate::{Buffer, Result, View, ViewMut, settings};

/// A number. An `f64`, a [`View`] or a `&Buffer<f32>` converts to it.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Scalar<'a> {
    /// Checked, and fixed when the operation is queued or captured.
    Host(f64),
    /// One element, read when the operation runs. Its value cannot be checked.
    Device(View<'a, f32>),
}

impl Scalar<'_> {
    /// Checks it. `in_range` tests a host value, as the functions of `settings` do.
    pub(crate) fn check(
        self,
        check: &mut Checker<'_>,
        name: &'static str,
        in_range: fn(&str, f64) -> Result<f64>,
    ) -> Result<abi::Scalar> {
        match self {
            Self::Host(value) => in_range(name, value).map(abi::Scalar::Host),
            Self::Device(view) => check.input(name, view, 1).map(abi::Scalar::Device),
        }
    }

    /// Like [`Self::check`], in a call on a plan.
    pub(crate) fn bind(
        self,
        call: &mut Call<'_>,
        name: &'static str,
        in_range: fn(&str, f64) -> Result<f64>,
    ) -> Result<abi::Scalar> {
        self.check(&mut call.checker(), name, in_range)
    }
}

impl From<f64> for Scalar<'_> {
    fn from(value: f64) -> Self {
        Self::Host(value)
    }
}

impl<'a> From<View<'a, f32>> for Scalar<'a> {
    fn from(view: View<'a, f32>) -> Self {
        Self::Device(view)
    }
}

impl<'a> From<&'a Buffer<f32>> for Scalar<'a> {
    fn from(buffer: &'a Buffer<f32>) -> Self {
        Self::Device(buffer.view())
    }
}

/// The step number `t`, from 1. A `u64`, a [`View`] or a `&Buffer<i32>` converts to it. No
/// operation advances it.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum StepNumber<'a> {
    /// Fixed when the operation is queued or captured.
    Host(u64),
    /// One element, read when the operation runs. Below 1, the update is skipped.
    Device(View<'a, i32>),
}

impl StepNumber<'_> {
    pub(crate) fn bind(self, call: &mut Call<'_>) -> Result<abi::StepCount> {
        match self {
            Self::Host(step) => {
                settings::require("step", step, step >= 1, "1 or more").map(abi::StepCount::Host)
            }
            Self::Device(view) => call.input("step", view, 1).map(abi::StepCount::Device),
        }
    }
}

impl From<u64> for StepNumber<'_> {
    fn from(step: u64) -> Self {
        Self::Host(step)
    }
}

impl<'a> From<View<'a, i32>> for StepNumber<'a> {
    fn from(view: View<'a, i32>) -> Self {
        Self::Device(view)
    }
}

impl<'a> From<&'a Buffer<i32>> for StepNumber<'a> {
    fn from(buffer: &'a Buffer<i32>) -> Self {
        Self::Device(buffer.view())
    }
}

/// What an operation does with its one flag.
#[derive(Debug, Default)]
pub(crate) enum FlagUse<'a> {
    #[default]
    None,
    Skip(View<'a, i32>),
    Raise(ViewMut<'a, i32>),
    SkipOrRaise(ViewMut<'a, i32>),
}

impl FlagUse<'_> {
    /// The flag to read and the flag to raise.
    pub fn bind(self, call: &mut Call<'_>) -> Result<(abi::Flag, abi::Flag)> {
        let none = abi::Flag::default();
        Ok(match self {
            Self::None => (none, none),
            Self::Skip(flag) => (abi::Flag(Some(call.input("flag", flag, 1)?)), none),
            Self::Raise(flag) => (none, call.flag(Some(flag))?),
            Self::SkipOrRaise(flag) => call.flag(Some(flag)).map(|flag| (flag, flag))?,
        })
    }
}
