//! Zeroing.

use fusedstep_kernels::abi::ZeroArgs;
use fusedstep_kernels::list;

use crate::plan::{Slot, Types};
use crate::{MaybeTensorMut, Plan, Result, Stream, TensorMut};

/// Sets every element of `tensors`, such as a model's gradients, to zero in one launch. A
/// tensor that is `None` is left out.
pub fn zero<'t>(
    stream: &Stream,
    plan: &mut Plan,
    tensors: impl IntoIterator<Item = impl Into<MaybeTensorMut<'t>>>,
) -> Result<()> {
    let mut call = plan.call(stream)?;
    let mut types = None;
    call.each(tensors, |call, out| {
        let Some(TensorMut(out)) = out.into().0 else { return call.leave_out(&[Slot::OUT]) };
        call.write(Slot::OUT, "out", out, *types.get_or_insert(Types::following(out.dtype())))
    })?;
    call.finish(|launcher| {
        let kernel =
            if types == Some(Types::F64) { &list::zero::apply_f64 } else { &list::zero::apply };
        let args = ZeroArgs { chunks: launcher.chunks(), out: launcher.column(Slot::OUT) };
        // SAFETY: the column is set, to `f64` only for the `f64` kernel.
        unsafe { launcher.over_chunks(kernel, args) }
    })
}
