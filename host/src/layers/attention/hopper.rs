//! Launches Hopper's kernels.
//!
//! The unsafe functions have the conditions of [`Variant`](super::launch::Variant)'s methods, and are
//! only for calls that these kernels take.

use fusedstep_kernels::abi::{
    AttentionArgs, AttentionGradArgs, AttentionShape, Batch, Format, HOPPER_JOB_ROWS, Heads,
    HopperAttentionArgs, Matrix, TensorMap,
};
use fusedstep_kernels::kernel::Kernel;

use super::kernels::{Kernels, kernels};
use super::order::order;
use crate::{Result, Stream};

fn kernels_for(
    format: Format,
    width: u32,
) -> Kernels<HopperAttentionArgs<AttentionArgs>, HopperAttentionArgs<AttentionGradArgs>> {
    match (width, format) {
        (128, Format::F16) => kernels!(attention_hopper_128_f16),
        (128, _) => kernels!(attention_hopper_128_bf16),
        (_, Format::F16) => kernels!(attention_hopper_64_f16),
        (_, _) => kernels!(attention_hopper_64_bf16),
    }
}

/// TMA needs aligned rows, and at least one of them.
pub fn takes_forward(stream: &Stream, args: &AttentionArgs) -> bool {
    stream.device().backend().abilities().hopper
        && args.shape.queries != 0
        && args.shape.keys != 0
        && [args.q, args.k, args.v, args.y].iter().all(Heads::is_aligned)
}

pub fn takes_backward(stream: &Stream, args: &AttentionGradArgs) -> bool {
    takes_forward(stream, &args.forward)
        && [args.dy, args.dq, args.dk, args.dv].iter().all(Heads::is_aligned)
}

pub unsafe fn forward(
    stream: &Stream,
    (format, width): (Format, u32),
    args: AttentionArgs,
) -> Result<()> {
    let AttentionArgs { q, k, v, y, shape, .. } = args;
    let launch = Launch { stream, shape, width, keeps: Side::Queries };
    // SAFETY: the module's conditions.
    unsafe { launch.run(kernels_for(format, width).forward, args, &[q], [k, v], &[y]) }
}

pub unsafe fn backward(
    stream: &Stream,
    (format, width): (Format, u32),
    args: AttentionGradArgs,
) -> Result<()> {
    let AttentionGradArgs {
        forward: AttentionArgs { q, k, v, y, shape, .. }, dy, dq, dk, dv, ..
    } = args;
    let (kernels, keeping) =
        (kernels_for(format, width), |keeps| Launch { stream, shape, width, keeps });
    // SAFETY: the module's conditions. The first kernel leaves the terms that the second reads.
    unsafe {
        keeping(Side::Queries).run(kernels.query_grad, args, &[q, dy, y], [k, v], &[dq])?;
        if dk.is_present() || dv.is_present() {
            keeping(Side::Keys).run(kernels.key_grad, args, &[k, v], [q, dy], &[dk, dv])?;
        }
    }
    Ok(())
}

/// What a tensor has a row for.
#[derive(Clone, Copy)]
enum Side {
    Queries,
    Keys,
}

struct Launch<'a> {
    stream: &'a Stream,
    shape: AttentionShape,
    width: u32,
    /// The side of the kept tensors and the results. The kernel walks over the other.
    keeps: Side,
}

impl Launch<'_> {
    /// The tensors are those that [`HopperAttentionArgs`] lists for the kernel.
    unsafe fn run<Pass>(
        &self,
        kernel: &'static Kernel<HopperAttentionArgs<Pass>>,
        pass: Pass,
        kept: &[Heads],
        walked: [Heads; 2],
        results: &[Heads],
    ) -> Result<()> {
        let Self { stream, ref shape, width, keeps } = *self;
        let (walks, positions, group) = match keeps {
            Side::Queries => (Side::Keys, shape.queries, shape.group),
            Side::Keys => (Side::Queries, shape.keys, 1),
        };
        let order = order(shape, width, positions.div_ceil(HOPPER_JOB_ROWS), group);
        let args = HopperAttentionArgs {
            kept: self.maps(kept, keeps, TensorMap::OPERAND_BOX_ROWS)?,
            walked: self.maps(&walked, walks, TensorMap::OPERAND_BOX_ROWS)?,
            results: self.maps(results, keeps, TensorMap::RESULT_BOX_ROWS)?,
            pass,
            order,
        };
        let multiprocessors = stream.device().backend().abilities().multiprocessors;
        // SAFETY: the module's conditions, and there are no more blocks than jobs.
        unsafe { stream.launch(kernel, multiprocessors.min(order.len), args) }
    }

    fn maps<const COUNT: usize>(
        &self,
        tensors: &[Heads],
        side: Side,
        box_rows: u32,
    ) -> Result<[TensorMap; COUNT]> {
        let (heads, positions) = match side {
            Side::Queries => (self.shape.heads(), self.shape.queries),
            Side::Keys => (self.shape.key_heads, self.shape.keys),
        };
        let mut maps = [TensorMap::UNUSED; COUNT];
        for (map, tensor) in maps.iter_mut().zip(tensors).filter(|(_, tensor)| tensor.is_present())
        {
            let first = tensor.matrix([0, 0], [positions, self.width]);
            let matrix = Matrix { batch_stride: tensor.head_stride, ..first };
            let batch = Batch::of(heads).repeated(self.shape.batch, tensor.batch_stride);
            *map = self.stream.device().backend().tensor_map(matrix, batch, box_rows)?;
        }
        Ok(maps)
    }
}
