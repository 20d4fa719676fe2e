//! Weighted sums.

use fusedstep_kernels::abi::{AxpbyArgs, Operand};
use fusedstep_kernels::list;

use super::Scalar;
use crate::plan::{Slot, Types};
use crate::{Plan, Result, Stream, TensorMut, TensorRef, ViewMut, settings};

/// One pair of inputs of [`Axpby`] and their output.
#[derive(Debug)]
pub struct AxpbyTensors<'a> {
    /// If this is `None`, the operation leaves `out` unchanged.
    x: Option<TensorRef<'a>>,
    y: TensorRef<'a>,
    out: TensorMut<'a>,
}

impl<'a> AxpbyTensors<'a> {
    /// Writes the sum to a third tensor.
    pub fn new(
        x: impl Into<TensorRef<'a>>,
        y: impl Into<TensorRef<'a>>,
        out: impl Into<TensorMut<'a>>,
    ) -> Self {
        Self { x: Some(x.into()), y: y.into(), out: out.into() }
    }

    /// Writes the sum over `x`.
    pub fn over_x(x: impl Into<TensorMut<'a>>, y: impl Into<TensorRef<'a>>) -> Self {
        let out = x.into();
        Self { x: Some(out.0), y: y.into(), out }
    }

    /// Writes the sum over `y`.
    pub fn over_y(x: impl Into<TensorRef<'a>>, y: impl Into<TensorMut<'a>>) -> Self {
        Self::over_y_if(Some(x.into()), y.into())
    }

    /// Like [`Self::over_y`], but leaves `y` alone if there is no `x`.
    pub(crate) fn over_y_if(x: Option<TensorRef<'a>>, y: TensorMut<'a>) -> Self {
        Self { x, y: y.0, out: y }
    }
}

/// Which inputs [`Axpby`] checks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Checked {
    /// Only `x`.
    X,
    /// Only `y`.
    Y,
    /// Both `x` and `y`.
    Both,
}

/// `out = a·x + b·y`. Both products are always formed, so `0·∞` gives NaN.
#[derive(Debug)]
#[must_use = "an operation does nothing until it is run"]
pub struct Axpby<'a> {
    a: Scalar<'a>,
    b: Scalar<'a>,
    overflow: Option<ViewMut<'a, i32>>,
    checked: Checked,
}

impl<'a> Axpby<'a> {
    /// The sum with these weights.
    pub fn new(a: impl Into<Scalar<'a>>, b: impl Into<Scalar<'a>>) -> Self {
        Self { a: a.into(), b: b.into(), overflow: None, checked: Checked::Both }
    }

    /// Raises `flag` if a `checked` input is not finite. The result is not checked.
    pub fn overflow(self, flag: impl Into<ViewMut<'a, i32>>, checked: Checked) -> Self {
        Self { overflow: Some(flag.into()), checked, ..self }
    }

    /// Queues the operation.
    pub fn run<'t>(
        self,
        stream: &Stream,
        plan: &mut Plan,
        tensors: impl IntoIterator<Item = AxpbyTensors<'t>>,
    ) -> Result<()> {
        let mut call = plan.call(stream)?;
        call.each(tensors, |call, AxpbyTensors { x, y, out }| {
            match x {
                Some(x) => call.read_or_alias(Slot::X, "x", (x, out.0), Types::UpToF32)?,
                None => call.set(Slot::X, Operand::ABSENT),
            }
            call.read_or_alias(Slot::Y, "y", (y, out.0), Types::UpToF32)?;
            call.write(Slot::OUT, "out", out.0, Types::UpToF32)
        })?;
        let a = self.a.bind(&mut call, "a", settings::finite)?;
        let b = self.b.bind(&mut call, "b", settings::finite)?;
        let overflow = call.flag(self.overflow)?;
        let (check_x, check_y) = (self.checked != Checked::Y, self.checked != Checked::X);

        call.finish(|launcher| {
            let [x, y, out] = [Slot::X, Slot::Y, Slot::OUT].map(|slot| launcher.column(slot));
            let args = AxpbyArgs {
                chunks: launcher.chunks(),
                x,
                y,
                out,
                a,
                b,
                overflow,
                check_x,
                check_y,
            };
            // SAFETY: the three columns are set, without `f64`, and the call checked the rest.
            unsafe { launcher.over_chunks(&list::axpby::apply, args) }
        })
    }
}
